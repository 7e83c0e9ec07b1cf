"""Cuts a stream into the passages that are indexed and recalled: short messages, sentences and blocks of code."""

import itertools
import re
from bisect import bisect_right
from collections.abc import Iterator
from typing import NamedTuple

from kvkeep.chat.messages import Message
from kvkeep.recall.corpus import Corpus
from kvkeep.text.stream import PARTIAL
from kvkeep.text.vocabulary import Vocabulary

LONGEST, LONGEST_MESSAGE, LONGEST_CODE = 240, 440, 1000  # characters
DECIDING_CHARACTERS = 500  # where a passage ends depends on no more than so many after its end
LOOK_AHEAD = 1400  # tokens. No whole message has so many, and a piece's last so many are cut with the next piece.
PIECE_TOKENS = 1 << 15  # a long text is decoded this many at a time
SPECIAL = "\0"  # placeholder for a special token; no passage contains one
# Text that is skipped between passages: whitespace, and a chat template's special tokens and role names.
GAP = re.compile(rf"(?:{SPECIAL}(?:system|user|assistant|model)(?=[\n{SPECIAL}])|[\s{SPECIAL}])*")
# A line that opens a block, the indented or blank lines under it, and a bracket that closes it.
OPENS_BLOCK = rf"[^\s{SPECIAL}][^\n{SPECIAL}]{{0,200}}[:{{]\r?\n[ \t]+[^\s{SPECIAL}]"
BLOCK = re.compile(rf"{OPENS_BLOCK}[^\n{SPECIAL}]*(?:(?:\r?\n)+[ \t][^\n{SPECIAL}]*)*(?:\n[}})\]];?)?")
END = re.compile(
    rf"(?={SPECIAL}|\n\s*\n|\n{OPENS_BLOCK})"
    # A full stop after an initial or a short title (J., Dr., Mrs.) probably does not end a sentence.
    r"|(?:(?<!\b[A-Z])(?<!\b[A-Z][a-z])(?<!\bMrs)\.|[!?\u061f\u0964])[\"'\u201d\u2019)\]]*(?=\s)"
    r"|[\u3002\uff01\uff1f]"
)
# Where to split a sentence that is too long, in order of preference: punctuation, a line break, any space.
PAUSES = [re.compile(pause, re.DOTALL) for pause in (r".*[;:,\uff0c](?=\s)", r".*\S(?=\n)", r".*\S(?=\s)")]


class Passage(NamedTuple):
    start: int
    stop: int
    text: str
    message: Message | None  # that it is from
    is_whole: bool  # it is all of that message


def cut(vocabulary: Vocabulary, corpus: Corpus, start: int) -> Iterator[Passage]:
    """Yield the passages from position `start` on. It must be 0, or where a passage or a message's content begins."""
    length, places = len(corpus.tokens), corpus.places
    yield from _cut_part(vocabulary, corpus, start, min(length, places[0].start) if places else length)
    for index in range(max(0, corpus.index_at(start)), len(places)):
        begin, end = max(start, places[index].content_start), min(length, places[index].end)
        may_be_whole = (begin, end) == (places[index].content_start, places[index].end)
        yield from _cut_part(vocabulary, corpus, begin, end, corpus.messages[index], may_be_whole)
    if places:
        yield from _cut_part(vocabulary, corpus, max(start, places[-1].end), length)


def settled_before(vocabulary: Vocabulary, corpus: Corpus, position: int) -> int:
    """Return a position such that passages ending before it are unaffected by any change from `position` on."""
    characters, earliest = 0, max(0, position - 4 * DECIDING_CHARACTERS)
    while position > earliest and characters < DECIDING_CHARACTERS:
        position -= 1
        token = corpus.tokens[position]
        characters += 1 if token in vocabulary.special else len(vocabulary[token].strip().replace(PARTIAL, ""))
    return position


def _cut_part(
    vocabulary: Vocabulary,
    corpus: Corpus,
    start: int,
    stop: int,
    message: Message | None = None,
    may_be_whole: bool = False,
) -> Iterator[Passage]:
    while start < stop:
        tokens = corpus.tokens[start : min(stop, start + PIECE_TOKENS)]
        pieces = vocabulary.pieces(tokens)
        if not vocabulary.special.isdisjoint(tokens):
            pieces = [SPECIAL if id in vocabulary.special else piece for id, piece in zip(tokens, pieces, strict=True)]
        text, offsets = "".join(pieces), [0, *itertools.accumulate(map(len, pieces))]
        spoken = text.rstrip().rstrip(SPECIAL).rstrip()
        is_whole = (
            may_be_whole and len(spoken) <= LONGEST_MESSAGE and len(tokens) < LOOK_AHEAD and SPECIAL not in spoken
        )
        done, sure = 0, len(tokens) if start + len(tokens) == stop else len(tokens) - LOOK_AHEAD
        while done < sure and (begin := _after_gap(text, offsets[done])) < len(text):
            first = bisect_right(offsets, begin) - 1
            # When a character spans several tokens, all but the last have empty pieces. Include those tokens too.
            while first > done and not pieces[first - 1]:
                first -= 1
            done = bisect_right(offsets, (len(spoken) if is_whole else _end(text, begin)) - 1)
            yield Passage(start + first, start + done, text[offsets[first] : offsets[done]], message, is_whole)
        start += max(done, sure)


def _after_gap(text: str, at: int) -> int:
    gap = GAP.match(text, at)
    return gap.end() if gap else at


def _end(text: str, begin: int) -> int:
    """Return the character offset at which the passage that starts at `begin` ends."""
    if block := BLOCK.match(text, begin, begin + LONGEST_CODE):
        is_cut_short = block.end() == begin + LONGEST_CODE
        return begin + len((block[0].rpartition("\n")[0] if is_cut_short else block[0]).rstrip())
    limit = begin + LONGEST
    if end := END.search(text, begin + 1, limit):
        return end.end()
    if limit > len(text):
        return len(text)
    pauses = (pause.match(text, begin + LONGEST // 3, limit) for pause in PAUSES)
    return next((pause.end() for pause in pauses if pause), limit)
