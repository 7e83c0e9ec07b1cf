"""Writes tiny GGUF files from transformers' checkpoints, by the gguf package's own table of tensor names."""

import json
from pathlib import Path

import gguf
import numpy as np
from safetensors.numpy import load_file

from gguf_blocks import SCALES_AT, Type, random_blocks
from tiny import CHATML, SPECIAL


def write_gguf(folder, path, kind_of=lambda name: "F32", metadata=None, tensors=None, **options):
    """`metadata` adds or replaces keys, and None leaves one out. `tensors` are added under their GGUF names."""
    config = json.loads(Path(folder, "config.json").read_text())
    family = {"gemma3_text": "gemma3", "mistral": "llama"}.get(config["model_type"], config["model_type"])
    heads, rope = config["num_attention_heads"], config["rope_parameters"]
    head_dim, rope = config.get("head_dim") or config["hidden_size"] // heads, rope.get("full_attention", rope)
    out = gguf.GGUFWriter(path, family, **options)
    vocabulary = json.loads(Path(folder, "tokenizer.json").read_text())["model"]["vocab"]
    fields = {
        f"{family}.block_count": config["num_hidden_layers"],
        f"{family}.context_length": config["max_position_embeddings"],
        f"{family}.embedding_length": config["hidden_size"],
        f"{family}.attention.head_count": heads,
        f"{family}.attention.head_count_kv": config["num_key_value_heads"],
        f"{family}.attention.key_length": head_dim,
        f"{family}.attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        f"{family}.attention.sliding_window": config.get("sliding_window") or 0,
        f"{family}.rope.freq_base": rope["rope_theta"],
        f"{family}.rope.dimension_count": int(head_dim * rope.get("partial_rotary_factor", 1)),
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "smollm",
        "tokenizer.ggml.tokens": sorted(vocabulary, key=vocabulary.get),
        "tokenizer.ggml.token_type": [3] * len(SPECIAL) + [1] * 256,
        "tokenizer.ggml.eos_token_id": 2,
        "tokenizer.chat_template": CHATML,
    }
    if rope["rope_type"] in ("linear", "yarn"):
        fields |= {f"{family}.rope.scaling.type": rope["rope_type"], f"{family}.rope.scaling.factor": rope["factor"]}
    if rope["rope_type"] in ("longrope", "yarn"):
        fields[f"{family}.rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
    if rope["rope_type"] == "longrope":
        fields[f"{family}.rope.scaling.attn_factor"] = rope["attention_factor"]
        for length in ("short", "long"):
            out.add_tensor(f"rope_factors_{length}.weight", np.array(rope[f"{length}_factor"], np.float32))
    for key, value in (fields | (metadata or {})).items():
        if value is not None:
            out.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, values in (tensors or {}).items():
        out.add_tensor(name, np.array(values, np.float32))
    (architecture,) = [key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == family]
    names = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])
    for seed, (name, values) in enumerate(load_file(Path(folder, "model.safetensors")).items()):
        name = names.get_name(name, try_suffixes=(".weight", ".bias"))
        if family in ("llama", "smollm3") and name.endswith(("attn_q.weight", "attn_k.weight")):
            values = values.reshape(-1, 2, head_dim // 2, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
        values = values + 1 if family == "gemma3" and name.endswith("norm.weight") else values
        kind = kind_of(name) if values.ndim == 2 else "F32"
        data = random_blocks(kind, *values.shape, seed) if kind in SCALES_AT else gguf.quantize(values, Type[kind])
        out.add_tensor(name, data, raw_dtype=Type[kind])
    for write in (out.write_header_to_file, out.write_kv_data_to_file, out.write_tensors_to_file, out.close):
        write()
    return str(path)
