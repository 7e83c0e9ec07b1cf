"""Chooses which matching passages to read again, within a limit on tokens."""

import functools
import re
from bisect import bisect_left
from collections.abc import Container, Sequence
from dataclasses import dataclass
from itertools import accumulate, takewhile

from kvkeep.recall.copy_tracker import reading_ahead
from kvkeep.recall.corpus import Corpus
from kvkeep.recall.index import Index
from kvkeep.recall.layout import PARAGRAPH
from kvkeep.recall.lines import label_of
from kvkeep.recall.names import linked_passages
from kvkeep.recall.quotations import Quotation
from kvkeep.recall.ranking import Match
from kvkeep.recall.segment import Trait
from kvkeep.recall.terms import terms
from kvkeep.spans import Span, merged
from kvkeep.text.vocabulary import Vocabulary

# A match is dropped below this share of the best score. Out of its context, a sentence that nearly matches misleads a
# small model. A whole message says who spoke and of what.
NEAR_BEST_SENTENCE, NEAR_BEST_MESSAGE = 0.6, 0.25
LINKED_MATCHES = 2  # names are followed from so many of the best matches
# Words that, at the start of a sentence, refer back to the sentence before.
LEANING = re.compile(r"(It|Its|He|His|She|Her|They|Their|That|This|These|Those|No|Actually|Sorry)\b")


