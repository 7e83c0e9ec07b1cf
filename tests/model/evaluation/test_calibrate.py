"""`kvkeep calibrate`, and the files of shares. format-1/ is never made again."""

import itertools
import json
from pathlib import Path

import numpy as np
import pytest
import torch

import kvkeep as library
from commands import kvkeep
from kvkeep.errors import InputError
from kvkeep.evaluation.calibrate.calibrate import cheapest_sizes
from kvkeep.evaluation.calibrate.costs import head_costs
from kvkeep.evaluation.calibrate.gradients import Tracer
from kvkeep.models.load import load_model, open_model_files
from kvkeep.models.shares import SHIPPED, SharesFile
from kvkeep.policies.fade import Fade
from oracles import peer
from paths import FIXTURES
from tiny import checkpoint, random_tokens

FIXTURE = FIXTURES / "evaluation/format-1" / "shares.json"
TEXT = "".join(np.random.default_rng(0).choice(list("abcdefghijklmnopqrstuvwxyz \n"), 1200))
TOKENS = random_tokens(64)


@pytest.fixture(autouse=True)
def data_folder(tmp_path, monkeypatch):
    monkeypatch.setattr("kvkeep.models.shares.user_data_path", lambda name: tmp_path / "data")


def traces(folder):
    return list(Tracer(open_model_files(folder).weights(), torch.device("cpu")).layers(TOKENS, 16))[::-1]


@pytest.mark.parametrize(
    "family", ["llama", "mistral", "qwen3", "gpt2", "gemma3_text", "qwen3_5", "lfm2_moe", "ministral3"]
)
def test_outputs_and_gradients_equal_those_of_transformers(family):
    model, outputs = peer(checkpoint(family)), []
    ends = "attn.c_proj", "o_proj", "self_attn.out_proj"
    projections = [module for name, module in model.named_modules() if name.endswith(ends)]
    hooks = [each.register_forward_pre_hook(lambda _, inputs: outputs.append(inputs[0])) for each in projections]
    embedded = model.get_input_embeddings()(torch.tensor([TOKENS])).requires_grad_()
    logprobs = model(inputs_embeds=embedded).logits[0, 16:].log_softmax(-1)
    for hook in hooks:
        hook.remove()
    drawn = torch.multinomial(logprobs.detach().exp(), 1, generator=torch.Generator().manual_seed(0))
    gradients = torch.autograd.grad(logprobs.gather(1, drawn).sum(), outputs)
    expected = list(zip(outputs, gradients, strict=True))[-1 if family == "gemma3_text" else 0 :]  # the rest slide
    for (_, trace, gradient), (output, of_output) in zip(traces(checkpoint(family)), expected, strict=True):
        found, of_found = (each.permute(2, 0, 1, 3).flatten(1) for each in (trace.outputs, gradient))
        if family == "qwen3_5":  # its hooks come after a gate, which cancels in this product
            found, of_found, output, of_output = found * of_found, found * of_found, *[output * of_output] * 2
        assert torch.allclose(found, output[0], atol=1e-3) and torch.allclose(of_found, of_output[0], atol=1e-3)


def test_a_head_s_cost_equals_that_of_evicting_token_by_token():
    (_, trace, gradient), decay = traces(checkpoint())[0], 0.5 ** (1 / Fade().half_life)
    found = head_costs(trace, gradient, torch.tensor([8, 20, 64]), 16)
    for head, (index, size) in itertools.product(range(2), enumerate([8, 20])):
        attention, cost = {}, 0
        for at in range(64):
            kept = [*attention, at]
            weights = (trace.queries[head, :, at] @ trace.keys[head, kept].T).softmax(-1)
            change = weights @ trace.values[head, kept] - trace.outputs[head, :, at]
            cost += (at >= 16) * float((change * gradient[head, :, at]).sum()) ** 2 / 2 / 48
            attention = {each: attention.get(each, 0) * decay + w for each, w in zip(kept, weights.sum(0), strict=True)}
            if len(kept) > size:
                open_to_eviction = [each for each in kept if each >= 4 and at + 1 - each > (size + 1) / 4]
                del attention[min(open_to_eviction, key=lambda each: attention[each] / (1 - decay ** (at + 1 - each)))]
        assert found[head, index] == pytest.approx(cost, rel=1e-3)
    assert found[:, 2].max() < 1e-9


