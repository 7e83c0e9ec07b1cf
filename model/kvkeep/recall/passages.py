"""Cuts a stream into the passages that are indexed and recalled. `layout.py` decides where each one ends.

A passage depends only on the text near its start, and on its message. So an index can be continued from any passage,
and its passages stay right when text far from them changes.
"""

import hashlib
import itertools
import re
from bisect import bisect_right
from collections.abc import Iterator
from typing import NamedTuple

from kvkeep.chat.messages import Message
from kvkeep.recall.corpus import Corpus
from kvkeep.recall.layout import LONGEST_MESSAGE, TURN, Cut, Form, cut_passage
from kvkeep.recall.lines import label_of
from kvkeep.text.stream import PARTIAL
from kvkeep.text.vocabulary import Vocabulary

BEHIND, AHEAD = 1000, 1400  # the characters around its start that decide a passage, from no more tokens than that
MARGIN = 16  # tokens. A character that is cut in two decodes wrongly, so this many more are decoded on each side.
LOOK_BEHIND, LOOK_AHEAD = BEHIND + MARGIN, AHEAD + MARGIN
PIECE_TOKENS = 1 << 14  # a long text is decoded this many at a time
SPECIAL = "\0"  # placeholder for a special token; no passage contains one
ROLE = rf"(?:system|user|assistant|model)(?=[\n{SPECIAL}])"
# Text that is skipped between passages: whitespace, and a chat template's special tokens and role names.
GAP = re.compile(rf"(?:{SPECIAL}{ROLE}|[\s{SPECIAL}]|(?<!\n)(?:\\r)?\\n)*")
# A tool often returns a whole text as one JSON string. In so long a line, `\n` stands for a line break.
LONG_LINE = re.compile(r"^[^\n]{400,}", re.MULTILINE)


class Passage(NamedTuple):
    start: int
    stop: int
    text: str
    digest: int  # of its tokens' text, which is what is embedded
    message: Message | None  # that it is from
    opens_message: bool
    cut: Cut


def cut(vocabulary: Vocabulary, corpus: Corpus, start: int) -> Iterator[Passage]:
    """Yield the passages from position `start` on. It must be 0, or where a passage ends."""
    length, places = len(corpus.tokens), corpus.places
    yield from _cut_part(vocabulary, corpus, start, range(min(length, places[0].start) if places else length))
    for index in range(max(0, corpus.index_at(start)), len(places)):
        content, message = places[index].content, corpus.messages[index]
        part = range(content.start, min(length, content.stop))
        yield from _cut_part(vocabulary, corpus, start, part, message, may_be_whole=content.stop <= length)
    if places:
        yield from _cut_part(vocabulary, corpus, start, range(places[-1].end, length))


def reach(corpus: Corpus, end: int) -> int:
    """Return the position up to which text can affect a passage that ends at `end`. It may lie past the corpus."""
    later = corpus.index_at(end - 1) + 1
    return min(end + LOOK_AHEAD, corpus.places[later].content_start + 1 if later < len(corpus.places) else 1 << 32)


def settled_before(vocabulary: Vocabulary, corpus: Corpus, position: int) -> int:
    """Return a position such that passages ending by then are unaffected by any change from `position` on."""
    message = corpus.index_at(position - 1)  # no passage depends on a later message
    earliest = max(0, position - LOOK_AHEAD, corpus.places[message].start if message >= 0 else 0)
    characters = 0
    while position > earliest and characters < LOOK_AHEAD:
        position -= 1
        token = corpus.tokens[position]
        characters += 0 if token in vocabulary.special else len(vocabulary[token].strip().replace(PARTIAL, ""))
    return position


def _cut_part(
    vocabulary: Vocabulary,
    corpus: Corpus,
    start: int,
    part: range,
    message: Message | None = None,
    may_be_whole: bool = False,
) -> Iterator[Passage]:
    """Yield the passages from `start` on in one part of the stream: a message's content, or text outside messages."""
    start = max(start, part.start)
    may_be_whole &= start == part.start and len(part) < AHEAD
    while start < part.stop:
        origin, stop = max(part.start, start - LOOK_BEHIND), min(part.stop, start + PIECE_TOKENS)
        piece = Piece(vocabulary, corpus, origin, stop)
        whole = _whole_message(piece.text, message) if message and may_be_whole else None
        done, sure = start - origin, stop - origin - (0 if stop == part.stop else LOOK_AHEAD)
        while (begin := piece.after_gap(done)) < len(piece.text):
            if (first := piece.token_at(begin, done)) >= sure:
                sure = first
                break
            before, after = piece.around(first, begin)
            own = whole._replace(length=whole.length - begin) if whole else cut_passage(before, after)
            done = bisect_right(piece.offsets, begin + max(1, own.length) - 1)
            text, exact = after[: piece.offsets[done] - begin], piece.text[piece.offsets[first] : piece.offsets[done]]
            digest = int.from_bytes(hashlib.blake2b(exact.strip().encode(), digest_size=8).digest())
            yield Passage(origin + first, origin + done, text, digest, message, not before.strip(), own)
        start = origin + max(done, sure)


def _whole_message(text: str, message: Message) -> Cut | None:
    """Return the message as one passage, if it is short enough."""
    spoken = text.rstrip().rstrip(SPECIAL).rstrip()
    if len(spoken) > LONGEST_MESSAGE or SPECIAL in spoken:
        return None
    label = label_of(spoken.lstrip().partition("\n")[0]) if message.role in ("user", "assistant") else None
    is_named = label and label.said and not label.name[0].islower()
    return Cut(len(spoken), Form.MESSAGE, TURN, label.name if label and is_named else "")


class Piece:
    """The text of a stretch of tokens, with the offset at which each token begins in it."""

    def __init__(self, vocabulary: Vocabulary, corpus: Corpus, start: int, stop: int) -> None:
        tokens = corpus.tokens[start:stop]
        texts = vocabulary.pieces(tokens)
        if not vocabulary.special.isdisjoint(tokens):
            texts = [SPECIAL if id in vocabulary.special else text for id, text in zip(tokens, texts, strict=True)]
        self.text, self.offsets = "".join(texts), [0, *itertools.accumulate(map(len, texts))]

    def after_gap(self, token: int) -> int:
        """Return the offset of the first character, from this token on, that belongs to a passage."""
        at = self.offsets[token]
        gap = GAP.match(self.text, at - (self.text[at - 1 : at] == "\\"))  # a token may end within an escape
        return max(at, gap.end()) if gap else at

    def token_at(self, offset: int, earliest: int) -> int:
        """Return the first token of the character at `offset`."""
        token = bisect_right(self.offsets, offset) - 1
        # When a character spans several tokens, all but the last have no text.
        while token > earliest and self.offsets[token - 1] == self.offsets[token]:
            token -= 1
        return token

    def around(self, token: int, offset: int) -> tuple[str, str]:
        """Return the text that decides the passage at `offset`: what is before it, and what is from it on."""
        start = max(offset - BEHIND, self.offsets[max(0, token - BEHIND)])
        stop = min(offset + AHEAD, self.offsets[min(token + AHEAD, len(self.offsets) - 1)])
        text = self.text[start : max(stop, offset + 1)]
        if "\\n" in text:
            text = LONG_LINE.sub(lambda line: line[0].replace("\\r\\n", "   \n").replace("\\n", " \n"), text)
        before, after = text[: offset - start], text[offset - start :]
        if (special := before.rfind(SPECIAL)) >= 0:
            before = re.sub(f"^{ROLE}", "", before[special + 1 :])
        return before, after.partition(SPECIAL)[0]
