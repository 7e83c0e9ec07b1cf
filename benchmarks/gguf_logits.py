"""Compares kvkeep's logits with llama.cpp's, on GGUF files that llama.cpp made from tiny random models.

python benchmarks/gguf_logits.py path/to/llama.cpp [--family gemma4]

It needs the `bench` extra, and `sentencepiece` for llama.cpp's converter. Each model is converted to F32, and then
quantised. The two programs round activations differently before a product with quantised weights. So each is also
compared with the exact logits of the quantised weights, which llama.cpp gives once it has decoded them to F32.
"""

import argparse
import ctypes
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import llama_cpp as llama
import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file

from kvkeep.engine.engine import Engine
from kvkeep.engine.log import Log, Switch
from kvkeep.engine.plan import plan_turn
from kvkeep.engine.turn import Turn
from kvkeep.models.gguf.header import read_header
from kvkeep.models.gguf.tokenizer import build_tokenizer, tokenizer_fields
from kvkeep.models.load import load_model
from kvkeep.policies.registry import Registry

TOKENS = np.random.default_rng(0).integers(5, 260, 80).tolist()
# llama.cpp looks GELU up in a table of float16, so Gemma 4 cannot agree as closely as the others.
F32_LIMIT, F32_LIMIT_WITH_GELU = 1e-4, 1e-2
QUANTISED_LIMIT = 1.25  # on kvkeep's mean error, as a multiple of llama.cpp's

SIZES = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 4, "max_position_embeddings": 512}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64, "bos_token_id": 2, "eos_token_id": 1}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
QWEN3_5 = {"linear_num_key_heads": 2, "linear_num_value_heads": 8, "full_attention_interval": 2, "head_dim": 256}
QWEN3_5 |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "mtp_num_hidden_layers": 1}
LFM2 = {"layer_types": ["conv", "full_attention"] * 2}
GEMMA4 = {"num_hidden_layers": 6, "layer_types": ["sliding_attention", "full_attention"] * 3, "sliding_window": 9}
GEMMA4 |= {"global_head_dim": 128, "final_logit_softcapping": 5.0}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 16.0, "original_max_position_embeddings": 32}
# For each family: its model type, and its changes to SIZES.
FAMILIES: dict[str, tuple[str, dict[str, Any]]] = {
    "qwen3_moe": ("qwen3_moe", EXPERTS | {"norm_topk_prob": True}),
    "qwen3_5": ("qwen3_5_text", QWEN3_5),
    "qwen3_5_moe": ("qwen3_5_moe_text", QWEN3_5 | EXPERTS | {"shared_expert_intermediate_size": 256}),
    "gemma4": ("gemma4_text", GEMMA4 | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}),
    "gemma4_moe": (
        "gemma4_text",
        GEMMA4
        | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
        | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 256},
    ),
    # The real model does not round YaRN's bounds. llama.cpp always does, whatever the file says.
    "gpt_oss": (
        "gpt_oss",
        {"num_local_experts": 6, "num_experts_per_tok": 2, "sliding_window": 9}
        | {"rope_parameters": YARN | {"truncate": True}},
    ),
    "lfm2": ("lfm2", LFM2),
    "lfm2_moe": ("lfm2_moe", LFM2 | EXPERTS | {"num_dense_layers": 1}),
    "ministral3": (
        "ministral3",
        {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3}},
    ),
}
_SILENCE = llama.llama_log_callback(lambda level, text, data: None)


def make_tokenizer(model_type: str, source: Path) -> Any:
    """The converter accepts only byte-level tokenizers that it recognises, and GPT-2's is the smallest of those."""
    if model_type == "gemma4_text":
        tokens = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", *(f"<0x{byte:02X}>" for byte in range(256))]
        vocabulary = {token: id for id, token in enumerate([*tokens, "\u2581", "a", "\u2581a"])}
        return transformers.GemmaTokenizer(vocabulary, [("\u2581", "a")])
    fields = tokenizer_fields(read_header([source / "models" / "ggml-vocab-gpt-2.gguf"])[0])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=build_tokenizer(fields))


def make_checkpoint(family: str, source: Path, folder: Path) -> None:
    """Save a model in which no weight keeps its initial value."""
    model_type, changes = FAMILIES[family]
    tokenizer = make_tokenizer(model_type, source)
    tokenizer.save_pretrained(folder)
    sizes = SIZES | changes | {"vocab_size": len(tokenizer), "vocab_size_per_layer_input": len(tokenizer)}
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(model_type, **sizes))
    learned = [each for each in model.named_buffers() if each[0].endswith(("layer_scalar", "expert_bias"))]
    for name, values in (*model.named_parameters(), *learned):
        values.data += torch.randn_like(values) * (
            0.05 if values.ndim > 1 and "conv" not in name.split(".")[-2] else 0.2
        )
        if name.endswith("A_log"):  # by default a delta net forgets within a token or two
            values.data -= 4
        if model_type == "gemma4_text" and name.endswith("q_norm.weight"):  # nothing else scales its scores down
            values.data /= 8
    model.save_pretrained(folder)
    # For this model type transformers would load Qwen's tokenizer rules instead. The converter goes by `architectures`.
    config = folder / "config.json"
    config.write_text(config.read_text().replace('"qwen3_5_moe_text"', '"qwen3_5_text"'))
    if "mtp_num_hidden_layers" in sizes:
        add_drafting_layer(folder / "model.safetensors", sizes["num_hidden_layers"] - 1, sizes["hidden_size"])


