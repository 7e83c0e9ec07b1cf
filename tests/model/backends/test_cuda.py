"""The reference backend on a GPU, against the CPU kernels. Without a GPU these are skipped."""

import gc

import pytest
import torch

from kvkeep.backends.reference import graphs
from kvkeep.engine.engine import Engine
from kvkeep.models.load import load_model
from serving import serve_process
from tiny import (
    FAMILIES,
    POSITIONAL,
    SCORED,
    Session,
    chat_checkpoint,
    checkpoint,
    logprobs,
    new_turn,
    output,
    random_tokens,
    run,
    tiny,
    with_shares,
)

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
TOKENS = random_tokens(100)
EVERY = POSITIONAL + SCORED


def on_gpu(family="llama", weights="auto", kv="auto", **changes):
    return with_shares(load_model(checkpoint(family, **changes), device="cuda", weights=weights, kv=kv))


def crowd(model, speculate=False):
    """Sessions of different lengths, one under each policy, which end one after another."""
    prompts = (random_tokens(5 + i, i) * 2 for i in range(len(EVERY)))
    turns = [new_turn(model, None, prompt, EVERY[i], max_tokens=20 + 3 * i) for i, prompt in enumerate(prompts)]
    Engine(model, speculate).run(turns)
    return [pair for turn in turns for pair in output(turn)]


def assert_alike(found, expected):
    assert [token for token, _ in found] == [token for token, _ in expected]
    assert [logprob for _, logprob in found] == pytest.approx([logprob for _, logprob in expected], abs=1e-3)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_under_every_policy(family):
    assert_alike(crowd(on_gpu(family), speculate=True), crowd(tiny(family)))


@pytest.mark.parametrize("family", ["llama", "qwen3_5", "gemma4", "gpt_oss"])
@pytest.mark.parametrize(
    "options",
    [
        {"dtype": torch.bfloat16},
        {"dtype": torch.float16},
        *({part: width} for part in ("kv", "weights") for width in ("int8", "int4")),
    ],
    ids=str,
)
def test_every_precision(family, options):
    expected = logprobs(tiny(family, **options), TOKENS, "full")
    unrelated = (expected - expected.roll(1, 0)).abs().mean()
    assert (logprobs(on_gpu(family, **options), TOKENS, "full") - expected).abs().mean() < unrelated / 20


@pytest.mark.parametrize("family", ["llama", "qwen3_5", "gemma4"])
def test_a_copied_session_goes_on_with_drafts(family):
    replies = []
    for model in (on_gpu(family), tiny(family)):
        session = run(model, TOKENS[:20] * 3, SCORED[-1], max_tokens=5).session.copy()
        Engine(model, speculate=True).run([turn := new_turn(model, session, TOKENS[:10], SCORED[-1], max_tokens=60)])
        replies.append(output(turn))
    assert_alike(*replies)


def test_graphs_that_are_dropped_and_captured_again_share_their_memory(monkeypatch):
    monkeypatch.setattr(graphs, "KEPT_GRAPHS", 2)
    model, expected, reserved = on_gpu(), crowd(tiny()), []
    for _ in range(4):
        assert_alike(crowd(model), expected)
        gc.collect()
        reserved.append(torch.cuda.memory_reserved())
    assert reserved[-1] <= reserved[1]


def test_a_prompt_beside_streams():
    replies = []
    for model in (on_gpu("qwen3_5"), tiny("qwen3_5")):
        engine, turns = (
            Engine(model),
            [new_turn(model, Session(), TOKENS[:9], each, max_tokens=30) for each in EVERY[:3]],
        )
        for turn in turns:
            engine.add(turn)
        engine.step()
        engine.run([late := new_turn(model, None, random_tokens(400), "full", max_tokens=5)])
        replies.append([pair for turn in (*turns, late) for pair in output(turn)])
    assert_alike(*replies)


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_a_server_takes_the_gpu_and_its_sessions_survive_a_kill(family, tmp_path):
    replies = {}
    for device in ("auto", "cpu"):
        flags, replies[device] = ("--device", device, "--store", tmp_path / f"{device}.db"), []
        for prompt in (TOKENS * 3, TOKENS[:5]):
            with serve_process(chat_checkpoint(family), *flags) as client:
                assert ("cuda" in client.get("/health").text) == (device == "auto")
                reply = client.generate(prompt, session_id="s", policy=SCORED[-1] + ",spread=even", max_tokens=20)
                replies[device] += zip(reply["token_ids"], reply["logprobs"], strict=True)
    assert_alike(replies["auto"], replies["cpu"])
