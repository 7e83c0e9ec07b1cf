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
from kvkeep.models.gguf.naming import Naming

FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
NATIVE = {form.name: form for form in FORMATS}


class GgufTensors:
    def __init__(self, paths: list[Path], listed: Mapping[str, Listed], naming: Naming) -> None:
        self._paths, self._naming = paths, naming
        self._names = {naming.original_name(stored): stored for stored in listed}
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
        return self._naming.restore(name, _decoded(self._read(listed), listed.kind).view(listed.shape))

    def matrix(self, name: str) -> Part:
        """Return a matrix. The matrices of several experts come one above the other, and a vector is one row."""
        listed = self._find(name)
        shape = math.prod(listed.shape[:-1]), listed.shape[-1]
        if listed.kind in FLOATS:
            return self[name].view(shape)
        read = self._read_rows if listed.kind in NATIVE else self._convert
        return Quantised(NATIVE.get(listed.kind, INT8), shape, partial(read, listed))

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
