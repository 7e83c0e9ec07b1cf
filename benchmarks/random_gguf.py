"""Writes a 4-bit GGUF file with a real model's shapes and random weights, for timing kvkeep beside llama.cpp.

python benchmarks/random_gguf.py gpt-oss-20b gpt-oss.gguf --layers 4

Each tensor has the type that llama.cpp's quantiser gives it in Q4_K_M, and gpt-oss's experts are MXFP4. A product keeps
the size of its input, so activations stay finite, and a router spreads tokens over its experts. The text is nonsense.
"""

import argparse
import itertools
import math
import string
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from tokenizers.pre_tokenizers import ByteLevel

from kvkeep.models.gguf.header import read_header

Type = gguf.GGMLQuantizationType
RANDOM = np.random.default_rng(0)
# For each type: where its float16 scales lie in a block, and their ratio. A K-quant's second scale centres its values.
SCALES = {"Q4_K": {0: 1, 2: 7.5}, "Q6_K": {208: 1}, "Q5_0": {0: 1}, "Q8_0": {0: 1}}
FOR_ODD_ROWS = {"Q4_K": "Q5_0", "Q6_K": "Q8_0"}  # the quantiser's choice where a row is no multiple of 256
SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@dataclass(frozen=True)
class Planned:
    """A tensor that is made only when it is written, so that one at a time is in memory."""

    kind: str
    shape: tuple[int, ...]
    make: Callable[[], np.ndarray]


Description = tuple[dict[str, Any], dict[str, Planned]]  # a model's keys, without their prefix, and its tensors


