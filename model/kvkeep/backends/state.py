"""A session's fixed state: what the layers that do not grow remember of its text.

That is each sliding layer's window of K/V, each convolution's last inputs and each delta rule's matrices. No policy has
a say in it, and it cannot be cut back to an earlier position.
"""

from collections.abc import Sequence

import numpy as np
import torch

from kvkeep.backends.base import Backend, Chunk, Integers
from kvkeep.backends.matrices import Bytes
from kvkeep.backends.shape import SHIFT_TOKENS, Shape


class FixedState:
    """The state after some tokens. A step calls `stage`, runs the forward pass, and calls `accept`.

    The forward pass may change the state in place, so a state whose step has failed must be dropped.
    """

    def __init__(self, backend: Backend) -> None:
        self._tokens_read = 0
        self._recurrent = backend.recurrent_state() if backend.recurrent_floats else None
        self._windows = _Windows(backend, backend.shape.sliding) if backend.shape.sliding else None

    def room(self, wanted: int) -> int:
        """How many of `wanted` tokens the next chunk can hold."""
        return min(wanted, self._windows.room(self._tokens_read)) if self._windows else wanted

    def stage(self, chunk: Chunk, has_drafts: bool = False) -> None:
        """Attach the state to a chunk that a cache has staged."""
        chunk.recurrent, chunk.has_drafts = self._recurrent, has_drafts
        chunk.sliding = self._windows.chunk(self._tokens_read, chunk.tokens) if self._windows else None

    def accept(self, chunk: Chunk, count: int) -> None:
        """Move past the chunk's tokens: all of them or, if it has drafts, the first `count`."""
        if self._recurrent is not None and chunk.recurrent_after is not None:
            self._recurrent.copy_(chunk.recurrent_after[count - 1 if chunk.has_drafts else -1])
        if self._windows and chunk.sliding:
            self._windows.accept(self._tokens_read, chunk.sliding, count)
        self._tokens_read += count

    def save(self) -> Bytes:
        """Copy the state to host memory. Only a backend of the same model, kind and precision can restore it."""
        parts = [torch.tensor([self._tokens_read])]
        if self._recurrent is not None:
            parts.append(self._recurrent)
        if self._windows:
            parts.append(self._windows.slab.read(self._windows.filled_slots(self._tokens_read)))
        return np.concatenate([part.cpu().flatten().view(torch.uint8).numpy() for part in parts])

    def restore(self, saved: Bytes) -> None:
        saved = np.require(
            saved, requirements=["ALIGNED", "WRITEABLE"]
        )  # torch takes only arrays that could be written to
        self._tokens_read, rest = int(saved[:8].view(np.int64)[0]), torch.from_numpy(saved[8:])
        if self._recurrent is not None:
            self._recurrent.view(torch.uint8).copy_(rest[: self._recurrent.nbytes])
            rest = rest[self._recurrent.nbytes :]
        if self._windows and self._tokens_read:
            slots = self._windows.filled_slots(self._tokens_read)
            self._windows.slab.write(slots, rest.view(self._windows.dtype).view(*slots.shape, 2, -1))


class _Windows:
    """The sliding layers' K/V. Each head is a ring buffer, in which token t has the slot t modulo the window."""

    def __init__(self, backend: Backend, shape: Shape) -> None:
        self._size, self.dtype = shape.longest_distance, backend.precision.kv
        self.slab = backend.slab(shape.cache_heads * self._size, is_sliding=True)
        self._head_starts = np.arange(shape.cache_heads) * self._size

    def room(self, tokens_read: int) -> int:
        return self._size + SHIFT_TOKENS - self._rotary_position(tokens_read)

    def _rotary_position(self, tokens_read: int) -> int:
        return min(tokens_read, self._size + (tokens_read - self._size) % SHIFT_TOKENS)

    def chunk(self, tokens_read: int, tokens: Sequence[int]) -> Chunk:
        held = min(tokens_read, self._size - 1)
        first_start = held + 1 - self._size
        return Chunk(
            slab=self.slab,
            tokens=tokens,
            table_row=0,
            head_starts=self._head_starts,
            held=np.full(len(self._head_starts), held),
            order=np.arange(tokens_read - held, tokens_read) % self._size,
            window_starts=np.maximum(np.arange(first_start, first_start + len(tokens)), 0),
            pin_ends=np.zeros(len(tokens), np.int64),
            position_offset=self._rotary_position(tokens_read) - held,
        )

    def accept(self, tokens_read: int, chunk: Chunk, count: int) -> None:
        first = max(0, count - self._size)
        places = np.arange(tokens_read + first, tokens_read + count) % self._size
        self.slab.write(self._head_starts[:, None] + places, chunk.fresh[:, first:count])

    def filled_slots(self, tokens_read: int) -> Integers:
        return self._head_starts[:, None] + np.arange(min(tokens_read, self._size))
