"""Tells what a line of text is: a speaker's turn, a heading, a table's header, a list's item, data or prose."""

import re
from typing import NamedTuple

from kvkeep.recall.terms import FUNCTION_WORDS

LOG_LEVELS = "TRACE|DEBUG|INFO|NOTICE|WARN|WARNING|ERROR|CRITICAL|FATAL"
# What stands before a colon in logs, documents and code, and is nobody's name.
NOT_A_NAME = re.compile(
    rf"\b(?:{LOG_LEVELS}|note|tip|hint|example|output|result|status|todo|else|try)\b|Error|Exception", re.IGNORECASE
)
TIME = r"\[[^\]]{1,40}\]|\([^)]{1,40}\)|[A-Z]?\d[\w/.,: -]{1,32}?[\dmM](?: -| \||:)?"
NAME = r"(?:Speaker|Person|Participant|User) \d{1,2}|[^\W\d_][\w.'-]{0,20}(?: [A-Z][\w.'-]{0,20}){0,2}"
# Such as `Ada:`, `**Ada:**`, `[10:32] Ada:`, `Ada (10:32):` or `10:32 <ada>`.
LABEL = re.compile(
    rf"(?:(?P<time>{TIME}) )?(?:(?<= )<(?P<nick>[\w-]{{1,20}})>(?= )"
    rf"|\*{{0,2}}(?P<name>{NAME})(?: [\[(][^\])]{{1,40}}[\])])?\*{{0,2}}(?::\*{{0,2}}(?!\S)|\uff1a))"
)
FIELD = re.compile(r"\*{0,2}([^\W\d][\w'/()-]*(?: [\w'/()-]+){0,2})\*{0,2}:\*{0,2}[ \t]+(\S.*)")
ITEM = re.compile(r"(?:[-*+\u2022]|\(?\d{1,3}[.)]|\(?[a-z]\)|[A-Z][a-z]+ #?\d+:)[ \t]+(?=\S)")
HEADING = re.compile(r"(#{1,6})[ \t]+\S")
RULE = re.compile(r"[-=|+: ]*(?:--|==|:-|-:|\| ?-)[-=|+: ]*$")  # under a heading, or under a table's header
LOG_ENTRY = re.compile(
    r"[\[(]?(?:\d{4}[-/]\d\d[-/]\d\d|\d\d?[/.]\w{1,3}[/.]\d{2,4}|\d\d?:\d\d|[A-Z][a-z]{2} +\d\d? \d\d:\d\d"
    rf"|\d+(?:\.\d+){{3}}|(?:{LOG_LEVELS})\b|\S+:\d+:)|\[[^\]]{{1,40}}\] "
)
# Cells between tabs, bars, wide gaps or commas without a space; JSON; a line that opens code; or several `key=value`.
CELLS = re.compile(
    r"\t| \| |^\||\w  +\S.*\w  +\S|\S    +\S|^[^\s,]+,(?!\d{3}\b)\w|(?:[,;|](?!\d{3}\b)[\w,;|].*){2}|\",\""
    r"|\": ?[\"\[{\dtfn]|^[{}]|(?:\{|\w\(.*\):)$|\w=\S+ \w+=\S"
)
SHORT_CELLS = re.compile(r"(?:\S+ )?\S+, (?:\S+ )?\S+, ")
SYMBOLS = re.compile(r"[0-9=_{}<>\[\]()/\\@#$%^&*+|~`]")
SEPARATORS = [re.compile(each) for each in (r"\t", r" *\| *", "; ?", ", ?", "  +")]
QUOTED = re.compile(r'"[^"]*"')
COLUMN_NAME = re.compile(r"\"?(?:[^\W\d][\w.%/()#$-]*(?: [\w.%/()#$-]+){0,3}|(?:19|20)\d\d|#)?\"?")
ENDS_SENTENCE = re.compile(r"[.!?\u061f\u0964\u3002\uff01\uff1f][\"'\u201d\u2019)\]]*$")
HAS_SENTENCE_END = re.compile(r"[.!?][\"'\u201d\u2019)\]]*(?!\S)|[\u3002\uff01\uff1f]")
HAS_PAUSE = re.compile(r"[,;:](?!\S)")
NARROWEST_WRAP = 30  # bytes. A shorter line was probably not broken for lack of room.
MOST_SYMBOLS = 0.25  # of the characters in a line of prose
LONGEST_TITLE = 60


