"""The cache of scored policies. Each head chooses its own entries."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from kvkeep.backends.base import Backend, Chunk, Integers, Slab, Tallies
from kvkeep.backends.shape import Shape
from kvkeep.cache.base import Cache
from kvkeep.cache.contents import Contents
from kvkeep.cache.entry_tensors import SessionFacts
from kvkeep.cache.eviction import Survivors, evict
from kvkeep.policies.base import Policy, ScoredPolicy, overrides


def scored_capacity(policy: ScoredPolicy, entries: int) -> int:
    """The mean slots in a head, for a cache that has held so many entries. It doubles, since growing moves all K/V.

    A cache that takes over a positional one's slab has all its slots at once, and so its K/V never moves to grow.
    """
    return policy.limit if policy.plain_entries else min(policy.limit, max(64, 1 << (entries - 1).bit_length()))


def tally_count(policy: ScoredPolicy) -> int:
    """How many running sums of attention the policy needs.

    A sum over the newest queries needs one for each coming eviction that a query could still count for.
    """
    queries = policy.attention_queries
    return 1 if queries == "all" else -(-queries // cast(int, policy.stride))


def keeps_distances(policy: ScoredPolicy, shape: Shape) -> bool:
    """A learned position is part of the K/V, so such a model has true distances under every policy."""
    return policy.true_distances and not shape.learned_positions


class ScoredCache(Cache):
    """The heads lie end to end in the slab.

    Each has its entries, oldest first, and then the same number of free slots. So a head takes only the room that it
    uses, however unequal the heads are.

    With true distances, an entry's rotary position is its read index minus the `origin`, or 0 if it is older than that.
    Each eviction moves the origin up, so that no distance is longer than the model was trained for.
    """

    policy: ScoredPolicy

    def __init__(self, backend: Backend, policy: ScoredPolicy, slab: Slab | None = None) -> None:
        super().__init__(backend, policy, slab)
        shape = backend.shape
        self._stride = cast(int, policy.stride)
        self._decay = 0.5 ** (1 / policy.attention_half_life) if policy.attention_half_life else 1.0
        self._make_tables(scored_capacity(policy, 0))
        self._counts = np.zeros(shape.cache_heads, np.int64)
        self._head_starts = np.arange(shape.cache_heads) * self._capacity
        self._origin = 0
        self._lead, self._columns = 0, np.arange(self._capacity)  # the largest head holds `_lead` more than the mean
        # A ring buffer, in which a token's queries are at its read index modulo the length.
        self._queries = np.zeros((shape.layers, shape.heads, policy.queries_kept, shape.head_dim), np.float32)

    def _make_tables(self, capacity: int) -> None:
        """Make the tables that have a value for each slot. The last two exist only for a policy that needs them."""
        policy, shape = self.policy, self.backend.shape
        self._capacity, slots = capacity, shape.cache_heads * capacity
        self._read_indices = np.zeros(slots, np.int64)
        self._tallies = np.zeros((tally_count(policy), slots), self.backend.tally_dtype)
        self._positions = np.arange(slots) % capacity if keeps_distances(policy, shape) else None
        self._biases = np.zeros(slots, np.float32) if overrides(policy, "merge_evicted") else None

    def room(self, wanted: int) -> int:
        return min(wanted, self.limit - self.entries or self._stride)

    @property
    def takes_drafts(self) -> bool:
        return len(self._tallies) <= 1  # see `_staged_tallies`

    def make_room(self, session: SessionFacts) -> None:
        if self.entries == self.limit:
            survivors = self._survivors(self.contents(), session)
            self.is_ahead = True
            self._keep(survivors)

    def _stage(self, tokens: Sequence[int], read_indices: Integers) -> Chunk:
        count = self.room(len(tokens))
        if self.entries + count > self._capacity:
            self.most_entries = self.entries + count
            self._fill(self.contents())
        zeros = np.zeros(count, np.int64)
        return Chunk(
            slab=self.slab,
            tokens=tokens[:count],
            table_row=self.table_row,
            head_starts=self._head_starts,
            held=self._counts,
            order=self._columns[: self._lead + self.entries],
            window_starts=zeros,
            pin_ends=zeros,
            positions=self._positions,
            biases=self._biases,
            tallies=self._staged_tallies(count),
            wants_queries=bool(self._queries.size),
        )

    def _staged_tallies(self, count: int) -> Tallies | None:
        """A copy of the tallies, for the next `count` tokens to add to.

        With drafts there is a copy for each number of tokens that may be accepted. Copy j lacks the last j tokens.
        """
        queries, sums, decay = self.policy.attention_queries, self._tallies, self._decay
        if not queries:
            return None
        if queries == "all":
            counts = np.array([1] * count)
        else:
            before_eviction = self.limit - 1 - self.entries - np.arange(count)  # tokens to come after each
            counts = np.maximum(0, -((before_eviction - queries) // self._stride))
        if self._has_drafts:
            return Tallies(sums.repeat(count, axis=0), self._head_starts, counts * np.arange(count, 0, -1), decay)
        return Tallies(sums.copy(), self._head_starts, counts, decay)

    def _accept(self, chunk: Chunk, count: int) -> None:
        slots = (self._head_starts + self._counts)[:, None] + np.arange(count)
        self.slab.write(slots, chunk.fresh[:, :count])
        self._read_indices[slots] = self._staged_indices[:count]
        self._counts, self.entries = self._counts + count, self.entries + count
        if chunk.tallies:
            self._tallies = chunk.tallies.sums[[len(chunk.tokens) - count]] if self._has_drafts else chunk.tallies.sums
        if (length := self._queries.shape[2]) and self._staged_indices[0] == self.tokens_read:
            newest = chunk.queries[:, :, :count][:, :, -length:].cpu().numpy()
            self._queries[:, :, self._staged_indices[:count][-length:] % length] = newest

    def contents(self) -> Contents:
        slots = self._slots()
        extras: dict[str, NDArray[np.floating]] = {"tallies": self._tallies.take(slots, axis=1)}
        carried: dict[str, NDArray[Any]] = {}
        if self._biases is not None:
            extras["biases"] = self._biases[slots]
        if self._positions is not None:
            carried["origin"] = np.array([self._origin])
        if self._queries.size:
            carried["queries"] = self._queries.copy()
        counters = self.tokens_read, self.table_row, self.rewritten_at
        return Contents(self._counts, self._read_indices[slots], self.slab, slots, *counters, extras, carried)

    def _fill(self, contents: Contents) -> None:
        if (capacity := scored_capacity(self.policy, self.most_entries)) > self._capacity:
            self._make_tables(capacity)
        free = self._capacity - self.entries
        sizes = contents.counts + free
        self._counts, self._head_starts = contents.counts, np.cumsum(sizes) - sizes
        self._lead, self._columns = int(contents.counts.max()) - self.entries, np.arange(sizes.max())
        slots, tallies = self._slots(), contents.extras["tallies"]
        contents.move_to(self.slab, slots)
        self._read_indices[slots] = contents.all_read_indices()
        self._tallies[:] = 0
        self._tallies[: len(tallies), slots] = tallies
        if self._biases is not None:
            self._biases[:] = 0
            self._biases[slots] = contents.extras.get("biases", 0)
        if self._queries.size:
            self._queries[:] = contents.carried["queries"]
        if self._positions is not None:
            # The free slots get the positions of the tokens that will fill them.
            coming = (self._head_starts + self._counts)[:, None] + np.arange(free)
            self._read_indices[coming] = self.tokens_read + np.arange(free)
            self._origin = int(contents.carried["origin"][0])
            np.maximum(self._read_indices - self._origin, 0, out=self._positions)

    def inherit(self, contents: Contents, earlier: Policy, session: SessionFacts) -> None:
        extras, carried = dict(contents.extras), {}
        # Only a sum over all queries means the same under another budget. Other attention is counted anew.
        if (
            "tallies" not in extras
            or not self.policy.attention_queries == getattr(earlier, "attention_queries", 0) == "all"
        ):
            extras["tallies"] = np.zeros((len(self._tallies), contents.total), self._tallies.dtype)
        if self._queries.size:
            queries = contents.carried.get("queries", np.empty(0))
            carried["queries"] = queries if queries.shape == self._queries.shape else np.zeros_like(self._queries)
        contents = self._with_new_origin(replace(contents, extras=extras, carried=carried))
        self._keep(self._survivors(contents, session) if contents.entries > self.limit else Survivors(contents))

    def to_reread(self, most: int) -> Integers:
        held = self.held()
        newest = np.arange(max(sum(map(len, self.pinned.by_policy)), self.tokens_read - most), self.tokens_read)
        candidates = np.union1d(held[self.pinned.covers(held)], newest)
        return self._pinned_and_newest(candidates, min(most, self.limit - self._stride))

    def _survivors(self, contents: Contents, session: SessionFacts) -> Survivors:
        kept, values = evict(
            self.backend, self.policy, contents, self.pinned.covers(contents.all_read_indices()), session
        )
        if self.policy.attention_queries != "all":  # the first tally was this eviction's
            kept = replace(kept, extras=kept.extras | {"tallies": kept.extras["tallies"][1:]})
        return Survivors(self._with_new_origin(kept), values)

    def _keep(self, survivors: Survivors) -> None:
        self.fill(survivors.contents)
        if survivors.values is not None:
            self.contents().write_values(self.backend.codec, survivors.values)

    def _with_new_origin(self, contents: Contents) -> Contents:
        """Clip distances at half the trained length, or at the cache's size if that is more."""
        if self._positions is None:
            return contents
        trained, tokens_to_come = self.backend.shape.longest_distance, max(0, self.limit - contents.entries)
        longest = max(trained // 2, min(contents.entries, trained - tokens_to_come))
        origin = max(0, contents.tokens_read - longest) if contents.entries < contents.tokens_read else 0
        return replace(contents, carried=contents.carried | {"origin": np.array([origin])})

    def _slots(self) -> Integers:
        firsts = np.cumsum(self._counts) - self._counts
        return np.repeat(self._head_starts - firsts, self._counts) + np.arange(self._counts.sum())
