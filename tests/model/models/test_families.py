"""The families with experts, fixed state or shared K/V. Their plain logits are checked in test_models.py."""

import pytest
import torch
from safetensors.torch import load_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from kvkeep.backends import state
from kvkeep.backends.formats import MXFP4
from kvkeep.backends.matrices import as_floats
from kvkeep.engine.engine import Engine
from kvkeep.engine.sampling import Sampling
from kvkeep.errors import ModelError
from kvkeep.models.load import load_model, open_model_files
from oracles import masked_logprobs, peer, visible
from tiny import (
    BACKENDS,
    FADE,
    NEWER_FAMILIES,
    Session,
    checkpoint,
    edit_config,
    edit_tensors,
    logprobs,
    make_checkpoint,
    new_turn,
    output,
    random_tokens,
    run,
    tiny,
    with_shares,
)

TOKENS = random_tokens(120)
SAMPLED = {"max_tokens": 12, "sampling": Sampling(temperature=1, seed=0)}
SINK = "sink:first=3,window=9"


def assert_close(found, expected, tolerance=1e-4):
    assert (found - expected).abs().max() < tolerance


def full_logprobs(folder):
    return logprobs(load_model(str(folder), device="cpu"), TOKENS, "full")


@pytest.mark.parametrize("family", NEWER_FAMILIES)
def test_no_weight_of_a_test_model_has_a_value_that_could_hide_a_fault(family):
    for name, tensor in load_file(f"{checkpoint(family)}/model.safetensors").items():
        assert not ((tensor == 0) | (tensor == 1)).any(), name


@pytest.mark.parametrize("weights", ["auto", "int8"])
@pytest.mark.parametrize("family", NEWER_FAMILIES)
def test_output_does_not_depend_on_the_batch_the_chunks_or_the_threads(family, weights):
    model = tiny(family, weights=weights)
    for policy in (SINK, FADE):
        alone = output(run(model, TOKENS, policy, **SAMPLED))
        crowd = [new_turn(model, None, random_tokens(5 + 31 * i, i), "full", **SAMPLED) for i in range(6)]
        crowd.insert(3, among := new_turn(model, None, TOKENS, policy, **SAMPLED))
        Engine(model).run(crowd)
        assert output(among) == alone

        session = Session()
        for part in (TOKENS[:1], TOKENS[1:3], TOKENS[3:38]):
            session = run(model, part, policy, session).session.copy()
        assert output(run(model, TOKENS[38:], policy, session, **SAMPLED)) == alone
    other = with_shares(load_model(checkpoint(family), device="cpu", weights=weights, threads=3))
    assert output(run(other, TOKENS, FADE, **SAMPLED)) == alone


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("family", ["qwen3_5_moe", "lfm2", "gemma4", "gpt_oss"])
def test_drafts_that_are_partly_right_leave_the_state_of_the_tokens_that_are_kept(family, backend, monkeypatch):
    model = tiny(family, backend)
    expected = run(model, TOKENS[:20], FADE, max_tokens=40)
    stream = expected.log.tokens.tolist()

    def draft(drafter, tokens, most):
        right = stream[len(tokens) :][: len(tokens) % 5]
        return [*right, 0, 0][:most]

    monkeypatch.setattr("kvkeep.engine.drafts.Drafter.draft", draft)
    Engine(model, speculate=True).run([turn := new_turn(model, None, TOKENS[:20], FADE, max_tokens=40)])
    assert output(turn) == output(expected)
    assert 10 < turn.drafts_kept < turn.drafted


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("family", ["gemma3_text", "gemma4", "gpt_oss"])
def test_a_policy_governs_only_the_global_layers(family, backend, monkeypatch):
    """The policy's window is shorter than the sliding layers', and their rotary positions are shifted many times."""
    monkeypatch.setattr(state, "SHIFT_TOKENS", 7)
    masks = {"full_attention": visible(len(TOKENS), 4), "sliding_attention": visible(len(TOKENS), 9)}
    biases = {kind: torch.zeros(mask.shape).masked_fill(~mask, -torch.inf)[None, None] for kind, mask in masks.items()}
    expected = peer(checkpoint(family))(torch.tensor([TOKENS]), attention_mask=biases).logits[0, :-1].log_softmax(-1)
    assert_close(logprobs(tiny(family, backend), TOKENS, "window:window=4"), expected)


@pytest.mark.parametrize(
    ("family", "changes"), [("gemma4", {}), ("gemma4_moe", {"num_kv_shared_layers": 2}), ("qwen3_5_moe", {})]
)
def test_a_prompt_that_skips_the_last_layers_predicts_what_a_scored_one_does(family, changes):
    model, lengths = tiny(family, **changes), (1, 30, 110)
    turns = [new_turn(model, None, TOKENS[:length], "full", max_tokens=1) for length in lengths]
    Engine(model).run(turns)
    expected = masked_logprobs(checkpoint(family, **changes), TOKENS)[[length - 1 for length in lengths]].max(-1)
    assert [turn.tokens[0].id for turn in turns] == expected.indices.tolist()
    assert [turn.tokens[0].logprob for turn in turns] == pytest.approx(expected.values.tolist(), abs=1e-4)


