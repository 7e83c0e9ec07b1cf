"""Adds recalled text to a turn's request, as far as its policy allows."""

import dataclasses
from array import array
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from kvkeep.conversation.recall.held import held_after, recalled_since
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
from kvkeep.spans import Span, merged, without
from kvkeep.text.vocabulary import Vocabulary

# Frames for recalled text: (prefix, separator after each span, suffix). A small model answers more often when the
# context and the question are labelled.
PLAIN, FOR_A_QUESTION = ("", "\n", "\n"), ("Context:", "\n", "\nQuestion: ")


class Query(NamedTuple):
    """What to search for, and the position before which the found text is read."""

    text: str
    at: int
    # Only for a question that stands before `at`: its positions, and its tokens, which are read again after the text.
    span: Span = (0, 0)
    repeated: Sequence[int] = ()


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

    def look_up(self, index: Index, source: Source, query: str, barred: Sequence[Span] = ()) -> Lookup:
        """`index` is any earlier one of the session's, or an empty one. Nothing from `barred` is a match."""
        tokenizer, unembedded = self._vocabulary.tokenizer, 0
        index = index.following(self._vocabulary, source)
        if self.embedder and index.chunks:
            index = self.embedder.catch_up(index, source, tokenizer)
            unembedded = int(np.count_nonzero(index.column("scales") == 0))
        return Lookup(
            index, rank(index, query, tokenizer, self.embedder, list(map(index.passages_in, barred))), unembedded
        )

    def add_recall(
        self,
        session: Session,
        request: TurnRequest,
        query: Query | None = None,
        barred: Span = (0, 0),
        transcript: Transcript | None = None,
        index: Index | None = None,
    ) -> tuple[TurnRequest, Lookup | None]:
        """Return the request with a `Recall` of the evicted text that matches the query.

        The request's policy must be resolved. The default query is the whole prompt. The part of the prompt before the
        query's place is searched too, and `transcript` has its messages as well as the session's.
        """
        policy, prompt, tokens = request.policy, request.prompt, session.log.tokens
        # Token ids outside the vocabulary cannot be decoded. The turn will refuse them later.
        if not prompt or not 0 <= min(prompt) <= max(prompt) < self._vocabulary.tokenizer.size:
            return request, None
        at, end = query.at if query else len(tokens), len(tokens) + len(prompt)
        # Text that would leave the window again before the prompt's end is not worth reading.
        pins = without(chain(*session_pins(session, request)), [(at, end)])
        window = policy.recall_window - pinned_beside(policy, pins)
        room = min(policy.recall_tokens, window - (end - at))
        is_within_pinned = any(start < at < stop for start, stop in policy.pinned)
        if room <= sum(map(len, self._plain)) or at < len(tokens) or is_within_pinned:
            return request, None
        if (request.skims and at < request.skims[-1][1]) or held_after(session, request) == [(0, end)]:
            return request, None
        transcript, in_chat = transcript or Transcript(), query is not None
        query = query or Query(self._vocabulary.tokenizer.decode(prompt), at)
        source = Source(tokens + array("I", prompt[: at - len(tokens)]), transcript.messages, transcript.places)
        found = self.look_up(index or Index(), source, query.text, [barred, query.span])
        if found.ranking.verdict != "good_match":
            return request, found
        opening, separator, closing = self._frame(query, room) if in_chat else self._plain
        room -= len(opening) + len(closing)
        matches, out_of_reach = (
            found.ranking.matches,
            {*found.index.passages_in(query.span), *found.index.passages_in(barred)},
        )
        selector = Selector(
            self._vocabulary, source, found.index, query.text, matches, out_of_reach, room, len(separator)
        )
        # Each step of a tool loop has the same query, and does not recall again what the steps before it did.
        copies = recalled_since(session.log, max(query.span[1], end + room - window)) if query.repeated else []

        def select(recalled: int) -> list[Span]:
            return selector.select(merged([*held_after(session, request, recalled), *copies]))

        if not (spans := select(0)):
            return request, found
        # The recalled text itself pushes the window's oldest entries out, and the best match may be among them.
        revised = select(selector.cost(spans))
        if revised != spans and revised == select(selector.cost(revised)):
            spans = revised
        read = opening[:]
        for start, stop in spans:
            read += array("I", selector.label(start)) + source.tokens[start:stop] + separator
        return dataclasses.replace(request, recall=Recall(at, tuple(spans), read + closing)), found

    def _frame(self, query: Query, room: int) -> Sequence["array[int]"]:
        """The tokens before the recalled text, after each of its spans, and after all of it."""
        is_labelled = asks(query.text) and room >= 4 * sum(map(len, self._for_a_question))
        opening, separator, closing = self._for_a_question if is_labelled else self._plain
        if not query.repeated:
            return opening, separator, closing
        repeated = array("I", query.repeated if 2 * len(query.repeated) <= room else ())
        return 2 * separator + opening, separator, closing + repeated if repeated else array("I")
