"""Recognises a history whose client has dropped its oldest messages, and checks whether the cache still holds them."""

from bisect import bisect_left

import numpy as np

from kvkeep.backends.base import Integers
from kvkeep.backends.shape import Shape
from kvkeep.chat.history import History
from kvkeep.chat.messages import opening_length
from kvkeep.engine.log import Recall
from kvkeep.engine.read_order import ReadOrder
from kvkeep.engine.snapshot import Start
from kvkeep.policies.base import ScoredPolicy
from kvkeep.session.state import State
from kvkeep.spans import common, common_start, without

MOST_PLACES = 8  # tried for a history's first message, if the chat has that message many times


def put_back_trimmed(state: State, history: History) -> History:
    """Return the history with the messages restored that its client has dropped from this chat's start.

    The caller has made sure that the history belongs to this chat. Unless the history names its chat, nothing is
    restored if their system messages differ.
    """
    transcript, opening = state.transcript, opening_length(history.messages)
    theirs, own, start = transcript.fingerprints, history.fingerprints, opening_length(transcript.messages)
    shared, has_same_opening = common_start(theirs, own), np.array_equal(own[:opening], theirs[:start])
    if shared == len(theirs) or opening == len(own) or not (history.is_named or has_same_opening):
        return history
    unknown = int(np.isin(own[opening:], theirs[start:]).argmax()) if history.is_named else 0
    found, length = _longest_run(theirs[start:], own[opening + unknown :])
    # If the first messages are unknown, they may be edits of any before the match, whose old text must not come back.
    stop = min(start + found, state.trimmed.stop) if unknown else start + found
    if stop <= start or length < 2:
        return history
    whole = history.with_trimmed(opening, transcript.messages[start:stop], theirs[start:stop])
    fits_better = common_start(theirs, whole.fingerprints) - len(whole.trimmed) > shared
    return whole if fits_better or shared <= opening else history


def _longest_run(within: Integers, wanted: Integers) -> tuple[int, int]:
    """Return the index and length of the longest prefix of `wanted` in `within`. The earliest wins a tie."""
    places = np.flatnonzero(within == wanted[0]).tolist()
    if len(places) > MOST_PLACES:
        # If the history continues the chat, its match begins about `len(wanted)` messages from the end.
        near = bisect_left(places, len(within) - len(wanted))
        places = places[:1] + places[near : near + MOST_PLACES]
    return max(((at, common_start(within[at:], wanted)) for at in places), key=lambda run: run[1], default=(0, 0))


def has_let_go(shape: Shape, state: State, history: History, start: Start | None, is_edit: bool) -> bool:
    """Whether the history's trimmed text is gone from every head and the fixed state, for a turn from `start`."""
    places, log, cache = state.transcript.places, state.log, state.cache
    assert cache
    loaded = start.snapshot.loaded if start and start.snapshot and not start.is_cut else None
    if start and loaded:
        position, applied, order = start.position, start.applied, loaded.order
        held = np.unique(loaded.cache.contents().read_indices)
        spans = order.spans(held)
    elif is_edit or isinstance(cache.policy, ScoredPolicy):
        return False  # what each head holds is known only from the cache itself
    else:
        position, applied, order = state.read_position, len(log.events), ReadOrder.of(log, len(log.events))
        end = order.read_index(position)
        held, spans = np.arange(max(0, end - cache.entries), end), cache.kept
    in_state = _in_fixed_state(shape, order.read_index(position))
    held = np.union1d(held, in_state)
    spans = [*spans, *order.spans(in_state), (position, max(position, state.position))]
    trimmed = [(places[history.trimmed[0]].content_start, places[history.trimmed[-1]].end)]
    if history.is_named:  # its first positions stay, as they must for the model to work, and it may recall
        return not common(without(spans, cache.policy.pinned), trimmed)
    to_come = (span for event in log.events[applied:] if isinstance(event, Recall) for span in event.spans)
    return not common([*spans, *order.recalled_spans(held), *to_come], trimmed)


def _in_fixed_state(shape: Shape, tokens_read: int) -> Integers:
    """Return the read indices of the tokens that the fixed state holds.

    Convolutions are ignored: they hold only the last few tokens, which are never trimmed.
    """
    reach = tokens_read if shape.has_delta_layers else shape.sliding.longest_distance if shape.sliding else 0
    return np.arange(max(0, tokens_read - reach), tokens_read)
