"""Reads a text into the cache that a session would have, and keeps what the model computed for each token."""

from array import array
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from kvkeep.backends.base import Chunk, Floats, Tallies
from kvkeep.engine.log import Log, Switch
from kvkeep.engine.reader import Reader
from kvkeep.engine.turn import OBSERVED_ROWS
from kvkeep.errors import ModelError
from kvkeep.models.load import Model
from kvkeep.policies.base import Policy


class Reading:
    """One text under one policy. It keeps hidden states, since logits would take many times the memory."""

    def __init__(self, model: Model, policy: Policy, tokens: Sequence[int]) -> None:
        self._model = model
        log = Log(array("I", tokens), [Switch(0, policy, "rebuild", shares=model.shares)])
        self._reader = Reader(model.backend, log)
        self.hidden = np.empty((len(tokens), model.shape.width), np.float32)
        self.entries = np.empty(len(tokens), np.int64)  # that each token saw, itself included

    def read(self, end: int) -> None:
        """Read up to position `end`, as the engine reads a prompt."""
        while room := self._reader.prepare(end):
            self._read(self._reader.take(min(room, self._model.backend.step_tokens[0])))

    def read_attention(self) -> Floats:
        """Read the rest, under a positional policy. Gives the mean attention that it pays, as [layers, positions]."""
        reader, backend, shape = self._reader, self._model.backend, self._model.shape
        attention, count = np.zeros((shape.layers, len(self.hidden)), np.float32), reader.backlog
        while room := reader.prepare():
            chunk = reader.take(room)
            held = reader.cache.held()
            # The chunk leaves out the held entries that none of its tokens attends to.
            held = np.concatenate((held[: chunk.pin_ends[0]], held[len(held) - len(chunk.order) + chunk.pin_ends[0] :]))
            positions = np.concatenate((held, reader.position + np.arange(len(chunk.tokens))))
            sums = np.zeros((1, shape.cache_heads * len(positions)), backend.tally_dtype)
            head_starts = np.arange(shape.cache_heads) * len(positions)
            chunk.tallies = Tallies(sums, head_starts, np.ones(len(chunk.tokens), np.int64))
            self._read(chunk)
            attention[:, positions] += sums.reshape(shape.layers, shape.kv_heads, -1).mean(1) / count
        return attention

    def _read(self, chunk: Chunk) -> None:
        count = len(chunk.tokens)
        rows = slice(self._reader.position, self._reader.position + count)
        self.hidden[rows] = self._model.decoder.read([chunk])
        self._reader.accept(chunk, self.hidden[rows])
        self.entries[rows] = chunk.held.mean() + np.arange(1, count + 1) - chunk.window_starts + chunk.pin_ends


def logprobs(model: Model, hidden: Floats) -> Iterator[Tensor]:
    """The next token's distribution after each row, a few rows at a time."""
    for first in range(0, len(hidden), OBSERVED_ROWS):
        yield torch.from_numpy(model.decoder.logits(hidden[first : first + OBSERVED_ROWS])).log_softmax(-1)


def losses(model: Model, hidden: Floats, targets: Sequence[int]) -> Tensor:
    wanted = torch.tensor(targets)[:, None].split(OBSERVED_ROWS)
    return finite(-torch.cat([rows.gather(1, at) for rows, at in zip(logprobs(model, hidden), wanted, strict=True)]))[
        :, 0
    ]


def finite(values: Tensor) -> Tensor:
    if not values.isfinite().all():
        raise ModelError("the model's logits are not finite; its weights may be damaged")
    return values.double()
