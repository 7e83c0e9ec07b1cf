"""How a GGUF file's tensors differ from the original model's, in name and in value."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from torch import Tensor

STORED_NAME = re.compile(r"(?:blk\.(?P<layer>[0-9]+)\.)?(?P<stem>.*?)(?P<suffix>\.weight|\.bias|)", re.DOTALL)
USUAL_NAMES = {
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


@dataclass(frozen=True)
class Naming:
    # A family's changes to USUAL_NAMES. A key that ends in .weight or .bias names one tensor, and any other names both.
    names: Mapping[str, str] = field(default_factory=dict)
    # Undoes what llama.cpp's converter did to the values of the tensor with this original name.
    restore: Callable[[str, Tensor], Tensor] = lambda name, values: values

    def original_name(self, stored: str) -> str:
        found = STORED_NAME.fullmatch(stored)
        assert found
        layer, stem, suffix = found.groups()
        name = self.names.get(stem + suffix) or (self.names.get(stem) or USUAL_NAMES.get(stem, stem)) + suffix
        return name if layer is None else f"layers.{layer}.{name}"


def expert_names(prefix: str, matrices: tuple[str, ...] = ("gate", "up", "gate_up", "down")) -> dict[str, str]:
    """Return the names of a layer's stacked experts, in a family that keeps them under `prefix`."""
    return {
        f"ffn_{matrix}_exps.{suffix}": f"{prefix}.{matrix}_proj{ending}"
        for matrix in matrices
        for suffix, ending in (("weight", ""), ("bias", "_bias"))
    }
