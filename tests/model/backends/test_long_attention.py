"""Attention over several segments, which the CPU's threads share and then merge."""

import functools

import pytest
import torch

from kvkeep.backends.cpu.attention_segment import SEGMENT
from kvkeep.engine.engine import Engine
from kvkeep.models.load import load_model
from tiny import Session, checkpoint, held, logprobs, new_turn, output, random_tokens, run, with_shares

TOKENS = random_tokens(2 * SEGMENT + 400)
POLICIES = [
    "full",
    f"sink:first={SEGMENT + 20},window={SEGMENT + 90}",  # the pins take two segments
    f"h2o:budget={2 * SEGMENT + 50},stride=100",
    f"fade:budget={2 * SEGMENT + 50},stride=100",
]
# One has a sink logit for each head, and the other hides the first columns behind its own window.
OTHERS = [("gpt_oss", {}, "full"), ("mistral", {"sliding_window": SEGMENT + 30}, POLICIES[3])]
CASES = [*(("llama", {}, policy) for policy in POLICIES), *OTHERS]


@functools.cache
def long_model(family, threads=1, backend="auto", kv="auto", **changes):
    folder = checkpoint(family, max_position_embeddings=4096, **changes)
    return with_shares(load_model(folder, backend=backend, kv=kv, device="cpu", threads=threads))


@pytest.mark.parametrize(("family", "changes", "policy"), CASES, ids=str)
def test_segments_add_up_to_plain_attention(family, changes, policy):
    sessions = {backend: Session() for backend in ("auto", "reference")}
    tuned, reference = (
        logprobs(long_model(family, backend=backend, **changes), TOKENS, policy, session)
        for backend, session in sessions.items()
    )
    assert held(sessions["auto"]) == held(sessions["reference"])
    torch.testing.assert_close(tuned, reference, atol=1e-3, rtol=0)


@pytest.mark.parametrize("kv", ["auto", "int4"])
@pytest.mark.parametrize("policy", POLICIES)
def test_threads_chunks_and_company_do_not_matter(policy, kv):
    alone = output(run(long_model("llama", kv=kv), TOKENS, policy, max_tokens=8))
    model, session, read = long_model("llama", threads=3, kv=kv), Session(), 0
    # Single tokens and small chunks, which read keys in another way, cross the end of a segment.
    for stop in (7, *range(2 * SEGMENT - 3, 2 * SEGMENT + 3), 2 * SEGMENT + 5, 2 * SEGMENT + 8, len(TOKENS) - 2):
        run(model, TOKENS[read : (read := stop)], policy, session)
    turns = [new_turn(model, None, TOKENS[:3], "full", max_tokens=4)]
    turns.append(new_turn(model, session, TOKENS[read:], policy, max_tokens=8))
    Engine(model).run(turns)
    assert output(turns[1]) == alone
