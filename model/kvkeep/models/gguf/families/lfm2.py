"""LFM2 and LFM2.5, dense and with experts."""

from typing import Any

from gguf import ExpertGatingFuncType

from kvkeep.models.gguf.architecture import Architecture
from kvkeep.models.gguf.config import KV_HEADS, common_config, expert_counts
from kvkeep.models.gguf.keys import Keys
from kvkeep.models.gguf.naming import Naming, expert_names
from kvkeep.models.gguf.tensors import GgufTensors
from kvkeep.models.layer_kinds import FULL

NAMES = {
    "token_embd_norm": "embedding_norm",  # the last norm, despite both names
    "attn_norm": "operator_norm",
    "attn_output": "self_attn.out_proj",
    **{f"attn_{name}_norm": f"self_attn.{name}_layernorm" for name in ("q", "k")},
    **{f"shortconv.{name}": f"conv.{name}" for name in ("conv", "in_proj", "out_proj")},
    "ffn_norm": "ffn_norm",
    "ffn_gate": "feed_forward.w1",
    "ffn_down": "feed_forward.w2",
    "ffn_up": "feed_forward.w3",
    "ffn_gate_inp": "feed_forward.gate",
    "exp_probs_b.bias": "feed_forward.expert_bias",
    **expert_names("feed_forward.experts"),
}


def _config(keys: Keys, tensors: GgufTensors) -> dict[str, Any]:
    kv_heads = keys.sizes(KV_HEADS)  # 0 in a convolution's layer
    config = common_config(keys, tensors, keys.only_size(KV_HEADS, [each for each in kv_heads if each]))
    config["norm_eps"] = config.pop("rms_norm_eps")
    config["layer_types"] = [FULL if each else "conv" for each in kv_heads]
    config["conv_L_cache"] = keys.size("shortconv.l_cache", least=2)
    return config


def _experts_config(keys: Keys, tensors: GgufTensors) -> dict[str, Any]:
    experts, used = expert_counts(keys, tensors, "feed_forward.gate")
    keys.choice("expert_gating_func", None, (int(ExpertGatingFuncType.SIGMOID),))
    return _config(keys, tensors) | {
        "num_dense_layers": keys.size("leading_dense_block_count", 0, least=0, most=keys.layers),
        "num_experts": experts,
        "num_experts_per_tok": used,
        "use_expert_bias": True,
        "norm_topk_prob": True,
        "routed_scaling_factor": keys.number("expert_weights_scale", 1.0, may_be_zero=True) or 1.0,
    }


ARCHITECTURES = {
    "lfm2": Architecture("lfm2", _config, Naming(NAMES)),
    "lfm2moe": Architecture("lfm2_moe", _experts_config, Naming(NAMES)),
}
