"""Works out what is pinned after a request."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace

from kvkeep.conversation.draft import Draft
from kvkeep.conversation.requests import Generate, Pin, Unpin
from kvkeep.conversation.skimming import default_skim, unpinned
from kvkeep.conversation.state import ConversationState
from kvkeep.engine.log import Log
from kvkeep.engine.request import TurnRequest, pinned_beside
from kvkeep.engine.spans import Span, common, without
from kvkeep.errors import InputError, UnknownPinError
from kvkeep.policies.base import Policy


def pins_after(state: ConversationState, request: Generate, draft: Draft) -> tuple[Span, ...]:
    """A message's pin reaches to the next message, so that it has the template's tokens that close it."""
    kept, places = draft.kept_tokens, [*draft.places, draft.rendered.reply] if draft.rendered else []
    first_new = next((place.start for place in places if place.start >= kept), kept)
    pins = {start: end for start, end in _lasting_pins(state.log, min(first_new, state.size.tokens)) if start < kept}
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


def question_pin(
    state: ConversationState, request: Generate, draft: Draft, policy: Policy, pins: Sequence[Span]
) -> Span | None:
    """The user's last message, if the request wants it kept. It stays through the tool calls that answer it.

    A question that would take more than half of the room for pins is not kept, since the reply needs room too.
    """
    if not request.keep_question or policy.limit is None:
        return None
    asked = next((at for at in reversed(range(len(draft.messages))) if draft.messages[at].role == "user"), None)
    span = state.log.question_pin if asked is None else (draft.start_of(asked), draft.start_of(asked + 1))
    if not span or common(pins, [span]) or common([draft.trimmed_span], [span]):
        return None
    is_held = span == state.log.question_pin and span[1] <= draft.kept_tokens
    is_new = asked is not None and span[0] >= draft.kept_tokens
    fits = 2 * pinned_beside(policy, [*pins, span]) <= policy.pin_room
    return span if (is_held or is_new) and fits else None


def _lasting_pins(log: Log, position: int) -> tuple[Span, ...]:
    question = log.question_pin
    return tuple(pin for pin in log.pins_before(position) if not question or pin[0] != question[0])


def changing_pins(state: ConversationState, request: Pin | Unpin) -> TurnRequest:
    """The turn that adds or removes one pin. If the cache has lost some of what it pins, it is a rebuild."""
    log, position = state.log, state.size.tokens
    pins, policy, unread = log.pins_before(position), log.policy, log.unread_at(position)
    if isinstance(request, Unpin):
        if policy is None or request.start not in dict(pins):
            starts = ", ".join(str(start) for start, _ in pins[:20]) or "nowhere"
            problem = f"no pin begins at {request.start}; this session's pins begin at {starts}"
            raise UnknownPinError(f"{problem}. What the policy itself pins stays until it is switched", "start")
        pins = tuple(pin for pin in pins if pin[0] != request.start)
        question = log.question_pin if log.question_pin and log.question_pin[0] != request.start else None
        return TurnRequest([], policy, pins=pins, question_pin=question, unread=unread)
    span, question = _span_to_pin(state, request), log.question_pin
    assert policy
    if question and common([question], [span]):  # the lasting pin takes its place
        pins, question = _lasting_pins(log, position), None
    if span not in pins and (overlap := common(pins, [span])):
        raise InputError(f"the positions from {overlap[0][0]} on are pinned already; let that pin go first", "start")
    changed = TurnRequest([], policy, pins=(pins := tuple(sorted({*pins, span}))), question_pin=question, unread=unread)
    if not without([span], state.held()):
        return changed
    size = default_skim(policy, pins) if request.skim is None else request.skim
    skims = unpinned([(0, max(0, position - unread - size))], policy, pins) if size else []
    return replace(changed, rebuild=True, skims=skims)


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
