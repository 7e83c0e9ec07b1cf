"""The shares of a model that has not been calibrated."""

import dataclasses

import numpy as np
import pytest
import torch
import transformers

import kvkeep
from kvkeep.engine import share_estimate
from kvkeep.engine.share_estimate import TEXT, estimate_shares, with_shares
from tiny import checkpoint, tiny


@pytest.mark.parametrize(("family", "backend"), [("llama", "auto"), ("qwen3_5", "reference")])
def test_shares_follow_the_attention_that_transformers_pays_to_the_first_copy(family, backend):
    model = tiny(family, backend)
    peer = transformers.AutoModelForCausalLM.from_pretrained(checkpoint(family), attn_implementation="eager")
    values = []
    for name, module in peer.named_modules():
        if name.endswith("v_proj"):
            module.register_forward_hook(lambda _, __, output: values.append(output[0].unflatten(1, (2, -1))))
    with torch.no_grad():
        attentions = peer(torch.tensor([model.tokenizer.encode(TEXT)[:192] * 2]), output_attentions=True).attentions
    needs = []
    for attention, norms in zip(attentions, (each.norm(dim=-1).T for each in values), strict=True):
        paid = attention[0, :, -64:].unflatten(0, (2, -1)).sum((1, 2))
        needs += ((paid * norms)[:, 4:256].sum(1) / norms[:, 4:].mean()).pow(0.8).tolist()
    assert estimate_shares(model) == pytest.approx(200 * np.array(needs) / np.mean(needs), abs=0.6)


def test_fade_and_auto_use_them_without_a_warning():
    with kvkeep.load(checkpoint("gemma4"), policy="fade:budget=64", threads=1) as runtime:
        cache = (session := runtime.session()).generate(TEXT[:200], max_tokens=0).cache
        assert cache.policy["spread"] == "auto" and not cache.warnings
        assert len({head.entries for head in session.heads().heads}) > 1
        assert runtime.session("auto").generate("a", max_tokens=0).cache.policy["spread"] == "auto"


def test_calibrated_shares_stay_and_a_model_that_cannot_look_back_has_none():
    assert with_shares(tiny()) is tiny()
    assert estimate_shares(tiny("mistral")) is None  # its window has 11 tokens


def test_a_slow_estimate_is_kept_and_made_again_if_its_file_is_damaged(tmp_path, monkeypatch, tokens_read):
    monkeypatch.setattr(share_estimate, "user_cache_path", lambda name: tmp_path)
    monkeypatch.setattr(share_estimate, "SLOW_PRODUCTS", 0)
    model = dataclasses.replace(tiny(), shares=None)
    shares = with_shares(model).shares
    assert with_shares(model).shares == shares and sum(tokens_read) == 2 * 192
    next(tmp_path.glob("shares/*.json")).write_text("{")
    assert with_shares(model).shares == shares and sum(tokens_read) == 4 * 192
