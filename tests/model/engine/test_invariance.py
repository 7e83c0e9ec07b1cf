"""Output depends on the model, the log and the seed, and on nothing else: bit for bit."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kvkeep.engine.engine import Engine
from kvkeep.engine.log import Recall
from kvkeep.engine.sampling import Sampling
from kvkeep.models.load import load_model
from tiny import (
    BACKENDS,
    POSITIONAL,
    SCORED,
    Session,
    checkpoint,
    new_turn,
    output,
    random_tokens,
    run,
    tiny,
    with_shares,
)

EVERY = POSITIONAL + SCORED
TOKENS = random_tokens(90)
SAMPLED = {"max_tokens": 25, "sampling": Sampling(temperature=1, seed=0)}


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("policy", EVERY)
def test_alone_among_others_and_split_over_turns(policy, backend):
    model = tiny(backend=backend, dtype=torch.bfloat16)
    alone = output(run(model, TOKENS, policy, **SAMPLED))

    crowd = [new_turn(model, None, random_tokens(9 + 7 * i, i), other, **SAMPLED) for i, other in enumerate(EVERY)]
    crowd.insert(4, among := new_turn(model, None, TOKENS, policy, **SAMPLED))
    Engine(model).run(crowd)
    assert output(among) == alone

    session = Session()
    for part in (TOKENS[:1], TOKENS[1:38]):
        run(model, part, policy, session)
    assert output(run(model, TOKENS[38:], policy, session, **SAMPLED)) == alone


@pytest.mark.parametrize("policy", EVERY)
def test_threads_do_not_matter(policy):
    models = [with_shares(load_model(checkpoint(), threads=threads, device="cpu")) for threads in (1, 3)]
    assert output(run(models[0], TOKENS, policy, **SAMPLED)) == output(run(models[1], TOKENS, policy, **SAMPLED))


def test_a_turn_goes_on_from_an_empty_prompt():
    whole, session = output(run(tiny(), TOKENS, EVERY[2], **SAMPLED)), run(tiny(), TOKENS, EVERY[2]).session
    parts = [run(tiny(), [], EVERY[2], session, **SAMPLED | {"max_tokens": count}) for count in (10, 15)]
    assert output(parts[0]) + output(parts[1]) == whole


def test_seeds_differ():
    outputs = {tuple(output(run(tiny(), [5], "full", max_tokens=9, sampling=Sampling(1, seed=s)))) for s in range(4)}
    assert len(outputs) == 4


TURNS = st.tuples(
    st.sampled_from(EVERY[1:]), st.integers(1, 70), st.integers(0, 5), st.sampled_from(["", "", "rebuild", "recall"])
)


@pytest.mark.slow
@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    turns=st.lists(st.tuples(TURNS, st.sampled_from(["replay", "snapshot", "stay"])), min_size=1, max_size=6),
    family=st.sampled_from(["llama", "gpt2", "mistral"]),
    kv=st.sampled_from(["auto", "int8", "int4"]),
)
def test_a_replayed_or_restored_session_equals_an_unbroken_one(turns, family, kv):
    model, unbroken, broken = tiny(family, kv=kv), Session(), Session()
    for index, ((policy, length, max_tokens, extra), interruption) in enumerate(turns):
        prompt, at = random_tokens(length, index), len(unbroken.log.tokens) + length // 2
        recall = Recall(at, ((0, 3),), tuple(TOKENS[:3])) if extra == "recall" and at > 10 else None
        options = SAMPLED | {"max_tokens": max_tokens, "rebuild": extra == "rebuild", "recall": recall}
        expected, turn = (
            run(model, prompt, policy, unbroken, **options),
            new_turn(model, broken, prompt, policy, **options),
        )
        reserved = turn.peak_bytes()
        Engine(model).run([turn])
        assert (output(turn), broken.figures) == (output(expected), unbroken.figures)
        assert broken.nbytes <= reserved
        if interruption == "replay":
            broken.unload()
        elif interruption == "snapshot":
            broken = broken.copy()
