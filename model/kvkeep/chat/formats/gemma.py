"""Arguments as Gemma 4 writes them: `city:<|"|>Oslo<|"|>,days:2}`. Keys are bare, and strings have no escapes."""

import json
import re
from collections.abc import Mapping
from typing import Any, ClassVar

from kvkeep.chat.formats.literal_reader import BARE, LiteralReader
from kvkeep.chat.formats.notation import ArgumentReader
from kvkeep.chat.schemas.branches import Branch
from kvkeep.chat.schemas.lark import ANY, GAP, Tags, lacking, quoted, regex
from kvkeep.chat.schemas.literal_rules import COMMA, LiteralRules
from kvkeep.chat.schemas.strings import bare_text

QUOTE = '<|"|>'


class GemmaArguments:
    """Gemma 4's notation for a call's arguments. The opening brace belongs to the `CallFormat`'s middle."""

    marks = QUOTE

    def rules(self, name: str, schema: Mapping[str, Any], is_lenient: bool, tags: Tags) -> str:
        return _Rules(name, schema, is_lenient, tags).write()

    def reader(self, schema: Mapping[str, Any]) -> ArgumentReader:
        return LiteralReader(QUOTE)

    def write(self, arguments: Any) -> str:
        return ",".join(f"{key}:{self._value(each)}" for key, each in sorted(arguments.items())) + "}"

    def _value(self, value: Any) -> str:
        if isinstance(value, dict):
            return "{" + self.write(value)
        if isinstance(value, list):
            return f"[{','.join(map(self._value, value))}]"
        return QUOTE + value + QUOTE if isinstance(value, str) else json.dumps(value)


class _Rules(LiteralRules):
    words: ClassVar = {True: ("true",), False: ("false",), None: ("null", "None")}  # the template writes None
    is_json = False

    def arguments(self, schema: Any) -> str:
        return f"{regex(GAP)} {self.outer_members(schema, self.member, COMMA, regex(GAP + '[}]'))}"

    def key(self, key: str | list[str]) -> str:
        if isinstance(key, list):
            return self.choice([self.other_than(regex(BARE), key), self._in_quotes(self.other_than(ANY, key))])
        return self.choice([*([quoted(key)] if re.fullmatch(BARE, key) else []), self._in_quotes(quoted(key))])

    def string(self, schema: Branch) -> str:
        return self._in_quotes(bare_text(schema, self.is_lenient))

    def _in_quotes(self, terminal: str) -> str:
        text, quote = f"{terminal} & {lacking(quoted(QUOTE))}", self.tags.literal(QUOTE)
        return (
            f"{quote} {self.terminal(text)} {quote}"
            if QUOTE in self.tags.ids
            else self.terminal(f"{quote} ({text}) {quote}")
        )