@dataclass
class Selector:
    vocabulary: Vocabulary
    corpus: Corpus
    index: Index
    query: str
    matches: Sequence[Match]
    barred: Container[int]  # passages
    room: int  # the limit on tokens
    joint: int  # the tokens that follow each span
    quotation: Quotation | None

    def __post_init__(self) -> None:
        self.label, self._heads = functools.cache(self._label), functools.cache(self._needed_heads)

    def select(self, held: list[Span]) -> list[Span]:
        """Return the spans to recall, skipping matches that lie within `held`.

        The spans are in stream order, so that a correction comes after what it corrects.
        """
        # Compare with the best match even if it is still held: when the cache has the answer, little else is needed.
        near = [match for match in self.matches if is_near_best(match, self.matches[0])]
        spans = list[Span]()
        if quotation := self.quotation:
            # Only the matches that rank above the quoted passage may matter too. They get half of the room.
            better = takewhile(lambda match: match.passage != quotation.passage, near)
            near = [] if quotation.is_asked_for else list(better)[:2]
            span = self._from(quotation, self.room // 2 if near else self.room)
            spans = [] if _within(span, held) else self._adding([], span)
        matches = [match for match in near if not _within(self._span(match.passage), held)]
        for match in matches:
            span = self._span(match.passage)
            spans = self._adding(spans, self._trimmed(span) if match is matches[0] else span)
            if self._span(passage := match.passage) not in spans:
                continue
            for head in self._heads(passage):
                spans = self._adding(spans, self._span(head))
            if match.is_message:
                continue
            # A fact often runs over two sentences, of which only one shares words with the question.
            if self._leans(passage + 1) or set(terms(self._text(passage))) <= set(terms(self.query)):
                spans = self._adding_pair(spans, passage, held)
            if self._leans(passage):
                spans = self._adding_pair(spans, passage - 1, held)
        firsts, tokenizer = [match.passage for match in near[:LINKED_MATCHES]], self.vocabulary.tokenizer
        for passage in linked_passages(tokenizer, self.corpus, self.index, self.query, firsts, self.barred):
            spans = spans if _within(self._span(passage), held) else self._adding(spans, self._span(passage))
        return merged(spans)

    def _from(self, quotation: Quotation, room: int) -> Span:
        """Return the longest span from the quotation's start that fits in `room`."""
        stop = quotation.start + max(0, room - self.joint - len(self.label(quotation.start)))
        barred = (
            self._span(each)[0] for each in self.index.passages_in((quotation.start, stop)) if each in self.barred
        )
        return reading_ahead(
            self.vocabulary, self.corpus.tokens, quotation.start, (quotation.start, next(barred, stop))
        )

    def cost(self, spans: list[Span]) -> int:
        return sum(len(self.label(start)) + stop - start + self.joint for start, stop in merged(spans))

    def _label(self, start: int) -> list[int]:
        """Return the tokens of a "Speaker: " label for the span at `start`.

        The list is empty for plain text, for text that begins with a label, and for text that follows its head.
        """
        passage, tokenizer = self.index.passages_in((start, start + 1))[0], self.vocabulary.tokenizer
        speaker = speaker_of(self.vocabulary, self.corpus, self.index, passage)
        is_labelled = self._has(passage, Trait.LABELLED) and start == self._span(passage)[0]
        if not speaker or is_labelled or (self._has(passage, Trait.ENTRY) and self._heads(passage)):
            return []
        opening = "".join(self.vocabulary.pieces(self.corpus.tokens[start : start + 4 * len(speaker) + 2]))
        label = f"{speaker}:" if opening.startswith(" ") else f"{speaker}: "
        return [] if opening.lstrip().startswith(f"{speaker}:") else tokenizer.encode_plain(label)

    def _span(self, passage: int) -> Span:
        return self.index.span(passage)

    def _has(self, passage: int, trait: Trait) -> bool:
        return bool(self.index.outline.traits[passage] & trait.value)

    def _needed_heads(self, passage: int) -> list[int]:
        """Return the heads that come back with a passage, nearest first.

        They are its table's header or the line that opens its list or block, and any that shares a word with the query.
        """
        outline, asked = self.index.outline, set(terms(self.query))
        heads = [head for head in outline.above(passage) if self._has(head, Trait.HEAD) and head not in self.barred]
        worded = [(head, words) for head in heads if (words := terms(self._text(head)))]
        return [
            head
            for at, (head, words) in enumerate(worded)
            if (at == 0 and outline.levels[head] >= PARAGRAPH) or not asked.isdisjoint(words)
        ]

    def _adding(self, spans: list[Span], span: Span) -> list[Span]:
        """Return the spans with `span` added, or unchanged if it does not fit."""
        return [*spans, span] if self.cost([*spans, span]) <= self.room else spans

    def _text(self, passage: int) -> str:
        return self.vocabulary.tokenizer.decode(self.corpus.tokens[slice(*self._span(passage))]).strip()

    def _leans(self, passage: int) -> bool:
        """Whether the passage may depend on the one before it: it starts with no capital, or with a word in LEANING.

        In a script without capitals, this is true of every passage.
        """
        text = self._text(passage) if passage < len(self.index) else ""
        return bool(text) and (not text[0].isupper() or LEANING.match(text) is not None)

    def _adding_pair(self, spans: list[Span], passage: int, held: list[Span]) -> list[Span]:
        """Add one span covering this passage and the next, if they are in the same paragraph and neither is held."""
        if not 0 <= passage < len(self.index) - 1 or passage in self.barred or passage + 1 in self.barred:
            return spans
        if self._has(passage, Trait.ENTRY) or self._has(passage + 1, Trait.ENTRY | Trait.HEAD | Trait.LABELLED):
            return spans
        first, second = self._span(passage), self._span(passage + 1)
        gap = self.corpus.tokens[first[1] : second[0]]
        between = "".join(self.vocabulary.pieces(gap)) if len(gap) <= 2 else ""
        is_apart = len(gap) > 1 and between != "\r\n"
        if is_apart or not self.vocabulary.special.isdisjoint(gap) or _within(first, held) or _within(second, held):
            return spans
        return self._adding(spans, (first[0], second[1]))

    def _trimmed(self, span: Span) -> Span:
        """Shorten a passage that does not fit to the part that has the most query terms.

        Ties go to the latest start, which keeps the most text after those terms.
        """
        if self.cost([span]) <= self.room:
            return span
        speaker = speaker_of(self.vocabulary, self.corpus, self.index, self.index.passages_in(span)[0])
        label = len(self.vocabulary.tokenizer.encode_plain(f"{speaker}: ")) if speaker else 0
        (start, stop), size = span, max(0, self.room - self.joint - label)
        pieces = self.vocabulary.pieces(self.corpus.tokens[start:stop])
        text, offsets = "".join(pieces).lower(), [0, *accumulate(map(len, pieces))]
        found = [at for term in set(terms(self.query)) if (at := text.find(term[:5])) >= 0]
        # Cut only between characters. When a character spans several tokens, all but the last have empty pieces.
        edges = [at for at in range(len(offsets)) if at == 0 or pieces[at - 1]]
        firsts = edges[: bisect_left(edges, len(pieces) - size) + 1]
        first = max(
            reversed(firsts),
            key=lambda at: sum(offsets[at] <= each < offsets[min(at + size, len(pieces))] for each in found),
        )
        return start + first, start + max(edge for edge in edges if edge <= first + size)


def speaker_of(vocabulary: Vocabulary, corpus: Corpus, index: Index, passage: int) -> str:
    """Return who said a passage: the name before its turn, or else its message's name or role, if it has one."""
    for each in (passage, *index.outline.above(passage)):
        if index.outline.traits[each] & Trait.LABELLED.value:
            text = vocabulary.tokenizer.decode(corpus.tokens[slice(*index.span(each))])
            if label := label_of(text.lstrip().partition("\n")[0]):
                return label.name
    return corpus.speaker_at(index.span(passage)[0])


def is_near_best(match: Match, best: Match) -> bool:
    return match.score >= best.score * (NEAR_BEST_MESSAGE if match.is_message else NEAR_BEST_SENTENCE)


def _within(span: Span, held: list[Span]) -> bool:
    return any(start <= span[0] and span[1] <= stop for start, stop in held)
