import pytest
import torch

from kvkeep.errors import InputError
from oracles import BruteForce, masked_logprobs, visible
from tiny import BACKENDS, Session, checkpoint, logprobs, output, random_tokens, run, tiny

TOKENS = random_tokens(230)
both_backends = pytest.mark.parametrize("backend", BACKENDS)


@pytest.mark.slow
@both_backends
@pytest.mark.parametrize(
    ("policy", "window", "pinned"),
    [
        ("sink:first=3,window=9", 9, range(3)),
        ("sink:first=70,window=1", 1, range(70)),
        ("block:start=30,size=5,window=8", 8, range(30, 35)),
        ("block:start=180,size=20,window=70", 70, range(180, 200)),
    ],
)
def test_sink_and_block_agree_with_brute_force(policy, window, pinned, backend):
    oracle, session = BruteForce(checkpoint()), Session()
    expected = torch.stack([oracle.read_positional(token, window, pinned) for token in TOKENS])
    assert (logprobs(tiny(backend=backend), TOKENS, policy, session) - expected[:-1]).abs().max() < 1e-4
    assert [at for span in session.figures.kept for at in range(*span)] == oracle.kept[0, 0]


@both_backends
def test_window_4_is_exact_while_generating(backend):
    turn = run(tiny(backend=backend), TOKENS[:10], "window:window=4", max_tokens=30)
    stream = turn.session.log.tokens.tolist()
    expected = masked_logprobs(checkpoint(), stream, visible(40, 4))[9:].max(-1)
    assert stream[10:] == expected.indices.tolist()
    assert [token.logprob for token in turn.tokens] == pytest.approx(expected.values.tolist(), abs=1e-4)


@both_backends
def test_one_layer_under_sink_equals_a_fresh_pass_over_the_kept_tokens(backend):
    turn = run(tiny(backend=backend, num_hidden_layers=1), TOKENS[:20], "sink:first=4,window=12", max_tokens=100)
    stream = turn.session.log.tokens.tolist()
    for position, token in enumerate(turn.tokens, 20):
        fresh = masked_logprobs(checkpoint(num_hidden_layers=1), stream[:4] + stream[position - 12 : position + 1])
        assert token.logprob == pytest.approx(fresh[-1].max().item(), abs=1e-4)


@pytest.mark.parametrize("policy", ["sink:first=4,window=12", "h2o:budget=16,stride=1"])
@pytest.mark.parametrize("length", [15, 16, 17, 800])
def test_prompts_around_the_budget(policy, length):
    session = Session()
    for total in (length, 2 * length):
        run(tiny(), random_tokens(length), policy, session)
        assert (session.figures.position, session.figures.entries) == (total, min(total, 16))
        assert session.figures.evicted == max(0, total - 16)
        assert session.loaded.cache.most_entries <= 16


@both_backends
def test_a_switch_keeps_what_is_still_held_and_closes_the_gaps(backend):
    model, oracle, session = tiny(backend=backend), BruteForce(checkpoint()), Session()
    phases = [
        ("block:start=6,size=3,window=5", 5, range(6, 9)),
        ("sink:first=8,window=40", 40, range(8)),
        ("full", 999, ()),
        ("block:start=7,size=40,window=3", 3, range(7, 47)),
        ("window:window=90", 90, ()),
    ]
    for index, (policy, window, pinned) in enumerate(phases):
        tokens = TOKENS[30 * index :][:30]
        expected = torch.stack([oracle.read_positional(token, window, pinned) for token in tokens])
        assert (logprobs(model, tokens, policy, session) - expected[:-1]).abs().max() < 1e-4
        assert session.figures.entries == len(oracle.kept[0, 0])


def first_rows(session, count):
    contents = session.loaded.cache.contents()
    return contents.slab.read(contents.slots.reshape(len(contents.counts), -1)[:, :count])


def test_switching_never_rounds_a_stored_key_again():
    model, session = tiny(kv="int8"), Session()
    run(model, TOKENS[:30], "sink:first=4,window=12", session)
    pinned = first_rows(session, 4)
    for index in range(50):
        run(model, TOKENS[index:][:3], "keydiff:budget=16" if index % 2 else "sink:first=4,window=9", session)
    assert torch.equal(first_rows(session, 4), pinned)


def test_rebuild_wins_back_what_was_evicted():
    model, session = tiny(), Session()
    run(model, TOKENS[:60], "window:window=4", session, max_tokens=5)
    stream = session.log.tokens.tolist()
    rebuilt = run(model, [7], "full", session, rebuild=True, max_tokens=8)
    assert output(rebuilt) == output(run(model, [*stream, 7], "full", max_tokens=8))
    assert (session.figures.evicted, session.figures.kept) == (0, [(0, 73)])


def test_full_ends_at_the_context_counted_in_entries():
    model, session = tiny(), Session()
    run(model, random_tokens(600), "window:window=500", session)
    with pytest.raises(InputError, match="would hold 512 tokens"):
        run(model, TOKENS[:12], "full", session, max_tokens=1)
    turn = run(model, TOKENS[:10], "full", session, max_tokens=32_000)
    assert (turn.outcome, session.figures.position) == ("length", 612)


@both_backends
def test_learned_positions_restart_with_the_pinned_and_newest_tokens(backend):
    model, session = tiny("gpt2", backend), Session()
    assert run(model, TOKENS[:128], "sink:first=4,window=100", session).restarts == 0
    found = logprobs(model, TOKENS[128:160], "sink:first=4,window=100", session)
    expected = masked_logprobs(checkpoint("gpt2"), TOKENS[:4] + TOKENS[68:160])[64:]
    assert (found - expected).abs().max() < 1e-4
    assert session.figures.kept == [(0, 4), (68, 160)]
    assert run(model, TOKENS[:100], "sink:first=4,window=100", session).restarts == 2


def test_pins_of_half_a_learned_table_cannot_pass_its_end():
    session = run(tiny("gpt2"), TOKENS[:128], "sink:first=64,window=8").session
    with pytest.raises(InputError, match="pin fewer than 64"):
        run(tiny("gpt2"), [5], "sink:first=64,window=8", session)
