"""The policies that `compare` tries: specs, crossed with budgets."""

from collections.abc import Iterator, Sequence

from kvkeep.errors import InputError
from kvkeep.policies.base import Policy, PositionalPolicy, ScoredPolicy
from kvkeep.policies.positional import Full
from kvkeep.policies.registry import BUILT_IN, Registry
from kvkeep.spans import total

DEFAULT_POLICIES = "window", "sink", "h2o", "snapkv"
SMALLEST_DEFAULT_BUDGET = 16
MOST_CANDIDATES = 100


def default_policies(registry: Registry, has_shares: bool) -> list[Policy]:
    """A few built-in policies, `fade` for a model that has shares, and every plug-in that needs no parameter."""
    plugins = [
        name
        for name, policy in registry.classes.items()
        if policy not in BUILT_IN and not any(field.is_required() for field in policy.model_fields.values())
    ]
    return [registry.parse(spec) for spec in (*DEFAULT_POLICIES, *["fade"] * has_shares, *plugins)]


def default_budgets(length: int) -> list[int]:
    return sorted({max(SMALLEST_DEFAULT_BUDGET, length // share) for share in (16, 8, 4)})


def candidates(policies: Sequence[Policy], budgets: Sequence[int], context: int, has_shares: bool) -> list[Policy]:
    """Return them at their sizes and resolved, without `full`."""
    resolved = (each.resolve(context, has_shares=has_shares) for each in with_sizes(policies, budgets, context))
    found = {str(each): each for each in resolved}
    if not found:
        raise InputError("full is what the others are compared with; name a policy that evicts, such as sink", "policy")
    if len(found) > MOST_CANDIDATES:
        raise InputError(
            f"these policies and budgets make {len(found)} caches; {MOST_CANDIDATES} is the most", "policy"
        )
    return list(found.values())


def with_sizes(policies: Sequence[Policy], budgets: Sequence[int], context: int) -> Iterator[Policy]:
    """Yield the policies, without `full`. One that states its size keeps it, and any other is given each budget."""
    for policy in policies:
        if not isinstance(policy, Full):
            yield from [policy] if states_size(policy) else (_sized(policy, budget, context) for budget in budgets)


def check_budgets(policies: Sequence[Policy], budgets: Sequence[int]) -> None:
    if budgets and all(isinstance(policy, Full) or states_size(policy) for policy in policies):
        raise InputError("every policy states its own size, so --budget would do nothing; drop one or the other")


def states_size(policy: Policy) -> bool:
    return ("budget" if isinstance(policy, ScoredPolicy) else "window") in policy.model_fields_set


def _sized(policy: Policy, budget: int, context: int) -> Policy:
    if not isinstance(policy, PositionalPolicy):
        return policy.model_copy(update={"budget": budget})
    pinned = total(policy.model_copy(update={"window": 1, "recall": 0}).resolve(context).pinned)
    if budget <= pinned:
        raise InputError(f"{policy.name} pins {pinned} entries, so a budget of {budget} leaves no window; raise it")
    return policy.model_copy(update={"window": budget - pinned})
