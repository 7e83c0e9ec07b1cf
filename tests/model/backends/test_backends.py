import gc
import os
import platform
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch

from kvkeep.backends.codec import KEY, PlainCodec
from kvkeep.backends.cpu import tiles
from kvkeep.backends.precision import quantise
from kvkeep.backends.reference.batch import Batch
from kvkeep.backends.reference.pool import PAGE_SLOTS
from kvkeep.engine.engine import Engine
from kvkeep.models.load import load_model
from paths import ROOT
from tiny import (
    BACKENDS,
    POSITIONAL,
    SCORED,
    Session,
    checkpoint,
    held,
    logprobs,
    new_turn,
    output,
    random_tokens,
    run,
    tiny,
    with_shares,
)

TOKENS = random_tokens(150)
WIDE = {"hidden_size": 136, "head_dim": 64, "intermediate_size": 200}


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_int8_weights_agree_between_backends_and_stay_near_the_original(family):
    changes, tokens = WIDE if family == "llama" else {}, TOKENS[:100]
    tuned, reference = (logprobs(tiny(family, backend, "int8", **changes), tokens, "full") for backend in BACKENDS)
    original = logprobs(tiny(family, **changes), tokens, "full")
    # Sooner or later an activation on the edge is rounded the other way, and every later token feels that.
    assert (tuned - reference)[:5].abs().max() < 5e-4
    assert (tuned - reference).abs().quantile(0.99) < (tuned - original).abs().quantile(0.99) / 4
    assert (tuned - reference).abs().mean() < (tuned - original).abs().mean() / 3
    assert 1e-4 < (tuned - original).abs().mean() < 0.1


@pytest.mark.parametrize(
    "options", [{"dtype": torch.bfloat16}, {"kv": "int8"}, {"kv": "int8", "weights": "int8"}], ids=str
)
@pytest.mark.parametrize("policy", POSITIONAL + SCORED)
def test_every_policy_at_every_precision(policy, options):
    sessions = {backend: Session() for backend in BACKENDS}
    tuned, reference = (
        logprobs(tiny(backend=each, **options), TOKENS[1:61], policy, sessions[each]) for each in BACKENDS
    )
    assert tuned.isfinite().all() and reference.isfinite().all()
    # A value on the edge may round the other way, and after an eviction that can change who stays.
    assert (tuned - reference)[:20].abs().mean() < 1e-3
    kept_the_same = held(sessions["auto"]) == held(sessions["reference"])
    assert kept_the_same or "weights" in options
    assert not kept_the_same or (tuned - reference).abs().quantile(0.99) < (0.06 if "weights" in options else 1e-3)


def test_int8_rounds_to_within_half_a_step():
    values = (
        torch.randn(5, 130, generator=torch.Generator().manual_seed(0)) * torch.tensor([0, 1e-9, 1, 50, 1e9])[:, None]
    )
    codec, step = PlainCodec(torch.int8), values.abs().amax(-1, keepdim=True) / 127
    assert ((codec.decode(codec.encode(values, KEY, None), KEY, None) - values).abs() <= 0.501 * step).all()
    levels, scales = quantise(values)
    assert (((levels * scales.float()).flatten(1)[:, :130] - values).abs() <= 0.51 * step).all()


def test_float16_kv_saturates_instead_of_overflowing():
    assert PlainCodec(torch.float16).encode(torch.tensor([1e9, -1e9]), KEY, None).tolist() == [65504, -65504]


@pytest.mark.parametrize(
    ("triple", "features", "widths"),
    [
        ("x86_64-linux", "+avx2,+avx512f", [64] * 6),
        ("x86_64-linux", "+avx2,-avx512f", [64, 32, 16, 16, 16, 16]),
        ("arm64-apple-darwin", "+neon", [64, 32, 16, 16, 16, 16]),
    ],
)
def test_tiles_fit_each_cpus_registers(triple, features, widths, monkeypatch):
    for name, value in zip(("REGISTERS", "SQUARE"), tiles.vector_registers(triple, features), strict=True):
        monkeypatch.setattr(tiles, name, value)
    assert [tiles.tile_width(rows) for rows in range(1, 7)] == widths


def outputs_of_every_kernel(folders):
    models = [
        load_model(folder, weights=width, kv=width, device="cpu") for folder in folders for width in ("auto", "int8")
    ]
    models.append(load_model(folders[0], kv="int4", device="cpu"))
    return [
        output(run(model, TOKENS, policy, max_tokens=5)) for model in models for policy in (POSITIONAL[2], SCORED[0])
    ]


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs a CPU that runs AVX2")
def test_the_avx2_kernels_give_the_same_bits():
    folders = [checkpoint(dtype=dtype, **WIDE) for dtype in (torch.float32, torch.float16, torch.bfloat16)]
    script = f"import test_backends as t; print(t.tiles.SQUARE, t.outputs_of_every_kernel({folders}))"
    target = {
        "NUMBA_CPU_NAME": "haswell",
        "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c",
        "PYTHONPATH": f"{ROOT}/tests:{Path(__file__).parent}",
    }
    printed = subprocess.run([sys.executable, "-c", script], env=os.environ | target, capture_output=True, text=True)
    assert printed.stdout == f"8 {outputs_of_every_kernel(folders)}\n", printed.stderr


