"""Gemma 4, with shared K/V, per-layer embeddings or experts."""

from typing import Any

from kvkeep.errors import ModelError
from kvkeep.models.gguf.architecture import Architecture
from kvkeep.models.gguf.config import KV_HEADS, common_config, expert_counts
from kvkeep.models.gguf.families.gemma3 import NORM_NAMES
from kvkeep.models.gguf.keys import Keys
from kvkeep.models.gguf.listing import Listing, split_qkv
from kvkeep.models.gguf.naming import Naming, expert_names
from kvkeep.models.gguf.tensors import GgufTensors
from kvkeep.models.layer_kinds import FULL, SLIDING

SHARED_LAYERS = "attention.shared_kv_layers"
UNROTATED = 1e20  # the converter stops a frequency with a divisor of 1e30
NAMES = {
    **NORM_NAMES,
    "layer_output_scale.weight": "layer_scalar",
    "per_layer_token_embd": "embed_tokens_per_layer",
    "per_layer_model_proj": "per_layer_model_projection",
    "per_layer_proj_norm": "per_layer_projection_norm",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    **expert_names("experts"),
}


def _config(keys: Keys, tensors: GgufTensors) -> dict[str, Any]:
    slides = keys.flags("attention.sliding_window_pattern")
    if slides[-1] or not any(slides):
        raise keys.invalid("attention.sliding_window_pattern", slides, "true for some layers, and false for the last")
    full_layers = [layer for layer, is_sliding in enumerate(slides) if not is_sliding]
    kv_heads = keys.sizes(KV_HEADS)
    sliding_kv_heads = keys.only_size(KV_HEADS, [each for each, flag in zip(kv_heads, slides, strict=True) if flag])
    full_kv_heads = keys.only_size(KV_HEADS, [kv_heads[layer] for layer in full_layers])
    config = common_config(keys, tensors, sliding_kv_heads)
    # The keys without _swa describe the full layers, and the config's plain keys describe the sliding ones.
    full_head = {"head_dim": config["head_dim"], "num_key_value_heads": full_kv_heads}
    head_dim = keys.size("attention.key_length_swa")
    keys.size("rope.dimension_count_swa", head_dim, least=head_dim, most=head_dim)
    rotary = {
        FULL: _proportional_rotary(config),
        SLIDING: {"rope_type": "default", "rope_theta": keys.number("rope.freq_base_swa", 10000.0)},
    }
    config |= {
        "head_dim": head_dim,
        "per_layer_config": {str(layer): full_head for layer in full_layers},
        "rope_parameters": rotary,
        "layer_types": [SLIDING if each else FULL for each in slides],
        "sliding_window": keys.length("attention.sliding_window"),
        "num_kv_shared_layers": keys.size(SHARED_LAYERS, 0, least=0, most=keys.layers - full_layers[0] - 1),
        "attention_k_eq_v": f"layers.{full_layers[0]}.self_attn.v_proj.weight" not in tensors,
        "hidden_size_per_layer_input": keys.size("embedding_length_per_layer_input", 0, least=0),
        "vocab_size_per_layer_input": config["vocab_size"],
        "hidden_activation": "gelu_pytorch_tanh",
        "final_logit_softcapping": keys.number("final_logit_softcapping", 0, may_be_zero=True) or None,
        "enable_moe_block": "layers.0.router.proj.weight" in tensors,
    }
    if config["enable_moe_block"]:
        config["num_experts"], config["top_k_experts"] = expert_counts(keys, tensors, "router.proj")
    else:
        keys.ignore("expert_")
    return config


def _proportional_rotary(config: dict[str, Any]) -> dict[str, Any]:
    """Take the full layers' rotary settings out of the config. Only a head's fastest frequencies turn."""
    base, scaling, share = config.pop("rope_theta"), config.pop("rope_scaling"), config.pop("partial_rotary_factor")
    divisors = scaling.get("short_factor", [])
    turning = divisors.count(1.0)
    has_every_pair = share == 1 and len(divisors) == config["head_dim"] // 2
    if not (has_every_pair and scaling["attention_factor"] == 1 and all(d > UNROTATED for d in divisors[turning:])):
        raise ModelError("its rope_freqs.weight and rope.* keys are not those of Gemma 4; use another GGUF file")
    return {"rope_type": "proportional", "rope_theta": base, "partial_rotary_factor": turning / len(divisors)}


def _arrange(listing: Listing, keys: Keys) -> None:
    """Also drop the K and V weights that early files have in the layers that share another layer's K/V."""
    shared = keys.unused.get(SHARED_LAYERS, 0)
    for layer in range(keys.layers):
        split_qkv(listing, layer)
        if isinstance(shared, int) and layer >= keys.layers - shared:
            for name in ("k", "v", "k_norm"):
                listing.pop(f"blk.{layer}.attn_{name}.weight", None)


ARCHITECTURES = {"gemma4": Architecture("gemma4_text", _config, Naming(NAMES), _arrange)}
