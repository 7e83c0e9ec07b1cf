"""What plug-ins can see and do, and the examples of published policies, each against brute force."""

import math
from array import array
from typing import Literal

import numpy as np
import pytest
import torch

from kvkeep import Entries, ScoredPolicy, check_policy
from kvkeep.cache.sizing import allocated_bytes
from kvkeep.engine.log import Recall, RoleStart
from kvkeep.errors import PolicyError
from kvkeep.policies.registry import Registry
from oracles import BruteForce
from paths import ROOT
from tiny import BACKENDS, FADE, Session, checkpoint, held, logprobs, output, run, tiny

EXAMPLES = Registry(str(path) for path in ROOT.glob("examples/*.py") if path.stem != "agent")
TOKENS = np.random.default_rng(1).permutation(np.arange(3, 259)).tolist()
BUDGET, FIRST, WINDOW, STRIDE = 24, 2, 3, 4
MEAN, SIZES = BUDGET - STRIDE, f"budget={BUDGET},first={FIRST},window={WINDOW},stride={STRIDE}"
SEPARATORS = TOKENS[5::9]


def pooled(oracle):
    return {head: np.convolve(oracle.received(head, 32), np.ones(5) / 5, "same") for head in oracle.heads}


def evict(oracle, scores, shares=None):
    return oracle.evict(scores, shares or dict.fromkeys(oracle.heads, 1), MEAN, FIRST, WINDOW)


def pyramid(oracle):
    evict(oracle, pooled(oracle), {head: [1.75, 0.25][head[0]] for head in oracle.heads})


def ada(oracle):
    scores, shares = pooled(oracle), {}
    for layer in (0, 1):
        ranked = [
            (math.inf if at < FIRST or at >= oracle.position - WINDOW else score, head)
            for head in ((layer, 0), (layer, 1))
            for at, score in zip(oracle.kept[head], scores[head], strict=True)
        ]
        winners = [head for _, head in sorted(ranked)[-2 * MEAN :]]
        shares |= {head: 0.2 * MEAN + 0.8 * winners.count(head) for head in ((layer, 0), (layer, 1))}
    evict(oracle, scores, shares)


def expected_attention(oracle):
    scores, coming = {}, range(oracle.position - oracle.origin, oracle.position - oracle.origin + 9)
    for head in oracle.heads:
        queries, keys, weights = torch.stack(oracle.queries[head][-64:]), oracle.rotated_keys(head), []
        for own in queries.unbind(1):
            turned = torch.stack([oracle.rotated(own, [at] * len(own)) for at in coming]).mean(0)
            variances = ((keys @ turned.T.cov(correction=0)) * keys).sum(1)
            weights.append((keys @ turned.mean(0) + variances / 2).softmax(0))
        lengths = torch.stack([oracle.values[head][at].norm() for at in oracle.kept[head]])
        scores[head] = (torch.stack(weights).mean(0) * lengths).tolist()
    evict(oracle, scores)


def separators(oracle):
    evict(oracle, {head: [oracle.tokens[at] in SEPARATORS for at in kept] for head, kept in oracle.kept.items()})


def weighted(oracle):
    means = {
        head: oracle.received(head, oracle.position) / (oracle.position - np.array(kept))
        for head, kept in oracle.kept.items()
    }
    for head, before in evict(oracle, means).items():
        group = []
        for at, weight in zip(before, means[head].tolist(), strict=True):
            group.append((weight, oracle.values[head][at]))
            if at in oracle.kept[head]:
                total = sum(each for each, _ in group)
                oracle.values[head][at] = sum(each * value for each, value in group) / total
                oracle.biases[head][at] += 0.5 * math.log(total / weight)
                group = []


CASES = {
    "pyramid-kv:beta=4": pyramid,
    "ada-kv:safeguard=0.2": ada,
    "expected-attention:ahead=9": expected_attention,
    f"sep-llm:separators={'-'.join(map(str, SEPARATORS))}": separators,
    "weighted-kv:bias=0.5": weighted,
}
each_example = pytest.mark.parametrize("spec", CASES, ids=lambda spec: spec.partition(":")[0])


@pytest.mark.slow
@each_example
def test_each_example_keeps_and_predicts_what_brute_force_does(spec):
    policy, sessions = EXAMPLES.parse(f"{spec},{SIZES}"), {backend: Session() for backend in BACKENDS}
    oracle = BruteForce(checkpoint(), policy.true_distances)
    for start in range(0, 120, STRIDE):
        if start >= BUDGET:
            CASES[spec](oracle)
        tokens = TOKENS[start : start + STRIDE]
        expected = torch.stack([oracle.read(token) for token in tokens])
        for backend, session in sessions.items():
            assert (logprobs(tiny(backend=backend), tokens, policy, session) - expected[:-1]).abs().max() < 1e-4
            assert held(session) == list(oracle.kept.values())
    assert (len(set(map(len, oracle.kept.values()))) > 1) == (CASES[spec] in (pyramid, ada))


