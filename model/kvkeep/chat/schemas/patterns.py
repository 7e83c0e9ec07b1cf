"""Finds the patterns that llguidance cannot use, such as those with lookahead, and removes them from a JSON schema."""

import re
from collections.abc import Mapping
from typing import Any

from llguidance import LLMatcher

from kvkeep.chat.schemas.json_rules import as_json
from kvkeep.chat.schemas.strings import UnenforceableError

VALUES = ("const", "enum", "default", "examples")  # these keywords hold data, and no schemas
TABLES = ("properties", "$defs", "definitions")  # these map any name to a schema
# For one token, llguidance's time and memory grow with the square of the optional parts in a row, and none of its own
# limits can interrupt that. With this many, a token takes under a tenth of a second.
MOST_OPTIONAL_PARTS = 1024
OPTIONAL_PART = re.compile(
    r"""(?<![(\\])[?*]|\{\s*0?\s*,|[(|]\s*(?:""\s*)?(?=[|)])"""
)  # the last is an empty alternative


def check_optional_parts(pattern: str) -> None:
    """Raise UnenforceableError if a regular expression, or a line of a grammar, has too many optional parts."""
    if len(OPTIONAL_PART.findall(pattern)) > MOST_OPTIONAL_PARTS:
        raise UnenforceableError(f"a pattern or a rule has more than {MOST_OPTIONAL_PARTS} optional parts")


def check_patterns(schema: Any) -> None:
    """Apply `check_optional_parts` to every pattern in a JSON schema."""
    if isinstance(schema, Mapping):
        keyed = each if isinstance(each := schema.get("patternProperties"), dict) else {}
        for pattern in (schema.get("pattern"), *keyed):
            if isinstance(pattern, str):
                check_optional_parts(pattern)
    for each in schema.values() if isinstance(schema, Mapping) else schema if isinstance(schema, list) else ():
        check_patterns(each)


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
    try:
        check_patterns({"pattern": pattern})
    except UnenforceableError:
        return False
    grammar = "start: " + as_json({"type": "string", "pattern": pattern}, {}, is_lenient=True)
    return not LLMatcher.validate_grammar_with_warnings(grammar)[0]