def test_sizes_are_those_that_calculus_gives_for_power_laws():
    """The sum of weight / size is least where each size is in proportion to the root of its weight."""
    sizes, weights = np.array([16, 64, 256, 1024]), np.array([1, 4, 9, 100.0])
    assert cheapest_sizes(weights[:, None] / sizes, sizes, 200) == pytest.approx([50, 100, 150, 500], rel=0.03)


def test_a_head_that_does_nothing_gets_the_least_and_fade_then_uses_the_shares(tmp_path):
    model = peer.__wrapped__(checkpoint())
    model.model.layers[1].self_attn.o_proj.weight[:, :24] = 0
    model.save_pretrained(folder := tmp_path / "model")
    (folder / "tokenizer.json").write_bytes(Path(checkpoint(), "tokenizer.json").read_bytes())
    assert load_model(str(folder)).shares is None
    assert "From 2 x 512 tokens" in kvkeep("calibrate", "--model", folder, "--passages", 2, "--threads", 1)
    with library.load(folder, policy="fade:budget=64", weights="int8") as runtime:
        (session := runtime.session()).generate(TEXT, max_tokens=0)
        counts = [head.entries for head in session.heads().heads]
    assert counts[2] < 20 < min(counts[:2] + counts[3:])
    assert load_model(checkpoint(seed=1)).shares is None  # they belong to that model alone


def test_a_text_as_windows_saves_it_gives_the_same_file(tmp_path):
    for name, data in {"clean": TEXT.encode(), "windows": TEXT.replace("\n", "\r\n").encode("utf-8-sig")}.items():
        (tmp_path / name).write_bytes(data)
        printed = kvkeep("calibrate", tmp_path / name, "--model", checkpoint(), "--out", tmp_path / f"{name}.json")
        assert "From 2 x 512" in printed and "--shares" in printed
    assert (tmp_path / "clean.json").read_bytes() == (tmp_path / "windows.json").read_bytes()
    shares = json.loads((tmp_path / "clean.json").read_text())["shares"]
    assert load_model(checkpoint(), shares=tmp_path / "clean.json").shares == (*shares[0], *shares[1])


def test_what_cannot_be_calibrated_is_refused_at_once(tmp_path):
    (short := tmp_path / "short").write_text(TEXT[:100])
    with pytest.raises(InputError, match="100 tokens, fewer than a passage of 512"):
        kvkeep("calibrate", short, "--model", checkpoint())
    with pytest.raises(InputError, match="is a folder"):
        kvkeep("calibrate", "--model", checkpoint(), "--out", tmp_path)
    for family, part in (("gemma4", "per-layer embeddings"), ("gpt_oss", "attention sinks")):
        with pytest.raises(InputError, match=f"{part} cannot be calibrated; fade works"):
            kvkeep("calibrate", "--model", checkpoint(family))


def test_a_hybrid_gets_shares_for_its_growing_layers(tmp_path):
    (tmp_path / "text").write_text(TEXT)
    kvkeep("calibrate", tmp_path / "text", "--model", checkpoint("qwen3_5"), "--passages", 1)
    assert len(load_model(checkpoint("qwen3_5")).shares) == 2 * 2


def test_format_1_opens_also_as_windows_saves_it(tmp_path):
    (saved := tmp_path / "saved").write_bytes(FIXTURE.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    assert [load_model(checkpoint(), shares=path).shares for path in (FIXTURE, saved)] == [(96, 41, 8, 111)] * 2


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[8, 111]", "[8, 111], [1, 1]", "not for 2 layers of 2 K/V heads"),
        ("[8, 111]", "[8, 0]", r"shares\.1\.1: Input should be greater"),
        ("}", "", "Invalid JSON"),
        ('"format_version": 1', '"format_version": 2', "later kvkeep"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(old, new, message, tmp_path):
    (path := tmp_path / "bad.json").write_text(FIXTURE.read_text().replace(old, new))
    with pytest.raises(InputError, match=f"bad.json .*{message}"):
        load_model(checkpoint(), shares=path)


def test_each_size_of_smollm2_has_shares_for_all_its_heads():
    shipped = [SharesFile.model_validate_json(path.read_bytes()) for path in SHIPPED.glob("*.json")]
    shapes = {each.model.split("-")[1]: np.shape(each.shares) for each in shipped}
    assert shapes == {"135M": (30, 3), "360M": (32, 5), "1.7B": (24, 32)}
