"""The one rule, on every protocol, for the fields of a request that kvkeep does not use.

A field that would change the answer is refused. Any other is left out and named in `cache.warnings`, unless it has no
effect on any server's answer.
"""

import difflib
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel

from kvkeep.errors import InputError, check_limit
from kvkeep_server.errors import ApiError

EMPTY: tuple[Any, ...] = (None, False, "", [], {})
MOST_WARNINGS = 16  # about the tools of one request, or its items, or its parts


@dataclass(frozen=True)
class Fates:
    """A protocol's unused fields, by treatment: ignored (`inert`), ignored with a warning (`hints`), or `refused`.

    A field that is in none of these is treated as a hint.
    """

    inert: Collection[str]  # such as a user's id, which only a bill would show
    # Each of these two maps a field to the values at which it asks for nothing.
    hints: Mapping[str, tuple[Any, ...]]
    refused: Mapping[str, tuple[Any, ...]]
    remedies: Mapping[str, str] = field(default_factory=dict)  # for the refused, if there is more to say


def check_fields(extras: Mapping[str, Any], known: Collection[str], fates: Fates) -> list[str]:
    """Return the warnings for a body's extra fields, or raise for one that is refused.

    An unknown field that resembles a `known` one is taken for a typo, and refused too.
    """
    check_limit("body", len(extras), 64, "unknown fields", "leave them out")
    warnings = []
    for name, value in extras.items():
        if name in fates.inert or value is None or value in fates.hints.get(name, fates.refused.get(name, ())):
            continue
        if name in fates.refused:
            remedy = fates.remedies.get(name, "leave it out")
            raise ApiError(400, "unsupported_parameter", f"this route cannot honour {name}; {remedy}", name)
        may_be_typo = name not in fates.hints and "." not in name
        if may_be_typo and (meant := difflib.get_close_matches(name[:80], known, 1, 0.85)):
            raise InputError(f"unknown field {name!r:.80}; did you mean {meant[0]!r}?", meant[0])
        warnings.append(left_out(f"the field {name!r:.80}"))
    return warnings


def extras_of(model: BaseModel, prefix: str = "") -> dict[str, Any]:
    """Return a body's undeclared fields, and under dotted names the non-empty ones of the objects nested in it."""
    extras = {
        prefix + name: each for name, each in (model.model_extra or {}).items() if not prefix or each not in EMPTY
    }
    for name in filter(model.model_fields_set.__contains__, type(model).model_fields):
        values = value if isinstance(value := getattr(model, name), list) else [value]
        if values and isinstance(values[0], BaseModel):
            for each in values:
                extras |= extras_of(each, f"{prefix}{name}.")
    return extras


def left_out(what: str, reason: str = "kvkeep does not use it") -> str:
    return f"{what} was left out, since {reason}"
