"""OpenAI's gpt-oss."""

from typing import Any

from kvkeep.models.gguf.architecture import Architecture
from kvkeep.models.gguf.config import common_config, expert_counts
from kvkeep.models.gguf.keys import Keys
from kvkeep.models.gguf.naming import Naming, expert_names
from kvkeep.models.gguf.tensors import GgufTensors
from kvkeep.models.layer_kinds import FULL, SLIDING

NAMES = {
    "post_attention_norm": "post_attention_layernorm",
    "attn_sinks.weight": "self_attn.sinks",
    "ffn_gate_inp": "mlp.router",
    # No gate_up, since in this family a fused matrix has its gates and values in turn.
    **expert_names("mlp.experts", ("gate", "up", "down")),
}


def _config(keys: Keys, tensors: GgufTensors) -> dict[str, Any]:
    if keys.unused.get("rope.scaling.type") == "yarn":
        # The model was trained with YaRN's bounds unrounded, and only recent files say so.
        keys.unused.setdefault("rope.scaling.yarn_truncate", False)
    experts, used = expert_counts(keys, tensors, "mlp.router")
    config = common_config(keys, tensors) | {
        "num_local_experts": experts,
        "num_experts_per_tok": used,
        "sliding_window": keys.length("attention.sliding_window"),
        "layer_types": [SLIDING if each else FULL for each in keys.flags("attention.sliding_window_pattern", 2)],
    }
    keys.choice("rope.freq_base_swa", config["rope_theta"], (config["rope_theta"],))
    return config


ARCHITECTURES = {"gpt-oss": Architecture("gpt_oss", _config, Naming(NAMES))}
