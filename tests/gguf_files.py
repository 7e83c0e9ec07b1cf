"""Writes tiny GGUF files from transformers' checkpoints, by the gguf package's own table of tensor names.

benchmarks/gguf_logits.py checks files that llama.cpp's converter made.
"""

import json
import re
from pathlib import Path

import gguf
import numpy as np
from safetensors.numpy import load_file

from gguf_blocks import SCALES_AT, Type, random_blocks
from tiny import CHATML, SPECIAL

ARCHITECTURES = {
    "mistral": "llama",
    "ministral3": "mistral3",
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
    "gpt_oss": "gpt-oss",
    "lfm2_moe": "lfm2moe",
    "qwen3_moe": "qwen3moe",
    "qwen3_5_text": "qwen35",
    "qwen3_5_moe_text": "qwen35moe",
}
# Keys that hold one of config.json's values as it is, if the config has it.
COPIED = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps norm_eps",
    "attention.sliding_window": "sliding_window",
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "final_logit_softcapping": "final_logit_softcapping",
    "expert_count": "num_experts num_local_experts",
    "expert_used_count": "num_experts_per_tok top_k_experts",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_weights_scale": "routed_scaling_factor",
    "leading_dense_block_count": "num_dense_layers",
    "shortconv.l_cache": "conv_L_cache",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}
# The converter renames these before it looks a name up.
RENAMED = {
    r"(sinks|layer_scalar|experts\.\w+_proj)$": r"\1.weight",
    r"_proj_bias$": "_proj.bias",
    r"expert_bias$": "expert_bias.bias",
    r"dt_bias$": "dt_proj.bias",
    r"router\.scale$": "router.proj.scale",
    r"router\.per_expert_scale$": "experts.down_proj.scale",
    r"model\.(.*\.feed_forward\.experts\.)": r"\1",
}
ALWAYS_FLOAT = re.compile(r"ffn_gate_inp|conv1d|shortconv\.conv|\.bias")


def write_gguf(folder, path, kind_of=lambda name: "F32", metadata=None, tensors=None, joined=None, **options):
    """`metadata` adds or replaces keys, and `tensors` does so for tensors, by their GGUF names. None leaves one out.

    `joined` maps the name of a fused tensor to those of its parts, in each layer that has them all.
    """
    config = json.loads(Path(folder, "config.json").read_text())
    architecture = ARCHITECTURES.get(config["model_type"], config["model_type"])
    out = gguf.GGUFWriter(path, architecture, **options)
    vocabulary = json.loads(Path(folder, "tokenizer.json").read_text())["model"]["vocab"]
    fields = {f"{architecture}.{key}": value for key, value in _keys(config, architecture).items()} | {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "smollm",
        "tokenizer.ggml.tokens": sorted(vocabulary, key=vocabulary.get),
        "tokenizer.ggml.token_type": [3] * len(SPECIAL) + [1] * 256,
        "tokenizer.ggml.eos_token_id": 2,
        "tokenizer.chat_template": CHATML,
    }
    for key, value in (fields | (metadata or {})).items():
        if value is not None:
            out.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    stored = _tensors(folder, config, architecture)
    for layer in range(config["num_hidden_layers"]):
        for fused, parts in (joined or {}).items():
            if all(f"blk.{layer}.{part}" in stored for part in parts):
                values = [stored.pop(f"blk.{layer}.{part}") for part in parts]
                stored[f"blk.{layer}.{fused}"] = np.concatenate(values, max(0, values[0].ndim - 2))
    for seed, (name, values) in enumerate((stored | _rotary_tensors(config) | (tensors or {})).items()):
        if values is None:
            continue
        values = np.ascontiguousarray(values, np.float32)
        kind = kind_of(name) if values.ndim > 1 and not ALWAYS_FLOAT.search(name) else "F32"
        if kind in SCALES_AT:
            blocks = random_blocks(kind, values[..., 0].size, values.shape[-1], seed)
            out.add_tensor(name, blocks.reshape(*values.shape[:-1], -1), raw_dtype=Type[kind])
        else:
            out.add_tensor(name, gguf.quantize(values, Type[kind]), raw_dtype=Type[kind])
    for write in (out.write_header_to_file, out.write_kv_data_to_file, out.write_tensors_to_file, out.close):
        write()
    return str(path)


def _head_dim(config):
    return config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]


def _rope(config):
    return config["rope_parameters"].get("full_attention", config["rope_parameters"])


def _last_layer(config):
    """The config of the last layer, which in Gemma 4 has a global layer's head sizes."""
    by_layer = {int(layer): sizes for layer, sizes in config.get("per_layer_config", {}).items()}
    return config | by_layer.get(config["num_hidden_layers"] - 1, {})


