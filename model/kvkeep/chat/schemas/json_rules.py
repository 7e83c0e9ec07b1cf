"""Turns a JSON schema into rules of llguidance's grammar.

llguidance's own `%json` allows an object's properties only in the schema's order. A model that writes a later property
first then loses the optional ones before it. So objects get rules of their own here, and all other values get `%json`.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from kvkeep.chat.schemas.lark import MOST_PROPERTIES, any_order, quoted
from kvkeep.chat.schemas.strings import UnenforceableError

# With free whitespace, a small model can go on writing line breaks until max_tokens.
OPTIONS = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# Beside any of these, an object may need properties that it does not list.
OPEN_ENDED = {"additionalProperties", "patternProperties", "minProperties", "anyOf", "oneOf", "$ref"}
ANNOTATIONS = {"title", "description", "default", "examples", "$schema", "$defs", "definitions"}
OBJECT_KEYS = {"type", "properties", "required", "additionalProperties"}
MOST_OPTIONAL = 1024  # properties of one object. llguidance's time grows with the square of their number.
DEFINITION = re.compile(r"#/(\$defs|definitions)/([\w.-]+)")


class JsonRules:
    """Builds the grammar rule `name` for a JSON schema, and the rules that it uses.

    With `is_lenient`, keywords that cannot be enforced are skipped, and otherwise they are an error. With
    `keeps_order`, required properties keep the schema's order, and only optional ones may come anywhere.
    """

    def __init__(
        self, name: str, schema: Mapping[str, Any], is_lenient: bool = False, keeps_order: bool = True
    ) -> None:
        self._name, self._keeps_order, self._is_lenient = name, keeps_order, is_lenient
        self._root = schema if _combines(schema) else _closed(schema)
        self._rules: list[str] = []
        self._definitions: dict[str, str] = {}  # the rule of each $ref

    def write(self) -> str:
        value = self._value(self._root) if can_take_apart(self._root) and self._has_free_order(self._root) else None
        return "\n".join([f"{self._name}: {value or as_json(self._root, self._root, self._is_lenient)}", *self._rules])

    def _has_free_order(self, schema: Any) -> bool:
        """Whether any object in the schema may have its properties in more than one order."""
        if not isinstance(schema, Mapping):
            return isinstance(schema, list) and any(map(self._has_free_order, schema))
        if _is_plain_object(schema):
            in_order = len(set(schema.get("required", ()))) if self._keeps_order else 0
            if len(schema["properties"]) > max(1, in_order):
                return True
        return any(map(self._has_free_order, schema.values()))

    def _value(self, schema: Any) -> str:
        """Add the rules for a value that fits `schema`, and return the name of the top rule."""
        keys = schema.keys() - ANNOTATIONS if isinstance(schema, Mapping) else set()
        if keys == {"$ref"} and schema["$ref"] in self._definitions:
            return self._definitions[schema["$ref"]]
        index, name = len(self._rules), f"{self._name}_{len(self._rules)}"
        self._rules.append("")
        if keys == {"$ref"}:
            self._definitions[schema["$ref"]] = name
            body = self._value(_definition(self._root, schema["$ref"]))
        elif keys and _is_plain_object(schema):
            body = self._object(name, schema)
        elif keys == {"anyOf"} and isinstance(schema["anyOf"], list) and self._may_have_objects(schema):
            body = " | ".join(map(self._value, schema["anyOf"]))
        elif keys == {"type", "items"} and schema["type"] == "array" and self._may_have_objects(schema):
            item = self._value(schema["items"])
            body = f'"[" ({item} (", " {item})*)? "]"'
        else:
            body = as_json(schema, self._root, self._is_lenient)
        self._rules[index] = f"{name}: {body}"
        return name

    def _object(self, name: str, schema: Mapping[str, Any]) -> str:
        listed = schema["properties"]
        required = [key for key in listed if key in schema.get("required", ())]
        optional = [key for key, each in listed.items() if key not in required and each is not False]
        members = [f"{quoted(quoted(key) + ': ')} {self._value(listed[key])}" for key in [*required, *optional]]
        self._rules += any_order(f"{name}_members", members, len(required), '", "', '"}"', self._keeps_order)
        return f'"{{" {name}_members'

    def _may_have_objects(self, schema: Any) -> bool:
        return self._has_free_order(schema) or "$ref" in json.dumps(schema)


def as_json(schema: Any, root: Mapping[str, Any], is_lenient: bool) -> str:
    """Return llguidance's own grammar for a part of the schema `root`."""
    own = schema if isinstance(schema, Mapping) else {"allOf": [schema]}
    names = ("$defs", "definitions") if "$ref" in json.dumps(own) else ()
    options = {"x-guidance": OPTIONS | {"lenient": is_lenient, "coerce_one_of": is_lenient}}
    whole = {**{key: root[key] for key in names if key in root}, **own, **options}
    if _has_too_many_optional(whole):
        raise UnenforceableError(f"an object has more than {MOST_OPTIONAL} optional properties")
    return "%json " + json.dumps(whole)


