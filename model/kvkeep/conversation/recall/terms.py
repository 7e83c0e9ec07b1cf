"""Splits text into the terms that are indexed and searched for."""

import re
import unicodedata

# Thai, Lao, Tibetan, Myanmar, Khmer, kana and Han are written without spaces.
# Hangul has spaces, but is listed too because it attaches particles to its words.
UNSPACED = "\u0e00-\u109f\u1780-\u17ff\u3040-\u30fa\u30fc-\u30ff\u3400-\u9fff\uac00-\ud7af\U00020000-\U0003134f"
# `\w` leaves out the vowel marks of Hebrew, Arabic and the Indic scripts, and would break their words there.
MARKS = "".join(chr(code) for code in range(0x300, 0xE00) if unicodedata.category(chr(code)).startswith("M"))
WORD = re.compile(f"([{UNSPACED}]+)|((?:[^\\W_{UNSPACED}]|[{MARKS}])+)")
LONGEST = 40
QUESTION_MARKS = ("?", "\uff1f", "\u061f")
CLAUSE_END = re.compile(r"[.!?,;:]\s|[\n\u3002\uff01\uff0c\uff1f\u061f]")

# Stop words. A short log has too few passages for inverse document frequency to discount them.
FUNCTION_WORDS = frozenset(
    """a about again all also am an and any are as at be been being but by can could d did do does for from had has have
    he hello her here hers hi him his how i if in into is it its just ll m many me much my no not now of ok okay on or
    our please re remember remind s said say shall she should so some t tell than thank thanks that the their them then
    there these they this those to told us ve was we were what when where which who whom whose why will with would yes
    you your""".split()  # noqa: SIM905
)


def terms(text: str) -> list[str]:
    """Return the text's words in lower case, without stop words. Scripts without spaces give character bigrams."""
    found = []
    for run, word in WORD.findall(unicodedata.normalize("NFKC", text).casefold()):
        if run:
            found += [run[at : at + 2] for at in range(max(1, len(run) - 1))]
        elif word not in FUNCTION_WORDS:
            found.append(word[:LONGEST])
    return found


def asks(text: str) -> bool:
    return text.rstrip().endswith(QUESTION_MARKS)


def last_question(text: str) -> str:
    """Return the last clause before the final question mark that has any terms, or an empty string."""
    clauses = CLAUSE_END.split(text[: max(0, *map(text.rfind, QUESTION_MARKS))])
    return next(filter(terms, reversed(clauses)), "")
