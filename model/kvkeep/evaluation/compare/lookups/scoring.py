"""Scores a reply from 0 to 1, and says how long a reply each kind of question needs."""

import re
from bisect import bisect_right
from collections.abc import Sequence
from difflib import SequenceMatcher
from itertools import accumulate, takewhile
from typing import NamedTuple

from kvkeep.evaluation.compare.asker import Question
from kvkeep.evaluation.compare.lookups.tasks import Lookup
from kvkeep.text.tokenizer import Tokenizer

# The tokens that a reply may have beside its right answer: for a sentence around it, and for each item of a list.
SENTENCE_TOKENS, ITEM_TOKENS = 32, 6


class Mark(NamedTuple):
    score: float
    tokens_quoted: int | None = None  # of a quotation: the tokens before the first slip


def question_for(tokenizer: Tokenizer, kind: str, lookup: Lookup) -> Question:
    """Return the question to ask, with room for a right reply. A quotation stops at its first slip."""
    needed = len(tokenizer.encode("\n".join(lookup.expected)))
    if kind == "quotation":
        # The question does not say where the passage ends, so the model may not end it. Its line breaks may differ.
        wanted, most = _unspaced(lookup.expected[0]), needed + needed // 4
        return Question(
            lookup.question, lookup.begun, most, may_end=False, is_settled=lambda reply: _is_settled(reply, wanted)
        )
    spare = ITEM_TOKENS * (len(lookup.expected) + 1) if lookup.begun else SENTENCE_TOKENS
    return Question(lookup.question, lookup.begun, needed + spare, stop=["```"] if kind == "code" else [])


def mark(tokenizer: Tokenizer, kind: str, lookup: Lookup, reply: str) -> Mark:
    if kind == "quotation":
        pieces = tokenizer.pieces(tokenizer.encode(lookup.expected[0]))
        quoted = _pieces_before_slip(reply, pieces)
        return Mark(quoted / len(pieces), quoted)
    if kind == "code":
        return Mark(_lines_copied(reply, lookup.expected) / len(lookup.expected))
    return Mark(_values_named(reply, lookup) / len(lookup.expected))


def _values_named(reply: str, lookup: Lookup) -> int:
    """Count the expected values that stand in the reply as whole words, in any case.

    With rivals, only the first so many words that it names count, or listing every word would be a right answer.
    """
    words = re.findall(r"\w+", re.sub(r"(?<=\d),(?=\d{3}\b)", "", reply).casefold())
    expected = {each.casefold() for each in lookup.expected}
    if lookup.rivals:
        words = [word for word in dict.fromkeys(words) if word in expected or word in lookup.rivals][: len(expected)]
    return len(expected.intersection(words))


def _lines_copied(reply: str, lines: Sequence[str]) -> int:
    """Count the lines that the reply has exactly, with their indentation, and in their order."""
    written = [line.rstrip() for line in reply.splitlines()]
    return sum(block.size for block in SequenceMatcher(None, lines, written, autojunk=False).get_matching_blocks())


def _pieces_before_slip(reply: str, pieces: Sequence[str]) -> int:
    """Count the leading pieces of a quotation that the reply has. White space does not matter."""
    pairs = zip(_unspaced(reply), _unspaced("".join(pieces)), strict=False)
    right = len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))
    return bisect_right(list(accumulate(len(_unspaced(piece)) for piece in pieces)), right) if right else 0


def _is_settled(reply: str, wanted: str) -> bool:
    written = _unspaced(reply)
    return len(written) >= len(wanted) or not wanted.startswith(written)


def _unspaced(text: str) -> str:
    return "".join(text.split())
