"""Decides where a passage ends and what kind it is, from the layout of the text around its start."""

import re
from enum import Enum, auto
from typing import NamedTuple

from kvkeep.recall import lines
from kvkeep.recall.terms import asks

LONGEST, LONGEST_MESSAGE, LONGEST_CODE = 240, 440, 1000  # characters
LONGEST_INTRODUCTION = 120
MOST_FIELDS = 10  # more keys than this, of which none comes again, make a list and not a record
# Levels in a text's outline. A head governs the passages after it, up to the next one whose level is no greater.
# Markdown's headings have the levels from 1 to 6. The levels after PARAGRAPH are for further lines, by their indent.
TITLE, TURN, PARAGRAPH, MID_LINE = 6, 7, 8, 255
SENTENCE_END = re.compile(
    # A full stop after an initial or a short title (J., Dr., Mrs.) probably does not end a sentence.
    r"(?:\.(?<!\b[A-Z]\.)(?<!\b[A-Z][a-z]\.)(?<!\bMrs\.)|[!?\u061f\u0964])[\"'\u201d\u2019)\]]*(?=\s)"
    r"|[\u3002\uff01\uff1f]"
)
# Where to split a sentence that is too long, in order of preference: punctuation, a line break, any space.
PAUSES = [re.compile(pause, re.DOTALL) for pause in (r".*[;:,\uff0c](?=\s)", r".*\S(?=\n)", r".*\S(?=\s)")]
# One of several JSON objects on a line. Its opening brace may be in the last token of the passage before.
JSON_RECORD = re.compile(r"[^\n]{0,40}?[\"']: ?[^\n]*?\}(?:,(?= ?(?:\{|\"[^\"]{1,40}\": ?\{))|\])")
CLOSERS = (")", "]", "}", "</")


class Form(Enum):
    TEXT = auto()  # a sentence or some code, which may need the passage beside it
    ENTRY = auto()  # a row, a record, a log's entry or a list's item, which does not
    HEAD = auto()  # a heading, a table's header, or the line that opens a list or a long block
    MESSAGE = auto()  # a whole message, or a whole turn of a transcript
    SPEECH = auto()  # the first sentence of a longer turn


class Cut(NamedTuple):
    length: int  # in characters
    form: Form
    level: int
    speaker: str = ""  # the name with which it begins


def cut_passage(before: str, text: str) -> Cut:
    """Cut the passage with which `text` begins. `before` is the text that precedes it."""
    *_, previous, opening = f"\n\n{before}".rsplit("\n", 2)
    if opening.strip() or lines.is_wrapped(previous := previous.strip(), _line_at(text, 0).strip()):
        return _running_text(opening, text, MID_LINE)
    start = LineStart(before, previous, _indent(opening), text)
    return (
        start.header()
        or start.heading()
        or start.record()
        or start.turn()
        or start.block()
        or start.introduction()
        or start.entry()
        or _running_text("", text, start.level)
    )