def test_only_the_growing_layers_with_their_own_kv_take_room_for_each_entry():
    """Of six layers, two are global with heads of 32, two have windows of 9 with heads of 16, and two share."""
    backend, key_and_value = tiny("gemma4").backend, 2 * 4
    assert backend.entry_bytes == 2 * 2 * 32 * key_and_value
    assert backend.state_bytes == 2 * 2 * 9 * 16 * key_and_value + 8
    assert tiny("llama").backend.state_bytes == tiny("mistral").backend.state_bytes == 0


@pytest.mark.parametrize("family", NEWER_FAMILIES)
def test_the_backends_agree_under_eviction_and_with_int8(family):
    assert_close(*(logprobs(tiny(family, backend), TOKENS[:40], FADE) for backend in BACKENDS))
    tuned, reference = (logprobs(tiny(family, backend, "int8"), TOKENS[:40], "full") for backend in BACKENDS)
    assert (tuned - reference).abs().mean() < (tuned - logprobs(tiny(family), TOKENS[:40], "full")).abs().mean() / 2


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3_moe", {"norm_topk_prob": False, "num_experts": 70, "num_experts_per_tok": 9}),
        ("lfm2_moe", {"use_expert_bias": False, "norm_topk_prob": False, "conv_L_cache": 5, "hidden_size": 272}),
        ("qwen3_5", {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_value_heads": 2}),
        ("gemma4", {"model_type": "gemma4_unified_text", "num_kv_shared_layers": 0, "attention_k_eq_v": True}),
    ],
)
def test_other_settings_agree_with_transformers(family, changes):
    assert_close(
        logprobs(tiny(family, **changes), TOKENS, "full"), masked_logprobs(checkpoint(family, **changes), TOKENS), 5e-4
    )


@pytest.mark.parametrize(
    ("family", "wrapper", "prefix", "others"),
    [
        ("qwen3_5", "qwen3_5", "model.language_model.", ["model.visual.pos_embed.weight", "mtp.fc.weight"]),
        ("gemma4", "gemma4", "model.language_model.", ["model.audio_tower.a", "model.embed_vision.b"]),
        ("ministral3", "mistral3", "language_model.model.", ["vision_tower.a", "multi_modal_projector.b"]),
    ],
)
def test_the_text_model_is_read_from_a_checkpoint_that_also_sees_images(family, wrapper, prefix, others, tmp_path):
    folder = make_checkpoint(tmp_path, family)
    expected, unused = full_logprobs(folder), dict.fromkeys(others, torch.ones(1))
    edit_tensors(
        folder, lambda tensors: {name.replace("model.", prefix, 1): tensors[name] for name in tensors} | unused
    )
    edit_config(folder, lambda config: {"model_type": wrapper, "text_config": config})
    assert full_logprobs(folder).equal(expected)


def test_gemma_4s_first_config_keys_and_its_unused_kv_matrices(tmp_path):
    folder = make_checkpoint(tmp_path, "gemma4_moe", num_kv_shared_layers=2)
    expected, older = masked_logprobs(folder, TOKENS), {"global_head_dim": 32, "num_global_key_value_heads": 1}
    unedited = full_logprobs(folder)
    edit_config(folder, lambda config: config | older | {"per_layer_config": None})
    unused = {"k_proj.weight": torch.ones(32, 48), "v_proj.weight": torch.ones(32, 48), "k_norm.weight": torch.ones(16)}
    edit_tensors(
        folder, lambda tensors: tensors | {f"model.layers.4.self_attn.{name}": unused[name] for name in unused}
    )
    assert full_logprobs(folder).equal(unedited)
    # This model magnifies rounding, so the oracle's float32 is compared with float64, and not with more float32.
    assert_close(logprobs(load_model(folder, backend="reference", device="cpu"), TOKENS, "full"), expected)


