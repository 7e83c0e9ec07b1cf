"""Loads a model from a hub name, a folder or a GGUF file."""

import hashlib
import json
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, get_args

import torch
from rich.console import Console
from rich.progress import track
from safetensors import SafetensorError

from kvkeep.backends.base import Backend
from kvkeep.backends.host import trim_heap
from kvkeep.backends.precision import Precision
from kvkeep.backends.shape import Shape
from kvkeep.defaults import DEFAULT_MODEL
from kvkeep.errors import InputError, ModelError
from kvkeep.models.blocks import Weights
from kvkeep.models.decoder import Decoder
from kvkeep.models.devices import BackendName, Device, choose_backend, choose_device, give_up_gpu
from kvkeep.models.end_tokens import find_end_tokens
from kvkeep.models.families.gemma3 import read_gemma3
from kvkeep.models.families.gemma4 import read_gemma4
from kvkeep.models.families.gpt2 import read_gpt2
from kvkeep.models.families.gpt_oss import read_gpt_oss
from kvkeep.models.families.lfm2 import read_lfm2
from kvkeep.models.families.llama import read_llama
from kvkeep.models.families.qwen3_5 import read_qwen3_5
from kvkeep.models.families.qwen3_moe import read_qwen3_moe
from kvkeep.models.hub import fetch_config, fetch_rest, find_gguf
from kvkeep.models.kv_codebooks import digest_of, fit_codebooks
from kvkeep.models.packed_weights import METHODS
from kvkeep.models.quantise import narrowed
from kvkeep.models.shares import Shares, find_shares
from kvkeep.models.suppressed_tokens import find_suppressed_tokens
from kvkeep.models.tensors import Tensors, TensorSource, read_json
from kvkeep.models.unused_tensors import read_all
from kvkeep.text.tokenizer import Tokenizer

CHARACTER_MODEL, CHARACTER_FORMAT = "kvkeep-char", 1
READERS = {
    "llama": read_llama,
    "mistral": read_llama,
    "qwen2": read_llama,
    "qwen3": read_llama,
    "smollm3": read_llama,
    "phi3": read_llama,
    "ministral3": read_llama,
    "qwen3_moe": read_qwen3_moe,
    "qwen3_5_text": read_qwen3_5,
    "qwen3_5_moe_text": read_qwen3_5,
    "gemma3_text": read_gemma3,
    "gemma4_text": read_gemma4,
    "gemma4_unified_text": read_gemma4,
    "gpt_oss": read_gpt_oss,
    "lfm2": read_lfm2,
    "lfm2_moe": read_lfm2,
    "gpt2": read_gpt2,
    CHARACTER_MODEL: read_gpt2,
}
# Models that also see images or hear sound, with the usual type of the text model that their config holds.
TEXT_TYPES = {name: f"{name}_text" for name in ("gemma3", "gemma4", "gemma4_unified", "qwen3_5", "qwen3_5_moe")} | {
    "mistral3": "mistral",
    "lfm2_vl": "lfm2",
}
TIED_TYPES = ("gpt2", CHARACTER_MODEL, "gemma3_text", "gemma4_text", "gemma4_unified_text", "lfm2", "lfm2_moe")
SAMPLING_KEYS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")  # of generation_config.json

WeightWidth = Literal["auto", "int8", "int4"]
Width = Literal["auto", "int8", "int4"]


@dataclass(frozen=True)
class ModelFiles:
    """A model's files, opened and not yet given to a backend."""

    folder: Path
    config: dict[str, Any]
    tensors: TensorSource
    shape: Shape
    tokenizer: Tokenizer

    def weights(self) -> Weights:
        return read_all(READERS[self.config["model_type"]], self.config, self.tensors)

    def shares_key(self) -> str:
        """Tells models apart by their heads and last norm, which are the same in every quantised file of one."""
        norm = self.weights().head.norm
        assert norm
        sizes = f"{self.shape.depth} {self.shape.kv_heads}".encode()
        return hashlib.sha256(sizes + norm.weight.half().numpy().tobytes()).hexdigest()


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
    generation_config: Mapping[str, Any]  # defaults for a request's sampling fields: its makers', and the user's
    suppressed_tokens: tuple[int, ...]  # its makers ban these from replies


