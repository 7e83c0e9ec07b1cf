"""Speculation gives the very tokens and cache of a run without it."""

from array import array

import pytest

from kvkeep.engine.drafts import Drafter
from kvkeep.engine.engine import Engine
from kvkeep.engine.sampling import Sampling
from serving import serve
from tiny import POSITIONAL, SCORED, Session, held, new_turn, random_tokens, tiny

# With two tokens to choose from, many drafts are right and many are wrong.
FEW = {5: 100.0, 6: 100.0}
SAMPLINGS = [Sampling(logit_bias=FEW, frequency_penalty=0.01), Sampling(temperature=1, seed=3, logit_bias=FEW)]


def turns_of(model, policy, speculate, count=1, **options):
    sessions, made = [Session() for _ in range(count)], []
    for prompt in (random_tokens(30), [7]):
        made += (
            turns := [new_turn(model, session, prompt, policy, **{"max_tokens": 70} | options) for session in sessions]
        )
        Engine(model, speculate).run(turns)
    return made


def all_of(turns):
    tokens = [(each.id, each.text, each.logprob, each.entries, each.evicted) for turn in turns for each in turn.tokens]
    return tokens, [turn.outcome for turn in turns], held(turns[-1].session), turns[-1].session.figures


@pytest.mark.slow
@pytest.mark.parametrize("sampling", SAMPLINGS, ids=["greedy", "seeded"])
@pytest.mark.parametrize(("family", "backend"), [("llama", "auto"), ("llama", "reference"), ("gpt2", "auto")])
@pytest.mark.parametrize("policy", [*POSITIONAL[1:], *SCORED, "snapkv:budget=64,stride=32,window=8"])
def test_it_changes_nothing_under_any_policy(policy, family, backend, sampling):
    on, off = (turns_of(tiny(family, backend), policy, speculate, sampling=sampling) for speculate in (True, False))
    assert all_of(on) == all_of(off)
    assert policy == SCORED[2] or 0 < sum(turn.drafts_kept for turn in on) <= sum(turn.drafted for turn in on)


@pytest.mark.parametrize("max_tokens", [9, 10, 11, 70])
def test_a_reply_may_end_within_a_draft(max_tokens):
    letter = tiny().tokenizer.decode([5])
    options = {"sampling": Sampling(logit_bias={5: 100}), "stop": [letter * 23], "max_tokens": max_tokens}
    on, off = (turns_of(tiny(), "h2o:budget=64", speculate, **options) for speculate in (True, False))
    assert all_of(on) == all_of(off) and on[0].drafts_kept and len(on[0].tokens) == min(max_tokens, 23)


@pytest.mark.parametrize(("count", "drafts"), [(2, True), (5, False)])
def test_a_full_batch_has_no_drafts(count, drafts):
    on, off = (turns_of(tiny(), "full", speculate, count, sampling=SAMPLINGS[1]) for speculate in (True, False))
    assert all_of(on) == all_of(off) and any(turn.drafted for turn in on) == drafts


def test_drafts_come_from_anywhere_in_the_log_and_stop_after_misses():
    old = array("I", random_tokens(5000))
    assert Drafter().draft(old + old[100:112], 7) == old[112:119].tolist()
    assert (
        Drafter().draft(array("I", [1 << 8, 2 << 8, 3 << 8, 4 << 8, 0, 1, 2, 3, 4]), 7) == []
    )  # the same bytes, out of step
    drafter, tokens, tries = Drafter(), array("I", [5] * 20), 0
    for _ in range(200):
        if drafter.draft(tokens, 7):
            drafter.learn(accepted=0)
            tries += 1
        tokens.append(5)
    assert tries < 14


@pytest.mark.parametrize("flag", ["auto", "off"])
def test_the_server_speculates_unless_it_is_told_not_to(flag):
    with serve(tiny(), speculate=flag) as server:
        server.ok("/v1/completions", prompt="a", max_tokens=40, temperature=0, logit_bias={"5": 100})
        assert (server.metric("drafted_tokens_kept_total") > 0) == (flag == "auto")
