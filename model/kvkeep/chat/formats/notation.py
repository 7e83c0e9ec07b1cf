"""The interfaces for writing and reading a tool call's arguments, and their implementations for JSON."""

import json
from collections.abc import Mapping
from typing import Any, Protocol

from kvkeep.chat.schemas.json_rules import JsonRules, can_take_apart
from kvkeep.chat.schemas.lark import GAP, Tags, regex
from kvkeep.chat.schemas.literal_rules import LiteralRules


class ArgumentReader(Protocol):
    """Translates one call's arguments to JSON as they are generated."""

    def take(self, text: str) -> tuple[str, str | None]:
        """Consume more generated text, and return the JSON for it and the text that follows the arguments.

        The second value is None until the arguments have ended.
        """


class Notation(Protocol):
    """A way to write a call's arguments."""

    marks: str  # contains the name of each special token that the notation uses

    def rules(self, name: str, schema: Mapping[str, Any], is_lenient: bool, tags: Tags) -> str:
        """Return the grammar rule `name` for arguments that fit `schema`, with the rules that it uses.

        With `is_lenient`, keywords that cannot be enforced are skipped.
        """

    def reader(self, schema: Mapping[str, Any]) -> ArgumentReader: ...

    def write(self, arguments: Any) -> str:
        """Write arguments as the model would. They are a dictionary, unless the notation is JSON."""


class Json:
    """JSON on one line, with one space after each comma and colon."""

    marks = ""

    def rules(self, name: str, schema: Mapping[str, Any], is_lenient: bool, tags: Tags) -> str:
        return JsonRules(name, schema, is_lenient, keeps_order=False).write()

    def reader(self, schema: Mapping[str, Any]) -> ArgumentReader:
        return JsonReader()

    def write(self, arguments: Any) -> str:
        return json.dumps(arguments, ensure_ascii=False)


class LooseJson(Json):
    """JSON that may also be indented, or have no spaces."""

    def rules(self, name: str, schema: Mapping[str, Any], is_lenient: bool, tags: Tags) -> str:
        if can_take_apart(schema):
            return LiteralRules(name, schema, is_lenient, tags).write()
        return f"{name}: {regex(GAP)} {name}_json\n" + super().rules(f"{name}_json", schema, is_lenient, tags)


class JsonReader:
    """Reads arguments that are already JSON. It passes them through, up to the brace that closes their object."""

    def __init__(self) -> None:
        self._depth, self._in_string, self._is_escaped = 0, False, False

    def take(self, text: str) -> tuple[str, str | None]:
        text = text if self._depth else text.lstrip()
        for at, character in enumerate(text):
            if self._in_string:
                self._in_string = self._is_escaped or character != '"'
                self._is_escaped = character == "\\" and not self._is_escaped
            else:
                self._in_string = character == '"'
                self._depth += (character == "{") - (character == "}")
            if not self._depth:
                return text[: at + 1], text[at + 1 :]
        return text, None


def in_string(text: str) -> str:
    """Escape text that is part of a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


def before_start_of(mark: str, text: str) -> str:
    """Return the text without any ending that could be the start of the mark."""
    starts = range(max(0, len(text) - len(mark)), len(text) + 1)
    return text[: next(at for at in starts if mark.startswith(text[at:]))]
