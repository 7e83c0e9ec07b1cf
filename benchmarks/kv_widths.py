"""Compares narrow K/V with 16-bit K/V after a long text: its size, its KL, and the time that a further token takes.

python benchmarks/kv_widths.py TEXT --model HuggingFaceTB/SmolLM2-360M-Instruct
"""

import statistics
import time
from pathlib import Path

import numpy as np
import torch
import typer
from torch import Tensor

from kvkeep.cache.kinds import new_cache
from kvkeep.defaults import DEFAULT_MODEL
from kvkeep.models.load import Model, Width, load_model
from kvkeep.policies.positional import Full

CHUNK, TIMED_TOKENS = 192, 24


class Reading:
    """A model, and a full cache in which it has read some tokens."""

    def __init__(self, model: Model, tokens: list[int]) -> None:
        self.model, self._cache = model, new_cache(model.backend, Full(), is_scoring=False)
        self._hidden = np.concatenate([self._read(tokens[at : at + CHUNK]) for at in range(0, len(tokens), CHUNK)])[:-1]

    def _read(self, tokens: list[int]) -> np.ndarray:
        chunk = self._cache.stage(tokens)
        hidden = self.model.decoder.read([chunk]).copy()
        self._cache.accept(chunk, len(tokens))
        return hidden

    def _logprobs(self, first: int) -> Tensor:
        return torch.tensor(self.model.decoder.logits(self._hidden[first : first + CHUNK])).log_softmax(-1)

    def kl_from(self, exact: "Reading") -> float:
        pairs = ((exact._logprobs(at), self._logprobs(at)) for at in range(0, len(self._hidden), CHUNK))
        return sum(float((right.exp() * (right - own)).sum()) for right, own in pairs) / len(self._hidden)

    def time_token(self, token: int) -> float:
        start = time.perf_counter()
        self.model.decoder.logits(self._read([token]))
        return time.perf_counter() - start


def main(
    text: Path, model: str = DEFAULT_MODEL, tokens: int = 6000, skip: int = 100_000, threads: int | None = None
) -> None:
    """The weights are int8. `skip` is the number of characters to leave out at the text's start."""
    widths: list[Width] = ["auto", "int4"]
    models = [load_model(model, weights="int8", kv=kv, threads=threads) for kv in widths]
    ids = models[0].tokenizer.encode(text.read_text(encoding="utf-8")[skip:], opening=True)[:tokens]
    if len(ids) < tokens:
        raise typer.BadParameter(f"the text has only {len(ids)} tokens after its first {skip} characters")
    readings = [Reading(each, ids) for each in models]
    rounds = [[each.time_token(token) for each in readings] for token in ids[:TIMED_TOKENS]]
    for reading, seconds in zip(readings, zip(*rounds, strict=True), strict=True):
        backend, kl = reading.model.backend, 0 if reading is readings[0] else reading.kl_from(readings[0])
        size, pace = f"{backend.entry_bytes:,} bytes an entry", f"{1000 * statistics.median(seconds):.1f} ms a token"
        print(f"{backend.precision.kv_name}: {size}, KL {kl:.4f}, {pace}")


if __name__ == "__main__":
    typer.run(main)
