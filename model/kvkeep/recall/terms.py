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

CAMEL_HUMP = re.compile(r"(?<=[a-z])(?=[A-Z][a-z])")
HAN = re.compile("[\u3400-\u9fff\U00020000-\U0003134f]")

# Stop words, and those of small talk. A short log has too few passages for their frequency to discount them.
FUNCTION_WORDS = frozenset(
    """a about again all also am an and any are as at be been being but by bye can could d describe did didn do
    does doesn don explain for from goodbye had haha has have he hello her here hers hey hi him his hmm how i if
    in into is isn it its just ll lol m many me much my no nope not now of oh ok okay on or our please re really
    remember remind s said say shall she should so some t tell than thank thanks that the their them then there
    these they this those to told too up us ve very was we were what when where which who whom whose why will
    with would wow yeah yep yes you your
    """.split()  # noqa: SIM905
)
# These count like any word, but a message that has no others is small talk.
PLEASANTRIES = frozenset(
    """afternoon agree alright amazing anything appreciate awesome care catch chat cheers continue cool day
    doing done else evening everything exactly fair feeling fine fun funny get glad go going good got great
    guess happy hear help helpful helps hope idea interesting know later let like lot love lovely makes maybe
    mind more morning never new nice night nothing perfect point problem quick right see sense soon sorry sound
    sounds sure take talk things think today tomorrow true understood wait way weekend welcome well wonderful
    work works worries
    """.split()  # noqa: SIM905
)
FUNCTION_CHARACTERS = frozenset("的了是我你他她它们吗呢吧啊什么在有和就都也很这那个好谢")


def terms(text: str) -> list[str]:
    """Return the text's words in lower case, without stop words.

    A script without spaces gives each pair of characters. Han gives single characters too, since many are words.
    """
    found, normal = [], unicodedata.normalize("NFKC", text)
    if CAMEL_HUMP.search(normal):  # a name in code counts whole and in its parts
        normal += " " + " ".join(CAMEL_HUMP.sub(" ", word) for word in normal.split() if CAMEL_HUMP.search(word))
    for run, word in WORD.findall(normal.casefold()):
        if run:
            pairs = (run[at : at + 2] for at in range(max(1, len(run) - 1)))
            found += [each for each in (*pairs, *HAN.findall(run)) if FUNCTION_CHARACTERS.isdisjoint(each)]
        elif word not in FUNCTION_WORDS:
            found.append(word[:LONGEST])
    return found


def asks(text: str) -> bool:
    return text.rstrip().endswith(QUESTION_MARKS)


def last_question(text: str) -> str:
    """Return the last clause before the final question mark that has any terms, or an empty string."""
    clauses = CLAUSE_END.split(text[: max(0, *map(text.rfind, QUESTION_MARKS))])
    return next(filter(terms, reversed(clauses)), "")
