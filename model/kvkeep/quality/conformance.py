"""Checks a policy against what kvkeep relies on, by running it in real caches on tiny random models."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import cast

import numpy as np
import torch
from pydantic import ValidationError
from torch import Tensor

from kvkeep.backends.precision import Precision
from kvkeep.backends.reference.backend import ReferenceBackend
from kvkeep.cache.base import Cache
from kvkeep.cache.sizing import new_cache
from kvkeep.errors import InputError, PolicyError
from kvkeep.models.decoder import Decoder
from kvkeep.models.random import random_weights
from kvkeep.policies.base import Policy, ScoredPolicy
from kvkeep.policies.positional import Full
from kvkeep.policies.registry import Registry

CONTEXT, VOCABULARY, STEP = 8192, 1000, 256
# Layers, heads, K/V heads and head size. The first has no two axes alike, and the second has axes of length 1.
MODELS = (3, 4, 2, 10), (1, 2, 1, 8)
SIZES = {"budget": 24, "first": 2, "window": 5, "stride": 4}, {"budget": 6, "first": 0, "window": 0, "stride": 1}
EVICTIONS = 6


def check_policy(policy: ScoredPolicy) -> None:
    """Raise an error that names the first check that `policy` fails. It needs no download and takes seconds."""
    for _ in run_checks(policy):
        pass


def run_checks(policy: ScoredPolicy) -> Iterator[str]:
    """Gives each check's name once it has passed."""
    if not isinstance(policy, ScoredPolicy):
        raise InputError(f"only an instance of a ScoredPolicy can be checked, such as MyPolicy(), not {policy!r}")
    for name, check in (("schema", _check_schema), ("spec", _check_spec)):
        with _checking(name, policy):
            check(policy)
        yield name
    trials = [Trial(sized, *sizes) for sized in _sized(policy) for sizes in MODELS]
    for name, attempt in TRIALS.items():
        for trial in trials:
            with _checking(name, trial.policy):
                attempt(trial)
        yield name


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


def _check_spec(policy: ScoredPolicy) -> None:
    """Sessions are stored, and replies are pasted, as specs."""
    registry, resolved = Registry(), policy.resolve(CONTEXT)
    registry.add(type(policy))
    for spec in (json.dumps(resolved.spec()), str(resolved)):
        if registry.parse(spec) != resolved:
            raise ValueError(f"{spec} reads back as another policy; keep parameters to numbers, booleans and words")


def _sized(policy: ScoredPolicy) -> list[ScoredPolicy]:
    """At its own size, and at the small ones that its validators let a request ask for."""
    found = [policy]
    for sizes in SIZES:
        with suppress(ValidationError):
            found.append(policy.model_validate(policy.model_dump() | sizes | {"recall": 0}))
    return [each.resolve(CONTEXT) for each in reversed(found)]


class Trial:
    """One policy, one model and one stream of tokens."""

    def __init__(self, policy: ScoredPolicy, layers: int, heads: int, kv_heads: int, head_dim: int) -> None:
        weights = random_weights(layers, heads, kv_heads, head_dim, VOCABULARY, CONTEXT)
        precision = Precision(torch.float32, torch.float32)
        self.backend = ReferenceBackend(weights.shape, precision, torch.device("cpu"), None)
        self.policy, self.decoder = policy, Decoder(weights, self.backend)
        count = policy.budget + (EVICTIONS if policy.budget < STEP else 2) * cast(int, policy.stride)
        self.tokens = np.random.default_rng(0).integers(VOCABULARY, size=count).tolist()

    def read(self, tokens: Sequence[int], step: int = STEP, cache: Cache | None = None) -> Cache:
        cache = cache or new_cache(self.backend, self.policy, self.policy.budget)
        while tokens:
            chunk = cache.stage(tokens[:step])
            self.decoder.read([chunk])
            cache.accept(chunk)
            tokens = tokens[len(chunk.tokens) :]
        return cache

    def kept(self, step: int = STEP) -> Tensor:
        contents = self.read(self.tokens, step).contents()
        return torch.from_numpy(contents.read_indices).view(len(contents.counts), -1)

    def scores(self) -> None:
        self.read(self.tokens)

    def repeated_token(self) -> None:
        """Equal tokens have equal values in the first layer, so a score that divides by their spread is NaN."""
        self.read([1] * len(self.tokens))

    def switch(self) -> None:
        """After a switch there can be more entries than the budget, and no attention has been counted yet."""
        earlier = self.read(self.tokens, cache=new_cache(self.backend, Full(), len(self.tokens)))
        self.read([]).inherit(earlier.contents(), earlier.policy)

    def budget(self) -> None:
        policy, kept, count = self.policy, self.kept(), len(self.tokens)
        protected = torch.tensor([*range(cast(int, policy.first)), *range(count - cast(int, policy.window), count)])
        if policy.limit != policy.budget or (torch.isin(kept, protected).sum(-1) != len(protected)).any():
            raise ValueError("the budget or the protected entries were not kept; override nothing but score")

    def determinism(self) -> None:
        if not torch.equal(self.kept(), self.kept()):
            raise ValueError(
                "the same tokens kept different entries the second time, so a stored session could not be replayed; "
                "keep no state between calls, and seed any noise from entries.positions"
            )

    def chunking(self) -> None:
        if not torch.equal(self.kept(), self.kept(step=1 + self.policy.budget // 20)):
            raise ValueError("reading in smaller chunks kept different entries; use only `entries` and the parameters")


TRIALS: dict[str, Callable[[Trial], None]] = {
    "scores": Trial.scores,
    "repeated token": Trial.repeated_token,
    "switch": Trial.switch,
    "budget": Trial.budget,
    "determinism": Trial.determinism,
    "chunking": Trial.chunking,
}
