"""Arguments as Qwen3.5 and Qwen3-Coder write them: each value on its own lines, between `<parameter=p>` tags.

A string is bare, so only the tool's schema says whether `2` is a number or a string. Arrays and objects are JSON.
"""

import json
from collections.abc import Mapping
from typing import Any, ClassVar

from kvkeep.chat.formats.literal_reader import WORDS
from kvkeep.chat.formats.notation import ArgumentReader, before_start_of, in_string
from kvkeep.chat.schemas.branches import TYPES, Branch, branches, has_type
from kvkeep.chat.schemas.lark import ANY, Tags, lacking, quoted, regex
from kvkeep.chat.schemas.literal_rules import INTRICATE, LiteralRules
from kvkeep.chat.schemas.strings import UnenforceableError, bare_text, is_free

OPENING, CLOSING, END = "<parameter=", "\n</parameter>", "</function>"
# How a value of each other type can begin.
STARTS = {"null": ("null", "None"), "boolean": ("true", "True", "false", "False"), "array": ("[",), "object": ("{",)}
STARTS |= dict.fromkeys(("integer", "number"), tuple("-0123456789"))


class ParameterTags:
    """Qwen's `<parameter=...>` notation for a call's arguments. It includes the `</function>` that ends them."""

    marks = ""

    def rules(self, name: str, schema: Mapping[str, Any], is_lenient: bool, tags: Tags) -> str:
        return _Rules(name, schema, is_lenient, tags).write()

    def reader(self, schema: Mapping[str, Any]) -> ArgumentReader:
        return _Reader(schema)

    def write(self, arguments: Any) -> str:
        def value(each: Any) -> str:
            return json.dumps(each, ensure_ascii=False) if isinstance(each, list | dict) else str(each)

        return "".join(f"{OPENING}{key}>\n{value(each)}{CLOSING}\n" for key, each in arguments.items()) + END


class _Rules(LiteralRules):
    outer_words: ClassVar = {True: "True", False: "False", None: "None"}  # as the templates write a whole argument

    def arguments(self, schema: Any) -> str:
        return self.outer_members(schema, self._parameter, '""', quoted(END))

    def _parameter(self, key: str | list[str], schema: Any) -> str:
        if isinstance(key, list):
            opening = self.other_than(regex(f"{OPENING}[^>\n]+>\n"), [f"{OPENING}{each}>\n" for each in key])
        else:
            opening = quoted(f"{OPENING}{key}>\n")
        return f'{opening} {self.choice([self._closed(each) for each in self.branches(schema)])} "\\n"'

    def _closed(self, schema: Branch) -> str:
        """Return the grammar for a value and its closing tag."""
        kind, tag = schema["type"], quoted(CLOSING.lstrip())
        if kind != "string":
            values = [schema["const"]] if "const" in schema else list(self.outer_words)
            words = [self.outer_words[each] for each in values if kind in ("boolean", "null") and has_type(each, kind)]
            return f"{self.choice([self.branch(schema), *map(quoted, words)])} {quoted(CLOSING)}"
        if (intricate := INTRICATE.intersection(schema)) and not self.is_lenient:
            raise UnenforceableError(
                f"this model's calls cannot enforce {min(intricate)} on an argument that may be text"
            )
        text = f"{bare_text(schema, self.is_lenient)} & {lacking(quoted(CLOSING))} & ~({tag} {ANY})"
        lines = f'(({text}) "\\n")'
        return self.terminal(f"{lines}? {tag}" if is_free(schema) else f"{lines} {tag}")


class _Reader:
    """Translates `<parameter=...>` arguments to JSON as they are generated.

    A string is emitted piece by piece. Any other value is held back until its closing tag.
    """

    def __init__(self, schema: Mapping[str, Any]) -> None:
        self._schema, self._pending, self._opening, self._comma = schema, "", "{", ""
        self._types: set[str] | None = None  # of the value that is being read
        self._in_string = False

    def take(self, text: str) -> tuple[str, str | None]:
        self._pending += text
        written, self._opening = self._opening, ""
        while True:
            if self._types is not None:
                written += self._value(self._types)
                if self._types is not None:
                    return written, None
            if (rest := self._pending.lstrip()).startswith(END):
                return written + "}", rest.removeprefix(END)
            key, found, value = rest.removeprefix(OPENING).partition(">\n")
            if not found:
                return written, None
            written += f'{self._comma}"{in_string(key)}": '
            # The line break stays, since an empty value may share it with the closing tag.
            self._pending, self._types, self._comma = "\n" + value, self._types_of(key), ", "

    def _value(self, types: set[str]) -> str:
        text, is_closed, rest = self._pending.partition(CLOSING)
        text = text if is_closed else before_start_of(CLOSING, text)
        value, written = text if self._in_string else text[1:], ""
        if not self._in_string:
            starts = [start for each in types for start in STARTS.get(each, ())]
            if not is_closed and (not text or any(start.startswith(value[: len(start)]) for start in starts)):
                return ""
            literal = _as_literal(value, types) if is_closed else None
            written, self._in_string = literal or '"', literal is None
        if self._in_string:
            written += in_string(value) + ('"' if is_closed else "")
        self._pending = rest if is_closed else self._pending[len(text) :]
        if is_closed:
            self._types, self._in_string = None, False
        return written

    def _types_of(self, key: str) -> set[str]:
        """Return the types that the tool's schema allows for an argument. If it names none, all are allowed."""
        root, types = self._schema, set[str]()
        for each in branches(root, root, is_lenient=True):
            listed = each["properties"] if isinstance(each.get("properties"), dict) else {}
            if (schema := listed.get(key, each.get("additionalProperties"))) is not None:
                types.update(str(branch["type"]) for branch in branches(schema, root, is_lenient=True))
        return types if types and types <= set(TYPES.values()) else set(TYPES.values())


def _as_literal(text: str, types: set[str]) -> str | None:
    """Return the text as a JSON value of one of these types other than string, or None if it is no such value."""
    text = WORDS.get(text, text)
    try:
        value = json.loads(text, parse_constant=int)  # int refuses NaN and Infinity
    except (ValueError, RecursionError):
        return None
    is_whole_number = type(value) is float and value.is_integer() and "integer" in types and "string" not in types
    fits = is_whole_number or any(has_type(value, each) for each in types - {"string"})
    return text if fits and text == text.strip() else None
