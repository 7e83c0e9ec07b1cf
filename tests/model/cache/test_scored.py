from typing import Literal

import numpy as np
import pytest
import torch

from kvkeep import ScoredPolicy
from oracles import BruteForce
from tiny import (
    BACKENDS,
    POSITIONAL,
    SCORED,
    SCORED_NAMES,
    Session,
    checkpoint,
    held,
    logprobs,
    output,
    random_tokens,
    run,
    tiny,
)

# No token repeats: equal tokens have equal first-layer keys, and rounding alone would break such a tie.
TOKENS = np.random.default_rng(1).permutation(np.arange(3, 259)).tolist()


class Indifferent(ScoredPolicy):
    name: Literal["indifferent"] = "indifferent"

    def score(self, entries):
        return torch.zeros(entries.positions.shape)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "budget", "stride"), [*((name, 24, 4) for name in SCORED_NAMES), ("snapkv", 60, 40)])
def test_each_policy_keeps_what_brute_force_keeps(name, budget, stride):
    """58 evictions, checked after each."""
    oracle, policy = BruteForce(checkpoint()), f"{name}:budget={budget},first=2,window=5,stride={stride}"
    sessions = {backend: Session() for backend in BACKENDS}
    for start in range(0, len(TOKENS), 4):
        tokens = TOKENS[start : start + 4]
        expected = torch.stack([oracle.read_scored(token, name, budget, 2, 5, stride) for token in tokens])
        for backend, session in sessions.items():
            assert (logprobs(tiny(backend=backend), tokens, policy, session) - expected[:-1]).abs().max() < 1e-4
            assert held(session) == list(oracle.kept.values())
    assert len({tuple(kept) for kept in oracle.kept.values()}) > 1


def test_equal_scores_keep_the_newer_entries_and_the_first():
    session = run(tiny(), TOKENS[:100], Indifferent(budget=20, first=2, window=0, stride=4)).session
    assert session.figures.kept == [(0, 2), (82, 100)]


@pytest.mark.parametrize("policy", SCORED)
def test_nothing_is_evicted_under_the_budget(policy):
    assert torch.equal(logprobs(tiny(), TOKENS[:15], policy), logprobs(tiny(), TOKENS[:15], "full"))


@pytest.mark.slow
@pytest.mark.parametrize("policy", SCORED)
def test_the_budget_holds_through_a_prompt_100_times_its_size(policy):
    session, sizes = Session(), set()

    def watch(position, logits):
        sizes.add((session.running.reader.cache.entries <= 20, session.running.reader.cache.limit))

    run(tiny(), random_tokens(2000), policy, session, observer=watch)
    assert sizes == {(True, 20)}
    for kept in held(session):
        assert kept == sorted(set(kept)) and kept[:2] == [0, 1] and kept[-5:] == list(range(1995, 2000))


@pytest.mark.parametrize("policy", SCORED)
def test_a_later_token_cannot_move_earlier_logits(policy):
    one, other = (logprobs(tiny(), [*TOKENS[:49], last, 9], policy) for last in (5, 6))
    assert torch.equal(one[:-1], other[:-1]) and not torch.equal(one[-1], other[-1])


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("earlier", POSITIONAL + SCORED)
def test_any_policy_switches_to_any_other_and_brings_nothing_back(earlier, backend):
    model = tiny(backend=backend)
    origin = run(model, TOKENS[:50], earlier).session
    before = {at for span in origin.figures.kept for at in range(*span)}
    for later in [*POSITIONAL, *SCORED, "h2o:budget=10,first=1,window=2,stride=2"]:
        session = origin.copy()
        turn = run(model, TOKENS[50:53], later, session, max_tokens=4)
        assert session.figures.entries <= (turn.plan.policy.limit or 56)
        assert {at for span in session.figures.kept for at in range(*span) if at < 50} <= before
        replayed = Session(session.state)
        assert output(run(model, [9], later, session, max_tokens=6)) == output(
            run(model, [9], later, replayed, max_tokens=6)
        )


def test_a_positional_policy_keeps_what_every_head_holds():
    session = run(tiny(), TOKENS[:80], "knorm:budget=30,first=2,window=5,stride=3").session
    common = sorted(set.intersection(*map(set, held(session))))
    run(tiny(), [], "full", session)
    assert session.loaded.cache.held().tolist() == common and 7 <= len(common) < 28


@pytest.mark.parametrize("policy", SCORED)
def test_scored_policies_outlive_a_learned_table(policy):
    turn = run(tiny("gpt2"), random_tokens(400), policy, max_tokens=40)
    assert turn.restarts == 3 and turn.session.figures.kept[0][1] >= 2 and turn.session.figures.kept[-1][1] == 439
