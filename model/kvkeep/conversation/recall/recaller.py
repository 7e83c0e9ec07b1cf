"""Adds recalled text to a turn's request, as far as its policy allows."""

import dataclasses
from array import array

import numpy as np

from kvkeep.conversation.recall.held import held_after
from kvkeep.conversation.recall.index import Index
from kvkeep.conversation.recall.meaning import Embedder
from kvkeep.conversation.recall.ranking import Ranking, rank
from kvkeep.conversation.recall.selection import Selector
from kvkeep.conversation.recall.source import Source
from kvkeep.conversation.recall.terms import asks
from kvkeep.conversation.transcript import Transcript
from kvkeep.engine.log import Recall
from kvkeep.engine.request import TurnRequest, pinned_beside, session_pins
from kvkeep.engine.session import Session
from kvkeep.engine.spans import Span, without
from kvkeep.text.vocabulary import Vocabulary

# Frames for recalled text: (prefix, separator after each span, suffix). A small model answers more often when the
# context and the question are labelled.
PLAIN, FOR_A_QUESTION = ("", "\n", "\n"), ("Context:", "\n", "\nQuestion: ")


@dataclasses.dataclass(frozen=True)
class Lookup:
    index: Index  # brought up to date
    ranking: Ranking
    unembedded: int  # the passages that could be compared only by their words


class Recaller:
    """Finds evicted text for turns. It keeps nothing of any session, and is thread-safe."""

    def __init__(self, vocabulary: Vocabulary, embedder: Embedder | None = None) -> None:
        self._vocabulary, self.embedder = vocabulary, embedder
        self._plain, self._for_a_question = (
            [array("I", vocabulary.tokenizer.encode(text)) for text in frame] for frame in (PLAIN, FOR_A_QUESTION)
        )

    def look_up(self, index: Index, source: Source, query: str, barred: Span = (0, 0)) -> Lookup:
        """`index` is any earlier one of the session's, or an empty one. Nothing from `barred` is a match."""
        tokenizer, unembedded = self._vocabulary.tokenizer, 0
        index = index.following(self._vocabulary, source)
        if self.embedder and index.chunks:
            index = self.embedder.catch_up(index, source, tokenizer)
            unembedded = int(np.count_nonzero(index.column("scales") == 0))
        return Lookup(index, rank(index, query, tokenizer, self.embedder, index.passages_in(barred)), unembedded)

    def add_recall(
        self,
        session: Session,
        request: TurnRequest,
        question: range | None = None,
        barred: Span = (0, 0),
        transcript: Transcript | None = None,
        index: Index | None = None,
    ) -> tuple[TurnRequest, Lookup | None]:
        """Return the request with a `Recall` of the evicted text that matches `question`, to be read just before it.

        The request's policy must be resolved. `question` is a range of the prompt's tokens. A chat passes its message's
        range, and the default is the whole prompt. The part of the prompt before the question is searched too, and
        `transcript` has its messages as well as the session's.
        """
        policy, prompt, tokens = request.policy, request.prompt, session.log.tokens
        in_chat, question = question is not None, range(len(prompt)) if question is None else question
        at, end = len(tokens) + question.start, len(tokens) + len(prompt)
        # Text that would leave the window again before the prompt's end is not worth reading.
        window = policy.recall_window - pinned_beside(policy, without(session_pins(session, request), [(at, end)]))
        room = min(policy.recall_tokens, window - (end - at))
        if not question or room <= sum(map(len, self._plain)) or policy.pinned.start < at < policy.pinned.stop:
            return request, None
        if request.skims and at < request.skims[-1][1]:
            return request, None
        # Token ids outside the vocabulary cannot be decoded. The turn will refuse them later.
        if not 0 <= min(prompt) <= max(prompt) < self._vocabulary.tokenizer.size:
            return request, None
        if (held := held_after(session, request)) == [(0, end)]:
            return request, None
        transcript = transcript or Transcript()
        source = Source(tokens + array("I", prompt[: question.start]), transcript.messages, transcript.places)
        query = self._vocabulary.tokenizer.decode(prompt[question.start : question.stop])
        found = self.look_up(index or Index(), source, query, barred)
        if found.ranking.verdict != "good_match":
            return request, found
        framed = in_chat and asks(query) and room >= 4 * sum(map(len, self._for_a_question))
        opening, separator, closing = self._for_a_question if framed else self._plain
        room -= len(opening) + len(closing)
        matches, out_of_reach = found.ranking.matches, found.index.passages_in(barred)
        selector = Selector(self._vocabulary, source, found.index, query, matches, out_of_reach, room, len(separator))
        if spans := selector.select(held):
            # The recalled text itself pushes the window's oldest entries out, and the best match may be among them.
            revised = selector.select(held_after(session, request, selector.cost(spans)))
            if revised != spans and revised == selector.select(held_after(session, request, selector.cost(revised))):
                spans = revised
        read = opening[:]
        for start, stop in spans:
            read += array("I", selector.label(start)) + source.tokens[start:stop] + separator
        return dataclasses.replace(
            request, recall=Recall(at, tuple(spans), read + closing)
        ) if spans else request, found
