"""DRY against a brute-force version of the rule that llama.cpp documents."""

import numpy as np
import pytest

from kvkeep.engine import sampling
from kvkeep.engine.engine import Engine
from kvkeep.engine.sampling import Sampler, Sampling
from tiny import new_turn, output, random_tokens, run, tiny


def brute_force(tokenizer, stream, settings, limit):
    """Each token's penalty. The tokenizer has one token for each byte."""
    last_n = settings.dry_penalty_last_n
    window = stream[-(limit if last_n < 0 else last_n) :] if last_n else []
    breakers = list(map(tokenizer.encode, settings.dry_sequence_breakers))
    ends = [end for end in range(len(stream) + 1) for each in breakers if stream[:end][-len(each) :] == each]
    unbroken, penalties = len(stream) - max(ends, default=0), np.zeros(tokenizer.size)
    for at, token in enumerate(window):
        for length in range(settings.dry_allowed_length, min(at, unbroken) + 1):
            if at and window[at - length : at] == window[len(window) - length :] and [token] not in breakers:
                penalty = settings.dry_multiplier * settings.dry_base ** (length - settings.dry_allowed_length)
                penalties[token] = max(penalties[token], penalty)
    return penalties


@pytest.fixture
def drawn_from(monkeypatch):
    rows, draw = [], sampling.draw
    monkeypatch.setattr(sampling, "draw", lambda logits, *rest: rows.append(logits) or draw(logits, *rest))
    return rows


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"dry_sequence_breakers": [], "dry_base": 1.1},
        {"dry_sequence_breakers": ["b:a", "é"]},
        {"dry_allowed_length": 0, "dry_base": 1.0},
        {"dry_allowed_length": 4},
        {"dry_penalty_last_n": 9},
        {"dry_penalty_last_n": 500},
    ],
    ids=str,
)
def test_the_penalties_are_those_of_a_brute_force_search(changes, drawn_from):
    tokenizer, chance = tiny().tokenizer, np.random.default_rng(0)
    settings = Sampling(dry_multiplier=0.8, **changes)
    text = tokenizer.encode("".join(chance.choice(["a", "b", "abab", "aab", "aaaa", ":", "é"], 70)))
    sampler, penalised = Sampler(settings, text[:30], 50, tokenizer), 0
    for at in range(30, len(text)):
        logits = np.zeros(tokenizer.size, np.float32)
        logits[text[at]] = 1e6
        assert sampler.sample(logits, at) == text[at]
        expected = brute_force(tokenizer, text[:at], settings, 50)
        assert np.allclose(drawn_from[-1], logits - expected, rtol=1e-6)
        Sampler(settings, text[:at], 50, tokenizer).sample(logits, at)  # a new turn, which finds the same in its prompt
        assert np.array_equal(drawn_from[-1], drawn_from[-2])
        penalised += expected.any()
    assert penalised > 10


def test_a_very_long_repeat_leaves_the_only_possible_token_possible():
    tokenizer = tiny().tokenizer
    logits, [token] = np.full(tokenizer.size, -np.inf, np.float32), tokenizer.encode("a")
    logits[token] = 0
    sampler = Sampler(Sampling(temperature=0.01, dry_multiplier=5), [token] * 300_000, None, tokenizer)
    assert sampler.sample(logits, 0) == token


def test_dry_ends_a_loop():
    def distinct_runs(**settings):
        turn = run(tiny(), random_tokens(9), "sink:window=200", max_tokens=200, sampling=Sampling(**settings))
        tokens = [token.id for token in turn.tokens]
        return len({tuple(tokens[at : at + 6]) for at in range(195)})

    bias = dict.fromkeys(tiny().tokenizer.encode("abcd"), 30.0)
    assert distinct_runs(logit_bias=bias, dry_multiplier=3) > 3 * distinct_runs(logit_bias=bias)


@pytest.mark.parametrize("temperature", [0, 0.7])
def test_output_is_the_same_with_speculation_and_in_a_batch(temperature):
    model = tiny()
    letters = model.tokenizer.encode("abc")
    penalties = {"dry_multiplier": 0.05, "dry_base": 1.2, "repetition_penalty": 1.01, "repeat_last_n": 5}
    filters = {"typical_p": 0.95, "top_n_sigma": 3, "xtc_probability": 0.1, "top_p": 0.9}
    settings = Sampling(temperature, seed=3, allowed_token_ids=letters, bad_words=["cab"], **penalties, **filters)
    options = {"max_tokens": 150, "min_tokens": 40, "sampling": settings}
    alone = run(model, letters * 9, "sink:window=40", **options)
    together = [new_turn(model, None, prompt, "sink:window=40", **options) for prompt in (letters * 9, letters[::-1])]
    Engine(model, speculate=True).run(together)
    assert output(together[0]) == output(alone)
    assert 0 < together[0].drafts_kept < together[0].drafted