def _keys(config, architecture):
    rope, head_dim, kinds = _rope(config), _head_dim(config), config.get("layer_types")
    keys = {key: config[name] for key, names in COPIED.items() for name in names.split() if name in config}
    keys["attention.key_length"], keys["rope.freq_base"] = head_dim, rope["rope_theta"]
    keys["rope.dimension_count"] = int(head_dim * rope.get("partial_rotary_factor", 1))
    keys["rope.scaling.original_context_length"] = rope.get("original_max_position_embeddings")
    if rope["rope_type"] in ("linear", "yarn"):
        keys |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
    if rope["rope_type"] == "longrope":
        keys["rope.scaling.attn_factor"] = rope["attention_factor"]
    if architecture == "mistral3":
        keys["rope.scaling.yarn_log_multiplier"] = rope.get("mscale_all_dim")
        keys["attention.temperature_scale"] = rope.get("llama_4_scaling_beta")
    if architecture.startswith("lfm2"):
        keys["attention.head_count_kv"] = [0 if kind == "conv" else config["num_key_value_heads"] for kind in kinds]
        keys["expert_gating_func"] = 2 if architecture == "lfm2moe" else None
    if architecture.startswith("qwen35"):
        keys["ssm.inner_size"] = config["linear_num_value_heads"] * config["linear_value_head_dim"]
        keys["attention.recurrent_layers"] = [kind == "linear_attention" for kind in kinds]
        keys |= {"full_attention_interval": 4, "rope.dimension_sections": [11, 11, 10, 0]}
    if architecture == "gemma4":
        slides, full = [kind == "sliding_attention" for kind in kinds], _last_layer(config)
        keys["attention.sliding_window_pattern"] = slides
        keys["attention.head_count_kv"] = [(config if each else full)["num_key_value_heads"] for each in slides]
        keys["rope.freq_base_swa"] = config["rope_parameters"]["sliding_attention"]["rope_theta"]
        for key in ("attention.key_length", "rope.dimension_count"):
            keys[key], keys[f"{key}_swa"] = full["head_dim"], head_dim
    return keys


def _rotary_tensors(config):
    rope = _rope(config)
    if rope["rope_type"] == "proportional":
        pairs = _last_layer(config)["head_dim"] // 2
        return {"rope_freqs.weight": np.where(np.arange(pairs) < pairs * rope["partial_rotary_factor"], 1, 1e30)}
    if rope["rope_type"] == "longrope":
        return {f"rope_factors_{length}.weight": rope[f"{length}_factor"] for length in ("short", "long")}
    return {}


def _tensors(folder, config, architecture):
    (number,) = [key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture]
    table, stored = gguf.get_tensor_name_map(number, config["num_hidden_layers"]), {}
    for name, values in _with_stacked_experts(load_file(Path(folder, "model.safetensors")), architecture).items():
        for pattern, replacement in RENAMED.items():
            name = re.sub(pattern, replacement, name)
        own = table.get_name(name.replace(".language_model", ""), try_suffixes=(".weight", ".bias", ".scale"))
        assert own, name
        if architecture in ("llama", "smollm3", "mistral3") and own.endswith(("attn_q.weight", "attn_k.weight")):
            values = values.reshape(-1, 2, _head_dim(config) // 2, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
        if architecture in ("gemma3", "qwen35", "qwen35moe") and re.search(r"(?<!ssm_)norm\.weight", own):
            values = values + 1
        values = values.squeeze() if re.search(r"conv|inp_shexp", own) else values
        stored[own] = _for_delta_net(own, values, config) if "linear_attn" in name else values
    return stored


def _with_stacked_experts(tensors, architecture):
    """Return the tensors with each matrix of a layer's experts as one tensor [experts, outputs, inputs]."""
    result, stacks = {}, {}
    for name, values in tensors.items():
        if found := re.fullmatch(r"(.*experts)\.([0-9]+)(\..*)", name):
            stacks.setdefault(found[1] + found[3], {})[int(found[2])] = values
        elif architecture == "gpt-oss" and ".experts." in name:
            values = values.swapaxes(1, 2) if values.ndim == 3 else values
            halves = {"gate": values[:, ::2], "up": values[:, 1::2]} if "gate_up" in name else {"": values}
            result |= {name.replace("gate_up", half): each for half, each in halves.items()}
        else:
            result[name] = values
    return result | {name: np.stack([each[at] for at in sorted(each)]) for name, each in stacks.items()}


def _for_delta_net(name, values, config):
    """Order the value heads as GGUF does: the first of each key head, then the second of each, and so on."""
    heads, size = config["linear_num_value_heads"], config["linear_value_head_dim"]
    order, stem = np.arange(heads).reshape(config["linear_num_key_heads"], -1).T.flatten(), name.split(".")[2]
    channels = np.arange(heads * size).reshape(heads, size)[order].flatten()
    match stem:
        case "ssm_a":
            return -np.exp(values[order])
        case "ssm_alpha" | "ssm_beta" | "ssm_dt":
            return values[order]
        case "attn_qkv" | "attn_gate" | "ssm_conv1d":
            first = len(values) - len(channels)
            return np.concatenate([values[:first], values[first:][channels]])
        case "ssm_out":
            return values[:, channels]
    return values
