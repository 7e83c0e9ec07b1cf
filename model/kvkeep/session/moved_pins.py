"""Finds the new positions of pinned messages, when a turn renders a session's messages anew."""

from bisect import bisect_left, bisect_right

import numpy as np

from kvkeep.backends.base import Integers
from kvkeep.chat.history import fingerprints
from kvkeep.chat.transcript import Place
from kvkeep.session.splice import Splice
from kvkeep.session.state import State
from kvkeep.spans import Span, merged

NEIGHBOURS = 4  # on each side of a message. They tell it from other messages that have the same text.


def moved_pins(state: State, splice: Splice, kept_pins_end: int) -> dict[int, int]:
    """Return the pins that the splice would lose although it still has their messages, as a start and an end each.

    None of them begins before `kept_pins_end`, where the pins in the splice's kept tokens end.
    """
    transcript, kept = state.transcript, splice.kept_tokens
    lost = [(start, end) for start, end in state.log.pins_before(state.position) if end > kept]
    if not lost or not splice.rendered or not splice.messages:
        return {}
    old_places, new_places = transcript.places, [*splice.places, splice.rendered.reply]
    old, new = transcript.fingerprints[splice.kept_messages :], fingerprints(splice.messages)
    owners, pins = dict[int, int](), list[Span]()  # for each new message that has a pin, the old one that it stands for
    for start, end in lost:
        first = max(splice.kept_messages, bisect_right(old_places, start, key=lambda place: place.start) - 1)
        spans = []
        for index in range(first, bisect_left(old_places, end, key=lambda place: place.start)):
            if transcript.messages[index].pin or max(start, old_places[index].start) < kept:
                continue  # its own field pins it, or its pin has not moved
            at = _find(old, index - splice.kept_messages, new)
            if at is not None and owners.setdefault(at, index) == index:
                spans.append(_moved((start, end), old_places[index], new_places[at], new_places[at + 1].start))
        pins += merged(spans)
    moved, reached = dict[int, int](), kept_pins_end
    for start, end in sorted(pins):
        if end > (start := max(start, reached)):
            moved[start] = reached = end
    return moved


def _find(old: Integers, index: int, new: Integers) -> int | None:
    """Return the index in `new` of the message `old[index]`, or None if it is gone.

    Among equal messages, the one with most of the same neighbours wins, and then the one of the same rank.
    """
    equal = np.flatnonzero(new == old[index])
    if len(equal) < 2:
        return int(equal[0]) if len(equal) else None
    alike = np.zeros(len(equal), np.int64)
    for near in range(max(0, index - NEIGHBOURS), min(len(old), index + NEIGHBOURS + 1)):
        at = equal + near - index
        alike += (at >= 0) & (at < len(new)) & (new.take(at, mode="clip") == old[near])
    rank_distance = np.abs(np.arange(len(equal)) - np.count_nonzero(old[:index] == old[index]))
    return int(equal[np.lexsort((rank_distance, -alike))[0]])


def _moved(pin: Span, old: Place, new: Place, next_start: int) -> Span:
    """Return the new span of the part of `pin` that lies in one message. The next message is at `next_start`."""
    if len(old.content) != len(new.content):  # its tokens differ, so a part of it cannot be found
        return new.start, next_start
    shift = new.content_start - old.content_start
    start = new.start if pin[0] <= old.start else min(max(new.start, pin[0] + shift), new.end)
    return start, next_start if pin[1] > old.end else max(start, pin[1] + shift)
