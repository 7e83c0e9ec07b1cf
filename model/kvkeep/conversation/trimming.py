"""Recognises a history whose client has dropped its oldest messages."""

from bisect import bisect_left
from collections.abc import Sequence

import numpy as np

from kvkeep.backends.base import Integers
from kvkeep.conversation.history import History
from kvkeep.conversation.messages import opening_length
from kvkeep.conversation.state import ConversationState
from kvkeep.engine.log import Recall
from kvkeep.engine.prefix import common_start
from kvkeep.engine.reader import Reader, Snapshot, follow_events
from kvkeep.policies.base import ScoredPolicy
from kvkeep.spans import Span, common, without

MOST_PLACES = 8  # tried for a history's first message, if the chat has that message many times


def put_back_trimmed(state: ConversationState, history: History) -> History | None:
    """Return the history with the messages that it dropped from this conversation's start, or None if there are none.

    The caller has made sure that the history is this chat's. Without a name it must have the same system messages.
    """
    transcript, opening = state.transcript, opening_length(history.messages)
    theirs, own, start = transcript.fingerprints, history.fingerprints, opening_length(transcript.messages)
    if opening == len(own) or not (history.is_named or np.array_equal(own[:opening], theirs[:start])):
        return None
    unknown = int(np.isin(own[opening:], theirs[start:]).argmax()) if history.is_named else 0
    found, length = _longest_run(theirs[start:], own[opening + unknown :])
    # If the first messages are unknown, they may be edits of any before the match, whose old text must not come back.
    stop = min(start + found, state.trimmed.stop) if unknown else start + found
    if stop <= start or length < 2:
        return None
    return history.with_trimmed(opening, transcript.messages[start:stop], theirs[start:stop])


def _longest_run(within: Integers, wanted: Integers) -> tuple[int, int]:
    """Where the longest start of `wanted` lies, and its length. Of equal ones the earliest counts."""
    places = np.flatnonzero(within == wanted[0]).tolist()
    if len(places) > MOST_PLACES:
        # If the history continues the chat, its match begins about `len(wanted)` messages from the end.
        near = bisect_left(places, len(within) - len(wanted))
        places = places[:1] + places[near : near + MOST_PLACES]
    return max(((at, common_start(within[at:], wanted)) for at in places), key=lambda run: run[1], default=(0, 0))


def has_let_go(state: ConversationState, history: History, start: Reader | Snapshot | None) -> bool:
    """Whether no head holds any of the trimmed text, if the turn goes on from `start`. None: from the log's end."""
    places, log, cache = state.transcript.places, state.log, state.cache
    if not history.trimmed:
        return True
    if not cache or (start is None and isinstance(cache.policy, ScoredPolicy)):
        return False  # what each head holds is known only from the cache itself
    trimmed = [(places[history.trimmed[0]].content_start, places[history.trimmed[-1]].end)]
    position, applied = (start.position, start.applied) if start else (state.read_position, state.size.events)
    order = start.order if isinstance(start, Reader) else follow_events(log, applied)[1]
    if start:
        held = np.unique((start.cache.contents() if isinstance(start, Reader) else start.contents).read_indices)
        spans: Sequence[Span] = order.spans(held)
    else:
        end = order.read_index(position)
        held, spans = np.arange(max(0, end - cache.entries), end), cache.kept
    spans = [*spans, (position, max(position, state.size.tokens))]
    if history.is_named:  # its first positions stay, as they must for the model to work, and it may recall
        return not common(without(spans, cache.policy.pinned), trimmed)
    to_come = (
        span for event in log.events[applied : state.size.events] if isinstance(event, Recall) for span in event.spans
    )
    return not common([*spans, *order.recalled_spans(held), *to_come], trimmed)
