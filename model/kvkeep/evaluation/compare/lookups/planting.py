"""Plants tasks in a stretch of the user's text, and chooses the passages of it that are to be quoted."""

import re
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from random import Random

from kvkeep.evaluation.compare.lookups.tasks import GENERATORS, LONG_QUESTIONS, Lookup, quotation
from kvkeep.text.tokenizer import Tokenizer

INSTRUCTION = "Read this text carefully. I will ask you about it afterwards.\n\n"
PLANTED_SHARE = 3 / 4  # the rest of the text has no tasks, so a cache of a quarter of it has evicted them all
QUOTED_TOKENS, OPENING_TOKENS, LONGEST_OPENING = 200, 12, 48
LONGEST_WORD = 20  # characters
REACH = 320  # the characters that a cut may move by, to fall between two sentences
# Where to cut the text, in order of preference: after a sentence, at a line's end, or between two words.
BREAKS = [
    re.compile(pattern)
    for pattern in (
        r"(?<=[a-z]{3}[.!?])\s|(?<=[a-z][.!?][\"\u201d])\s|(?<=[\u3002\uff01\uff1f])",
        r"(?<=\S)\n",
        r"(?<=\S)\s",
    )
]


@dataclass(frozen=True)
class Tasks:
    """The tasks for one text, before they are planted."""

    pieces: list[str | None]  # in the order in which they will stand. None marks the place of a quotation.
    lookups: list[tuple[str, Lookup]]  # each with its kind
    added_tokens: int  # to the user's text

    @classmethod
    def generate(cls, tokenizer: Tokenizer, kinds: Sequence[str], seed: str) -> "Tasks":
        tasks = {kind: GENERATORS[kind](seed) for kind in kinds if kind in GENERATORS}
        threads: list[Sequence[str | None]] = [thread for task in tasks.values() for thread in task.threads]
        threads += [[None] * LONG_QUESTIONS] * ("quotation" in kinds)
        # Each thread is spread over the whole depth: its piece number `at` lies somewhere in that part of the text.
        rng = Random(f"{seed}/depths")
        placed = [((at + rng.random()) / len(each), piece) for each in threads for at, piece in enumerate(each)]
        pieces = [piece for _, piece in sorted(placed, key=lambda pair: pair[0])]
        added = len(tokenizer.encode(INSTRUCTION + "".join(_set_off(piece, " ") for piece in pieces if piece)))
        return cls(pieces, [(kind, each) for kind, task in tasks.items() for each in task.lookups], added)

    @property
    def tokens(self) -> int:
        """The tokens that the tasks take in a text, with the passages to quote."""
        return self.added_tokens + self.pieces.count(None) * (2 * OPENING_TOKENS + QUOTED_TOKENS)

    @property
    def shortest_text(self) -> int:
        """The tokens of the shortest text that can hold the tasks."""
        return int(self.tokens / PLANTED_SHARE) + 1


class PlantedText:
    """A text of `length` tokens, made of the user's text with tasks planted at even intervals.

    `lookups` are the questions about it, each with its kind.
    """

    def __init__(self, tokenizer: Tokenizer, tasks: Tasks, text: str, length: int) -> None:
        self._tokenizer, self._tasks, self._text, self._length = tokenizer, tasks, text, length
        self._token_starts = [start for start, _ in tokenizer.inner.encode(text, add_special_tokens=False).offsets]
        self.lookups = list(tasks.lookups)
        # Each piece as it is inserted, with the span of the user's text that goes before it.
        self._parts: list[tuple[int, int, str]] = []
        done, quoted, step = 0, 0, self._spacing(length)
        for rank, piece in enumerate(tasks.pieces, 1):
            wanted, latest = (self._character(int(each * step) + quoted) for each in (rank, len(tasks.pieces)))
            cut = self._cut_near(wanted, done, latest)
            end = cut if piece else self._add_quotation(cut)
            self._parts.append((done, cut, _set_off(piece, text[cut : cut + 1]) if piece else text[cut:end]))
            done, quoted = end, quoted + self._token(end) - self._token(cut)
        self._rest = text[done:]

    def text(self, length: int | None = None) -> str:
        """Return the text. A smaller `length` gives the same tasks, with less of the user's text between them."""
        length = length or self._length
        share, parts = self._spacing(length) / self._spacing(self._length), [INSTRUCTION]
        # The characters of the user's text that are still to be placed: before the next piece, and before the last.
        due, left = 0.0, share * sum(end - start for start, end, _ in self._parts)
        for start, end, piece in self._parts:
            due += share * (end - start)
            cut = end if share == 1 else self._cut_near(start + int(due), start, min(end, start + int(left)))
            parts += [self._text[start:cut], piece]
            due, left = due - (cut - start), left - (cut - start)
        return self._tokenizer.decode(self._tokenizer.encode("".join([*parts, self._rest]))[:length])

    def _spacing(self, length: int) -> float:
        """Return the tokens of the user's text that lie between two pieces."""
        return (PLANTED_SHARE * length - self._tasks.tokens) / len(self._tasks.pieces)

    def _add_quotation(self, start: int) -> int:
        """Add the question for the passage that begins at this character, and return where that passage ends.

        The opening words that the question gives are lengthened until the text has them only once.
        """
        text = self._text
        for tokens in range(OPENING_TOKENS, LONGEST_OPENING + 1, 4):
            opening_end = self._word_end(self._token(start) + tokens)
            if text.count(opening := text[start:opening_end].strip()) == 1:
                break
        begun_end = self._word_end(self._token(opening_end) + OPENING_TOKENS)
        end = self._character(self._token(begun_end) + QUOTED_TOKENS)
        if opening and text[begun_end:end].strip():
            self.lookups.append(("quotation", quotation(opening, text[start:begun_end].strip(), text[begun_end:end])))
        return end

    def _word_end(self, token: int) -> int:
        """Return the character at which this token begins, or the end of the word that it is in."""
        at = self._character(token)
        return space.start() if (space := BREAKS[-1].search(self._text, at, at + LONGEST_WORD)) else at

    def _cut_near(self, wanted: int, earliest: int, latest: int) -> int:
        """Return the character at which to cut the text: at or shortly before `wanted` if there is a break there."""
        wanted = max(earliest, min(wanted, latest))
        nearby = max(earliest, wanted - REACH), min(latest, wanted + REACH) + 1
        for pattern in BREAKS:
            if cuts := [each.start() for each in pattern.finditer(self._text, *nearby)]:
                return min(cuts, key=lambda cut: (cut > wanted, abs(cut - wanted)))
        return wanted

    def _character(self, token: int) -> int:
        return self._token_starts[token] if token < len(self._token_starts) else len(self._text)

    def _token(self, character: int) -> int:
        return bisect_left(self._token_starts, character)


def _set_off(piece: str, following: str) -> str:
    """Return a piece with the white space that parts it from the user's text, whose next character is `following`."""
    if "\n" in piece:
        return f"\n\n{piece}\n" if following == "\n" else f"\n\n{piece}\n\n"
    return ("\n" if following == "\n" else " ") + piece + ("" if following.isspace() else " ")