class LineStart:
    """Text that begins at the start of a line. Each public method cuts one kind of passage, or returns None."""

    def __init__(self, before: str, previous: str, indent: int, text: str) -> None:
        self._before, self._previous, self._indent, self._text = before, previous, indent, text
        self._lines = text.split("\n")
        self._line, self._following = self._lines[0].rstrip(), "".join(self._lines[1:2]).strip()
        self._is_item = bool(lines.ITEM.match(self._line))
        opens_paragraph = not previous and not indent and not self._is_item
        self.level = PARAGRAPH if opens_paragraph else min(MID_LINE - 1, PARAGRAPH + 1 + 2 * indent + self._is_item)

    def header(self) -> Cut | None:
        if len(self._line) > LONGEST_CODE or not lines.is_header(self._previous, self._line, self._following):
            return None
        return Cut(len(self._line), Form.HEAD, PARAGRAPH)

    def heading(self) -> Cut | None:
        line, following = self._line, self._following
        if self._indent > 3 or len(line) > LONGEST or self._is_item:
            return None
        stands_apart = not self._previous and not following and len(self._lines) > 2
        # A single # that does not stand apart is more likely a comment in code.
        if (marked := lines.HEADING.match(line)) and (len(marked[1]) > 1 or stands_apart or not self._before.strip()):
            return Cut(len(line), Form.HEAD, len(marked[1]))
        if not self._previous and len(following) > 2 and set(following) in ({"="}, {"-"}):
            return Cut(len(line), Form.HEAD, 1 if "=" in following else 2)
        is_title = stands_apart and lines.is_title(line) and not lines.LABEL.match(line)
        return Cut(len(line), Form.HEAD, TITLE) if is_title else None

    def record(self) -> Cut | None:
        """Cut lines of `Key: value` that describe one thing. The record ends where a key comes again."""
        values: dict[str, str] = {}
        for line in self._lines:
            if not (field := lines.FIELD.match(line.strip())) or field[1] in values:
                break
            values[field[1]] = field[2]
        short = sum(value.count(" ") < 3 and not lines.ENDS_SENTENCE.search(value) for value in values.values())
        if short < max(2, len(values) / 2) or (length := self._length(len(values))) > LONGEST_MESSAGE:
            return None
        stands_alone = len(values) <= MOST_FIELDS and not lines.FIELD.match(self._previous)
        is_record = stands_alone or self._recurs(f"{next(iter(values))}:")
        return Cut(length, Form.ENTRY, self.level) if is_record else None

    def turn(self) -> Cut | None:
        """Cut a turn of a transcript. A label is a speaker's if it comes again nearby, or if its turn is long."""
        if not (label := lines.label_of(self._line)):
            return None
        count = next((at for at, line in enumerate(self._lines) if at and lines.begins_anew(line.strip())), None)
        length, recurs = self._length(count), self._recurs(label.mark)
        recurs |= label.name.isupper() and not label.said  # as in a play
        if not label.said and (count == 1 or not recurs or self._opens_block()):
            return None
        if label.said and not lines.is_prose(label.said) and not (recurs and asks(self._previous)):
            return None
        opens_text = not self._before.strip()
        if length - len(self._line) + len(label.said) <= LONGEST_MESSAGE:
            if recurs:
                return Cut(length, Form.MESSAGE, TURN, label.name)
            if not opens_text:
                return None
        elif label.name[0].islower() and not recurs:
            return None
        first_sentence = _running_text("", self._text, TURN, skip=len(self._line) - len(label.said)).length
        return Cut(first_sentence, Form.SPEECH, TURN if recurs or opens_text else PARAGRAPH, label.name)

    def block(self) -> Cut | None:
        """Cut a line with the lines that are indented under it. If that is too long, the line alone is a head."""
        line = self._line
        if not self._opens_block() or (lines.ENDS_SENTENCE.search(line) and lines.is_prose(line) and not self._is_item):
            return None
        count = 1
        for at, later in enumerate(self._lines[1:], 2):
            if bare := later.strip():
                is_bracket = _indent(later) == self._indent and (bare == "{" or bare.startswith(CLOSERS))
                if _indent(later) <= self._indent and not is_bracket:
                    break
                count = at
        longest = LONGEST if line.endswith("[") else LONGEST_MESSAGE if self._is_item else LONGEST_CODE
        if (length := self._length(count)) <= longest:
            return Cut(length, Form.TEXT if "(" in line and not self._is_item else Form.ENTRY, self.level)
        is_paragraph = lines.is_wrapped(line, self._following) and not line.endswith(":")
        return None if is_paragraph or len(line) > LONGEST else Cut(len(line), Form.HEAD, self.level)

    def introduction(self) -> Cut | None:
        """Cut a line such as "Ingredients:", which says what the list or the data after it is."""
        line, first = self._line, next(filter(None, map(str.strip, self._lines[1:3])), "")
        if not first or self._is_item or len(line) > LONGEST_INTRODUCTION or SENTENCE_END.search(line):
            return None
        is_listed = bool(lines.ITEM.match(first) or lines.FIELD.match(first))
        if line.endswith(":"):
            introduces = is_listed or not lines.is_prose(first) or bool(lines.LABEL.fullmatch(line))
        else:
            is_plain_title = lines.is_title(line) and lines.is_prose(line) and not lines.FIELD.match(line)
            introduces = is_listed and not self._previous and is_plain_title
        return Cut(len(line), Form.HEAD, self.level) if introduces else None

    def entry(self) -> Cut | None:
        """Cut a row, a log's entry or a list's item. Indented lines of code stay together, up to LONGEST."""
        line, count = self._line, 1
        if not self._is_item and not lines.FIELD.match(line) and lines.is_prose(line):
            return None
        is_code = self._indent and not self._is_item and not lines.LOG_ENTRY.match(line) and line[0] not in "|{["
        for earlier, later, next_one in zip(self._lines, self._lines[1:], [*self._lines[2:], ""], strict=False):
            is_statement = later.strip() and _indent(next_one) <= _indent(later) == self._indent
            is_more_code = is_code and is_statement and self._length(count + 1) <= LONGEST
            if not is_more_code and not lines.is_wrapped(earlier.strip(), later.strip()):
                break
            count += 1
        length = self._length(count)
        return Cut(length, Form.ENTRY, self.level) if length <= LONGEST_MESSAGE else None

    def _length(self, count: int | None) -> int:
        return len("\n".join(self._lines[:count]).rstrip())

    def _recurs(self, mark: str) -> bool:
        return mark in self._before or self._text.count(mark) > 1

    def _opens_block(self) -> bool:
        return bool(self._following) and (self._following == "{" or _indent(self._lines[1]) > self._indent)


def _running_text(opening: str, text: str, level: int, skip: int = 0) -> Cut:
    """Cut a sentence, or a JSON object. `opening` is the start of its line, and no cut is made in the first `skip`."""
    if "}" in text and (record := JSON_RECORD.match(text, 0, LONGEST_CODE)):
        return Cut(record.end(), Form.ENTRY, level)
    item = None if opening else lines.ITEM.match(text)
    end = SENTENCE_END.search(text, item.end() if item else max(1, skip), LONGEST)
    line_start = 0
    while (line_end := text.find("\n", line_start, end.end() if end else LONGEST)) >= 0:
        line = (opening + text[line_start:line_end]).strip()
        if (not skip or line_end > skip + 1) and not lines.is_wrapped(line, _line_at(text, line_end + 1).strip()):
            return Cut(len(text[:line_end].rstrip()), Form.TEXT, level)
        opening, line_start = "", line_end + 1
    if end or len(text) < LONGEST:
        return Cut(end.end() if end else len(text.rstrip()), Form.TEXT, level)
    pauses = (pause.match(text, LONGEST // 3, LONGEST) for pause in PAUSES)
    return Cut(next((pause.end() for pause in pauses if pause), LONGEST), Form.TEXT, level)


def _line_at(text: str, start: int) -> str:
    return text[start:].partition("\n")[0]


def _indent(line: str) -> int:
    return len(line[: len(line) - len(line.lstrip(" \t"))].expandtabs(4))