class Label(NamedTuple):
    """The name with which a line begins."""

    name: str
    mark: str  # the name and the punctuation after it, as the speaker's other lines have them too
    said: str  # the rest of the line


def label_of(line: str) -> Label | None:
    """Return the label with which the line begins, if it could be a speaker's."""
    if not (match := LABEL.match(line)) or NOT_A_NAME.search(match[0]):
        return None
    if match["name"] and match["time"] and match["name"][0].islower():  # a program, in a log
        return None
    start, end = match.span("name" if match["name"] else "nick")
    return Label(line[start:end], line[start : end + 1 + (line[end] == " ")], line[match.end() :].strip())


def is_prose(line: str) -> bool:
    """Whether a stripped line is running text, and not a row, a log's entry or other data."""
    if LOG_ENTRY.match(line) or RULE.match(line) or CELLS.search(line):
        return False
    if _stops_midway(line) or ENDS_SENTENCE.search(line):
        return True
    is_mostly_commas = (commas := line.count(", ")) >= 2 and 2 * commas >= line.count(" ")
    if is_mostly_commas or ((cells := SHORT_CELLS.match(line)) and SYMBOLS.search(cells[0])):
        return False
    return len(SYMBOLS.findall(line)) <= MOST_SYMBOLS * len(line)


def begins_anew(line: str) -> bool:
    """Whether a stripped line cannot be more of the line before it: it is blank, or begins with a mark or a name."""
    if not line or any(mark.match(line) for mark in (ITEM, HEADING, RULE, LOG_ENTRY)) or line.startswith("```"):
        return True
    return bool(LABEL.match(line) or CELLS.search(line))


def is_wrapped(line: str, following: str) -> bool:
    """Whether the break between two stripped lines was made only to fit prose into a width."""
    if not following:
        return False
    both = f"{line} {following}"
    splits_sentence = following[0].islower() and HAS_SENTENCE_END.search(both) and not ENDS_SENTENCE.search(line)
    if len(line.encode()) < NARROWEST_WRAP and not splits_sentence:
        return False
    label = LABEL.match(line)
    line = line[label.end() :].strip() if label else line
    if not line or not is_prose(line):
        return False
    # A wrapped sentence can go on with something that looks like a mark: "the code is\n482. Keep it."
    if _stops_midway(line) and following[0].isdigit() and is_prose(following) and not LABEL.match(following):
        return True
    if begins_anew(following) or (line.endswith(":") and not is_prose(following)):
        return False
    if splits_sentence or _stops_midway(line) or line.endswith(";"):
        return True
    first_word = line.partition(" ")[0]
    if following.startswith(f"{first_word} ") and first_word not in FUNCTION_WORDS:  # as lines from one template do
        return False
    if line[0].islower() or not (following[0].isupper() or following[0].isdigit()):
        return True
    has_numbers = SYMBOLS.search(line) and SYMBOLS.search(following)
    return bool(HAS_SENTENCE_END.search(both) or (not has_numbers and HAS_PAUSE.search(both)))


def is_header(previous: str, line: str, following: str) -> bool:
    """Whether the line names the columns of a table whose first row, or whose rule, is `following`."""
    if RULE.match(following):
        return "|" in line or (" " in following and "  " in line)
    if not following or is_prose(line) or ENDS_SENTENCE.search(line):
        return False
    for separator in SEPARATORS:
        names = separator.split(line.strip("| "))
        if len(names) > 1 and all(map(COLUMN_NAME.fullmatch, names)) and not names[0].isdigit():
            above, below = (len(separator.split(QUOTED.sub("q", each.strip("| ")))) for each in (previous, following))
            is_first = above == 1 or previous.endswith(":") or (above != len(names) and is_prose(previous))
            return is_first and below >= max(2, len(names) - 1)
    return False


def is_title(line: str) -> bool:
    """Whether a stripped line could be a heading that has no mark: it is short, and has no closing punctuation."""
    is_short = len(line) <= LONGEST_TITLE and "=" not in line
    return is_short and line[0].isalnum() and not line[0].islower() and line[-1].isalnum()


def _stops_midway(line: str) -> bool:
    return line.endswith(",") or line.rpartition(" ")[2] in FUNCTION_WORDS