def add_drafting_layer(path: Path, last_layer: int, width: int) -> None:
    """Add the layer that predicts a further token. Real Qwen3.5 checkpoints have it, and transformers does not."""
    tensors, prefix = load_file(path), f"layers.{last_layer}."
    extra = {f"mtp.layers.0.{name.partition(prefix)[2]}": each * 2 for name, each in tensors.items() if prefix in name}
    extra |= {
        f"mtp.{name}.weight": torch.ones(width) for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
    }
    save_file(tensors | extra | {"mtp.fc.weight": torch.ones(width, 2 * width)}, path, {"format": "pt"})


def convert(source: Path, folder: Path, flags: list[str]) -> Path:
    path = folder / "F32.gguf"
    command = [sys.executable, source / "convert_hf_to_gguf.py", folder, "--outtype", "f32", "--outfile", path, *flags]
    if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
        sys.exit(f"llama.cpp's converter failed:\n{done.stderr[-2000:]}")
    return path


def quantise(path: Path, mix: str) -> Path:
    options, result = llama.llama_model_quantize_default_params(), path.with_stem(f"{path.stem}-{mix}")
    options.ftype, options.allow_requantize, options.nthread = getattr(llama, f"LLAMA_FTYPE_{mix}"), True, 1
    if llama.llama_model_quantize(bytes(path), bytes(result), ctypes.byref(options)):
        sys.exit(f"llama.cpp could not make {result.name}")
    return result


def their_logits(path: Path) -> np.ndarray:
    """Return llama.cpp's logits [tokens - 1, vocabulary], with K/V in float32."""
    options, batch = llama.llama_context_default_params(), llama.llama_batch_init(len(TOKENS), 0, 1)
    options.n_ctx, options.n_threads_batch, options.flash_attn_type = 256, 1, 0
    options.type_k = options.type_v = llama.GGML_TYPE_F32
    if not (model := llama.llama_model_load_from_file(bytes(path), llama.llama_model_default_params())):
        sys.exit(f"llama.cpp could not load {path.name}")
    context, batch.n_tokens = llama.llama_init_from_model(model, options), len(TOKENS)
    for at, token in enumerate(TOKENS):
        batch.token[at], batch.pos[at], batch.n_seq_id[at], batch.seq_id[at][0], batch.logits[at] = token, at, 1, 0, 1
    if llama.llama_decode(context, batch):
        sys.exit(f"llama.cpp could not run {path.name}")
    size = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
    logits = np.ctypeslib.as_array(llama.llama_get_logits(context), (len(TOKENS) - 1, size)).copy()
    llama.llama_free(context)
    llama.llama_model_free(model)
    return logits


def our_logits(path: Path) -> np.ndarray:
    model, rows = load_model(str(path), device="cpu", threads=1), []
    switch = Switch(0, Registry().parse("full").resolve(model.shape.context, has_shares=False))
    turn = Turn(model, replace(plan_turn(model.shape, Log(), None, switch, TOKENS), observe_from=1))
    turn.observer = lambda _, logits: rows.append(np.array(logits))
    Engine(model).run([turn])
    return np.concatenate(rows)


def compare(family: str, source: Path, folder: Path, flags: list[str]) -> bool:
    """Print one row of the table. Return True if the family is within the limits."""
    make_checkpoint(family, source, folder)
    floats = convert(source, folder, flags)
    theirs = their_logits(floats)
    spread, largest = theirs.std(), np.abs(our_logits(floats) - theirs).max()
    mixed = quantise(floats, "MOSTLY_MXFP4_MOE" if family == "gpt_oss" else "MOSTLY_Q4_K_M")
    ours, theirs, exact = our_logits(mixed), their_logits(mixed), their_logits(quantise(mixed, "ALL_F32"))
    apart, our_error, their_error = np.abs(ours - theirs), np.abs(ours - exact), np.abs(theirs - exact)
    kinds = " ".join(sorted({each.kind for each in read_header([mixed])[1].values()} - {"F32"}))
    cells = " | ".join(f"{each.max():.2f} / {each.mean():.3f}" for each in (apart, our_error, their_error))
    print(f"| {family} | {spread:.2f} | {largest:.1e} | {kinds} | {cells} |", flush=True)
    limit = F32_LIMIT_WITH_GELU if family.startswith("gemma") else F32_LIMIT
    return largest < limit and our_error.mean() < QUANTISED_LIMIT * their_error.mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path, help="the folder of llama.cpp's source")
    parser.add_argument("--family", action="append", choices=FAMILIES, help="may be repeated; by default all")
    parser.add_argument("--fuse", action="store_true", help="have the converter join Q, K and V")
    arguments, failed = parser.parse_args(), []
    transformers.logging.disable_progress_bar()
    llama.llama_log_set(_SILENCE, None)
    llama.llama_backend_init()
    print("The last three columns have the largest and the mean difference, on the quantised file.\n")
    print("| family | logits' deviation | F32, largest difference | quantised to | kvkeep to llama.cpp ", end="")
    print("| kvkeep to exact | llama.cpp to exact |\n|---|---|---|---|---|---|---|")
    for family in arguments.family or FAMILIES:
        with tempfile.TemporaryDirectory() as folder:
            if not compare(family, arguments.source, Path(folder), ["--fuse-qkv"] * arguments.fuse):
                failed.append(family)
    sys.exit(f"beyond the limits: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
