"""Works out what is pinned after a turn, and plans the turns that only add or remove a pin."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace

from kvkeep.backends.shape import Shape
from kvkeep.engine.log import Switch
from kvkeep.engine.plan import pinned_beside, plan_turn
from kvkeep.errors import InputError, UnknownPinError
from kvkeep.session.moved_pins import moved_pins
from kvkeep.session.plan import Plan
from kvkeep.session.requests import Generate
from kvkeep.session.rereading import skims_to_pin
from kvkeep.session.splice import Splice
from kvkeep.session.state import Change, State
from kvkeep.spans import Span, clipped, common, without


def pins_after(state: State, request: Generate, splice: Splice) -> tuple[Span, ...]:
    """Return the pinned spans after a turn.

    A message's pin extends to the start of the next message, so that it covers the tokens that close the message.
    """
    kept, places = splice.kept_tokens, [*splice.places, splice.rendered.reply] if splice.rendered else []
    first_new = next((place.start for place in places if place.start >= kept), kept)
    pins = {start: end for start, end in state.log.pins_before(min(first_new, state.position)) if start < kept}
    if request.moves_pins:
        pins |= moved_pins(state, splice, max(pins.values(), default=0))
    messages = [*splice.messages, *filter(None, [splice.started])]
    for index in (index for index, message in enumerate(messages) if message.pin and places[index].end > kept):
        pins[places[index].start] = places[index + 1].start if index + 1 < len(places) else places[index].end
    if request.pin and not request.has_messages:
        start = splice.rendered.reply.end if splice.rendered else kept
        if start >= splice.end:
            raise InputError("pin needs a prompt or messages; POST /sessions/{id}/pins pins earlier text", "pin")
        pins[start] = splice.end
    low, high = splice.trimmed_span
    return tuple(sorted((start, end) for start, end in pins.items() if start < end and not low <= start < high))


def plan_pin(shape: Shape, state: State, start: int, end: int | None, skim: int | None) -> Plan:
    """Plan a turn that pins the span from `start` to `end`, or without `end` the message that contains `start`.

    If the cache has lost some of that text, the turn is a rebuild. With `skim`, that reads only the pinned text and the
    last `skim` tokens, or everything if `skim` is 0.
    """
    span, switch = _span_to_pin(state, start, end), _present_switch(state)
    assert switch
    if span not in switch.pins and (overlap := common(switch.pins, [span])):
        raise InputError(f"the positions from {overlap[0][0]} on are pinned already; let that pin go first", "start")
    switch, policy = replace(switch, pins=tuple(sorted({*switch.pins, span}))), switch.policy
    if common(switch.question, [span]) or pinned_beside(policy, switch.all_pins) > policy.pin_room:
        switch = replace(switch, question=())  # the lasting pin takes its place
    if not without([span], state.held()):
        return _plan_switch(shape, state, switch)
    skims = skims_to_pin(shape, state, switch, skim)
    return _plan_switch(shape, state, replace(switch, kind="rebuild", shares=state.log.shares), skims)


def plan_unpin(shape: Shape, state: State, start: int) -> Plan:
    """Plan a turn that removes the pin that begins at position `start`."""
    switch = _present_switch(state)
    if not switch or start not in dict(switch.all_pins):
        starts = ", ".join(str(each) for each, _ in (switch.all_pins[:20] if switch else ())) or "nowhere"
        problem = f"no pin begins at {start}; this session's pins begin at {starts}"
        raise UnknownPinError(f"{problem}. What the policy itself pins stays until it is switched", "start")
    pins, question = (tuple(pin for pin in each if pin[0] != start) for each in (switch.pins, switch.question))
    return _plan_switch(shape, state, replace(switch, pins=pins, question=question))


def _present_switch(state: State) -> Switch | None:
    if not (switch := state.log.switch):
        return None
    pins, question = (clipped(each, state.position) for each in (switch.pins, switch.question))
    return replace(switch, kind="switch", pins=pins, question=question)


def _plan_switch(shape: Shape, state: State, switch: Switch, skims: Sequence[Span] = ()) -> Plan:
    turn = plan_turn(shape, state.log, state.cache, switch, skims=skims, unread=state.log.unread_at(state.position))
    return Plan(turn, state, Change(state.log.size, len(state.transcript)))


def _span_to_pin(state: State, start: int, end: int | None) -> Span:
    length, places = state.position, state.transcript.places
    if not 0 <= start < (length if end is None else end) <= length:
        raise InputError(f"the session has {length} tokens; give a start, and a later end, within them", "start")
    if end is not None:
        return start, end
    index = bisect_right(places, start, key=lambda place: place.start)
    if not index or (index == len(places) and start >= places[-1].end):
        raise InputError(f"no message has the position {start}; give an end too, to pin plain text", "end")
    return places[index - 1].start, places[index].start if index < len(places) else places[-1].end
