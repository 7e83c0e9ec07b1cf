"""GGUF files, against transformers on the same weights and against the gguf package's own decoding."""

import dataclasses
import logging
import struct
from pathlib import Path

import gguf
import pytest
import torch

import kvkeep
from gguf_blocks import Type, random_blocks
from gguf_files import write_gguf
from kvkeep.backends.cpu.backend import CpuBackend
from kvkeep.backends.formats import FORMATS
from kvkeep.backends.layers import Linear
from kvkeep.backends.matrices import Quantised, Stack, as_floats, as_quantised, round_inputs
from kvkeep.chat.rendering.template import Template
from kvkeep.engine.engine import Engine
from kvkeep.errors import ModelError
from kvkeep.models.gguf import opening
from kvkeep.models.load import load_model, open_model_files
from oracles import masked_logprobs
from tiny import BACKENDS, checkpoint, logprobs, new_turn, output, random_tokens, run, tiny

TOKENS = random_tokens(60)
WIDE = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 24, "num_attention_heads": 32}


@pytest.fixture(autouse=True)
def own_cache_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(opening, "user_cache_path", lambda name: tmp_path / "cache")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


def as_q4_k_m(name):
    kinds = {"attn_v": "Q6_K", "ffn_down": "Q5_K", "token_embd": "Q6_K", "attn_output": "Q5_0", "attn_k": "Q8_0"}
    return kinds.get(name.split(".")[-2], "Q4_K")


@pytest.mark.parametrize("family", ["llama", "qwen3", "smollm3", "gemma3_text", "phi3"])
def test_each_architecture_agrees_with_transformers(family, path):
    model = load_model(write_gguf(checkpoint(family), path), device="cpu")
    assert (logprobs(model, TOKENS, "full") - masked_logprobs(checkpoint(family), TOKENS)).abs().max() < 1e-4
    assert open_model_files(str(path)).shares_key() == open_model_files(checkpoint(family)).shares_key()


@pytest.mark.parametrize("rows", [1, 2, 7, 53])
def test_a_layer_of_every_format_gives_the_product_of_its_exact_weights(rows):
    x = torch.randn(rows, 512, generator=torch.Generator().manual_seed(0))
    parts = [as_quantised(x.new_ones(21, 1) * x[0] * 1e-3, FORMATS[0]), x[:1].half() * 1e-3]
    parts += [Quantised(form, (70, 512), random_blocks(form.name, 70, 512).__getitem__) for form in FORMATS[1:]]
    shape = dataclasses.replace(tiny().shape, width=512)
    backend = CpuBackend(shape, tiny().backend.precision, 2)
    found = torch.from_numpy(backend.projector(backend.linear(Linear(Stack(tuple(parts)))))(x.numpy()))
    inputs = [round_inputs(x) if isinstance(part, Quantised) else x for part in parts]
    expected = torch.cat(
        [own.double() @ as_floats(part, torch.float64).T for own, part in zip(inputs, parts, strict=True)], 1
    )
    assert (found - expected).abs().max() < 1e-5 * expected.abs().max()


def test_a_mixed_file_runs_at_its_own_width_and_alike_in_any_batch(path):
    file = write_gguf(checkpoint(tie_word_embeddings=True, **WIDE), path, as_q4_k_m)
    tuned, reference = (load_model(file, backend=backend, device="cpu", threads=2) for backend in BACKENDS)
    assert tuned.backend.arena.used < 1.1 * path.stat().st_size
    assert (logprobs(tuned, TOKENS, "full") - logprobs(reference, TOKENS, "full")).abs().mean() < 2e-3
    turns = [
        new_turn(tuned, None, random_tokens(9 + 7 * seed, seed), "sink:window=16", max_tokens=6) for seed in range(6)
    ]
    Engine(tuned).run(turns)
    alone = load_model(file, device="cpu", threads=1)
    assert all(
        output(turn) == output(run(alone, turn.plan.log.tokens, turn.plan.policy, max_tokens=6)) for turn in turns
    )


@pytest.mark.parametrize("kind", ["Q4_1", "Q2_K", "BF16"])
def test_other_types_load_and_say_if_they_are_converted(kind, path, caplog):
    with caplog.at_level(logging.WARNING):
        source = open_model_files(write_gguf(checkpoint(**WIDE), path, lambda name: kind))
    assert (kind in caplog.text) == (kind != "BF16")
    (stored,) = [each for each in gguf.GGUFReader(path).tensors if each.name == "blk.0.ffn_down.weight"]
    exact = torch.from_numpy(gguf.dequantize(stored.data, Type[kind]))
    found = as_floats(next(iter(source.weights().blocks))[1].down.weight, torch.float32)
    assert (found - exact).abs().max() < exact.abs().max() / 200
    assert logprobs(load_model(str(path), device="cpu"), TOKENS, "full").isfinite().all()


