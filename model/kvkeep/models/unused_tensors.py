"""Refuses a model with tensors that its reader does not use. Without them it would run, and be wrong."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from kvkeep.backends.matrices import Part
from kvkeep.errors import ModelError
from kvkeep.models.blocks import Block, Weights
from kvkeep.models.tensors import TensorSource

Reader = Callable[[dict[str, Any], TensorSource], Weights]

LAYER = re.compile(r"(?:layers|h)\.([0-9]+)\.")
HARMLESS = re.compile(
    r"""
    (vision_tower|vision_model|multi_modal_projector)\..*  # for images
    | (visual|vision_embedder|embed_vision|audio_tower|embed_audio)\..*  # for images and sound
    | mtp\..*  # layers that predict more than the next token
    | v_head\..*  # the value head that reinforcement learning leaves behind
    | .*rotary_emb\.inv_freq | h\.[0-9]+\.attn\.(masked_)?bias  # constants that older transformers saved
    | lm_head\.weight  # unused only where it is a copy of the embedding
    | rope_(freqs|factors_short|factors_long)\.weight  # GGUF's rotary scaling, which is part of the config
    """,
    re.VERBOSE,
)


def read_all(reader: Reader, config: dict[str, Any], tensors: TensorSource) -> Weights:
    """Read the weights. Each layer is checked as soon as it is read, so a refusal does not wait for the whole model."""
    tracked = _TrackedTensors(tensors)
    weights = reader(config, tracked)
    layers = weights.shape.depth

    def blocks() -> Iterator[Block]:
        for layer, block in enumerate(weights.blocks):
            tracked.refuse_unused(range(layer + 1, layers))
            yield block

    tracked.refuse_unused(range(layers))
    return replace(weights, blocks=blocks())


class _TrackedTensors:
    """A `TensorSource` that notes which tensors have not been read."""

    def __init__(self, tensors: TensorSource) -> None:
        self._tensors = tensors
        # For each, its name in the file and its layer.
        self._unread = {
            name: (stored, int(found[1]) if (found := LAYER.match(name)) else -1)
            for name, stored in tensors.names().items()
            if not HARMLESS.fullmatch(name)
        }

    def refuse_unused(self, layers_to_come: range) -> None:
        for stored, layer in self._unread.values():
            if layer >= layers_to_come.stop:
                raise ModelError(
                    f"it has the tensor {stored!r}, but gives its number of layers as {layers_to_come.stop}; "
                    "correct num_hidden_layers (block_count in GGUF, n_layer in GPT-2), or download it again"
                )
            if layer not in layers_to_come:
                raise ModelError(
                    f"its tensor {stored!r} is not supported, and the output would be wrong without it; "
                    "use another file of this model, such as a Q4_K_M GGUF or the original model"
                )

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def __getitem__(self, name: str) -> Tensor:
        self._unread.pop(name, None)
        return self._tensors[name]

    def matrix(self, name: str) -> Part:
        self._unread.pop(name, None)
        return self._tensors.matrix(name)

    def names(self) -> Mapping[str, str]:
        return self._tensors.names()

    def digest(self) -> str:
        return self._tensors.digest()
