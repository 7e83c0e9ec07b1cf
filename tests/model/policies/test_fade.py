"""`fade`: against brute force, and its uneven storage and shares."""

import dataclasses
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kvkeep.engine.reader import Reader
from kvkeep.engine.snapshot import best_start
from kvkeep.policies.selection import apportion
from kvkeep.runtime.runtime import Runtime
from kvkeep.session.toolkit import Toolkit
from oracles import BruteForce, divide
from tiny import (
    BACKENDS,
    FADE,
    POLICIES,
    Session,
    checkpoint,
    held,
    logprobs,
    output,
    random_tokens,
    run,
    tiny,
    tiny_chat,
)

TOKENS = np.random.default_rng(1).permutation(np.arange(3, 259)).tolist()
GREEDY = {"max_tokens": 12, "temperature": 0, "ignore_eos": True, "logprobs": True}


def faded_scores(oracle, head, half_life):
    """The mean attention from the tokens since each entry, each weighted by its age. The newest quarter stays."""
    scores = []
    for at in oracle.kept[head]:
        weights = {query: 0.5 ** ((oracle.position - 1 - query) / half_life) for query in range(at, oracle.position)}
        mean = sum(oracle.attention[head][at][query] * weight for query, weight in weights.items()) / sum(
            weights.values()
        )
        scores.append(math.inf if oracle.position - at <= len(oracle.kept[head]) / 4 else mean)
    return scores


@pytest.mark.slow
@pytest.mark.parametrize("spread", ["auto", "even"])
def test_it_keeps_and_predicts_what_brute_force_does_to_twice_the_context(spread):
    short = {"max_position_embeddings": 128}
    oracle, sessions = BruteForce(checkpoint(**short), true_distances=True), {each: Session() for each in BACKENDS}
    shares = dict(zip(oracle.heads, tiny().shares if spread == "auto" else [1] * 4, strict=True))
    policy = f"fade:budget=24,first=2,window=3,stride=4,half_life=11,spread={spread}"
    for start in range(0, len(TOKENS), 4):
        if start >= 24:
            oracle.evict({head: faded_scores(oracle, head, 11) for head in oracle.heads}, shares, 20, 2, 3)
        tokens = TOKENS[start : start + 4]
        expected = torch.stack([oracle.read(token) for token in tokens])
        for backend, session in sessions.items():
            assert (
                logprobs(tiny(backend=backend, **short), tokens, policy, session) - expected[:-1]
            ).abs().max() < 1e-4
            assert held(session) == list(oracle.kept.values())
    assert oracle.origin > 128 and len(set(map(len, oracle.kept.values()))) == (4 if spread == "auto" else 1)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(
    heads=st.lists(st.tuples(st.integers(0, 1000), st.integers(0, 20), st.integers(0, 60)), min_size=1, max_size=12),
    fullness=st.floats(0, 1),
)
def test_entries_are_divided_in_proportion_within_each_head_s_bounds(heads, fullness):
    shares, fewest, room = np.array(heads).T
    total = int(fewest.sum() + fullness * room.sum())
    counts = apportion(total, shares.astype(np.float32), fewest, fewest + room)
    assert counts.sum() == total and (fewest <= counts).all() and (counts <= fewest + room).all()
    if shares.all():
        expected = divide(total, shares.tolist(), list(zip(fewest.tolist(), (fewest + room).tolist(), strict=True)))
        assert np.abs(counts - expected).max() <= 1  # equal remainders may be rounded either way


def test_a_small_head_takes_only_its_own_slots():
    model = tiny()
    fade, sink = (run(model, random_tokens(600), each).session for each in ("fade:budget=64", "sink:window=60"))
    counts = list(map(len, held(fade)))
    assert max(counts) > 2 * 64 and min(counts) <= 64 / 4 and sum(counts) == 4 * fade.figures.entries == 4 * 64
    assert (
        fade.loaded.cache.slab._rows.nbytes
        == sink.loaded.cache.slab._rows.nbytes
        == fade.figures.bytes
        == sink.figures.bytes
    )


