"""Pins and skims in the engine, against brute force."""

import pytest
import torch

from kvkeep.errors import InputError
from oracles import BruteForce
from tiny import BACKENDS, SCORED, Session, checkpoint, held, logprobs, output, random_tokens, run, tiny

TOKENS = random_tokens(90)
PINS = ((1, 5), (12, 15), (15, 16), (30, 33))


def indices(spans):
    return {at for start, end in spans for at in range(start, end)}


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("chunk", [1, 7, 45])
@pytest.mark.parametrize(("policy", "own"), [("sink:first=3,window=14", range(3)), ("window:window=14", ())])
def test_pins_take_their_room_from_a_window_until_they_are_let_go(policy, own, chunk, backend):
    model, oracle, session = tiny(backend=backend), BruteForce(checkpoint()), Session()
    for half, pins in ((TOKENS[:45], PINS), (TOKENS[45:], PINS[1:2])):
        for start in range(0, 45, chunk):
            for token in half[start : start + chunk]:
                asked_for = {at for at in indices(pins) - set(own) if at <= oracle.position}
                others = [at for at in range(oracle.position + 1) if at not in asked_for][len(asked_for) - 14 :]
                oracle.keep_only({*own, *asked_for, *others}.__contains__)
                expected = oracle.read(token)
            run(model, half[start : start + chunk], policy, session, pins=pins)
            found = torch.tensor(model.decoder.logits(session.loaded.hidden[None])[0]).log_softmax(-1)
            assert held(session)[0] == oracle.kept[0, 0] and session.figures.entries <= len(own) + 14
            assert (found - expected).abs().max() < 1e-4


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("policy", [*SCORED, "block:start=20,size=4,window=12", "sink:first=2,window=12"])
def test_every_head_keeps_a_pin_within_the_budget_under_every_policy(policy, family):
    session = run(tiny(family), random_tokens(300), policy, pins=PINS[1:]).session
    assert all(indices(PINS[1:]) <= set(head) for head in held(session))
    assert session.figures.entries <= session.figures.policy.limit
    run(tiny(family), random_tokens(300), policy, session, pins=())
    assert "sink" not in policy or not indices(PINS[1:]) & set(held(session)[0])


@pytest.mark.parametrize(("policy", "room"), [("sink:first=3,window=9", 8), (SCORED[0], 10)])
def test_pins_that_do_not_fit_are_refused_with_the_sizes(policy, room):
    session = run(tiny(), TOKENS, policy, pins=((40, 40 + room),)).session
    with pytest.raises(InputError, match=f"the pins have {room + 1} tokens.* room for {room}"):
        run(tiny(), TOKENS, policy, pins=((40, 41 + room),))
    with pytest.raises(InputError, match=f"the pins have {room} tokens.* room for 3"):
        run(tiny(), [5], "window:window=4", session)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize("policy", ["sink:first=2,window=12", *SCORED])
def test_a_skim_gives_the_bits_of_a_stream_without_the_skimmed_text(policy, family):
    tokens = random_tokens(400)
    skimming = run(tiny(family), tokens, policy, skims=[(2, 100), (104, 250)], pins=((100, 104),), max_tokens=5)
    plain = run(tiny(family), tokens[:2] + tokens[100:104] + tokens[250:], policy, pins=((2, 6),), max_tokens=5)
    assert output(skimming) == output(plain)
    assert indices([(0, 2), (100, 104)]) <= indices(skimming.session.figures.kept)
    skimming.session.unload()
    assert torch.equal(*(logprobs(tiny(family), TOKENS, policy, turn.session) for turn in (skimming, plain)))


def test_a_window_that_jumps_past_a_long_pin_within_a_chunk_gives_the_bits_of_single_steps():
    """The kernels list such a pin twice, as part of the first token's window and of the last token's pins."""
    model, tokens, options = tiny(max_position_embeddings=4096), random_tokens(1100), {"pins": ((0, 900),)}
    whole = run(model, tokens, "window:window=1000", max_tokens=2, **options)
    session = run(model, tokens[:990], "window:window=1000", **options).session
    for token in tokens[990:-1]:
        run(model, [token], "window:window=1000", session)
    assert output(run(model, tokens[-1:], "window:window=1000", session, max_tokens=2)) == output(whole)
