"""Gemma 3, in llama.cpp's files and in Ollama's."""

from typing import Any

from torch import Tensor

from kvkeep.models.gguf.architecture import Architecture
from kvkeep.models.gguf.families.llama import llama_config
from kvkeep.models.gguf.keys import Keys, periodic
from kvkeep.models.gguf.naming import Naming
from kvkeep.models.gguf.tensors import GgufTensors
from kvkeep.models.layer_kinds import FULL, SLIDING

USUAL_PERIOD = 6  # five sliding layers, and then a global one
LAYERS_1B, LAYERS_4B, LAYERS_12B = 26, 34, 48
LAYERS_27B = 62  # it alone scales its queries by another number than its head size, and the file does not say so
NORM_NAMES = {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}


def _config(keys: Keys, tensors: GgufTensors) -> dict[str, Any]:
    if "gemma3.rope.local.freq_base" in keys.metadata or "rope.freq_base" not in keys:
        _repair_ollamas_keys(keys)
    config = llama_config(keys, tensors)
    config["hidden_activation"] = "gelu_pytorch_tanh"
    config["rope_local_base_freq"] = keys.number("rope.freq_base_swa", 10000.0)
    width_per_head = config["hidden_size"] // config["num_attention_heads"]
    config["query_pre_attn_scalar"] = width_per_head if keys.layers == LAYERS_27B else config["head_dim"]
    slides = keys.flags("attention.sliding_window_pattern", USUAL_PERIOD)
    if slides != periodic(USUAL_PERIOD, keys.layers):
        config["layer_types"] = [SLIDING if each else FULL for each in slides]
    return config


def _repair_ollamas_keys(keys: Keys) -> None:
    """Make the corrections that Ollama makes when it runs its own Gemma 3 files, whose metadata is incomplete."""
    keys.unused.setdefault("rope.freq_base", 1e6)
    keys.unused.setdefault("attention.layer_norm_rms_epsilon", 1e-6)
    if keys.layers == LAYERS_1B:
        keys.ignore("final_logit_softcapping")  # the file has Gemma 2's, and the model has none
    if keys.layers in (LAYERS_4B, LAYERS_12B, LAYERS_27B):
        keys.unused.setdefault("rope.scaling.factor", 8.0)


def _restore(name: str, values: Tensor) -> Tensor:
    """The converter adds to each norm's weight the 1 that the model adds when it runs."""
    return values - 1 if name.endswith("norm.weight") else values


ARCHITECTURES = {"gemma3": Architecture("gemma3_text", _config, Naming(NORM_NAMES, _restore))}
