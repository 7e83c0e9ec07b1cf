"""A policy in a real cache, and the things that must hold of it there. Each method raises if its check fails."""

from array import array
from collections.abc import Sequence
from typing import cast

import numpy as np
import torch

from kvkeep.backends.base import Backend
from kvkeep.cache.contents import Contents
from kvkeep.cache.entry_tensors import EntryTensors
from kvkeep.chat.messages import Role
from kvkeep.engine.log import Event, Log, RoleStart, Switch
from kvkeep.engine.reader import Reader
from kvkeep.models.decoder import Decoder
from kvkeep.policies.base import ScoredPolicy
from kvkeep.policies.positional import Full

STEP, EVICTIONS = 256, 6
ROLES: tuple[Role, ...] = ("system", "user", "assistant")


class Trial:
    """One policy, one model and one stream of tokens."""

    def __init__(self, policy: ScoredPolicy, backend: Backend, decoder: Decoder) -> None:
        self._backend, self._decoder, self.policy = backend, decoder, policy
        random = np.random.default_rng(0)
        count = policy.budget + (EVICTIONS if policy.budget < STEP else 2) * cast(int, policy.stride)
        self._tokens = random.integers(backend.shape.vocabulary, size=count).tolist()
        self._shares = tuple(random.integers(1, 9, backend.shape.cache_heads).tolist())

    def _read(self, tokens: Sequence[int], step: int = STEP, switch_at: int = 0) -> Reader:
        """Read under `full` up to `switch_at`, and from there under the policy."""
        events: list[Event] = [Switch(0, Full(), "rebuild")] if switch_at else []
        events.append(Switch(switch_at, self.policy, "switch" if switch_at else "rebuild", self._shares))
        roles = [RoleStart(len(tokens) * part // 4, role) for part, role in enumerate(ROLES)]
        reader = Reader(self._backend, Log(array("I", tokens), events, roles))
        while room := reader.prepare():
            chunk = reader.take(min(room, step))
            reader.accept(chunk, self._decoder.read([chunk]))
        return reader

    def _contents(self, step: int = STEP) -> Contents:
        return self._read(self._tokens, step).cache.contents()

    def scores(self) -> None:
        self._read(self._tokens)

    def repeated_token(self) -> None:
        """Equal tokens have equal values in the first layer, so a score that divides by their spread is NaN."""
        self._read([1] * len(self._tokens))

    def switch(self) -> None:
        """Check a switch to the policy, after which the cache can be over its budget, with no attention counted yet."""
        tokens = self._tokens[: self._backend.shape.context]
        self._read(tokens, switch_at=len(tokens))

    def budget(self) -> None:
        policy, count = self.policy, len(self._tokens)
        protected = [*range(cast(int, policy.first)), *range(count - cast(int, policy.window), count)]
        if policy.limit != policy.budget or not np.isin(protected, self._contents().in_every_head()).all():
            raise ValueError("the budget or the protected entries were not kept; override nothing but the hooks")

    def writes(self) -> None:
        """Check that the policy does not write into `Entries`. Those are copies, so writing has no effect."""
        reader = self._read(self._tokens[: self.policy.budget])
        tensors = EntryTensors(self._backend, self.policy, reader.cache.contents(), reader)
        entries, untouched = tensors.entries(), tensors.entries()
        self.policy.score(entries)
        for name in ("keys", "values", "biases"):
            if name in vars(entries) and not torch.equal(getattr(entries, name), getattr(untouched, name)):
                raise ValueError(
                    f"score writes into entries.{name}, which is a copy, so the cache does not change; return new "
                    "values or biases from merge_evicted, or work on a clone"
                )

    def determinism(self) -> None:
        if _differ(self._contents(), self._contents()):
            raise ValueError(
                "the same tokens kept different entries the second time, so a stored session could not be replayed; "
                "keep no state between calls, and seed any noise from entries.positions"
            )

    def chunking(self) -> None:
        if _differ(self._contents(), self._contents(step=1 + self.policy.budget // 20)):
            raise ValueError("reading in smaller chunks kept different entries; use only `entries` and the parameters")


def _differ(one: Contents, other: Contents) -> bool:
    if not np.array_equal(one.counts, other.counts) or not np.array_equal(one.read_indices, other.read_indices):
        return True
    biases = [each.extras.get("biases", 0) for each in (one, other)]
    rows = [each.rows().float().cpu() for each in (one, other)]
    return not (np.allclose(biases[0], biases[1], atol=1e-3) and np.allclose(rows[0], rows[1], atol=1e-2))
