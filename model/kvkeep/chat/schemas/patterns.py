"""Removes from a JSON schema the patterns that llguidance cannot compile, such as those with lookahead."""

from typing import Any

from llguidance import LLMatcher

from kvkeep.chat.schemas.json_rules import as_json

VALUES = ("const", "enum", "default", "examples")  # these keywords hold data, and no schemas
TABLES = ("properties", "$defs", "definitions")  # these map any name to a schema


def without_unusable_patterns(schema: Any) -> Any:
    if isinstance(schema, list):
        return list(map(without_unusable_patterns, schema))
    if not isinstance(schema, dict):
        return schema
    kept = {}
    for key, value in schema.items():
        if key in TABLES and isinstance(value, dict):
            kept[key] = {name: without_unusable_patterns(each) for name, each in value.items()}
        elif key != "pattern" or _is_usable(value):
            kept[key] = value if key in VALUES else without_unusable_patterns(value)
    return kept


def _is_usable(pattern: Any) -> bool:
    grammar = "start: " + as_json({"type": "string", "pattern": pattern}, {}, is_lenient=True)
    return not LLMatcher.validate_grammar_with_warnings(grammar)[0]