@pytest.mark.parametrize(("family", "longest"), [("llama", 256 + 4), ("mistral", 11)])
def test_no_distance_is_longer_than_the_model_was_trained_for(family, longest):
    session = run(tiny(family), random_tokens(1500), "fade:budget=10,stride=4,first=1,window=1").session
    session.loaded.cache.make_room(
        Reader(tiny(family).backend, session.log, best_start(session.log, 1500, [session.cache]))
    )
    chunk = session.loaded.cache.stage([5] * 4)
    assert len(chunk.tokens) > 1 and longest - 4 <= chunk.positions.max() < longest


@pytest.mark.parametrize("later", ["h2o:budget=16,window=4,stride=2", "snapkv:budget=24,window=4,stride=4"])
def test_uneven_heads_become_even_under_a_released_policy(later):
    session = run(tiny(), TOKENS[:100], FADE).session
    assert len(set(map(len, held(session)))) > 1
    run(tiny(), TOKENS[100:200], later, session)
    assert len(set(map(len, held(session)))) == 1


def test_int8_kv_agrees_between_the_backends():
    one, other = (output(run(tiny(backend=each, kv="int8"), TOKENS[:70], FADE, max_tokens=20)) for each in BACKENDS)
    assert np.array(one) == pytest.approx(np.array(other), abs=0.02)


def runtime(model=None, **changes):
    return Runtime(Toolkit(dataclasses.replace(model or tiny(), **changes), POLICIES))


def counts(session):
    return [head.entries for head in session.heads().heads]


def test_a_model_without_shares_gets_even_budgets_and_the_reply_says_so():
    with runtime(shares=None) as plain, runtime() as calibrated:
        session = plain.session(FADE)
        cache = session.generate(TOKENS[:99], **GREEDY).cache
        assert cache.policy["spread"] == "even" and "kvkeep calibrate" in cache.warnings[0]
        assert set(counts(session)) == {cache.entries}
        assert plain.session(FADE + ",spread=even").generate("a").cache.warnings is None
        cache = calibrated.session(FADE).generate("a").cache
        assert cache.policy["spread"] == "auto" and "warnings" not in cache.model_dump()


@pytest.mark.parametrize(
    ("before", "after"), [((7, 2, 31, 13), (30, 1, 1, 9)), ((7, 2, 31, 13), None), (None, (1, 2, 3, 9))]
)
def test_a_saved_session_keeps_the_shares_that_it_began_with_until_it_is_rebuilt(before, after, tmp_path):
    with runtime(shares=before) as old, runtime(shares=after) as new:
        (session := old.session(FADE)).generate(TOKENS[:99], **GREEDY)
        session.save(tmp_path / "saved")
        opened = new.open(tmp_path / "saved")
        for policy in (FADE, "h2o:budget=20", FADE):
            expected, found = (each.generate(TOKENS[:50], policy=policy, **GREEDY) for each in (session, opened))
            assert (found.logprobs, counts(opened)) == (expected.logprobs, counts(session))
        assert before or "rebuild" in found.cache.warnings[0]
        (fresh := new.session(FADE)).generate(opened.token_ids, max_tokens=0)
        opened.generate(policy=FADE, rebuild=True, max_tokens=0)
        assert counts(opened) == counts(fresh) != counts(session)


def test_a_model_with_other_heads_goes_on_with_its_own_shares(tmp_path):
    with runtime() as old, runtime(tiny(num_hidden_layers=3)) as new:
        (session := old.session(FADE)).generate(TOKENS[:99], **GREEDY)
        session.save(tmp_path / "saved")
        (opened := new.open(tmp_path / "saved")).generate(TOKENS[:99], **GREEDY)
        assert len(counts(opened)) == 6 and len(set(counts(opened))) > 2


def test_evicted_text_is_recalled():
    with runtime(tiny_chat()) as chat:
        session = chat.session("fade:budget=160,first=0,recall=64")
        for text in ("The zebra is called Quentin.", *["Rain fell on the hills all through that night."] * 12):
            session.generate(messages=[{"role": "user", "content": text}], max_tokens=2)
        reply = session.generate(messages=[{"role": "user", "content": "What is the zebra called?"}], max_tokens=1)
        recalled = (chat._toolkit.model.tokenizer.decode(session.token_ids[a:b]) for a, b in reply.cache.recalled)
        assert any("Quentin" in text for text in recalled) and max(counts(session)) > 3 * min(counts(session))
