"""Reads a GGUF file's metadata and its list of tensors."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np

from kvkeep.errors import ModelError

SHARD = re.compile(r"-([0-9]{5})-of-([0-9]{5})\.gguf$")


class Listed(NamedTuple):
    """A tensor's type, shape and place in the file."""

    shard: int
    offset: int
    size: int  # in bytes
    kind: str
    shape: tuple[int, ...]  # outermost first, as in torch


class _Reader(gguf.GGUFReader):
    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        """The package's own reads on past a file's end, and is several times slower with its numpy subclass."""
        kind = np.dtype(dtype).newbyteorder(override_order or self.byte_order)
        if offset + kind.itemsize * int(count) > len(self.data):
            raise EOFError
        return np.frombuffer(self.data.base, kind, int(count), offset)


def shards(path: Path) -> list[Path]:
    """A large model may be split into numbered files. Any of them stands for all."""
    if not (found := SHARD.search(path.name)):
        return [path]
    return [path.with_name(SHARD.sub(f"-{at:05}-of-{found[2]}.gguf", path.name)) for at in range(1, int(found[2]) + 1)]


def read_header(paths: list[Path]) -> tuple[dict[str, Any], dict[str, Listed]]:
    metadata, tensors = dict[str, Any](), dict[str, Listed]()
    for shard, path in enumerate(paths):
        with path.open("rb") as file:
            if file.read(4) != b"GGUF":
                raise ModelError(f"{path.name} is not a GGUF file; give a .gguf file, or a folder with safetensors")
        try:
            reader = _Reader(path)
            metadata = metadata or {name: field.contents() for name, field in reader.fields.items()}
        except EOFError:
            raise ModelError(f"{path.name} is cut short or damaged; download it again") from None
        except (ValueError, KeyError, IndexError) as error:
            if number := re.search(r"([0-9]+)\)? is not a valid GGMLQuantizationType", str(error)):
                raise ModelError(f"it has tensors of the unknown type {number[1]}; choose another file") from None
            raise ModelError(f"{path.name} cannot be read as GGUF ({error}); download it again") from error
        if reader.endianess != gguf.GGUFEndian.LITTLE:
            raise ModelError(f"{path.name} is for big-endian machines; choose the ordinary file")
        for each in reader.tensors:
            shape = tuple(reversed(each.shape.tolist()))
            tensors[each.name] = Listed(shard, each.data_offset, each.n_bytes, each.tensor_type.name, shape)
    return metadata, tensors
