"""Turns the schema of a call's arguments into rules for JSON with optional spaces, or for a notation like it."""

import json
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from kvkeep.chat.schemas.branches import TYPES, Branch, branches
from kvkeep.chat.schemas.json_rules import as_json
from kvkeep.chat.schemas.lark import GAP, MOST_PROPERTIES, Tags, any_order, quoted, regex
from kvkeep.chat.schemas.strings import UnenforceableError

# A value with one of these keywords is left to llguidance, which enforces it in JSON or refuses it by name.
INTRICATE = {
    *("$ref", "allOf", "anyOf", "oneOf", "not", "if", "prefixItems", "uniqueItems", "contains", "unevaluatedItems"),
    *("patternProperties", "propertyNames", "minProperties", "maxProperties", "unevaluatedProperties"),
    *("dependentRequired", "dependentSchemas"),
}
COMMA, COLON = regex(f",{GAP}"), regex(f":{GAP}")
JSON_STRING = regex(r'"([^"\\\x00-\x1f\x7f]|\\["\\/bfnrt])*"')
# Makes the grammar for one member from its key and its value's schema. A list stands for any key but those in it.
Member = Callable[[str | list[str], Any], str]


class LiteralRules:
    """Builds the grammar rule `name` for a call's arguments, and the rules that it uses.

    A subclass changes how strings, keys, booleans and null are spelled.

    With `is_lenient`, keywords that cannot be enforced are skipped, and otherwise they are an error.
    """

    words: ClassVar[Mapping[bool | None, tuple[str, ...]]] = {True: ("true",), False: ("false",), None: ("null",)}
    # Whether the model writes nested values as JSON. If not, it is made to only where a strict schema needs that.
    is_json: ClassVar[bool] = True

    def __init__(self, name: str, schema: Mapping[str, Any], is_lenient: bool, tags: Tags) -> None:
        self._name, self._root, self.is_lenient, self.tags = name, schema, is_lenient, tags
        self._lines: list[str] = []
        self._values: dict[str, str] = {}  # the rule for each schema, by its JSON
        self._count = 0

    def write(self) -> str:
        body = self.arguments(self._root)
        return "\n".join([f"{self._name}: {body}", *self._lines])

    def arguments(self, schema: Any) -> str:
        """Return the grammar for all of a call's arguments."""
        return f"{regex(GAP)} {self.value(schema)}"

    def string(self, schema: Branch) -> str:
        return as_json(schema, self._root, self.is_lenient)

    def key(self, key: str | list[str]) -> str:
        """Return the grammar for an object's key, or for any key but those in a list."""
        if isinstance(key, str):
            return quoted(quoted(key))
        return self.other_than(JSON_STRING, list(map(quoted, key)))

    def value(self, schema: Any) -> str:
        """Add the rules for a value that fits `schema`, and return the name of the top rule."""
        if (text := json.dumps(schema)) not in self._values:
            name = self._values[text] = self._new_name()
            body = self.choice([self.branch(each) for each in self.branches(schema)])
            self._lines.append(f"{name}: {body}")
        return self._values[text]

    def branches(self, schema: Any) -> list[Branch]:
        found = branches(schema, self._root, self.is_lenient)
        # A lenient schema that allows nothing, or has a type that JSON lacks, is taken to allow anything.
        is_unusable = not found or any(each["type"] not in TYPES.values() for each in found)
        return branches({}, self._root, True) if is_unusable and self.is_lenient else found

    def branch(self, schema: Branch) -> str:
        kind = schema["type"]
        is_intricate = not INTRICATE.isdisjoint(schema) and (self.is_json or not self.is_lenient)
        if is_intricate or ("const" in schema and kind in ("array", "object")):
            return as_json(schema, self._root, self.is_lenient)
        if kind in ("boolean", "null"):
            values = [schema["const"]] if "const" in schema else [None] if kind == "null" else [True, False]
            return self.choice([quoted(word) for value in values for word in self.words[value]])
        if kind == "array":
            return self._array(schema)
        if kind == "object":
            return f"{regex(r'[{]' + GAP)} {self._members(schema, self.member, COMMA, regex(GAP + '[}]'))}"
        return self.string(schema) if kind == "string" else as_json(schema, self._root, self.is_lenient)

    def member(self, key: str | list[str], schema: Any) -> str:
        return f"{self.key(key)} {COLON} {self.value(schema)}"

    def outer_members(self, schema: Any, member: Member, comma: str, closing: str) -> str:
        """Return the grammar for a call's top-level arguments, in a notation that does not write them as JSON.

        llguidance's `%json` cannot be used for these, so the keywords in `INTRICATE` cannot be enforced on them.
        """
        objects = [each for each in self.branches(schema) if each["type"] == "object"]
        intricate = (INTRICATE | {"const"}).intersection(key for each in objects for key in each)
        if intricate and not self.is_lenient:
            raise UnenforceableError(f"this model's calls cannot enforce {min(intricate)} on the arguments as a whole")
        return self.choice([self._members(each, member, comma, closing) for each in objects])

    def _members(self, schema: Branch, member: Member, comma: str, closing: str) -> str:
        """Return the grammar for an object's members and its closing.

        By default, an object that lists its properties may have no others.
        """
        listed = each if isinstance(each := schema.get("properties"), dict) else {}
        named = each if isinstance(each := schema.get("required"), list) else []
        required = list(dict.fromkeys(key for key in named if isinstance(key, str)))
        if len(required) > MOST_PROPERTIES and not self.is_lenient:
            raise UnenforceableError(f"an object has more than {MOST_PROPERTIES} required properties")
        others = schema.get("additionalProperties", not listed or not INTRICATE.isdisjoint(schema))
        keys = [*required, *(key for key in listed if key not in required and listed[key] is not False)]
        members = [self.rule(member(key, listed.get(key, others or {}))) for key in keys]
        other = "" if others is False else self.rule(member([*keys, *listed], others))
        if not members:
            return f"({other} ({comma} {other})*)? {closing}" if other else closing
        name = self._new_name()
        self._lines += any_order(name, members, len(required), comma, closing, other=other)
        return name

    def _array(self, schema: Branch) -> str:
        fewest, most = (value if type(value := schema.get(key)) is int else None for key in ("minItems", "maxItems"))
        items, opening, closing = schema.get("items", {}), regex(r"\[" + GAP), regex(GAP + r"\]")
        if "prefixItems" in schema or isinstance(items, list):
            items = {}
        if items is False or most == 0:
            return f"{opening} {closing}"
        item, repeats = self.value(items), f"{{{max(0, (fewest or 0) - 1)},{'' if most is None else most - 1}}}"
        more = "" if most == 1 else f"({COMMA} {item}){repeats}"
        return f"{opening} ({item} {more}){'' if fewest else '?'} {closing}"

    def choice(self, options: list[str]) -> str:
        if not options:
            raise UnenforceableError("a part of it can never be met")
        return "(" + " | ".join(dict.fromkeys(options)) + ")"

    def rule(self, body: str) -> str:
        self._lines.append(f"{(name := self._new_name())}: {body}")
        return name

    def terminal(self, body: str) -> str:
        self._lines.append(f"{(name := self._new_name().upper())}: {body}")
        return name

    def other_than(self, terminal: str, texts: list[str]) -> str:
        """Return a terminal that matches what `terminal` does, except for these texts."""
        return self.terminal(f"({terminal}) & ~({' | '.join(map(quoted, texts))})" if texts else terminal)

    def _new_name(self) -> str:
        self._count += 1
        return f"{self._name}_{self._count}"
