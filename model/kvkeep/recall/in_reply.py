"""Recall in mid-reply: decides, after each token, whether the reply needs evicted text in order to go on."""

import re
from array import array
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from kvkeep.recall.copy_tracker import CopyTracker, reading_ahead
from kvkeep.recall.index import Index
from kvkeep.recall.keys import stem_key
from kvkeep.recall.names import names_in, passages_naming
from kvkeep.recall.terms import terms
from kvkeep.spans import Span, common, merged, total, without
from kvkeep.text.vocabulary import Vocabulary

# The text before and after what is recalled. The reply's last tokens are then read again, so that the model goes on
# from them. With these words a small model makes half as many slips as with blank lines alone. Each part follows an end
# token, so a model that imitates the frame, or copies past the text's end, ends its reply and shows none of this.
FOR_A_COPY = ("\nThe text:\n", "\nThe same text again, word for word:\n")
FOR_A_NAME = ("\nContext:", "\n")
COPY_TAIL, NAME_TAIL = 32, 48  # the most tokens of the reply that are read again
LEAD = 12  # the next passage is read when the copy is this many tokens from the end of what the cache holds
LAST_WORD = re.compile(r"\w*$")


@dataclass(frozen=True)
class Sources:
    """What a reply may recall."""

    tokens: "array[int]"  # the stream before the reply
    barred: Sequence[Span]
    end_tokens: Collection[int]  # the model's
    recalled: Sequence[Span] = ()  # for the prompt
    question: str = ""
    index: Index | None = None  # if the turn has searched


class ReplyRecaller:
    """Recalls for one reply: the next part of a text that it is copying, or what the text says of a name in it."""

    def __init__(self, vocabulary: Vocabulary, sources: Sources, most_recalled: int, window: int) -> None:
        """One recall has at most `most_recalled` tokens of evicted text. With its frame it must fit in `window`."""
        self._vocabulary, self._sources = vocabulary, sources
        self._most_recalled, self._window = most_recalled, window
        self._tracker, self._recalled = CopyTracker(vocabulary, sources.tokens), list(sources.recalled)
        self._word, self._asked = "", set(terms(sources.question)[-32:])
        self._names = set(self._asked)  # those that have been looked up
        self._due = 0  # the source position before which no more of the copy is needed

    def after(self, stream: "array[int]", held: Callable[[], list[Span]]) -> tuple[list[Span], list[int]] | None:
        """Return the spans and tokens to read before the stream's last token, which the reply has just written.

        `held` gives the spans whose text the cache holds.
        """
        self._tracker.add(stream, self._recalled)
        word, piece = self._word, self._vocabulary[stream[-1]]
        self._word = "".join(LAST_WORD.findall(word + piece)[:1])[-64:]
        ended_word = "" if piece[:1].isalnum() or piece[:1] == "_" else word
        found = self._for_the_copy(stream, held) if self._tracker.is_copying else None
        found = found or self._for_a_name(ended_word, stream, held)
        self._recalled = [*self._recalled[-7:], *found[0]] if found else self._recalled
        return found

    def _for_the_copy(
        self, stream: "array[int]", held: Callable[[], list[Span]]
    ) -> tuple[list[Span], list[int]] | None:
        source, matched, sources = self._tracker.source, self._tracker.matched, self._sources
        if self._due - LEAD < source < self._due:
            return None
        opening, closing = self._frame(FOR_A_COPY)
        tail = min(COPY_TAIL, self._most_recalled // 6)
        size = min(self._most_recalled, self._window - len(opening) - len(closing) - tail - 1)
        lead = min(LEAD, size // 4)
        held_until = next((stop for start, stop in held() if start <= matched <= stop), matched)
        self._due = min(held_until - lead, source + LEAD - 1)
        if held_until - source > lead or self._tracker.may_stop_at(held_until):
            return None
        around = without([(max(0, matched - 1 - tail), matched - 1 - tail + size)], sources.barred)
        limits = next((span for span in around if span[0] < matched < min(span[1], len(sources.tokens))), None)
        start, stop = reading_ahead(self._vocabulary, sources.tokens, matched, limits) if limits else (0, 0)
        if stop <= held_until:
            return None
        return [(start, stop)], [*opening, *sources.tokens[start:stop], *closing, *stream[-1 - tail : -1]]

    def _for_a_name(
        self, word: str, stream: "array[int]", held: Callable[[], list[Span]]
    ) -> tuple[list[Span], list[int]] | None:
        """Recall the passages that have both this word, if it is a name, and a word of the question."""
        index, tokens, tokenizer = self._sources.index, self._sources.tokens, self._vocabulary.tokenizer
        names = set(names_in(word, tokenizer)) - self._names if index and self._asked else ()
        if not index or not names:
            return None
        self._names.update(names)
        if not (named := [passage for name in names for passage in passages_naming(index, name)]):
            return None
        asked = index.hits(list(map(stem_key, self._asked)))
        wanted = [index.span(passage) for passage in named if any(passage in hits for hits in asked)]
        (opening, closing), separator = self._frame(FOR_A_NAME), tokenizer.encode("\n")
        tail = stream[max(len(tokens), len(stream) - 1 - min(NAME_TAIL, self._window // 4)) : -1]
        room = min(self._most_recalled, self._window - len(opening) - len(closing) - len(tail) - 1)
        spans: list[Span] = []
        for span in wanted:
            is_lost = without([span], held()) and not common([span], self._sources.barred)
            if is_lost and total([*spans, span]) + len(spans) * len(separator) <= room:
                spans.append(span)
        if not (spans := merged(spans)):
            return None
        text = [token for start, stop in spans for token in (*separator, *tokens[start:stop])]
        return spans, [*opening, *text, *closing, *tail]

    def _frame(self, parts: Sequence[str]) -> list[list[int]]:
        """Return the tokens of a frame's parts, each after the end token that closes this chat's messages."""
        ends = self._sources.end_tokens
        closer = [token for token in self._sources.tokens[-256:] if token in ends][-1:] or sorted(ends)[:1]
        return [[*closer, *self._vocabulary.tokenizer.encode(part)] for part in parts]
