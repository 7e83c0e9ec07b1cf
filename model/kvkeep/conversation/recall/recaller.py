"""Adds recalled text to a turn's request, as far as its policy allows."""

import dataclasses
import threading
from array import array
from weakref import WeakKeyDictionary

from kvkeep.conversation.recall.held import held_after
from kvkeep.conversation.recall.index import Index
from kvkeep.conversation.recall.selection import Selector
from kvkeep.conversation.recall.terms import asks
from kvkeep.engine.log import Recall
from kvkeep.engine.request import TurnRequest, pinned_beside, session_pins
from kvkeep.engine.session import Session
from kvkeep.engine.spans import Span, without
from kvkeep.text.vocabulary import Vocabulary

# Limits on all cached indexes together. The least recently used are dropped, and rebuilt from their logs when needed.
MOST_INDEXES, MOST_TOKENS = 256, 1 << 23
# Frames for recalled text: (prefix, separator after each span, suffix). A small model answers more often when the
# context and the question are labelled.
PLAIN, FOR_A_QUESTION = ("", "\n", "\n"), ("Context:", "\n", "\nQuestion: ")


class Recaller:
    """Finds evicted text for turns, and caches a search index for each session.

    It is thread-safe, as long as no two threads work on the same session.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._plain, self._for_a_question = (
            [array("I", vocabulary.tokenizer.encode(text)) for text in frame] for frame in (PLAIN, FOR_A_QUESTION)
        )
        self._indexes = WeakKeyDictionary[Session, Index]()  # an index is taken out while a thread uses it
        self._lock = threading.Lock()

    def add_recall(
        self, session: Session, request: TurnRequest, question: range | None = None, barred: Span = (0, 0)
    ) -> TurnRequest:
        """Return the request with a `Recall` of the evicted text that matches `question`, to be read just before it.

        The request's policy must be resolved. `question` is a range of the prompt's tokens. A chat passes its message's
        range, and the default is the whole prompt. The part of the prompt before the question is searched too.
        Nothing is recalled from `barred`.
        """
        policy, prompt, tokens = request.policy, request.prompt, session.log.tokens
        in_chat, question = question is not None, range(len(prompt)) if question is None else question
        at, end = len(tokens) + question.start, len(tokens) + len(prompt)
        # Text that would leave the window again before the prompt's end is not worth reading.
        window = policy.recall_window - pinned_beside(policy, without(session_pins(session, request), [(at, end)]))
        room = min(policy.recall_tokens, window - (end - at))
        if not question or room <= sum(map(len, self._plain)) or policy.pinned.start < at < policy.pinned.stop:
            return request
        if request.skims and at < request.skims[-1][1]:
            return request
        # Token ids outside the vocabulary cannot be decoded. The turn will refuse them later.
        if not 0 <= min(prompt) <= max(prompt) < self._vocabulary.tokenizer.size:
            return request
        if (held := held_after(session, request)) == [(0, end)]:
            return request
        with self._lock:
            index = self._indexes.pop(session, None) or Index(self._vocabulary)
        index.follow(tokens + array("I", prompt[: question.start]))
        query = self._vocabulary.tokenizer.decode(prompt[question.start : question.stop])
        framed = in_chat and asks(query) and room >= 4 * sum(map(len, self._for_a_question))
        opening, separator, closing = self._for_a_question if framed else self._plain
        selector = Selector(self._vocabulary, index, query, room - len(opening) - len(closing), len(separator), barred)
        if spans := selector.select(held):
            # The recalled text itself pushes the window's oldest entries out, and the best match may be among them.
            revised = selector.select(held_after(session, request, selector.cost(spans)))
            if revised != spans and revised == selector.select(held_after(session, request, selector.cost(revised))):
                spans = revised
        read = opening[:]
        for start, stop in spans:
            read += index.tokens[start:stop] + separator
        self._put_back(session, index)
        return dataclasses.replace(request, recall=Recall(at, tuple(spans), read + closing)) if spans else request

    def hand_over(self, source: Session, branch: Session) -> None:
        """Move the index of `source` to `branch`, which shares most of its stream and is more likely to continue."""
        with self._lock:
            if index := self._indexes.pop(source, None):
                self._indexes[branch] = index

    def _put_back(self, session: Session, index: Index) -> None:
        """Cache the index as the most recently used, and drop the oldest ones that exceed the limits."""
        with self._lock:
            tokens = len(index.tokens)
            for rank, (other, kept) in enumerate(reversed(list(self._indexes.items())), 2):
                tokens += len(kept.tokens)
                if rank > MOST_INDEXES or tokens > MOST_TOKENS:
                    del self._indexes[other]
            self._indexes[session] = index
