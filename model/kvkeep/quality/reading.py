"""One sequence's way through the reader and the cache that a session would have."""

from array import array
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from kvkeep.backends.base import Chunk, Floats
from kvkeep.engine.engine import OBSERVED_ROWS
from kvkeep.engine.log import Log, Switch
from kvkeep.engine.reader import Reader
from kvkeep.errors import ModelError
from kvkeep.models.load import Model
from kvkeep.policies.base import Policy


class Reading:
    """It keeps hidden states, not logits, which are larger by the vocabulary over the width."""

    def __init__(self, model: Model, policy: Policy, tokens: Sequence[int]) -> None:
        self._model = model
        self._reader = Reader(model.backend, Log(array("I", tokens), [Switch(0, policy, True)]), None, len(tokens))
        self.hidden = np.empty((len(tokens), model.shape.width), np.float32)
        self.entries = np.empty(len(tokens), np.int64)  # that each token saw, itself included

    def read(self, end: int) -> None:
        """Up to position `end`, as the engine reads a prompt."""
        while room := self._reader.prepare(end):
            self._read(self._reader.take(min(room, self._model.backend.step_tokens[0])))

    def read_attention(self) -> Floats:
        """Read the rest, under a positional policy. Gives the mean attention that it pays, as [layers, positions]."""
        reader, backend, shape = self._reader, self._model.backend, self._model.shape
        positions = np.concatenate((reader.cache.held(), np.arange(reader.position, len(self.hidden))))
        chunk = reader.take(count := reader.prepare())
        size = 1, shape.layers, shape.kv_heads, len(positions)
        chunk.tallies = torch.zeros(size, dtype=backend.tally_dtype, device=backend.device)
        chunk.tally_counts = np.ones(count, np.int64)
        self._read(chunk)
        attention = np.zeros((shape.layers, len(self.hidden)), np.float32)
        attention[:, positions] = chunk.tallies[0].mean(1).cpu().numpy() / count
        return attention

    def _read(self, chunk: Chunk) -> None:
        count = len(chunk.tokens)
        rows = slice(self._reader.position - count, self._reader.position)
        self.hidden[rows] = self._model.decoder.read([chunk])
        recent = len(chunk.order) + np.arange(1, count + 1) - chunk.window_starts
        self.entries[rows] = recent + chunk.pin_ends - chunk.pin_start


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
