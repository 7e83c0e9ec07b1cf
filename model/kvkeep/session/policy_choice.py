"""Decides which policy a turn runs under: the session's current policy, or a newly resolved one."""

import json
from collections.abc import Sequence
from typing import NamedTuple

from kvkeep.errors import InputError
from kvkeep.models.shares import Shares
from kvkeep.policies.auto import Auto
from kvkeep.policies.base import Opening, Policy
from kvkeep.policies.registry import Spec
from kvkeep.session.requests import Generate
from kvkeep.session.state import State
from kvkeep.session.toolkit import Toolkit


class PolicyChoice(NamedTuple):
    """A resolved policy, with the shares and the spec that it was resolved from."""

    policy: Policy
    shares: Shares | None  # see `Switch.shares`
    spec: str | None  # see `State.spec`
    lacks_shares: bool  # the request wants calibrated shares, and the session has none


def spec_text(toolkit: Toolkit, specs: Sequence[Spec]) -> str:
    """Return a request's policy specs as canonical JSON, one a line. The text is empty if it names no policy."""
    given = (toolkit.policies.parse(spec) for spec in specs)
    fields = ({"name": each.name} | each.model_dump(mode="json", exclude_unset=True) for each in given)
    return "\n".join(sorted({json.dumps(each, sort_keys=True) for each in fields}))


def keeps_policy(toolkit: Toolkit, state: State, request: Generate) -> bool:
    """Whether the request asks for the policy that the chat already has.

    A request without a spec asks for the default, so it matches a chat that was itself given the default.
    """
    try:
        if not state.cache or spec_text(toolkit, request.policies) == state.spec:
            return bool(state.cache)
        return toolkit.choose_policy(request.policies, state.opening, bool(state.log.shares)) == state.cache.policy
    except InputError:
        return False


def choose_policy(toolkit: Toolkit, state: State, request: Generate, new_opening: Opening | None) -> PolicyChoice:
    """Choose a turn's policy. `new_opening` is given if the turn starts the stream, or replaces it from its start.

    A session keeps its policy if the request repeats its spec, or names none and is not a history. A history
    without a spec asks for the default. While the spec is unchanged, `auto` keeps its allowance.
    The session keeps its first shares, even empty ones, until it is rebuilt or its stream is replaced.
    """
    model, own, specs = toolkit.model, state.cache.policy if state.cache else None, request.policies
    spec: str | None = spec_text(toolkit, specs)
    if own and not specs and not request.is_history:
        spec, specs = state.spec, [own] if not new_opening or state.spec is None else state.spec.splitlines()
    shares = None if request.rebuild or new_opening else state.log.shares
    shares = shares if shares is not None and len(shares) in (0, model.shape.cache_heads) else model.shares or ()
    wants_shares = (toolkit.policies.parse(specs[0]) if specs else toolkit.default_policy).wants_calibration
    if own and spec == state.spec and not new_opening and not request.rebuild:
        policy = own
    else:
        allowance = own.budget if spec == state.spec and isinstance(own, Auto) else 0
        policy = toolkit.choose_policy(specs, new_opening or state.opening, bool(shares), allowance)
    if new_opening and new_opening.system_from == "request" and new_opening.first > (policy.limit or new_opening.first):
        problem = f"the system message and the tools have {new_opening.first} tokens, more than {policy} keeps"
        raise InputError(f"{problem}; leave first and system out of the policy, so that it pins them", "messages")
    return PolicyChoice(policy, shares if wants_shares else None, spec, wants_shares and not shares)
