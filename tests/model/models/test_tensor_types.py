"""Every quantised type that the gguf package decodes, against that package."""

import gguf
import numpy as np
import pytest
import torch

from gguf_blocks import Type
from gguf_files import write_gguf
from kvkeep.backends.cpu.buffers import Arena
from kvkeep.backends.cpu.packing import pack
from kvkeep.backends.formats import FORMATS, INT8
from kvkeep.backends.matrices import as_floats
from kvkeep.models.gguf import opening
from kvkeep.models.load import load_model, open_model_files
from tiny import BACKENDS, checkpoint, logprobs, random_tokens

NATIVE = {form.name: form for form in FORMATS}
WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 8, "head_dim": 32, "num_hidden_layers": 1}


def is_decoded(kind):
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    try:
        gguf.dequantize(np.zeros(size, np.uint8), kind)
    except NotImplementedError:
        return False
    return weights > 1


@pytest.mark.slow
@pytest.mark.parametrize("kind", [kind.name for kind in Type if is_decoded(kind)])
def test_a_file_of_each_type_runs_at_its_own_width_or_as_int8(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(opening, "user_cache_path", lambda name: tmp_path / "cache")
    path = write_gguf(checkpoint(**WIDE), tmp_path / "model.gguf", lambda name: kind)
    (stored,) = [each for each in gguf.GGUFReader(path).tensors if each.name == "token_embd.weight"]
    exact, matrix = gguf.dequantize(stored.data, Type[kind]), open_model_files(path).weights().embedding
    assert matrix.format is NATIVE.get(kind, INT8)
    # int8 is off by half a step at most, and a step is a 127th of a group's largest weight.
    groups = np.abs(exact).reshape(len(exact), -1, 32)
    allowed = 0 if kind in NATIVE else groups.max(-1).repeat(32, -1) * 0.51 / 127
    for found in (as_floats(matrix, torch.float32).numpy(), pack(matrix, False, Arena()).rows([*range(len(exact))])):
        assert exact.any() and (np.abs(found - exact) <= allowed).all()
    tokens = random_tokens(20)
    tuned, reference = (logprobs(load_model(path, backend=each, device="cpu"), tokens, "full") for each in BACKENDS)
    assert (tuned - reference).abs().median() < 1e-4