def random_blocks(kind: str, count: int, scale: float) -> np.ndarray:
    size = gguf.GGML_QUANT_SIZES[Type[kind]][1]
    words = RANDOM.integers(0, 1 << 64, -(-count * size // 8), np.uint64)
    blocks = words.view(np.uint8)[: count * size].reshape(count, size)
    if kind == "MXFP4":
        blocks[:, 0] = 127 + round(math.log2(scale))
        return blocks
    signs = RANDOM.integers(0, 2, (count, 1), np.int8) * 2 - 1  # so that no type's offset adds up along a row
    for at, ratio in SCALES[kind].items():
        blocks[:, at : at + 2] = (signs * np.float16(scale * ratio)).view(np.uint8)
    return blocks


def random_weights(kind: str, shape: tuple[int, ...]) -> np.ndarray:
    """Return a tensor's data, with a standard deviation of about 1 / sqrt(inputs)."""
    deviation = shape[-1] ** -0.5
    if kind in ("F32", "BF16"):
        return gguf.quantize(RANDOM.standard_normal(shape, np.float32) * np.float32(deviation), Type[kind])
    scale = deviation / gguf.dequantize(random_blocks(kind, 256, 1.0), Type[kind]).std()
    return random_blocks(kind, math.prod(shape) // gguf.GGML_QUANT_SIZES[Type[kind]][0], scale)


def weights(*shape: int, kind: str = "Q4_K") -> Planned:
    kind = FOR_ODD_ROWS.get(kind, kind) if shape[-1] % 256 else kind
    return Planned(kind, shape, partial(random_weights, kind, shape))


def floats(values: Any) -> Planned:
    return Planned("F32", np.shape(values), partial(np.asarray, values, np.float32))


def norms(size: int, *names: str, gain: float = 1.0) -> dict[str, Planned]:
    return {f"{name}.weight": floats(np.full(size, gain)) for name in names}


def wider_type(layer: int, layers: int) -> str:
    """Return the type of a layer's values and down projection. Q4_K_M gives half of the layers 6 bits there."""
    first, last = layers // 8, 7 * layers // 8
    return "Q6_K" if layer < first or layer >= last or (layer - first) % 3 == 2 else "Q4_K"


def mlp(width: int, inner: int, down_type: str) -> dict[str, Planned]:
    return {
        "ffn_gate.weight": weights(inner, width),
        "ffn_up.weight": weights(inner, width),
        "ffn_down.weight": weights(width, inner, kind=down_type),
    }


def in_layers(layers: int, of_layer: Callable[[int], dict[str, Planned]]) -> dict[str, Planned]:
    return {f"blk.{layer}.{name}": each for layer in range(layers) for name, each in of_layer(layer).items()}


def qwen3_5_2b(layers: int) -> Description:
    """The figures are those of Qwen/Qwen3.5-2B's config, as the training library slime and others repeat them."""
    width, inner, vocabulary, heads, kv_heads, head_dim, delta_heads, state = 2048, 6144, 248_320, 8, 2, 256, 16, 128
    values = delta_heads * state

    def of_layer(layer: int) -> dict[str, Planned]:
        wider = wider_type(layer, layers)
        attention = norms(head_dim, "attn_q_norm", "attn_k_norm") | {
            "attn_q.weight": weights(2 * heads * head_dim, width),
            "attn_k.weight": weights(kv_heads * head_dim, width),
            "attn_v.weight": weights(kv_heads * head_dim, width, kind=wider),
            "attn_output.weight": weights(width, heads * head_dim),
        }
        delta_net = norms(state, "ssm_norm") | {
            "attn_qkv_gate.weight": weights(4 * values, width, kind=wider),
            "ssm_beta_alpha.weight": weights(2 * delta_heads, width),
            "ssm_conv1d.weight": weights(3 * values, 4, kind="F32"),
            "ssm_a": floats(-np.geomspace(0.01, 1, delta_heads)),
            "ssm_dt.bias": floats(np.zeros(delta_heads)),
            "ssm_out.weight": weights(width, values),
        }
        mixer = attention if layer % 4 == 3 else delta_net
        return norms(width, "attn_norm", "post_attention_norm") | mixer | mlp(width, inner, wider)

    keys = {
        "context_length": 262_144,
        "embedding_length": width,
        "feed_forward_length": inner,
        "full_attention_interval": 4,
        "attention": {"head_count": heads, "head_count_kv": kv_heads, "layer_norm_rms_epsilon": 1e-6}
        | {"key_length": head_dim, "value_length": head_dim},
        "rope": {"freq_base": 1e7, "dimension_count": head_dim // 4, "dimension_sections": [11, 11, 10, 0]},
        "ssm": {"conv_kernel": 4, "state_size": state, "inner_size": values}
        | {"group_count": delta_heads, "time_step_rank": delta_heads},
    }
    tensors = {"token_embd.weight": weights(vocabulary, width, kind="Q6_K")} | norms(width, "output_norm")
    return keys, tensors | in_layers(layers, of_layer)


def gemma_4_e2b(layers: int) -> Description:
    """The figures are those of Gemma4_E2B in Google DeepMind's `gemma` library."""
    width, vocabulary, heads, per_layer = 1536, 262_144, 8, 256
    own_kv_layers = max(1, round(layers * 3 / 35)) * 5  # 15 of 35, and always whole periods
    slides = [layer % 5 != 4 for layer in range(layers)]
    inner = [4 * width if layer < own_kv_layers else 8 * width for layer in range(layers)]

    def of_layer(layer: int) -> dict[str, Planned]:
        head_dim = 256 if slides[layer] else 512
        gain = head_dim**-0.25  # this model does not scale its attention scores
        tensors = norms(width, "attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm", "post_norm")
        tensors |= norms(head_dim, "attn_q_norm", gain=gain) | mlp(width, inner[layer], wider_type(layer, layers))
        if layer < own_kv_layers:
            tensors |= norms(head_dim, "attn_k_norm", gain=gain) | {
                "attn_k.weight": weights(head_dim, width),
                "attn_v.weight": weights(head_dim, width, kind=wider_type(layer, own_kv_layers)),
            }
        return tensors | {
            "attn_q.weight": weights(heads * head_dim, width),
            "attn_output.weight": weights(width, heads * head_dim),
            "inp_gate.weight": weights(per_layer, width),
            "proj.weight": weights(width, per_layer),
            "layer_output_scale.weight": floats([0.9]),
        }

    keys = {
        "context_length": 131_072,
        "embedding_length": width,
        "embedding_length_per_layer_input": per_layer,
        "feed_forward_length": inner,
        "final_logit_softcapping": 30.0,
        "attention": {"head_count": heads, "head_count_kv": 1, "layer_norm_rms_epsilon": 1e-6}
        | {"key_length": 512, "value_length": 512, "key_length_swa": 256, "value_length_swa": 256}
        | {"sliding_window": 512, "sliding_window_pattern": slides, "shared_kv_layers": layers - own_kv_layers},
        "rope": {"freq_base": 1e6, "freq_base_swa": 1e4, "dimension_count": 512, "dimension_count_swa": 256},
    }
    tensors = {
        "token_embd.weight": weights(vocabulary, width, kind="Q6_K"),
        "per_layer_token_embd.weight": weights(vocabulary, layers * per_layer, kind="Q6_K"),
        "per_layer_model_proj.weight": weights(layers * per_layer, width, kind="BF16"),
        "rope_freqs.weight": floats([1] * 64 + [1e30] * 192),
    }
    tensors |= norms(width, "output_norm") | norms(per_layer, "per_layer_proj_norm")
    return keys, tensors | in_layers(layers, of_layer)


def gpt_oss_20b(layers: int) -> Description:
    """The figures are the defaults of transformers' GptOssConfig, but for the 20B model's 24 layers and 32 experts."""
    width, vocabulary, heads, kv_heads, head_dim, experts = 2880, 201_088, 64, 8, 64, 32

    def of_layer(layer: int) -> dict[str, Planned]:
        matrices = {
            "attn_q": weights(heads * head_dim, width),
            "attn_k": weights(kv_heads * head_dim, width),
            "attn_v": weights(kv_heads * head_dim, width, kind=wider_type(layer, layers)),
            "attn_output": weights(width, heads * head_dim),
            "ffn_gate_inp": weights(experts, width, kind="F32"),
            **{f"ffn_{name}_exps": weights(experts, width, width, kind="MXFP4") for name in ("gate", "up", "down")},
        }
        tensors = norms(width, "attn_norm", "post_attention_norm") | {"attn_sinks.weight": floats(np.ones(heads))}
        for name, matrix in matrices.items():
            tensors[f"{name}.weight"] = matrix
            tensors[f"{name}.bias"] = floats(RANDOM.normal(0, 0.002, matrix.shape[:-1]))
        return tensors

    keys = {
        "context_length": 131_072,
        "embedding_length": width,
        "feed_forward_length": width,
        "expert_feed_forward_length": width,
        "expert_count": experts,
        "expert_used_count": 4,
        "attention": {"head_count": heads, "head_count_kv": kv_heads, "layer_norm_rms_epsilon": 1e-5}
        | {"key_length": head_dim, "value_length": head_dim, "sliding_window": 128},
        "rope": {"freq_base": 150_000.0},
        # The real model does not round YaRN's bounds. llama.cpp always does, so this lets the two be compared.
        "rope.scaling": {"type": "yarn", "factor": 32.0, "original_context_length": 4096, "yarn_truncate": True},
    }
    tensors = {
        "token_embd.weight": weights(vocabulary, width),
        "output.weight": weights(vocabulary, width, kind="Q6_K"),
    }
    return keys, tensors | norms(width, "output_norm") | in_layers(layers, of_layer)


# For each model: its architecture, its number of layers, the length of its pattern of layers, and its description.
MODELS = {
    "qwen3.5-2b": ("qwen35", 24, 4, qwen3_5_2b),
    "gemma-4-e2b": ("gemma4", 35, 5, gemma_4_e2b),
    "gpt-oss-20b": ("gpt-oss", 24, 2, gpt_oss_20b),
}


def made_up_tokenizer(size: int) -> dict[str, Any]:
    """Return the keys of a byte-level BPE whose words are all short runs of letters, with and without a space."""
    runs = (
        letters for length in itertools.count(1) for letters in itertools.product(string.ascii_lowercase, repeat=length)
    )
    words = (word for letters in runs for start in ("", "\u0120") if len(word := start + "".join(letters)) > 1)
    merged = list(itertools.islice(words, size - 256 - len(SPECIAL)))
    fields = {
        "model": "gpt2",
        "pre": "qwen2",
        "tokens": [*SPECIAL, *sorted(ByteLevel.alphabet()), *merged],
        "token_type": [int(gguf.TokenType.CONTROL)] * len(SPECIAL) + [1] * (size - len(SPECIAL)),
        "merges": [f"{word[:-1]} {word[-1]}" for word in merged],
        "bos_token_id": 0,
        "eos_token_id": 2,
    }
    return {f"tokenizer.ggml.{key}": value for key, value in fields.items()}


def write(model: str, path: Path, layers: int, vocabulary: Path | None) -> None:
    architecture, _, _, describe = MODELS[model]
    keys, tensors = describe(layers)
    size = tensors["token_embd.weight"].shape[0]
    given = read_header([vocabulary])[0] if vocabulary else made_up_tokenizer(size)
    if len(given["tokenizer.ggml.tokens"]) != size:
        raise SystemExit(f"{vocabulary} has {len(given['tokenizer.ggml.tokens'])} tokens, and {model} has {size}")
    metadata = {"tokenizer.chat_template": CHATML} | {key: given[key] for key in given if key.startswith("tokenizer.")}
    for key, value in (keys | {"block_count": layers}).items():
        group = {f"{key}.{name}": each for name, each in value.items()} if isinstance(value, dict) else {key: value}
        metadata |= {f"{architecture}.{name}": each for name, each in group.items()}
    out = gguf.GGUFWriter(path, architecture)
    out.add_name(f"{model} with random weights")
    out.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_K_M)
    for key, value in metadata.items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        out.add_key_value(key, value, kind)
    for name, tensor in tensors.items():
        byte_shape = gguf.quant_shape_to_byte_shape(tensor.shape, Type[tensor.kind])
        out.add_tensor_info(name, byte_shape, np.dtype(np.uint8), math.prod(byte_shape), Type[tensor.kind])
    for step in (out.write_header_to_file, out.write_kv_data_to_file, out.write_ti_data_to_file):
        step()
    for tensor in tensors.values():
        out.write_tensor_data(tensor.make())
    out.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("path", type=Path)
    parser.add_argument("--layers", type=int, help="fewer layers than the real model has")
    parser.add_argument("--vocabulary", type=Path, help="a GGUF file whose tokenizer is used instead of a made-up one")
    arguments = parser.parse_args()
    _, real_layers, period, _ = MODELS[arguments.model]
    layers = real_layers if arguments.layers is None else arguments.layers
    if layers not in range(period, real_layers + 1, period):
        parser.error(f"--layers must be a multiple of {period} up to {real_layers} for {arguments.model}")
    write(arguments.model, arguments.path, layers, arguments.vocabulary)
    print(f"{arguments.path}: {layers} layers, {arguments.path.stat().st_size / 2**30:.2f} GiB")


if __name__ == "__main__":
    main()
