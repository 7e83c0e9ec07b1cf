"""Works out what is pinned after a request."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace

from kvkeep.backends.shape import Shape
from kvkeep.conversation.draft import Draft
from kvkeep.conversation.question import Question
from kvkeep.conversation.requests import DEFAULT_REPLY_TOKENS, Generate, Pin, Unpin
from kvkeep.conversation.skimming import default_skim, unpinned
from kvkeep.conversation.state import ConversationState
from kvkeep.engine.request import TurnRequest, pinned_beside, restart_room
from kvkeep.errors import InputError, UnknownPinError
from kvkeep.policies.base import Policy, PositionalPolicy
from kvkeep.spans import Span, common, total, without

QUESTION_SHARE, TASK_SHARE = 1 / 2, 7 / 8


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
    pins, question = log.pins_before(position), log.question_before(position)
    policy, unread = log.policy, log.unread_at(position)
    if isinstance(request, Unpin):
        if policy is None or request.start not in dict([*pins, *question]):
            starts = ", ".join(str(start) for start, _ in sorted([*pins, *question])[:20]) or "nowhere"
            problem = f"no pin begins at {request.start}; this session's pins begin at {starts}"
            raise UnknownPinError(f"{problem}. What the policy itself pins stays until it is switched", "start")
        pins, question = (tuple(pin for pin in each if pin[0] != request.start) for each in (pins, question))
        return TurnRequest([], policy, pins=pins, question=question, unread=unread)
    span = _span_to_pin(state, request)
    assert policy
    if span not in pins and (overlap := common(pins, [span])):
        raise InputError(f"the positions from {overlap[0][0]} on are pinned already; let that pin go first", "start")
    pins = tuple(sorted({*pins, span}))
    if common(question, [span]) or pinned_beside(policy, [*pins, *question]) > policy.pin_room:
        question = ()  # the lasting pin takes its place
    changed = TurnRequest([], policy, pins=pins, question=question, unread=unread)
    if not without([span], state.held()):
        return changed
    size = default_skim(policy, pins) if request.skim is None else request.skim
    skims = unpinned([(0, max(0, position - unread - size))], policy, [*pins, *question]) if size else []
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


def question_pins(
    shape: Shape,
    state: ConversationState,
    request: Generate,
    draft: Draft,
    question: Question | None,
    policy: Policy,
    pins: Sequence[Span],
) -> tuple[Span, ...]:
    """What to pin of the open question, beside `pins`.

    A question may take half of the room for pins, since the reply needs room too. An agent's task may take nearly all
    of it: an agent that has lost a part of its task cannot do it.
    """
    if request.keep_question is False or policy.limit is None:
        return ()
    is_task = request.rules.calling is not None
    room = min(policy.question_room, restart_room(shape, policy))
    room = int(room * (TASK_SHARE if is_task else QUESTION_SHARE)) - pinned_beside(policy, pins)
    held = state.log.question_before(draft.kept_tokens)
    has_messages = bool(request.messages or request.history)
    if question is None or not (has_messages or held):
        return held if not common(pins, held) and total(held) <= room else ()
    wanted = without(question.pins(max(0, room), is_task), [*pins, draft.trimmed_span])
    is_asked_for = request.keep_question or is_task or not has_messages or held == tuple(wanted)
    if not is_asked_for and not _may_evict(state, request, draft, policy, pins, question):
        return ()
    # What the cache has lost already is not brought back.
    return tuple(common(wanted, [*state.held(), (draft.kept_tokens, draft.end)]))


def _may_evict(
    state: ConversationState, request: Generate, draft: Draft, policy: Policy, pins: Sequence[Span], question: Question
) -> bool:
    """Whether the turn could evict any of its question. A pin that is not needed would only slow each step."""
    end = draft.end + policy.recall_tokens + (request.max_tokens or DEFAULT_REPLY_TOKENS)  # a later turn may reply
    window = getattr(policy, "window", 0) - pinned_beside(policy, pins) * isinstance(policy, PositionalPolicy)
    fills_cache = state.has_lost_text or end > max(policy.plain_entries, policy.question_room)
    return fills_cache and end - question.whole[0] > window
