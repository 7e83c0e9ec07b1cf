"""Qwen3.5 and later, dense and with experts. GGUF describes a gated delta net with the names of a state-space model."""

from typing import Any

from torch import Tensor

from kvkeep.errors import ModelError
from kvkeep.models.gguf.architecture import Architecture
from kvkeep.models.gguf.config import KV_HEADS, common_config, expert_counts
from kvkeep.models.gguf.keys import Keys
from kvkeep.models.gguf.listing import Listing, split_qkv, split_rows
from kvkeep.models.gguf.naming import Naming, expert_names
from kvkeep.models.gguf.tensors import GgufTensors
from kvkeep.models.layer_kinds import FULL

NAMES = {
    "post_attention_norm": "post_attention_layernorm",
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    **{f"ffn_{name}_shexp": f"mlp.shared_expert.{name}_proj" for name in ("gate", "up", "down")},
    **expert_names("mlp.experts"),
}


def _config(keys: Keys, tensors: GgufTensors) -> dict[str, Any]:
    is_recurrent = keys.flags("full_attention_interval", 4)
    if "attention.recurrent_layers" in keys:
        is_recurrent = keys.flags("attention.recurrent_layers")
    kv_heads = [heads for heads, recurs in zip(keys.sizes(KV_HEADS), is_recurrent, strict=True) if not recurs]
    keys.ignore("rope.dimension_sections")  # they share the frequencies among an image's axes, which text has alike
    value_heads, value_width = keys.size("ssm.time_step_rank"), keys.size("ssm.inner_size")
    if value_width % value_heads:
        raise keys.invalid("ssm.inner_size", value_width, f"a multiple of ssm.time_step_rank, which is {value_heads}")
    return common_config(keys, tensors, keys.only_size(KV_HEADS, kv_heads)) | {
        "layer_types": ["linear_attention" if each else FULL for each in is_recurrent],
        "linear_conv_kernel_dim": keys.size("ssm.conv_kernel", least=2),
        "linear_num_key_heads": keys.size("ssm.group_count", most=value_heads),
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": keys.size("ssm.state_size"),
        "linear_value_head_dim": value_width // value_heads,
        "value_heads_are_tiled": True,
    }


def _experts_config(keys: Keys, tensors: GgufTensors) -> dict[str, Any]:
    experts, used = expert_counts(keys, tensors, "mlp.gate")
    return _config(keys, tensors) | {"num_experts": experts, "num_experts_per_tok": used}


def _restore(name: str, values: Tensor) -> Tensor:
    if name.endswith(".A_log"):
        if not (values <= 0).all():  # the converter stores -exp(A_log)
            raise ModelError(f"its blk.{name.split('.')[1]}.ssm_a is not negative; use another GGUF file of this model")
        return (-values.float()).log()
    # The converter adds the 1 that the model adds when it runs, in every norm but the delta net's.
    return values - 1 if name.endswith("norm.weight") and not name.endswith("linear_attn.norm.weight") else values


def _arrange(listing: Listing, keys: Keys) -> None:
    """Split the matrices that recent converters join, since they have the same input."""
    for layer in range(keys.layers):
        at = f"blk.{layer}"
        split_qkv(listing, layer, has_gate=True)
        if (joined := f"{at}.attn_qkv_gate.weight") in listing and f"{at}.ssm_out.weight" in listing:
            gate = listing[f"{at}.ssm_out.weight"].shape[-1]
            qkv = listing[joined].shape[0] - gate
            split_rows(listing, joined, {f"{at}.attn_qkv.weight": qkv, f"{at}.attn_gate.weight": gate})
        if (joined := f"{at}.ssm_beta_alpha.weight") in listing:
            heads = listing[joined].shape[0] // 2
            split_rows(listing, joined, {f"{at}.ssm_beta.weight": heads, f"{at}.ssm_alpha.weight": heads})


ARCHITECTURES = {
    "qwen35": Architecture("qwen3_5_text", _config, Naming(NAMES, _restore), _arrange),
    "qwen35moe": Architecture("qwen3_5_moe_text", _experts_config, Naming(NAMES, _restore), _arrange),
}