@pytest.mark.slow
@pytest.mark.parametrize(("triple", "features", "square"), [("x86_64", "+avx512f", 16), ("aarch64", "+neon", 4)])
@pytest.mark.long
def test_other_cpus_tiles_give_the_same_bits(triple, features, square, tmp_path):
    """Only their shapes: the instructions are this CPU's."""
    folders = [checkpoint(dtype=dtype, **WIDE) for dtype in (torch.float32, torch.float16, torch.bfloat16)]
    script = f"""
from unittest.mock import patch
from kvkeep.backends.cpu import target, vectors
with patch.multiple(target, TRIPLE={triple!r}, FEATURES={features!r}):
    from kvkeep.backends.cpu import tiles
import test_backends as t
print(tiles.SQUARE, t.outputs_of_every_kernel({folders}))
"""
    apart = {"NUMBA_CACHE_DIR": str(tmp_path), "PYTHONPATH": f"{ROOT}/tests:{Path(__file__).parent}"}
    printed = subprocess.run([sys.executable, "-c", script], env=os.environ | apart, capture_output=True, text=True)
    assert printed.stdout == f"{square} {outputs_of_every_kernel(folders)}\n", printed.stderr


def test_compiled_kernels_are_reused_by_the_next_start():
    script = "from kvkeep.backends.cpu.threads import take_part as f; print(len(f.stats.cache_hits))"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "1\n"


def crowd(model):
    policies = [*POSITIONAL, *SCORED]
    turns = [
        new_turn(model, None, random_tokens(5 + i, i), each, max_tokens=20 + 3 * i) for i, each in enumerate(policies)
    ]
    Engine(model).run(turns)
    return [output(turn) for turn in turns]


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "qwen3_5", "gemma4"])
def test_graphs_get_the_right_inputs_when_they_are_replayed(family):
    """Stands in for CUDA with a capture that reruns the step on the tensors that it was captured with."""
    model, replays = with_shares(load_model(checkpoint(family), backend="reference", device="cpu")), []
    model.backend.capture = lambda step: lambda: replays.append(1) or step()
    expected = crowd(tiny(family, "reference"))
    for _ in range(2):
        assert crowd(model) == expected
    assert len(replays) > 50


def test_the_pool_reuses_the_slots_of_dropped_sessions():
    model = load_model(checkpoint(), backend="reference", device="cpu")
    for _ in range(20):
        run(model, TOKENS[:40], "window:window=32")
    assert model.backend._pools[0].rows.shape[0] == PAGE_SLOTS + 32 * model.shape.cache_heads


def test_helper_threads_end_with_their_model():
    before = set(threading.enumerate())
    model = load_model(checkpoint(), threads=4, device="cpu")
    helpers = set(threading.enumerate()) - before
    run(model, TOKENS, "full")
    del model
    gc.collect()
    for helper in helpers:
        helper.join(10)
    assert len(helpers) == 3 and not any(helper.is_alive() for helper in helpers)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 CPU")
def test_float16_is_converted_exactly_on_a_cpu_without_instructions_for_it():
    script = """
import numba, numpy as np
from kvkeep.backends.cpu import memory, vectors as v
widened = memory.primitive(v.VECTOR, memory.INT)(lambda b, address: v.emit_load(b, v.FLOAT16, address))
@numba.njit
def there_and_back(floats, halves, count):
    for at in range(0, count, 16):
        v.store_float16_before(halves, at, v.load(floats, at), count)
        v.store(floats, at, widened(halves + 2 * at))
every = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
between = (every + np.roll(every, 1)) / 2
values = np.concatenate([every, -between, np.nextafter(between, 0), np.nextafter(between, 1e9)])
expected, halves = values.astype(np.float16), np.zeros(len(values), np.float16)
there_and_back(values.ctypes.data, halves.ctypes.data, len(values))
print(v.CONVERTS_FLOAT16, halves.tobytes() == expected.tobytes(), (values == expected).all())
"""
    old = {"NUMBA_CPU_NAME": "x86-64-v2", "NUMBA_CPU_FEATURES": "+sse4.2"}
    printed = subprocess.run([sys.executable, "-c", script], env=os.environ | old, capture_output=True, text=True)
    assert printed.stdout == "False True True\n", printed.stderr


def test_short_prompts_are_not_padded_to_a_long_cache_beside_them():
    model = tiny(backend="reference")
    long = run(model, random_tokens(500), "full").session.loaded.cache
    caches = [long, *(run(model, [5], "full").session.loaded.cache for _ in range(21))]
    batch = Batch.pad([cache.stage([5, 6, 7]) for cache in caches], model.backend.device)
    assert sum(group.inputs["order"].numel() for group in batch.groups) == 500 + 21