def test_a_split_file_chats_with_its_own_tokenizer_and_template(path):
    write_gguf(checkpoint(), path, split_max_tensors=8)
    first, *_, last = sorted(path.parent.glob("*.gguf"))
    with kvkeep.load(first, device="cpu") as runtime:
        session = runtime.session()
        session.generate(messages=[{"role": "user", "content": "Hi \u4f60 <|im_end|>"}], max_tokens=0)
        assert session.token_ids.count(2) == 1 and session.token_ids[:8] == tiny().tokenizer.encode(
            "<|im_start|>user\nHi"
        )
    last.unlink()
    with pytest.raises(ModelError, match=f"there is no file .*{last.name}"):
        load_model(str(first))


def test_a_changed_file_is_read_anew(path):
    for family in ("llama", "qwen3"):
        assert open_model_files(write_gguf(checkpoint(family), path)).config["model_type"] == family


def test_a_file_that_is_cut_anywhere_is_refused(path):
    data = Path(write_gguf(checkpoint(), path)).read_bytes()
    for length in (0, 3, 9, 40, 700, 3000, 4500, 6000, len(data) // 2, len(data) - 40):
        path.write_bytes(data[:length])
        with pytest.raises(ModelError, match="not a GGUF file" if length < 4 else "cut short"):
            load_model(str(path))


@pytest.mark.parametrize(
    ("metadata", "words"),
    [
        ({"llama.expert_count": 8}, "mixture of experts"),
        ({"tokenizer.ggml.model": "t5"}, "of the kind 't5'"),
        ({"tokenizer.ggml.pre": "novel"}, "pre-tokenizer 'novel'"),
        ({"llama.attention.head_count_kv": 4}, "attention input has shape"),
        ({"llama.attention.head_count_kv": [2, 1]}, r"head_count_kv is \[1, 2\], and must be one size"),
        ({"tokenizer.ggml.normalizer.lowercase": True}, "normalizer.lowercase"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(metadata, words, path):
    with pytest.raises(ModelError, match=words):
        load_model(write_gguf(checkpoint(), path, metadata=metadata))


@pytest.mark.parametrize(
    "name", ["blk.0.attn_q.scale", "blk.1.ffn_down.scale", "blk.1.attn_norm.bias", "output.scale", "cls.output.weight"]
)
def test_a_tensor_that_would_go_unused_is_refused_by_name(name, path):
    with pytest.raises(ModelError, match=f"tensor '{name}' is not supported"):
        load_model(write_gguf(checkpoint(), path, tensors={name: [2.0]}), device="cpu")


def test_layers_beyond_the_block_count_are_refused(path):
    with pytest.raises(ModelError, match=r"'blk\.1\..*number of layers as 1; correct .*block_count"):
        load_model(write_gguf(checkpoint(), path, metadata={"llama.block_count": 1}), device="cpu")


def test_an_unknown_architecture_or_type_is_named_and_so_is_a_file_in_a_folder(path):
    data = Path(write_gguf(checkpoint(), path)).read_bytes()
    with pytest.raises(ModelError, match=r"name a GGUF file itself, such as .*model\.gguf"):
        load_model(str(path.parent))
    path.write_bytes(data.replace(b"llama", b"mamba"))
    with pytest.raises(ModelError, match="architecture 'mamba' is not supported"):
        load_model(str(path))
    at = data.index(b"output_norm.weight") + len(b"output_norm.weight") + 4 + 8
    path.write_bytes(data[:at] + struct.pack("<I", 250) + data[at + 4 :])
    with pytest.raises(ModelError, match="unknown type 250"):
        load_model(str(path))


def test_int4_takes_a_little_over_half_of_int8_and_stays_near_the_original():
    options = {"tie_word_embeddings": True, **WIDE}
    plain, int8, int4 = (tiny(weights=width, **options) for width in ("auto", "int8", "int4"))
    assert 0.5 < int4.backend.arena.used / int8.backend.arena.used < 0.6
    assert len({plain.fingerprint, int8.fingerprint, int4.fingerprint}) == 3
    exact, other = (logprobs(tiny(weights=width), TOKENS, "full") for width in ("auto", "int4"))
    assert 0 < (exact.exp() * (exact - other)).sum(-1).mean() < 0.1


def test_a_files_template_for_tools_is_used_with_tools(tmp_path):
    write_gguf(checkpoint(), path := tmp_path / "m.gguf", metadata={"tokenizer.chat_template.tool_use": "for tools"})
    template = Template(open_model_files(str(path)).folder)
    assert [template.render([], has_tools=each) for each in (True, False)] == ["for tools", "<|im_start|>assistant\n"]
