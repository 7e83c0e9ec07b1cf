"""A Hugging Face checkpoint: its folder, its JSON files and its tensors."""

import hashlib
import json
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor

from kvkeep.errors import ModelError

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"


def read_json(path: Path) -> dict[str, Any]:
    """An absent file is an empty one."""
    try:
        return json.loads(path.read_bytes()) if path.exists() else {}
    except ValueError as error:
        raise ModelError(f"{path.name} is not valid JSON: {error}") from error


def weight_files(folder: Path) -> list[str]:
    return sorted(set(read_json(folder / INDEX).get("weight_map", {}).values())) or [WEIGHTS]


class Tensors:
    """The tensors of one safetensors file, or of the shards that an index lists."""

    def __init__(self, folder: Path) -> None:
        paths = [folder / name for name in weight_files(folder)]
        for path in paths:
            if not path.exists():
                raise ModelError(f"{path.name} is missing; only safetensors weights can be loaded")
        files = [safe_open(path, framework="pt") for path in paths]
        # Checkpoints are saved with and without the name of the module that wraps the decoder.
        self._places = {
            key.removeprefix("model.").removeprefix("transformer."): (file, key)
            for file in files
            for key in list(file.keys())
        }

    def get(self, name: str) -> Tensor | None:
        if name not in self._places:
            return None
        file, key = self._places[name]
        return file.get_tensor(key)

    def __getitem__(self, name: str) -> Tensor:
        tensor = self.get(name)
        if tensor is None:
            raise ModelError(f"the checkpoint has no tensor {name!r}")
        return tensor

    def digest(self) -> str:
        """Tells checkpoints apart by an even sample of each tensor, since hashing gigabytes would delay each start."""
        digest = hashlib.sha256()
        for name in sorted(self._places):
            values = self[name].flatten()
            digest.update(name.encode() + values[:: len(values) // 1024 + 1].float().numpy().tobytes())
        return digest.hexdigest()
