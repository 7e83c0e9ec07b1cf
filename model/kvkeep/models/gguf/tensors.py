"""A GGUF file's tensors, under the names that they have in a Hugging Face model."""

import hashlib
import math
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import gguf
import numpy as np
import torch
from torch import Tensor

from kvkeep.backends.formats import FORMATS, INT8
from kvkeep.backends.matrices import Bytes, Part, Quantised, RowNumbers, encode, in_pieces
from kvkeep.errors import ModelError
from kvkeep.models.gguf.header import Listed

FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
NATIVE = {form.name: form for form in FORMATS}
NAMES = {
    "token_embd": "embed_tokens",
    "output_norm": "norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    **{f"attn_{name}": f"self_attn.{name}_proj" for name in ("q", "k", "v", "qkv")},
    **{f"attn_{name}_norm": f"self_attn.{name}_norm" for name in ("q", "k")},
    **{f"ffn_{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")},
}
OWN_NAMES = {
    "phi3": {"ffn_up": "mlp.gate_up_proj"},
    "gemma3_text": {
        "post_attention_norm": "post_attention_layernorm",
        "ffn_norm": "pre_feedforward_layernorm",
        "post_ffw_norm": "post_feedforward_layernorm",
    },
}


class GgufTensors:
    def __init__(self, paths: list[Path], listed: Mapping[str, Listed], family: str) -> None:
        names = NAMES | OWN_NAMES.get(family, {})
        self._paths, self._family = paths, family
        self._names = {
            ".".join(names.get(word, "layers" if word == "blk" else word) for word in stored.split(".")): stored
            for stored in listed
        }
        self._listed = {name: listed[stored] for name, stored in self._names.items()}

    @property
    def converted(self) -> list[str]:
        """The types that have no kernels of their own, and run as int8."""
        return sorted({each.kind for each in self._listed.values()} - {*FLOATS, *NATIVE})

    def check_types(self) -> None:
        for kind in map(gguf.GGMLQuantizationType.__getitem__, self.converted):
            try:
                gguf.dequantize(np.zeros(gguf.GGML_QUANT_SIZES[kind][1], np.uint8), kind)
            except NotImplementedError:
                raise ModelError(
                    f"it has tensors of the type {kind.name}, which cannot be decoded; use Q4_K_M"
                ) from None

    def __contains__(self, name: str) -> bool:
        return name in self._listed

    def __getitem__(self, name: str) -> Tensor:
        listed = self._find(name)
        values = _decoded(self._read(listed), listed.kind).view(listed.shape)
        # GGUF has added to Gemma's norms the 1 that its model adds when it runs.
        return values - 1 if self._family == "gemma3_text" and name.endswith("norm.weight") else values

    def matrix(self, name: str) -> Part:
        listed = self._find(name)
        if len(listed.shape) != 2:
            raise ModelError(f"its tensor {name!r} is not a matrix")
        if listed.kind in FLOATS:
            return self[name]
        read = self._read_rows if listed.kind in NATIVE else self._convert
        return Quantised(NATIVE.get(listed.kind, INT8), (listed.shape[0], listed.shape[1]), partial(read, listed))

    def names(self) -> Mapping[str, str]:
        return self._names

    def digest(self) -> str:
        digest = hashlib.sha256()
        for name, listed in sorted(self._listed.items()):
            with self._paths[listed.shard].open("rb", buffering=0) as file:
                for at in range(0, listed.size, listed.size // 16 + 1):
                    file.seek(listed.offset + at)
                    digest.update(f"{name} {listed.kind}".encode() + file.read(min(256, listed.size - at)))
        return digest.hexdigest()

    def _find(self, name: str) -> Listed:
        if name not in self._listed:
            raise ModelError(f"the file has no tensor for {name!r}")
        return self._listed[name]

    def _read(self, listed: Listed) -> Bytes:
        """Map one tensor by itself, so that its pages leave memory when it is dropped."""
        rows = math.prod(listed.shape[:-1])
        return np.asarray(
            np.memmap(self._paths[listed.shard], np.uint8, "c", listed.offset, (rows, listed.size // rows))
        )

    def _read_rows(self, listed: Listed, rows: RowNumbers) -> Bytes:
        return self._read(listed)[rows]

    def _convert(self, listed: Listed, rows: RowNumbers) -> Bytes:
        pieces = (self._read_rows(listed, rows[each]) for each in in_pieces(len(rows), listed.shape[-1]))
        return np.concatenate([encode(_decoded(piece, listed.kind), INT8) for piece in pieces])


def _decoded(rows: Bytes, kind: str) -> Tensor:
    if kind in FLOATS:
        return torch.from_numpy(rows).view(FLOATS[kind])
    return torch.from_numpy(gguf.dequantize(rows, gguf.GGMLQuantizationType[kind]))
