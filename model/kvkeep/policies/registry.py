"""The policies that a process knows, and the specs that name them."""

import json
import re
from collections.abc import Iterable
from typing import Any

from pydantic import ValidationError

from kvkeep.errors import InputError
from kvkeep.policies.auto import Auto
from kvkeep.policies.base import Policy
from kvkeep.policies.fade import Fade
from kvkeep.policies.plugins import find_plugins
from kvkeep.policies.positional import Block, Full, Sink, Window
from kvkeep.policies.scored import HeavyHitters, KeyDiff, KeyNorm, Random, SnapKV, Tova

BUILT_IN: tuple[type[Policy], ...] = (
    *(Auto, Full, Window, Sink, Block),
    *(HeavyHitters, Tova, SnapKV, KeyDiff, KeyNorm, Random, Fade),
)
Spec = str | dict[str, Any] | Policy


class Registry:
    """The built-in policies, those of installed packages, and those of `plugins`: module names or files."""

    def __init__(self, plugins: Iterable[str] = ()) -> None:
        self.classes: dict[str, type[Policy]] = {}
        for policy in (*BUILT_IN, *find_plugins(plugins)):
            self.add(policy)

    def add(self, policy: type[Policy]) -> None:
        name = policy.model_fields["name"].default
        if not isinstance(name, str) or not re.fullmatch(r"[a-z0-9][a-z0-9_.-]{0,63}", name):
            raise InputError(f"{policy.__name__} needs a default `name` of lower-case letters, digits and -", "plugin")
        if self.classes.setdefault(name, policy) is not policy:
            raise InputError(f"two policies are named {name!r}; rename {policy.__name__}'s", "plugin")

    def parse(self, spec: Spec) -> Policy:
        """Make a policy from `{"name": "sink", "window": 16}`, that object's JSON, or `sink:window=16`.

        A policy object is returned as it is, and its class becomes known.
        """
        if isinstance(spec, Policy):
            self.add(type(spec))
            return spec
        typed = not isinstance(spec, str) or spec.lstrip().startswith("{")
        fields = spec if not isinstance(spec, str) else _from_json(spec) if typed else _from_text(spec)
        name = fields.get("name")
        if not isinstance(name, str) or name not in self.classes:
            problem = "the policy has no name" if name is None else f"unknown policy {name!r:.80}"
            raise InputError(f"{problem}; the known ones are {', '.join(self.classes)}", "policy")
        policy = self.classes[name]
        try:
            if typed:
                return policy.model_validate_json(json.dumps(fields), strict=True)
            return policy.model_validate(fields)
        except ValidationError as error:
            fault = error.errors()[0]
            where = f"{fault['loc'][0]!s:.80}: " if fault["loc"] else ""
            known = ", ".join(field for field in policy.model_fields if field != "name") or "none"
            raise InputError(f"policy {name}: {where}{fault['msg']}; its parameters: {known}", "policy") from error


def _from_json(spec: str) -> dict[str, Any]:
    try:
        return json.loads(spec)
    except (ValueError, RecursionError) as error:
        raise InputError(f"the policy is not valid JSON: {error}", "policy") from error


def _from_text(spec: str) -> dict[str, Any]:
    name, _, parameters = spec.partition(":")
    fields = {"name": name.strip()}
    for parameter in filter(str.strip, parameters.split(",")):
        key, equals, value = (part.strip() for part in parameter.partition("="))
        if not equals or key in fields:
            problem = "is given twice" if equals else "has no value"
            raise InputError(f"policy parameter {key!r:.80} {problem}; write sink:first=8,window=16", "policy")
        fields[key] = value
    return fields
