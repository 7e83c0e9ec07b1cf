"""A Hugging Face model: its folder, its JSON files and its tensors."""

import hashlib
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from safetensors import safe_open
from torch import Tensor

from kvkeep.backends.matrices import Part
from kvkeep.errors import ModelError

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
# Checkpoints are saved with and without the names of the modules that wrap the decoder.
WRAPPERS = re.compile(r"^(model\.|transformer\.|language_model\.)+")


def read_json(path: Path) -> dict[str, Any]:
    """An absent file is an empty one."""
    try:
        return json.loads(path.read_bytes()) if path.exists() else {}
    except ValueError as error:
        raise ModelError(f"{path.name} is not valid JSON: {error}") from error


def weight_files(folder: Path) -> list[str]:
    return sorted(set(read_json(folder / INDEX).get("weight_map", {}).values())) or [WEIGHTS]


class TensorSource(Protocol):
    """A model's tensors, under their Hugging Face names. Each is read when it is asked for."""

    def __contains__(self, name: str) -> bool: ...

    def __getitem__(self, name: str) -> Tensor:
        """Return a tensor. Raises ModelError if there is none of that name."""

    def matrix(self, name: str) -> Part:
        """Return a matrix, which stays quantised if it is stored so. Experts' come one above the other, as one."""

    def names(self) -> Mapping[str, str]:
        """Map each tensor's name to the name that it has in its file."""

    def digest(self) -> str:
        """Tells models apart by an even sample of each tensor, since hashing gigabytes would delay each start."""


def optional(tensors: TensorSource, name: str) -> Tensor | None:
    return tensors[name] if name in tensors else None  # noqa: SIM401


class Tensors:
    """The tensors of one safetensors file, or of the shards that an index lists."""

    def __init__(self, folder: Path) -> None:
        paths = [folder / name for name in weight_files(folder)]
        for path in paths:
            if not path.exists():
                raise ModelError(f"{path.name} is missing; only safetensors weights and GGUF files can be loaded")
        self._places = {
            WRAPPERS.sub("", key): (path, key) for path in paths for key in list(safe_open(path, "pt").keys())
        }

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._places:
            raise ModelError(f"the model has no tensor {name!r}")
        # The file is mapped anew for each tensor, so that its pages leave memory with that tensor.
        path, key = self._places[name]
        return safe_open(path, "pt").get_tensor(key)

    def matrix(self, name: str) -> Tensor:
        if (tensor := self[name]).ndim not in (2, 3):
            raise ModelError(f"its tensor {name!r} is not a matrix")
        return tensor.flatten(0, -2)

    def names(self) -> Mapping[str, str]:
        return {name: key for name, (_, key) in self._places.items()}

    def digest(self) -> str:
        digest = hashlib.sha256()
        for name in sorted(self._places):
            values = self[name].flatten()
            digest.update(name.encode() + values[:: len(values) // 1024 + 1].float().numpy().tobytes())
        return digest.hexdigest()
