"""Lays a cache's contents out as the padded tensors that a policy sees."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvkeep.backends.base import Backend, Integers
from kvkeep.backends.codec import KEY, VALUE
from kvkeep.backends.shape import Rotary
from kvkeep.cache.contents import Contents
from kvkeep.models.shares import Shares
from kvkeep.policies.base import ScoredPolicy
from kvkeep.policies.entries import Entries


class SessionFacts(Protocol):
    """What the session knows and its cache does not. Only an eviction asks for it."""

    @property
    def shares(self) -> Shares | None: ...

    def token_ids(self, read_indices: Integers) -> Integers: ...

    def roles(self, read_indices: Integers) -> Integers:
        """Indexes into `Entries.ROLES`."""


@dataclass
class EntryTensors:
    """Builds, on demand, the padded tensors that a policy sees during one eviction."""

    backend: Backend
    policy: ScoredPolicy
    contents: Contents
    session: SessionFacts

    def __post_init__(self) -> None:
        shape, counts = self.backend.shape, self.contents.counts
        width = int(counts.max())
        self.size = shape.layers, shape.kv_heads, width
        self.is_even = width * len(counts) == self.contents.total
        self.is_held = (np.arange(width) >= (width - counts)[:, None]).reshape(self.size)
        self._origin = self.contents.carried.get("origin")
        self.next_position = width if self._origin is None else self.contents.tokens_read - int(self._origin[0])

    def entries(self) -> Entries:
        tallies = self.contents.extras["tallies"]
        attention = self.padded(tallies[0]) if len(tallies) else None
        return Entries(self.padded(self.contents.all_read_indices()), attention, self._keys, self._values, self)

    def padded(self, flat: NDArray[Any]) -> Tensor:
        """Pad values from [total] to [layers, kv_heads, entries], on the model's device."""
        return torch.from_numpy(self._pad(flat)).to(self.backend.device)

    def unpadded(self, padded: NDArray[Any]) -> NDArray[Any]:
        return padded.ravel() if self.is_even else padded[self.is_held]

    def held(self) -> Tensor:
        return torch.tensor(self.is_held, device=self.backend.device)

    def value_norms(self) -> Tensor:
        return self.padded(self.contents.value_norms(self.backend.codec))

    def token_ids(self) -> Tensor:
        read_indices, places = np.unique(self.contents.all_read_indices(), return_inverse=True)
        return self.padded(self.session.token_ids(read_indices)[places])

    def roles(self) -> Tensor:
        return self.padded(self.session.roles(self.contents.all_read_indices()))

    def queries(self) -> Tensor:
        if (ring := self.contents.carried.get("queries")) is None:
            raise ValueError("entries.queries needs the class to set queries_kept to a number")
        oldest_first = np.roll(ring, -self.contents.tokens_read, axis=2)
        # The ring holds zeros until the cache has read enough tokens under this policy.
        oldest_first = oldest_first[:, :, oldest_first.any((0, 1, 3)).argmax() :]
        return torch.from_numpy(oldest_first).unflatten(1, (self.size[1], -1)).to(self.backend.device)

    def biases(self) -> Tensor:
        return self.padded(self.contents.extras.get("biases", np.zeros(self.contents.total, np.float32))).clone()

    def calibrated_shares(self) -> Tensor:
        known = self.session.shares if self.policy.wants_calibration else None
        shares = np.array(known or [1] * len(self.contents.counts), np.float32)
        return torch.from_numpy(shares / shares.mean()).view(self.size[:2]).to(self.backend.device)

    def rotate(self, vectors: Tensor, positions: Tensor) -> Tensor:
        """Where layers rotate differently, the vectors' first axis must be the layer, or else layer 0's way is used."""
        rotaries, positions = self.backend.shape.rotaries, torch.as_tensor(positions).cpu()
        if len(set(rotaries)) == 1 or vectors.ndim < 4:
            return _rotated(vectors, positions, rotaries[0])
        layers = zip(vectors, positions.expand(vectors.shape[:-1]), rotaries, strict=True)
        return torch.stack([_rotated(*layer) for layer in layers])

    def _keys(self) -> Tensor:
        keys = self._decode(KEY)
        if self._origin is None:
            return self.rotate(keys, torch.arange(self.next_position))
        return self.rotate(keys, self.padded(np.maximum(self.contents.all_read_indices() - self._origin, 0)))

    def _values(self) -> Tensor:
        return self._decode(VALUE)

    def _decode(self, part: int) -> Tensor:
        """Read all keys or all values as floats, [layers, kv_heads, entries, head_dim]."""
        rows = self.contents.rows(self._pad(np.arange(self.contents.total)))[..., part, :].to(self.backend.device)
        heads = torch.arange(len(self.contents.counts), device=rows.device).view(*self.size[:2], 1)
        return self.backend.codec.decode(rows, part, heads).contiguous()

    def _pad(self, flat: NDArray[Any]) -> NDArray[Any]:
        return (flat if self.is_even else flat.repeat(self._repeats)).reshape(self.size)

    @cached_property
    def _repeats(self) -> Integers:
        """How often each entry stands in the padded tensors: once, but for each head's oldest."""
        counts, repeats = self.contents.counts, np.ones(self.contents.total, np.int64)
        repeats[counts.cumsum() - counts] += self.size[2] - counts
        return repeats


def _rotated(vectors: Tensor, positions: Tensor, rotary: Rotary) -> Tensor:
    distinct, places = positions.unique(return_inverse=True)
    rotations = torch.from_numpy(rotary.rotations(distinct.numpy()))[places].to(vectors.device)
    pairs = torch.view_as_complex(vectors.float().contiguous().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * rotations).flatten(-2)
