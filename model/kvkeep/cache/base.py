"""What the two kinds of cache share.

A step has two halves. `make_room` and `stage` describe the tokens to the model and add nothing to the cache. `accept`
then adds them. If the step fails in between, the cache is still as it was, unless `is_ahead` says otherwise.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from kvkeep.backends.base import Backend, Chunk, Integers, Slab
from kvkeep.cache.contents import Contents
from kvkeep.cache.entry_tensors import SessionFacts
from kvkeep.cache.pinned import Pinned
from kvkeep.policies.base import Policy


class Cache(ABC):
    """A session's K/V. It knows an entry by its read index: the number of tokens that it had read before that one."""

    def __init__(self, backend: Backend, policy: Policy, slab: Slab | None = None) -> None:
        """`slab` is that of an earlier cache with the same policy, whose K/V then need not be copied."""
        self.backend, self.policy = backend, policy
        self.limit = policy.limit or backend.shape.context  # in entries; like `entries`, it is a mean over heads
        self.slab = slab or backend.slab(self.limit * backend.shape.cache_heads)
        self.pinned = Pinned(range(*span) for span in policy.pinned)
        self.entries = 0
        self.most_entries = 0  # that the slab has ever held, which decides how much memory it takes
        self.tokens_read = 0
        self.table_row = 0  # the next token's row in a learned position table
        # `tokens_read` when the K/V of existing entries last changed. A saved copy from before then is out of date.
        self.rewritten_at = 0
        # True once it has evicted for a token that it has not accepted yet. No replay stops in that state.
        self.is_ahead = False

    def room(self, wanted: int) -> int:
        """How many of `wanted` tokens the next chunk can hold. Changes nothing."""
        return wanted

    @property
    def takes_drafts(self) -> bool:
        """Whether it can stage tokens of which only the first few may be accepted."""
        return True

    def make_room(self, session: SessionFacts) -> None:  # noqa: B027
        """Evict before `stage`, if the cache is full and evicts in batches."""

    def stage(self, tokens: Sequence[int], read_indices: Integers | None = None, has_drafts: bool = False) -> Chunk:
        """Make the chunk that reads these tokens, or only the first of them if the rest need a chunk of their own.

        `read_indices` is given for earlier tokens that are read again after `restart`.
        """
        if read_indices is None:
            read_indices = np.arange(self.tokens_read, self.tokens_read + len(tokens))
        self._staged_indices, self._has_drafts = read_indices, has_drafts
        return self._stage(tokens, read_indices)

    def accept(self, chunk: Chunk, count: int) -> None:
        """Add the tokens of the staged chunk, which the model has read: all or, if it has drafts, the first `count`."""
        self.is_ahead = True
        self._accept(chunk, count)
        self.most_entries = max(self.most_entries, self.entries)
        self.table_row += count
        if self._staged_indices[0] == self.tokens_read:
            self.tokens_read += count
            self.is_ahead = False

    def restart(self) -> None:
        """Drop every entry, and go back to row 0 of the learned position table. See `to_reread`."""
        contents = self.contents()
        self.fill(contents.only(np.zeros(contents.total, bool)))
        self.table_row, self.rewritten_at, self.is_ahead = 0, self.tokens_read, True

    def fill(self, contents: Contents) -> None:
        """Take over the contents of a cache with the same policy."""
        if contents.entries > self.limit:
            raise RuntimeError(f"{contents.entries} entries do not fit a cache of {self.limit}")
        self.most_entries = max(self.most_entries, contents.entries)
        self.entries, self.tokens_read = contents.entries, contents.tokens_read
        self.table_row, self.rewritten_at = contents.table_row, contents.rewritten_at
        self._fill(contents)

    def release_unpinned(self) -> None:  # noqa: B027
        """Drop what only a pin was holding, after `pinned` has changed. A scored cache waits until it is full."""

    def held(self) -> Integers:
        """The read indices that every layer and head holds."""
        return self.contents().in_every_head()

    @abstractmethod
    def contents(self) -> Contents: ...

    @abstractmethod
    def inherit(self, contents: Contents, earlier: Policy, session: SessionFacts) -> None:
        """Take over what this policy keeps of the contents that the `earlier` policy left."""

    @abstractmethod
    def to_reread(self, most: int) -> Integers:
        """The read indices that a restart reads again: the pinned and the newest, `most` at most."""

    @abstractmethod
    def _stage(self, tokens: Sequence[int], read_indices: Integers) -> Chunk: ...

    @abstractmethod
    def _accept(self, chunk: Chunk, count: int) -> None: ...

    @abstractmethod
    def _fill(self, contents: Contents) -> None: ...

    def _pinned_and_newest(self, read_indices: Integers, most: int) -> Integers:
        pinned = self.pinned.covers(read_indices)
        others = read_indices[~pinned]
        return np.union1d(read_indices[pinned], others[max(0, len(others) - (most - pinned.sum())) :])
