"""Translates arguments to JSON from notations that differ from it in their quotes, keys and words."""

import re
import sys

from kvkeep.chat.formats.notation import before_start_of, in_string

# A key or a value that has no quotes.
BARE = r"""[^ \t\n:=,{}\[\]()"'<][^\n:=,{}\[\]()"'<]*"""
WORDS = {"True": "true", "False": "false", "None": "null"}
PUNCTUATION = {",": ", ", ":": ": ", "=": ": ", ")": "}", "{": "{", "}": "}", "[": "[", "]": "]"}
ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "b": "\b", "f": "\f", "\\": "\\", "'": "'", '"': '"', "/": "/"}
_BARE = re.compile(BARE)
_CODE = re.compile(r"\\(x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8})")
_UNFINISHED_ESCAPE = re.compile(r"\\(x[0-9a-fA-F]?|u[0-9a-fA-F]{0,3}|U[0-9a-fA-F]{0,7})?\Z")


class LiteralReader:
    """Translates an object's members to JSON as they stream in, from after its opening bracket to its closing one.

    Strings in single or double quotes have Python's escapes. Those between two `raw_quote` marks have none.
    """

    def __init__(self, raw_quote: str = "") -> None:
        self._raw_quote, self._quotes = raw_quote, tuple(filter(None, [raw_quote, '"', "'"]))
        self._pending, self._opening, self._depth = "", "{", 1
        self._quote = ""  # of the string that is open

    def take(self, text: str) -> tuple[str, str | None]:
        self._pending += text
        written, self._opening = self._opening, ""
        while self._depth and self._pending:
            length, piece = self._in_string() if self._quote else self._outside_string()
            if not length:
                break
            written, self._pending = written + piece, self._pending[length:]
        return written, None if self._depth else self._pending

    def _outside_string(self) -> tuple[int, str]:
        """Translate the next piece of pending text outside a string. Returns its length and its JSON.

        The length is 0 if more text is needed to tell what the piece is.
        """
        text = self._pending
        if quote := next(filter(text.startswith, self._quotes), ""):
            self._quote = quote
            return len(quote), '"'
        if word := _BARE.match(text):
            following = text[word.end() : word.end() + 1]
            value = word[0].rstrip()
            translated = f'"{in_string(word[0])}"' if following in (":", "=") else WORDS.get(value, value)
            return (word.end(), translated) if following else (0, "")
        self._depth += (text[0] in "{[") - (text[0] in "}])")
        return int(not self._raw_quote.startswith(text)), PUNCTUATION.get(text[0], "")

    def _in_string(self) -> tuple[int, str]:
        text, quote = self._pending, self._quote
        if text.startswith(quote):
            self._quote = ""
            return len(quote), '"'
        plain = text.partition(quote)[0] if quote in text else before_start_of(quote, text)
        if quote != self._raw_quote:
            plain = plain.partition("\\")[0]
        if plain or quote == self._raw_quote or _UNFINISHED_ESCAPE.match(text):
            return len(plain), in_string(plain)
        if (code := _CODE.match(text)) and (number := int(code[1][1:], 16)) <= sys.maxunicode:
            is_half_of_pair = 0xD800 <= number < 0xE000
            return code.end(), f"\\u{number:04x}" if is_half_of_pair else in_string(chr(number))
        return 2, in_string(ESCAPES.get(text[1], text[:2]))  # as in Python, an unknown escape keeps its backslash
