"""Works out what is pinned after a request."""

from bisect import bisect_right

from kvkeep.conversation.draft import Draft
from kvkeep.conversation.requests import Generate, Pin, Unpin
from kvkeep.conversation.skimming import default_skim, unpinned
from kvkeep.conversation.state import ConversationState
from kvkeep.engine.request import TurnRequest
from kvkeep.engine.spans import Span, common, without
from kvkeep.errors import InputError, UnknownPinError


def pins_after(state: ConversationState, request: Generate, draft: Draft) -> tuple[Span, ...]:
    """A message's pin reaches to the next message, so that it has the template's tokens that close it."""
    kept, places = draft.kept_tokens, [*draft.places, draft.rendered.reply] if draft.rendered else []
    first_new = next((place.start for place in places if place.start >= kept), kept)
    pins = {start: end for start, end in state.log.pins_before(min(first_new, state.size.tokens)) if start < kept}
    messages = [*draft.messages, *filter(None, [draft.started])]
    for index in (index for index, message in enumerate(messages) if message.pin and places[index].end > kept):
        pins[places[index].start] = places[index + 1].start if index + 1 < len(places) else places[index].end
    if request.pin and request.messages is None:
        start = draft.rendered.reply.end if draft.rendered else kept
        if start >= draft.end:
            raise InputError("pin needs a prompt or messages; POST /sessions/{id}/pins pins earlier text", "pin")
        pins[start] = draft.end
    low, high = draft.trimmed_span
    return tuple(sorted((start, end) for start, end in pins.items() if start < end and not low <= start < high))


def changing_pins(state: ConversationState, request: Pin | Unpin) -> TurnRequest:
    """The turn that adds or removes one pin. If the cache has lost some of what it pins, it is a rebuild."""
    log, position = state.log, state.size.tokens
    pins, policy, unread = log.pins_before(position), log.policy, log.unread_at(position)
    if isinstance(request, Unpin):
        if policy is None or request.start not in dict(pins):
            starts = ", ".join(str(start) for start, _ in pins[:20]) or "nowhere"
            problem = f"no pin begins at {request.start}; this session's pins begin at {starts}"
            raise UnknownPinError(f"{problem}. What the policy itself pins stays until it is switched", "start")
        return TurnRequest([], policy, pins=tuple(pin for pin in pins if pin[0] != request.start), unread=unread)
    span = _span_to_pin(state, request)
    assert policy
    if span not in pins and (overlap := common(pins, [span])):
        raise InputError(f"the positions from {overlap[0][0]} on are pinned already; let that pin go first", "start")
    pins = tuple(sorted({*pins, span}))
    if not without([span], state.held()):
        return TurnRequest([], policy, pins=pins, unread=unread)
    size = default_skim(policy, pins) if request.skim is None else request.skim
    skims = unpinned([(0, max(0, position - unread - size))], policy, pins) if size else []
    return TurnRequest([], policy, rebuild=True, pins=pins, skims=skims, unread=unread)


def _span_to_pin(state: ConversationState, request: Pin) -> Span:
    start, end, length, places = request.start, request.end, state.size.tokens, state.transcript.places
    if not 0 <= start < (length if end is None else end) <= length:
        raise InputError(f"the session has {length} tokens; give a start, and a later end, within them", "start")
    if end is not None:
        return start, end
    index = bisect_right(places, start, key=lambda place: place.start)
    if not index or (index == len(places) and start >= places[-1].end):
        raise InputError(f"no message has the position {start}; give an end too, to pin plain text", "end")
    return places[index - 1].start, places[index].start if index < len(places) else places[-1].end
