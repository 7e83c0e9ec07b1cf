"""A Llama model as a float16 GGUF file, so that llama.cpp runs the very same weights."""

from pathlib import Path

import gguf
import numpy as np
import torch
from torch import Tensor

from kvkeep.backends.layers import Linear
from kvkeep.backends.matrices import as_floats
from kvkeep.backends.shape import Shape
from kvkeep.errors import ModelError
from kvkeep.models.blocks import Block, Mlp, SelfAttention
from kvkeep.models.families.llama import read_llama
from kvkeep.models.tensors import Tensors, read_json


def export(folder: Path, path: Path) -> None:
    """Write the model as a GGUF file. That has no vocabulary, since the benchmark gives llama.cpp token ids."""
    config = read_json(folder / "config.json")
    if config["model_type"] != "llama" or config.get("attention_bias") or config.get("mlp_bias"):
        raise ModelError("only Llama models without biases can be handed to llama.cpp; leave that peer out", "peer")
    weights = read_llama(config, Tensors(folder))
    shape, out, base = weights.shape, gguf.GGUFWriter(path, "llama"), 10000.0
    for key, value in {
        "vocab_size": shape.vocabulary,
        "context_length": shape.context,
        "embedding_length": shape.width,
        "block_count": shape.layers,
        "feed_forward_length": config["intermediate_size"],
        "attention.head_count": shape.heads,
        "attention.head_count_kv": shape.kv_heads,
        "attention.key_length": shape.head_dim,
        "attention.value_length": shape.head_dim,
        "rope.dimension_count": shape.head_dim,
    }.items():
        out.add_uint32(f"llama.{key}", value)
    out.add_float32("llama.attention.layer_norm_rms_epsilon", config.get("rms_norm_eps", 1e-6))
    out.add_float32("llama.rope.freq_base", base)
    out.add_tokenizer_model("no_vocab")

    # llama.cpp divides each rotary frequency by a factor of its own, which covers any base and any scaling.
    factors = base ** (-np.arange(0, shape.head_dim, 2) / shape.head_dim) / shape.rotaries[0].frequencies
    tensors = {
        "rope_freqs": torch.from_numpy(factors),
        "token_embd": as_floats(weights.embedding, torch.float16),
        "output_norm": _norm(weights.head),
    }
    if weights.head.weight is not weights.embedding:
        tensors["output"] = as_floats(weights.head.weight, torch.float16)
    for index, block in enumerate(weights.blocks):
        tensors |= {f"blk.{index}.{name}": tensor for name, tensor in _block_tensors(block, shape).items()}
    for name, tensor in tensors.items():
        out.add_tensor(f"{name}.weight", tensor.to(torch.float16 if tensor.ndim == 2 else torch.float32).numpy())
    for write in (out.write_header_to_file, out.write_kv_data_to_file, out.write_tensors_to_file, out.close):
        write()


def _norm(linear: Linear) -> Tensor:
    assert linear.norm
    return linear.norm.weight


def _block_tensors(block: Block, shape: Shape) -> dict[str, Tensor]:
    """Our rotary pairs are adjacent, as GGUF's are."""
    attention, mlp = block
    assert isinstance(attention, SelfAttention) and isinstance(mlp, Mlp)
    linears = attention.qkv, attention.out, mlp.up, mlp.down
    qkv, out, up, down = (as_floats(each.weight, torch.float16) for each in linears)
    projections = qkv.split([heads * shape.head_dim for heads in (shape.heads, *[shape.kv_heads] * 2)])
    names = "attn_q", "attn_k", "attn_v", "ffn_gate", "ffn_up", "attn_output", "ffn_down", "attn_norm", "ffn_norm"
    found = *projections, *up.chunk(2), out, down, _norm(attention.qkv), _norm(mlp.up)
    return dict(zip(names, found, strict=True))