def test_gpt_oss_experts_in_mxfp4_run_at_that_width(tmp_path):
    folder, random, packed, plain = make_checkpoint(tmp_path / "packed", "gpt_oss"), torch.manual_seed(0), {}, {}
    for name, tensor in load_file(f"{folder}/model.safetensors").items():
        if not name.endswith(("gate_up_proj", "down_proj")):
            packed[name] = plain[name] = tensor
            continue
        size = len(tensor), tensor.shape[2], tensor.shape[1] // 32
        blocks = packed[f"{name}_blocks"] = torch.randint(256, (*size, 16), dtype=torch.uint8, generator=random)
        scales = packed[f"{name}_scales"] = torch.randint(121, 124, size, dtype=torch.uint8, generator=random)
        plain[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    edit_tensors(folder, lambda _: packed)
    edit_config(folder, lambda config: config | {"quantization_config": {"quant_method": "mxfp4"}})
    edit_tensors(original := make_checkpoint(tmp_path / "plain", "gpt_oss"), lambda _: plain)
    down = next(iter(open_model_files(folder).weights().blocks))[1].mlps[3].down.weight
    assert down.format is MXFP4
    assert as_floats(down, torch.float32).equal(plain["model.layers.0.mlp.experts.down_proj"][3].T)
    assert (full_logprobs(folder) - masked_logprobs(original, TOKENS)).abs().median() < 0.02


@pytest.mark.parametrize("block", [None, 128])
def test_fp8_weights_are_scaled_and_run_as_int8(block, tmp_path):
    folders = [make_checkpoint(tmp_path / name, "ministral3", intermediate_size=200) for name in ("fp8", "plain")]
    packed, plain, random = {}, {}, torch.manual_seed(0)
    for name, tensor in load_file(f"{folders[0]}/model.safetensors").items():
        packed[name] = plain[name] = tensor
        if name.endswith("proj.weight"):
            size = [-(-length // block) for length in tensor.shape] if block else []
            scales = packed[f"{name}_scale_inv"] = (1 + 4 * torch.rand(size, generator=random)) / 200
            spread = torch.kron(scales, torch.ones(block, block))[: len(tensor), : tensor.shape[1]] if block else scales
            packed[name] = (tensor / spread).to(torch.float8_e4m3fn)
            packed[name.replace("weight", "activation_scale")] = torch.tensor(1.0)
            plain[name] = packed[name].float() * spread
    edit_tensors(folders[0], lambda _: packed)
    edit_config(folders[0], lambda config: config | {"quantization_config": {"quant_method": "fp8"}})
    edit_tensors(folders[1], lambda _: plain)
    rounded = logprobs(load_model(folders[1], device="cpu", weights="int8"), TOKENS, "full")
    assert logprobs(load_model(folders[0], device="cpu", weights="int8"), TOKENS, "full").equal(rounded)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_a_gate_and_its_values_may_have_different_types(family, backend, tmp_path):
    folder = make_checkpoint(tmp_path, family)
    edit_tensors(
        folder,
        lambda tensors: {name: each.bfloat16() if "gate_proj" in name else each for name, each in tensors.items()},
    )
    model = load_model(folder, device="cpu", backend=backend)
    assert_close(logprobs(model, TOKENS, "full"), masked_logprobs(folder, TOKENS))


@pytest.mark.parametrize(
    ("family", "change", "message"),
    [
        ("qwen3_5", {"model_type": "qwen4_text"}, "'qwen4_text' is not supported"),
        ("qwen3_5", {"layer_types": ["mamba", "full_attention"] * 2}, "layers of the type 'mamba' are not supported"),
        ("qwen3_5", {"layer_types": ["full_attention"]}, "has 1 values for 4 layers"),
        ("qwen3_5", {"layer_types": ["linear_attention"] * 4}, "needs a layer with K/V of its own"),
        ("qwen3_5", {"linear_key_head_dim": 24}, "delta net's input has shape"),
        ("qwen3_5", {"linear_num_key_heads": 3}, "multiple of its key heads"),
        ("qwen3_5_moe", {"num_experts_per_tok": 6}, "gives each token 6 experts, and a layer has 5"),
        ("qwen3_moe", {"num_local_experts": 4}, r"experts\.4\..* is not supported"),
        ("gpt_oss", {"num_local_experts": 3}, "does not hold the 3 experts"),
        ("gpt_oss", {"swiglu_alpha": 1.0}, "swiglu_alpha is not supported"),
        ("gpt_oss", {"sliding_window": 0}, "sliding_window is 0"),
        ("gemma4", {"num_kv_shared_layers": 5}, "needs a layer with K/V of its own"),
        ("gemma4", {"per_layer_config": {"1": {"intermediate_size": 3}}}, "per_layer_config changes more"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(family, change, message, tmp_path):
    edit_config(make_checkpoint(tmp_path, family), lambda config: config | change)
    with pytest.raises(ModelError, match=message):
        load_model(str(tmp_path), device="cpu")


@pytest.mark.parametrize(
    ("family", "missing"),
    [
        ("qwen3", "k_norm"),
        ("qwen3_5", "q_norm"),
        ("gemma4", "k_norm"),
        ("lfm2", "q_layernorm"),
        ("gpt_oss", "proj_bias"),
    ],
)
def test_a_model_that_lacks_a_part_is_refused(family, missing, tmp_path):
    edit_tensors(
        make_checkpoint(tmp_path, family),
        lambda tensors: {name: each for name, each in tensors.items() if missing not in name},
    )
    with pytest.raises(ModelError, match=f"{missing}|lack their biases"):
        load_model(str(tmp_path), device="cpu")


@pytest.mark.parametrize("family", ["llama", "gemma4"])
def test_a_prompts_products_end_at_the_last_layer_that_has_its_own_kv(family):
    """The benchmark's share of the machine's limit would pass 100% if the layers that a prompt skips were counted."""
    original = peer(checkpoint(family)).get_decoder()
    last = original.config.num_hidden_layers - 1 - getattr(original.config, "num_kv_shared_layers", 0)
    attention = original.layers[last].self_attn
    earlier = [module for module in original.layers[:last].modules() if isinstance(module, torch.nn.Linear)]
    linears = [*earlier, attention.q_proj, attention.k_proj, attention.v_proj]
    assert tiny(family).decoder.prompt_products == sum(linear.weight.numel() for linear in linears)
