"""Reads a GGUF file's metadata and its list of tensors."""

import re
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np

from kvkeep.errors import ModelError


class Listed(NamedTuple):
    """A tensor's type, shape and place in the file."""

    shard: int
    offset: int
    size: int  # in bytes
    kind: str
    shape: tuple[int, ...]  # outermost first, as in torch


class _Reader(gguf.GGUFReader):
    def _get_field_parts(self, start: int, raw_type: int) -> tuple[int, list[Any], list[int], list[Any]]:
        """Read a list as one array. The package makes arrays for each item, which takes 1.3 GiB for Gemma 4's."""
        if raw_type != gguf.GGUFValueType.ARRAY:
            return super()._get_field_parts(start, raw_type)
        kind, count, at = self._get(start, np.uint32)[0], int(self._get(start + 4, np.uint64)[0]), start + 12
        if kind == gguf.GGUFValueType.STRING:
            items, at = self._get_strings(at, count)
        elif kind in self.gguf_scalar_to_np:
            items = self._get(at, self.gguf_scalar_to_np[kind], count)
            at += items.nbytes
        else:
            return super()._get_field_parts(start, raw_type)
        return at - start, [items], [0], [gguf.GGUFValueType.ARRAY]

    def _get_strings(self, at: int, count: int) -> tuple[Any, int]:
        """Return `count` strings, and the offset after them."""
        data, texts, order = self.data.base, [], "little" if self.endianess == gguf.GGUFEndian.LITTLE else "big"
        for _ in range(count):
            first = at + 8
            at = first + int.from_bytes(data[at:first], order)  # type: ignore[arg-type]
            if at > len(data):
                raise EOFError
            texts.append(data[first:at].decode())
        return np.array(texts, object), at

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        """The package's own reads on past a file's end, and is several times slower with its numpy subclass."""
        kind = np.dtype(dtype).newbyteorder(override_order or self.byte_order)
        if offset + kind.itemsize * int(count) > len(self.data):
            raise EOFError
        return np.frombuffer(self.data.base, kind, int(count), offset)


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
            if not each.n_bytes or not len(each.shape):
                raise ModelError(f"its tensor {each.name!r} is empty; download it again")
            shape = tuple(reversed(each.shape.tolist()))
            tensors[each.name] = Listed(shard, each.data_offset, each.n_bytes, each.tensor_type.name, shape)
    return metadata, tensors
