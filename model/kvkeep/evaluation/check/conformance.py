"""Checks a policy against what kvkeep relies on, by running it in real caches."""

import difflib
import inspect
import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import CodeType

import torch
from pydantic import ValidationError

from kvkeep.backends.base import Backend
from kvkeep.backends.precision import Precision
from kvkeep.backends.reference.backend import ReferenceBackend
from kvkeep.errors import InputError, PolicyError
from kvkeep.evaluation.check.trial import Trial
from kvkeep.models.decoder import Decoder
from kvkeep.models.random import random_weights
from kvkeep.policies.base import Policy, ScoredPolicy
from kvkeep.policies.registry import Registry

CONTEXT, VOCABULARY = 8192, 1000
# Layers, heads, K/V heads and head size. The first has no two axes alike, and the second has axes of length 1.
MODELS = (3, 4, 2, 10), (1, 2, 1, 8)
SIZES = {"budget": 24, "first": 2, "window": 5, "stride": 4}, {"budget": 6, "first": 0, "window": 0, "stride": 1}
HOOKS = (
    *("attention_queries", "attention_half_life", "true_distances", "queries_kept", "wants_calibration"),
    *("head_shares", "merge_evicted", "default_window", "recall_window"),
)
TRIALS: dict[str, Callable[[Trial], None]] = {
    "scores": Trial.scores,
    "repeated token": Trial.repeated_token,
    "switch": Trial.switch,
    "budget": Trial.budget,
    "writes": Trial.writes,
    "determinism": Trial.determinism,
    "chunking": Trial.chunking,
}


def check_policy(policy: ScoredPolicy, model: str | os.PathLike[str] | None = None) -> None:
    """Raise an error that names the first check that `policy` fails. It needs no download and takes seconds.

    For a policy that fits only one model, give that model's hub name or folder.
    """
    for _ in run_checks(policy, model):
        pass


def run_checks(policy: ScoredPolicy, model: str | os.PathLike[str] | None = None) -> Iterator[str]:
    """Yield each check's name once it has passed."""
    if not isinstance(policy, ScoredPolicy):
        raise InputError(f"only an instance of a ScoredPolicy can be checked, such as MyPolicy(), not {policy!r}")
    for name, check in (("schema", _check_schema), ("spec", _check_spec)):
        with _checking(name, policy):
            check(policy)
        yield name
    models = [_random_model(*sizes) for sizes in MODELS] if model is None else [_real_model(os.fspath(model))]
    trials = [Trial(sized, *each) for sized in _sized(policy, models[0][0].shape.context) for each in models]
    for name, attempt in TRIALS.items():
        for trial in trials:
            with _checking(name, trial.policy):
                attempt(trial)
        yield name


def _random_model(layers: int, heads: int, kv_heads: int, head_dim: int) -> tuple[Backend, Decoder]:
    weights = random_weights(layers, heads, kv_heads, head_dim, VOCABULARY, CONTEXT)
    backend = ReferenceBackend(weights.shape, Precision(torch.float32, torch.float32), torch.device("cpu"), None)
    return backend, Decoder(weights, backend)


def _real_model(name: str) -> tuple[Backend, Decoder]:
    from kvkeep.models.load import load_model  # only now, since the other checks need neither the hub nor the kernels

    model = load_model(name, device="cpu")
    return model.backend, model.decoder


@contextmanager
def _checking(name: str, policy: Policy) -> Iterator[None]:
    # On tensors this small, more threads only wait for each other: on a busy machine, for ten times as long.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    except Exception as error:
        label = type(policy).__name__
        raise PolicyError(f"{label} fails the check '{name}': {error}", "policy") from error.__cause__ or error
    finally:
        torch.set_num_threads(threads)


def _check_schema(policy: ScoredPolicy) -> None:
    json.dumps(policy.model_json_schema(), allow_nan=False)
    queries = policy.attention_queries
    if queries != "all" and not (isinstance(queries, int) and queries >= 0):
        raise ValueError(f'attention_queries is {queries!r}; make it 0, a number of queries or "all"')
    if not isinstance(policy.queries_kept, int) or policy.queries_kept < 0:
        raise ValueError(f"queries_kept is {policy.queries_kept!r}; make it a number of queries")
    half_life = policy.attention_half_life
    if half_life is not None and not (queries == "all" and isinstance(half_life, int | float) and half_life > 0):
        raise ValueError('attention_half_life must be a property or a number above 0, with attention_queries = "all"')
    _check_spelling(type(policy))


def _check_spelling(policy: type[ScoredPolicy]) -> None:
    """A member that has nearly a hook's name, and that the policy's own code never uses, was meant to be that hook."""
    classes = [each for each in policy.__mro__ if each not in ScoredPolicy.__mro__]
    members = {name: member for each in classes for name, member in vars(each).items()}
    functions = [inspect.unwrap(getattr(member, "fget", member)) for each in classes for member in vars(each).values()]
    used = {name for each in functions if inspect.isfunction(each) for name in _names_in(each.__code__)}
    for name in sorted({*members, *policy.model_fields} - used - {*dir(ScoredPolicy), *ScoredPolicy.model_fields}):
        for hook in difflib.get_close_matches(name, [each for each in HOOKS if each not in members], 1, 0.8):
            raise ValueError(f"it has {name}, which nothing uses; did you mean {hook}?")


def _names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names_in(each) for each in code.co_consts if isinstance(each, CodeType)))


def _check_spec(policy: ScoredPolicy) -> None:
    """Sessions are stored, and replies are pasted, as specs."""
    registry, resolved = Registry(), policy.resolve(CONTEXT)
    registry.add(type(policy))
    for spec in (json.dumps(resolved.spec()), str(resolved)):
        if registry.parse(spec) != resolved:
            raise ValueError(f"{spec} reads back as another policy; keep parameters to numbers, booleans and words")


def _sized(policy: ScoredPolicy, context: int) -> list[ScoredPolicy]:
    """Return the policy at its own size, and at the small ones that its validators let a request ask for."""
    found = [policy]
    for sizes in SIZES:
        with suppress(ValidationError):
            found.append(policy.model_validate(policy.model_dump() | sizes | {"recall": 0}))
    return [each.resolve(context) for each in reversed(found)]
