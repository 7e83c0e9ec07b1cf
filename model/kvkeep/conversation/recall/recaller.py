"""Gives a turn the recall that its policy allows."""

import dataclasses
import threading
from array import array
from weakref import WeakKeyDictionary

from kvkeep.conversation.recall.held import held_after
from kvkeep.conversation.recall.index import Index
from kvkeep.conversation.recall.selection import Selector
from kvkeep.conversation.recall.terms import asks
from kvkeep.engine.log import Recall
from kvkeep.engine.request import TurnRequest
from kvkeep.engine.session import Session
from kvkeep.text.vocabulary import Vocabulary

# Of all indexes together. The least recently used go first, and are made again from their logs when needed.
MOST_INDEXES, MOST_TOKENS = 256, 1 << 23
# What opens recalled text, follows each span, and closes it. Told what is what, a small model answers more often.
PLAIN, FOR_A_QUESTION = ("", "\n", "\n"), ("Context:", "\n", "\nQuestion: ")


class Recaller:
    """For any number of threads, each with a session of its own."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._plain, self._for_a_question = (
            [array("I", vocabulary.tokenizer.encode(text)) for text in frame] for frame in (PLAIN, FOR_A_QUESTION)
        )
        self._indexes = WeakKeyDictionary[Session, Index]()  # those not in use
        self._lock = threading.Lock()

    def add_recall(self, session: Session, request: TurnRequest, question: range | None = None) -> TurnRequest:
        """The request, whose policy is resolved, with the evicted text that matches `question` put before it.

        `question` is a part of the prompt, by default all, and is given for a chat's message.
        What the prompt has before it is searched too.
        """
        policy, prompt, tokens = request.policy, request.prompt, session.log.tokens
        in_chat, question = question is not None, range(len(prompt)) if question is None else question
        at, end = len(tokens) + question.start, len(tokens) + len(prompt)
        # Text that would leave the window again before the prompt's end is not worth reading.
        room = min(policy.recall_tokens, getattr(policy, "window", 0) - (end - at))
        if not question or room <= sum(map(len, self._plain)) or policy.pinned.start < at < policy.pinned.stop:
            return request
        # The turn will refuse ids that the model does not have.
        if not 0 <= min(prompt) <= max(prompt) < self._vocabulary.tokenizer.size:
            return request
        if (held := held_after(session, request)) == [(0, end)]:
            return request
        with self._lock:
            index = self._indexes.pop(session, None) or Index(self._vocabulary)
        index.follow(tokens + array("I", prompt[: question.start]))
        query = self._vocabulary.tokenizer.decode(prompt[question.start : question.stop])
        framed = in_chat and asks(query) and room >= 4 * sum(map(len, self._for_a_question))
        opening, joint, closing = self._for_a_question if framed else self._plain
        selector = Selector(self._vocabulary, index, query, room - len(opening) - len(closing), len(joint))
        if spans := selector.select(held):
            # The recalled text itself pushes the window's oldest entries out, and the best match may be among them.
            others = selector.select(held_after(session, request, selector.cost(spans)))
            if others != spans and others == selector.select(held_after(session, request, selector.cost(others))):
                spans = others
        read = opening[:]
        for start, stop in spans:
            read += index.tokens[start:stop] + joint
        self._put_back(session, index)
        return dataclasses.replace(request, recall=Recall(at, tuple(spans), read + closing)) if spans else request

    def hand_over(self, source: Session, branch: Session) -> None:
        """Give one session's index to another that has most of its stream, and is likelier to go on."""
        with self._lock:
            if index := self._indexes.pop(source, None):
                self._indexes[branch] = index

    def _put_back(self, session: Session, index: Index) -> None:
        with self._lock:
            tokens = len(index.tokens)
            for rank, (other, kept) in enumerate(reversed(list(self._indexes.items())), 2):
                tokens += len(kept.tokens)
                if rank > MOST_INDEXES or tokens > MOST_TOKENS:
                    del self._indexes[other]
            self._indexes[session] = index
