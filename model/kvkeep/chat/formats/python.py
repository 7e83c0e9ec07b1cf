"""Arguments as in a call in Python: `city="Oslo", days=2)`. LFM2 writes them."""

import json
import re
from collections.abc import Mapping
from typing import Any, ClassVar

from kvkeep.chat.formats.literal_reader import BARE, LiteralReader
from kvkeep.chat.formats.notation import ArgumentReader
from kvkeep.chat.schemas.branches import Branch
from kvkeep.chat.schemas.lark import GAP, Tags, lacking, quoted, regex
from kvkeep.chat.schemas.literal_rules import COMMA, LiteralRules
from kvkeep.chat.schemas.strings import bare_text, is_free

WORDS = {True: ("True", "true"), False: ("False", "false"), None: ("None", "null")}
STRING = regex(r"""(?s:"([^"\\]|\\.)*"|'([^'\\]|\\.)*')""")
NEEDS_ESCAPE = regex(r"['\\]")


class PythonArguments:
    """Python's keyword notation for a call's arguments.

    The opening parenthesis belongs to the `CallFormat`'s middle.
    """

    marks = ""

    def rules(self, name: str, schema: Mapping[str, Any], is_lenient: bool, tags: Tags) -> str:
        return _Rules(name, schema, is_lenient, tags).write()

    def reader(self, schema: Mapping[str, Any]) -> ArgumentReader:
        return LiteralReader()

    def write(self, arguments: Any) -> str:
        def value(each: Any) -> str:
            return json.dumps(each, ensure_ascii=False) if isinstance(each, str | list | dict) else repr(each)

        return ", ".join(f"{key}={value(each)}" for key, each in arguments.items()) + ")"


class _Rules(LiteralRules):
    words: ClassVar = WORDS
    is_json = False

    def arguments(self, schema: Any) -> str:
        return f"{regex(GAP)} {self.outer_members(schema, self._argument, COMMA, regex(GAP + '[)]'))}"

    def _argument(self, key: str | list[str], schema: Any) -> str:
        if isinstance(key, list):
            name = self.other_than(regex(BARE), key)
        else:
            name = quoted(key) if re.fullmatch(BARE, key) else self.key(key)
        return f'{name} "=" {self.value(schema)}'

    def key(self, key: str | list[str]) -> str:
        if isinstance(key, str):
            return self.string({"type": "string", "const": key})
        return self.other_than(STRING, [f"{quote}{each}{quote}" for each in key for quote in "\"'"])

    def string(self, schema: Branch) -> str:
        if is_free(schema):
            return STRING
        # Only llguidance's JSON can limit a string that has escapes, so a string in single quotes has none.
        text = f"{bare_text(schema, self.is_lenient)} & {lacking(NEEDS_ESCAPE)}"
        return self.choice([super().string(schema), self.terminal(f'''"'" ({text}) "'"''')])
