"""The evaluation commands and the example plug-ins, on models with fixed state."""

import json

import numpy as np
import pytest
import torch
import transformers

from commands import kvkeep
from paths import ROOT
from tiny import checkpoint, tiny

TEXT = "".join(np.random.default_rng(0).choice(list("abcdefghijklmnopqrstuvwxyz \n"), 256))
PLUGINS = "ada_kv", "expected_attention", "pyramid_kv", "weighted_kv"


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_5", "gemma4"])
def test_compare_runs_plug_ins_and_counts_the_fixed_state(family, tmp_path):
    (tmp_path / "text").write_text(TEXT[:128])
    flags = [f"--plugin={ROOT}/examples/{name}.py" for name in PLUGINS]
    flags += ["--model", checkpoint(family), "--out", tmp_path, "--start", 32, "--budget", 32, "--threads", 1]
    kvkeep("compare", tmp_path / "text", *flags)
    full, *others = json.loads((tmp_path / "compare.json").read_text())["results"]
    backend, tokens = tiny(family).backend, torch.tensor(tiny(family).tokenizer.encode(TEXT[:128]))
    logits = transformers.AutoModelForCausalLM.from_pretrained(checkpoint(family))(tokens[None]).logits[0]
    assert full["loss"] == pytest.approx(torch.nn.functional.cross_entropy(logits[31:-1], tokens[32:]).item(), abs=1e-3)
    assert len(others) == 5 + len(PLUGINS) and all(each["loss"] != full["loss"] for each in others)
    assert {each["bytes"] for each in others} == {32 * backend.entry_bytes + backend.state_bytes}


@pytest.mark.slow
def test_study_measures_the_growing_layers_of_a_hybrid(tmp_path):
    (tmp_path / "text").write_text(TEXT)
    kvkeep("study", tmp_path / "text", "--model", checkpoint("lfm2"), "--out", tmp_path, "--threads", 1)
    assert len(json.loads((tmp_path / "study.json").read_text())["attention"][0]["by_layer"]) == 2
