"""Splits a JSON schema into branches that each have one type. A value fits the schema if it fits a branch."""

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from kvkeep.chat.schemas.json_rules import ANNOTATIONS

Branch = dict[str, Any]
TYPES = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    type(None): "null",
    list: "array",
    dict: "object",
}
MOST_BRANCHES = 4096


def branches(schema: Any, root: Mapping[str, Any], is_lenient: bool) -> list[Branch]:
    """Return the single-type branches of `schema`, which is a part of the schema `root`.

    Each value of an `enum` becomes a branch with a `const`.

    A keyword that cannot be split stays in the branches. With `is_lenient`, `oneOf` counts as `anyOf`.
    """
    followed = set[str]()  # a reference is followed once, since it may lead back to itself

    def options(key: str, value: Any) -> list[Any] | None:
        if key == "$ref":
            return [target] if isinstance(value, str) and (target := _resolve(root, value)) is not None else None
        is_choice = key == "anyOf" or (key == "oneOf" and is_lenient)
        return value if isinstance(value, list) and (is_choice or len(value) == 1) else None

    def split(part: Any) -> Iterator[Branch]:
        own = _keywords(part)
        for key in (key for key in ("$ref", "allOf", "anyOf", "oneOf") if key in own):
            rest, parts = {name: each for name, each in own.items() if name != key}, options(key, own[key])
            if parts is None or not all(_agree(rest, _keywords(each)) for each in parts):
                continue
            if key == "$ref":
                if own[key] in followed:
                    return
                followed.add(own[key])
            for each in parts:
                yield from split(rest | _keywords(each)) if each is not False else ()
            return
        yield from _by_type(own)

    found = [] if schema is False else list(islice(split(schema), MOST_BRANCHES + 1))
    return found if len(found) <= MOST_BRANCHES else list(_by_type({"allOf": [schema]}))


def has_type(value: Any, type_name: Any) -> bool:
    own = TYPES[type(value)]
    return type_name == own or (type_name, own) == ("number", "integer")


def _by_type(schema: Branch) -> Iterator[Branch]:
    given = schema.get("type", [name for name in TYPES.values() if name != "integer"])
    types = given if isinstance(given, list) else [given]
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    if isinstance(values, list):
        fitting = (value for value in values if any(has_type(value, each) for each in types))
        return ({"type": TYPES[type(value)], "const": value} for value in fitting)
    return (schema | {"type": each} for each in types)


def _keywords(schema: Any) -> Branch:
    return {key: each for key, each in schema.items() if key not in ANNOTATIONS} if isinstance(schema, Mapping) else {}


def _agree(one: Branch, other: Branch) -> bool:
    return all(one[key] == other[key] for key in one.keys() & other.keys())


def _resolve(root: Any, reference: str) -> Any:
    document, *steps = reference.split("/")
    for step in steps:
        root = root.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(root, Mapping) else None
    return root if document == "#" else None
