"""From a hub name or a folder to a model that is ready to run."""

import hashlib
import json
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args

import torch
from safetensors import SafetensorError

from kvkeep.backends.base import Backend
from kvkeep.backends.layers import Weights
from kvkeep.backends.precision import Precision
from kvkeep.backends.shape import Shape
from kvkeep.defaults import DEFAULT_MODEL
from kvkeep.errors import InputError, ModelError
from kvkeep.models.checkpoint import Tensors, read_json
from kvkeep.models.decoder import Decoder
from kvkeep.models.gpt2 import read_gpt2
from kvkeep.models.hub import fetch_config, fetch_rest
from kvkeep.models.llama import read_llama
from kvkeep.models.shares import Shares, find_shares
from kvkeep.text.tokenizer import Tokenizer

CHARACTER_MODEL, CHARACTER_FORMAT = "kvkeep-char", 1
READERS = {
    "llama": read_llama,
    "mistral": read_llama,
    "qwen2": read_llama,
    "qwen3": read_llama,
    "gpt2": read_gpt2,
    CHARACTER_MODEL: read_gpt2,
}

Width = Literal["auto", "int8"]
Device = Literal["auto", "cpu", "cuda"]
BackendName = Literal["auto", "reference"]


@dataclass(frozen=True)
class Checkpoint:
    """A model's files, opened and not yet given to a backend."""

    folder: Path
    config: dict[str, Any]
    tensors: Tensors
    shape: Shape
    tokenizer: Tokenizer

    def weights(self) -> Weights:
        return READERS[self.config["model_type"]](self.config, self.tensors)


@dataclass(frozen=True)
class Model:
    name: str
    folder: Path
    shape: Shape
    backend: Backend
    decoder: Decoder
    tokenizer: Tokenizer
    end_tokens: frozenset[int]
    fingerprint: str  # of all that K/V depends on: config, weights, precision and backend
    shares: Shares | None  # None if it has not been calibrated


def load_model(
    name: str = DEFAULT_MODEL,
    *,
    weights: Width = "auto",
    kv: Width = "auto",
    device: Device = "auto",
    backend: BackendName = "auto",
    threads: int | None = None,
    shares: str | os.PathLike[str] | Literal[False] | None = None,
) -> Model:
    """`shares` is a file of them. By default the checkpoint's are looked for, and with False none are read."""
    for param, value, kind in (
        ("weights", weights, Width),
        ("kv", kv, Width),
        ("device", device, Device),
        ("backend", backend, BackendName),
    ):
        if value not in get_args(kind):
            raise InputError(f"{param} is {value!r}; use one of {', '.join(get_args(kind))}", param)
    if threads is not None and not 1 <= threads <= 256:
        raise InputError(f"threads is {threads}; give a number from 1 to 256", "threads")
    source = open_checkpoint(name)
    with _loading(name):
        stored, digest = source.weights(), source.tensors.digest()
        given = Path(shares).expanduser() if shares else None
        found = None if shares is False else find_shares(digest, stored.shape, given)
        precision = Precision.choose(stored.embedding.dtype, weights == "int8", kv == "int8")
        chosen = _choose_backend(stored.shape, precision, device, backend, threads)
        decoder = Decoder(stored, chosen)
    identity = json.dumps([source.config, digest, str(precision), chosen.name], sort_keys=True)
    fingerprint = hashlib.sha256(identity.encode()).hexdigest()
    ends = _end_tokens(source.config, read_json(source.folder / "generation_config.json"))
    return Model(name, source.folder, stored.shape, chosen, decoder, source.tokenizer, ends, fingerprint, found)


def open_checkpoint(name: str) -> Checkpoint:
    with _loading(name):
        # The config comes first, so that an unsupported model is refused before its weights are downloaded.
        config = _read_config(folder := fetch_config(name))
        fetch_rest(name, folder)
        tensors = Tensors(folder)
        shape = READERS[config["model_type"]](config, tensors).shape
        tokenizer = Tokenizer(folder, shape.vocabulary, by_character=config["model_type"] == CHARACTER_MODEL)
    return Checkpoint(folder, config, tensors, shape, tokenizer)


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise ModelError(f"cannot load model {name!r}: config.json lacks {error}", "model") from error
    except (ModelError, SafetensorError, OSError) as error:
        raise ModelError(f"cannot load model {name!r}: {error}", "model") from error


def _read_config(folder: Path) -> dict[str, Any]:
    config = read_json(folder / "config.json")
    if not config:
        raise ModelError("it has no config.json")
    if config.get("model_type") not in READERS:
        raise ModelError(f"its type {config.get('model_type')!r} is not supported; these are: {', '.join(READERS)}")
    if config.get("quantization_config"):
        raise ModelError("its weights are already quantised; use the original checkpoint, with --weights int8")
    if config["model_type"] == CHARACTER_MODEL and config["format_version"] > CHARACTER_FORMAT:
        raise ModelError(f"it has format {config['format_version']}, from a later kvkeep; upgrade kvkeep")
    return config


def _end_tokens(*configs: dict[str, Any]) -> frozenset[int]:
    found = [config.get("eos_token_id") for config in configs]
    return frozenset(
        token for ends in found if ends is not None for token in (ends if isinstance(ends, list) else [ends])
    )


def choose_device(device: Device) -> torch.device:
    if device == "cuda" and not torch.cuda.is_available():
        raise ModelError("torch finds no CUDA device; use --device cpu")
    return torch.device("cuda" if device != "cpu" and torch.cuda.is_available() else "cpu")


def _choose_backend(
    shape: Shape, precision: Precision, device: Device, backend: BackendName, threads: int | None
) -> Backend:
    chosen = choose_device(device)
    if chosen.type == "cuda" or backend == "reference":
        from kvkeep.backends.reference.backend import ReferenceBackend

        return ReferenceBackend(shape, precision, chosen, threads)
    logging.getLogger("kvkeep").info("loading the CPU kernels; the first start compiles them, in about 20 seconds")
    from kvkeep.backends.cpu.backend import CpuBackend

    return CpuBackend(shape, precision, threads)
