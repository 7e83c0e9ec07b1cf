"""Prepares a JSON schema for llguidance."""

import json
from collections.abc import Mapping
from typing import Any

# With free whitespace, a small model can go on writing line breaks until max_tokens.
OPTIONS = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# Beside any of these, an object may need properties that it does not list.
OPEN_ENDED = {"additionalProperties", "patternProperties", "minProperties", "anyOf", "oneOf", "$ref"}


def for_grammar(schema: Mapping[str, Any], is_lenient: bool = False) -> str:
    """With `is_lenient`, keywords that cannot be enforced are skipped. Otherwise they are an error."""
    prepared = schema if _combines(schema) else _closed(schema)
    return json.dumps({**prepared, "x-guidance": OPTIONS | {"lenient": is_lenient, "coerce_one_of": is_lenient}})


def _closed(schema: Any) -> Any:
    """Forbid the properties that an object does not list. A schema allows them by default, but nobody wants them."""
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
    """Whether any object gets its properties from several places. Closing one of them could rule out the others'."""
    if isinstance(schema, Mapping):
        extends = {"$ref", "anyOf"} & schema.keys() and {"properties", "required", "minProperties"} & schema.keys()
        return bool(extends) or "allOf" in schema or any(map(_combines, schema.values()))
    return isinstance(schema, list) and any(map(_combines, schema))