@pytest.mark.slow
@each_example
def test_each_example_conforms(spec):
    check_policy(EXAMPLES.parse(f"{spec},budget=32"))


@each_example
@pytest.mark.parametrize(("family", "kv"), [("llama", "int8"), ("llama", "int4"), ("gpt2", "auto")])
def test_each_example_follows_uneven_heads_and_survives_a_copy_and_a_replay(spec, family, kv):
    model, policy = tiny(family, kv=kv), EXAMPLES.parse(f"{spec},budget=16,first=2,window=3,stride=4")
    session = run(model, TOKENS[:60], FADE).session
    run(model, TOKENS[60:113], policy, session)
    copy, replayed = session.copy(), Session(session.state)
    assert copy.nbytes <= session.nbytes
    outputs = [output(run(model, [9], policy, each, max_tokens=30)) for each in (session, copy, replayed)]
    assert outputs[0] == outputs[1] == outputs[2]


def plug_in(**hooks):
    members = {"__annotations__": {"name": Literal["trial"]}, "name": "trial", "__module__": __name__}
    members["score"] = lambda self, entries: entries.positions
    return type("Trial", (ScoredPolicy,), members | hooks)(budget=20, first=2, window=2, stride=4)


def test_a_policy_sees_each_entry_s_token_and_role_recalled_ones_too():
    seen = []
    policy = plug_in(score=lambda self, each: seen.append((each.token_ids, each.roles)) or each.positions)
    roles, recall = [RoleStart(3, "user"), RoleStart(12, "assistant")], Recall(8, ((0, 2),), array("I", [200, 201]))
    run(tiny(), TOKENS[:19], policy, roles=roles, recall=recall)
    ((token_ids, roles),) = seen
    assert token_ids.shape == (2, 2, 20) and (token_ids == torch.tensor([*TOKENS[:8], 200, 201, *TOKENS[8:18]])).all()
    names = ["none"] * 3 + ["user"] * 5 + ["recalled"] * 2 + ["user"] * 4 + ["assistant"] * 6
    assert (roles == torch.tensor(list(map(Entries.ROLES.index, names)))).all()


def test_short_heads_are_padded_at_the_start_with_their_oldest_entry():
    session, seen = run(tiny(), TOKENS[:101], FADE).session, []
    before = held(session)
    run(
        tiny(),
        [5],
        plug_in(score=lambda self, each: seen.append((each.positions, each.held)) or each.positions),
        session,
    )
    positions, real = (each.flatten(0, 1).tolist() for each in seen[0])
    width = max(map(len, before))
    assert positions == [own[:1] * (width - len(own)) + own for own in before]
    assert real == [[False] * (width - len(own)) + [True] * len(own) for own in before]


def test_a_hook_that_is_not_used_takes_no_memory_and_gives_the_kernels_no_work():
    model, policy = tiny(), plug_in()
    cache = run(model, TOKENS[:33], policy).session.loaded.cache
    chunk = cache.stage([5])
    assert chunk.positions is chunk.biases is chunk.tallies is None and not chunk.wants_queries
    assert not cache.contents().carried
    assert allocated_bytes(model.backend, policy, 20) == 20 * (model.backend.entry_bytes + 4 * 8)


@pytest.mark.parametrize(
    ("hooks", "message"),
    [
        ({"head_shares": lambda self, entries, scores: torch.ones(4)}, r"\[2, 2\] from head_shares"),
        ({"head_shares": lambda self, entries, scores: -torch.ones(2, 2)}, "negative"),
        ({"head_shares": lambda self, entries, scores: scores.sum(-1)}, "infinite"),
        ({"merge_evicted": lambda self, entries, kept: entries.values}, r"\(values, biases\)"),
        ({"merge_evicted": lambda self, entries, kept: (entries.biases, None)}, "as the values"),
        ({"merge_evicted": lambda self, entries, kept: (None, entries.biases.log())}, "biases that are infinite"),
        ({"merge_evicted": lambda self, entries, kept: 1 / 0}, "ZeroDivisionError"),
        ({"score": lambda self, entries: entries.queries}, "queries_kept"),
    ],
)
def test_a_hook_s_fault_is_named_and_leaves_the_session_as_it_was(hooks, message):
    policy = plug_in(**hooks)
    session = run(tiny(), TOKENS[:20], policy).session
    before = held(session), session.log.copy()
    with pytest.raises(PolicyError, match=message):
        run(tiny(), [5], policy, session)
    assert (held(session), session.log) == before