def _has_too_many_optional(schema: Any) -> bool:
    if not isinstance(schema, Mapping):
        return isinstance(schema, list) and any(map(_has_too_many_optional, schema))
    listed, required = schema.get("properties"), schema.get("required")
    if isinstance(listed, dict) and len(listed) - (len(required) if isinstance(required, list) else 0) > MOST_OPTIONAL:
        return True
    return any(map(_has_too_many_optional, schema.values()))


def can_take_apart(root: Mapping[str, Any]) -> bool:
    """Whether the schema can be split into one rule for each part without changing its meaning."""
    references = re.findall(r'"\$ref": "([^"]*)"', json.dumps(root))
    return not _combines(root) and all(_definition(root, each) is not None for each in references)


def _definition(root: Mapping[str, Any], reference: str) -> Any:
    found = DEFINITION.fullmatch(reference)
    table = root.get(found[1]) if found else None
    return table.get(found[2]) if found and isinstance(table, dict) else None


def _is_plain_object(schema: Mapping[str, Any]) -> bool:
    """Whether the schema only lists an object's properties, and allows no others."""
    listed, required = schema.get("properties"), schema.get("required", [])
    return (
        schema.keys() - ANNOTATIONS <= OBJECT_KEYS
        and schema.get("type") == "object"
        and schema.get("additionalProperties") is False
        and isinstance(listed, dict)
        and 0 < len(listed) <= MOST_PROPERTIES
        and isinstance(required, list)
        and all(map(list(listed).__contains__, required))
    )


def _closed(schema: Any) -> Any:
    """Return the schema with unlisted properties forbidden in its objects.

    JSON Schema allows them by default, but clients do not want the model to invent any.
    """
    if not isinstance(schema, Mapping):
        return schema
    closed, listed, required = dict(schema), schema.get("properties"), schema.get("required", [])
    for key in ("properties", "$defs", "definitions"):
        if isinstance(schema.get(key), dict):
            closed[key] = {name: _closed(each) for name, each in schema[key].items()}
    for key in ("prefixItems", "anyOf"):
        if isinstance(schema.get(key), list):
            closed[key] = list(map(_closed, schema[key]))
    if "items" in schema:
        closed["items"] = _closed(schema["items"])
    is_complete = (
        isinstance(listed, dict) and isinstance(required, list) and all(map(list(listed).__contains__, required))
    )
    if listed and is_complete and OPEN_ENDED.isdisjoint(schema):
        closed["additionalProperties"] = False
    return closed


def _combines(schema: Any) -> bool:
    """Whether any object gets its properties from several subschemas, as with `allOf`.

    Forbidding unlisted properties in one subschema could then rule out those of the others.
    """
    if isinstance(schema, Mapping):
        extends = {"$ref", "anyOf"} & schema.keys() and {"properties", "required", "minProperties"} & schema.keys()
        return bool(extends) or "allOf" in schema or any(map(_combines, schema.values()))
    return isinstance(schema, list) and any(map(_combines, schema))
