"""llama.cpp as a contestant, through its C interface. Its time holds nothing but its forward pass and an argmax."""

import ctypes
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import llama_cpp as llama
import numpy as np

from kvkeep.backends.base import Floats
from kvkeep.errors import ModelError
from kvkeep.models.load import Model
from kvkeep_server.tools.bench.contestant import Trial
from kvkeep_server.tools.bench.gguf_export import export

BATCH = 512
Prompts = tuple[tuple[int, ...], ...]
_log: list[bytes] = []
_keep_log = llama.llama_log_callback(lambda level, text, data: _log.append(text))


def contestants(model: Model, file: Path | None, threads: int, scratch: Path) -> dict[str, "LlamaCpp"]:
    """Load llama.cpp with the GGUF file, or else with the model as F16 and as Q8_0.

    Each runs with flash attention off and on, and with its quantised weights repacked for the CPU and as they are.
    Which is fastest depends on the CPU and the measure. Repacking is left out if it changes nothing.
    """
    llama.llama_log_set(_keep_log, None)
    llama.llama_backend_init()
    paths = {"same file": file} if file else {name: scratch / f"{name}.gguf" for name in ("F16", "Q8_0")}
    if not file:
        export(model.folder, paths["F16"])
        quantising = llama.llama_model_quantize_default_params()
        quantising.ftype = llama.LLAMA_FTYPE_MOSTLY_Q8_0
        llama.llama_model_quantize(bytes(paths["F16"]), bytes(paths["Q8_0"]), ctypes.byref(quantising))
    found = {}
    for name, path in paths.items():
        layouts = []
        for repack in (False, True):
            weights, layout = _load(path, name, repack)
            if layout and layout in layouts:
                llama.llama_model_free(weights)
                continue
            layouts.append(layout)
            for flash in (False, True):
                label = f"llama.cpp {name}{', repacked' * repack}{', flash' * flash}"
                found[label] = LlamaCpp(weights, model.shape.vocabulary, threads, flash)
    return found


def _load(path: Path, name: str, repack: bool) -> tuple[Any, list[bytes]]:
    """Return the weights, and the lines of llama.cpp's log that say which kinds of buffer hold them."""
    options = llama.llama_model_default_params()
    options.use_extra_bufts = repack
    _log.clear()
    if not (weights := llama.llama_model_load_from_file(bytes(path), options)):
        raise ModelError(f"llama.cpp could not load this model as {name}; leave that peer out", "peer")
    return weights, [line for line in _log if b"model buffer size" in line]


def build() -> str:
    return f"llama-cpp-python {llama.__version__}: {llama.llama_print_system_info().decode()}"


class Saved(NamedTuple):
    """A context's whole state after its prompts. A recurrent model's could not be cut back to that point."""

    state: Any
    size: int
    first_tokens: list[int]

    @classmethod
    def of(cls, context: Any, first_tokens: list[int]) -> "Saved":
        state = (ctypes.c_uint8 * llama.llama_state_get_size(context))()
        return cls(state, llama.llama_state_get_data(context, state, len(state)), first_tokens)


class LlamaCpp:
    def __init__(self, weights: Any, vocabulary: int, threads: int, flash: bool) -> None:
        self._weights, self._vocabulary, self._threads, self._flash = weights, vocabulary, threads, flash
        self._batch = llama.llama_batch_init(BATCH, 0, 1)
        self._saved: dict[Prompts, Saved] = {}  # so that a long prompt is not read once more only to decode after it

    def _context(self, streams: int, length: int) -> Any:
        options = llama.llama_context_default_params()
        options.n_seq_max, options.n_ctx = streams, streams * (length + -length % 256)
        options.n_batch = options.n_ubatch = BATCH
        options.n_threads = options.n_threads_batch = self._threads
        options.flash_attn_type = int(self._flash)
        return llama.llama_init_from_model(self._weights, options)

    def _step(self, context: Any, rows: Sequence[tuple[int, int, int]], outputs: int) -> Floats:
        """Run one step, and return the last `outputs` logits. A row is a token, its position and its stream."""
        batch = self._batch
        batch.n_tokens = len(rows)
        for index, (token, position, stream) in enumerate(rows):
            batch.token[index], batch.pos[index], batch.seq_id[index][0] = token, position, stream
            batch.n_seq_id[index], batch.logits[index] = 1, index >= len(rows) - outputs
        if status := llama.llama_decode(context, batch):
            raise ModelError(f"llama.cpp's decode failed with status {status}")
        return np.ctypeslib.as_array(llama.llama_get_logits(context), (outputs, self._vocabulary))

    def _read(self, context: Any, prompt: list[int], stream: int = 0, every: bool = False) -> Floats:
        rows = [(token, position, stream) for position, token in enumerate(prompt)]
        parts = [rows[first : first + BATCH] for first in range(0, len(rows), BATCH)]
        return np.concatenate([self._step(context, part, len(part) if every else 1).copy() for part in parts])

    def decoding(self, prompts: Sequence[list[int]], count: int) -> Trial:
        start, context = len(prompts[0]), self._context(len(prompts), len(prompts[0]) + count)
        key = tuple(map(tuple, prompts))

        def trial() -> float:
            if key not in self._saved:
                firsts = [int(self._read(context, each, stream)[-1].argmax()) for stream, each in enumerate(prompts)]
                self._saved[key] = Saved.of(context, firsts)
            state, size, tokens = self._saved[key]
            if llama.llama_state_set_data(context, state, size) != size:
                raise ModelError("llama.cpp could not restore its state; leave that peer out", "peer")
            began = time.perf_counter()
            for position in range(start, start + count):
                rows = [(token, position, stream) for stream, token in enumerate(tokens)]
                tokens = self._step(context, rows, len(rows)).argmax(-1).tolist()
            return count * len(prompts) / (time.perf_counter() - began)

        return trial

    def reading(self, prompt: list[int]) -> Trial:
        context = self._context(1, len(prompt))

        def trial() -> float:
            llama.llama_memory_clear(llama.llama_get_memory(context), False)
            began = time.perf_counter()
            first = int(self._read(context, prompt)[-1].argmax())
            seconds = time.perf_counter() - began
            self._saved[(tuple(prompt),)] = Saved.of(context, [first])
            return len(prompt) / seconds

        return trial

    def logits(self, tokens: list[int]) -> Floats:
        return self._read(self._context(1, len(tokens)), tokens, every=True)[:-1]