def load_model(
    name: str = DEFAULT_MODEL,
    *,
    weights: WeightWidth = "auto",
    kv: Width = "auto",
    device: Device = "auto",
    backend: BackendName = "auto",
    threads: int | None = None,
    shares: str | os.PathLike[str] | Literal[False] | None = None,
) -> Model:
    """Load a model. `shares` names a file of shares. By default the model's own are looked for; False reads none."""
    for param, value, kind in (
        ("weights", weights, WeightWidth),
        ("kv", kv, Width),
        ("device", device, Device),
        ("backend", backend, BackendName),
    ):
        if value not in get_args(kind):
            raise InputError(f"{param} is {value!r}; use one of {', '.join(get_args(kind))}", param)
    if threads is not None and not 1 <= threads <= 256:
        raise InputError(f"threads is {threads}; give a number from 1 to 256", "threads")
    source = open_model_files(name)
    trim_heap()  # building a large tokenizer leaves hundreds of MiB free in it
    with _loading(name):
        given, digest = Path(shares).expanduser() if shares else None, source.tensors.digest()
        found = None if shares is False else find_shares(source.shares_key(), source.shape, given)
        settings = read_json(source.folder / "generation_config.json")
        suppressed = find_suppressed_tokens(settings, source.tokenizer.size)
        try:
            chosen, decoder = _build(source, weights, kv, choose_device(device), backend, threads)
        except torch.OutOfMemoryError as error:
            give_up_gpu(device, error)
            chosen, decoder = _build(source, weights, kv, torch.device("cpu"), backend, threads)
    parts = [source.config, digest, str(chosen.precision), chosen.name]
    if kv == "int4":
        chosen.use_codebooks(codebooks := fit_codebooks(chosen, decoder, source.tokenizer))
        parts.append(digest_of(codebooks))
    if chosen.shape.sliding:  # earlier releases kept these layers' K/V with the rest, so their snapshots do not fit
        parts.append("sliding")
    identity = json.dumps(parts if weights == "auto" else [*parts, weights], sort_keys=True)
    fingerprint = hashlib.sha256(identity.encode()).hexdigest()
    generation = {key: settings[key] for key in SAMPLING_KEYS if key in settings}
    ends = find_end_tokens(source.folder, source.config, source.tokenizer)
    return Model(
        name,
        source.folder,
        chosen.shape,
        chosen,
        decoder,
        source.tokenizer,
        ends,
        fingerprint,
        found,
        generation,
        suppressed,
    )


def _build(
    source: ModelFiles, width: WeightWidth, kv: Width, device: torch.device, name: BackendName, threads: int | None
) -> tuple[Backend, Decoder]:
    stored = source.weights()
    dtype = stored.embedding.dtype if isinstance(stored.embedding, torch.Tensor) else None
    precision = Precision.choose(dtype or torch.float16, width != "auto" or dtype is None, kv == "int8")
    backend, weights = choose_backend(stored.shape, precision, device, name, threads), narrowed(stored, width)
    bar = {"total": stored.shape.depth, "transient": True, "disable": not sys.stderr.isatty()}
    blocks = track(weights.blocks, "loading", console=Console(stderr=True), **bar)  # type: ignore[arg-type]
    return backend, Decoder(replace(weights, blocks=blocks), backend)


def open_model_files(name: str) -> ModelFiles:
    with _loading(name):
        tensors: TensorSource
        if path := find_gguf(name):
            from kvkeep.models.gguf.opening import open_gguf

            folder, tensors = open_gguf(path)
            config = _read_config(folder)
        else:
            # The config comes first, so that an unsupported model is refused before its weights are downloaded.
            config = _read_config(folder := fetch_config(name))
            fetch_rest(name, folder)
            tensors = Tensors(folder)
            config = _untie_different_head(config, tensors)
        shape = READERS[config["model_type"]](config, tensors).shape
        tokenizer = Tokenizer(folder, shape.vocabulary, by_character=config["model_type"] == CHARACTER_MODEL)
    return ModelFiles(folder, config, tensors, shape, tokenizer)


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
        inside = next(folder.glob("*.gguf"), None)
        raise ModelError("it has no config.json" + (f"; name a GGUF file itself, such as {inside}" if inside else ""))
    if text_type := TEXT_TYPES.get(config.get("model_type", "")):
        config = config | {"model_type": text_type} | config.get("text_config", {})
    if config.get("model_type") not in READERS:
        raise ModelError(f"its type {config.get('model_type')!r} is not supported; these are: {', '.join(READERS)}")
    if (quantised := config.get("quantization_config")) and quantised.get("quant_method") not in METHODS:
        raise ModelError(
            "its weights are already quantised; use a GGUF file of it, or the original model with --weights"
        )
    if config["model_type"] == CHARACTER_MODEL and config["format_version"] > CHARACTER_FORMAT:
        raise ModelError(f"it has format {config['format_version']}, from a later kvkeep; upgrade kvkeep")
    return config


def _untie_different_head(config: dict[str, Any], tensors: Tensors) -> dict[str, Any]:
    """Use a stored output layer that differs from the embedding even if the config ties them, as transformers does."""
    is_gpt2 = "wte.weight" in tensors
    if "lm_head.weight" not in tensors or not config.get("tie_word_embeddings", config["model_type"] in TIED_TYPES):
        return config
    embedding = tensors["wte.weight" if is_gpt2 else "embed_tokens.weight"]
    return config if torch.equal(tensors["lm_head.weight"], embedding) else config | {"tie_word_embeddings": False}
