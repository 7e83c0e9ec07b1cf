import numpy as np
import pytest
import torch
import transformers

from kvkeep.engine.draw import likeliest
from kvkeep.engine.nucleus import at_least, reach, total_of, weights_of
from kvkeep.engine.sampling import Sampler, Sampling, log_normaliser
from kvkeep.errors import InputError
from tiny import checkpoint, random_tokens, run, tiny

LOGITS = np.random.default_rng(0).normal(0, 3, 700).astype(np.float32)
DRAWS = 6000


@pytest.mark.parametrize(
    "settings",
    [
        *[{}, {"temperature": 0.5}, {"top_k": 5}, {"top_p": 0.7}, {"min_p": 0.2}, {"typical_p": 0.4}],
        {"top_k": 9, "top_p": 0.8, "min_p": 0.05},
        {"temperature": 1.5, "top_p": 0.8, "typical_p": 0.6},
        {"top_k": 20, "typical_p": 0.3},
    ],
    ids=str,
)
def test_draws_follow_the_distribution_that_transformers_gives(settings):
    sampling = Sampling(**{"temperature": 1.0} | settings)
    scores = torch.tensor(LOGITS)[None] / sampling.temperature
    scores = transformers.MinPLogitsWarper(sampling.min_p)(None, scores)
    scores = transformers.TopKLogitsWarper(sampling.top_k or len(LOGITS))(None, scores)
    scores = transformers.TopPLogitsWarper(sampling.top_p)(None, scores)
    if sampling.typical_p < 1:
        scores = transformers.TypicalLogitsWarper(sampling.typical_p)(None, scores)
    assert_draws_follow(sampling, LOGITS, scores[0].softmax(-1).numpy())


def assert_draws_follow(sampling, logits, expected):
    sampler = Sampler(sampling)
    found = np.bincount([sampler.sample(logits, at) for at in range(DRAWS)], minlength=len(logits)) / DRAWS
    assert not found[expected == 0].any() and found[expected > 0.003].all()
    assert np.abs(found.cumsum() - expected.cumsum()).max() < 0.025


@pytest.mark.parametrize("top_k", [0, 100])
def test_top_n_sigma_keeps_the_logits_near_the_largest_and_leaves_masked_ones_out_of_the_spread(top_k):
    logits = np.where(np.arange(len(LOGITS)) % 7, LOGITS, -np.inf).astype(np.float32)
    scores = torch.tensor(logits)
    floor = scores.max() - 1.2 * scores[scores.isfinite()].std(correction=0)
    expected = (scores.masked_fill(scores < floor, -np.inf) / 3).softmax(-1).numpy()
    assert 3 < np.count_nonzero(expected) < 100
    assert_draws_follow(Sampling(temperature=3, top_n_sigma=1.2, top_k=top_k), logits, expected)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"xtc_threshold": 0.15}, [0, 0, 0.2 / 0.3, 0.1 / 0.3, 0]),
        ({"xtc_threshold": 0.15, "xtc_probability": 0.3}, [0.21, 0.28, 0.34, 0.17, 0]),
        ({"xtc_threshold": 0.35}, [0.3, 0.4, 0.2, 0.1, 0]),
        ({"xtc_threshold": 0.3, "top_p": 0.8}, [0.6, 0, 0.4, 0, 0]),
        ({"xtc_threshold": 0.0}, [0, 0, 0, 1, 0]),
    ],
    ids=str,
)
def test_xtc_removes_all_likely_tokens_but_the_least(settings, expected):
    logits = np.array([*np.log([0.3, 0.4, 0.2, 0.1]), -np.inf], np.float32)
    assert_draws_follow(Sampling(**{"temperature": 1, "xtc_probability": 1} | settings), logits, np.array(expected))


@pytest.mark.parametrize("count", [1, 15, 16, 64, 65, 700])
def test_the_vector_kernels_take_a_vocabulary_of_any_size(count):
    logits = np.where(np.arange(count) % 5 == 1, -np.inf, LOGITS[:count]).astype(np.float32)
    weights = weights_of(logits, logits.max(), 0.5)
    assert weights == pytest.approx(np.exp((logits - logits.max()) / 2.0), rel=2e-6, abs=1e-25) and weights.max() == 1
    assert total_of(weights) == pytest.approx(weights.sum(dtype=float), rel=1e-6)
    for floor in (0, weights[-1], 0.1, 1):
        assert at_least(weights, floor).tolist() == np.flatnonzero(weights >= np.float32(floor)).tolist()


@pytest.mark.parametrize("spread", [0, 1e-4, 1, 8])
def test_selecting_by_digits_finds_what_sorting_finds(spread):
    logits = np.random.default_rng(1).normal(0, spread, 3000)
    weights = np.exp(np.tile(logits - logits.max(), 2)).astype(np.float32)  # each has a tie
    order = np.argsort(-weights, kind="stable")
    sums, tokens = weights[order].cumsum(dtype=np.float64), np.arange(len(weights), dtype=np.uint32)
    for target in (0, *np.random.default_rng(2).uniform(0, sums[-1], 200), 2 * sums[-1]):
        rank = min(sums.searchsorted(target), len(order) - 1)
        assert reach(weights, weights, tokens, target) == (order[rank], pytest.approx(sums[rank], rel=1e-12))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [259, 244, 636, 270, 259, 168, 219, 211, 74, 255, 693, 563]),
        ({"top_p": 0.9}, [79, 403, 568, 361, 443, 270, 247, 247, 219, 351, 43, 87]),
        ({"top_k": 40, "top_p": 0.95, "min_p": 0.02}, [259, 247, 62, 259, 259, 219, 270, 270, 219, 662, 233, 533]),
    ],
)
def test_a_seed_gives_the_tokens_that_it_gave_in_earlier_releases(settings, expected):
    sampler = Sampler(Sampling(temperature=1.4, seed=7, **settings))
    assert [sampler.sample(LOGITS, at) for at in range(12)] == expected


@pytest.mark.parametrize(
    "settings", [{"temperature": 1e-40}, {"temperature": 2e-5}, {"top_p": 1e-9}, {"min_p": 1}, {"top_k": 1}]
)
def test_extreme_settings_are_greedy(settings):
    sampler = Sampler(Sampling(**{"temperature": 1.0} | settings))
    assert {sampler.sample(LOGITS, at) for at in range(200)} == {LOGITS.argmax()}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"presence_penalty": 1.5}, [0, 1, 0, 0, 0]),
        ({"frequency_penalty": 0.7}, [0, 0, 1, 0, 1]),
        ({"repetition_penalty": 4.0}, [0, 1, 2, 0, 0]),
        ({"logit_bias": {3: 9.0}}, [3, 3, 3, 3, 3]),
    ],
)
def test_penalties_count_the_turns_tokens(settings, expected):
    sampler, logits = Sampler(Sampling(**settings)), np.array([4, 3, 1.2, -1], np.float32)
    assert [sampler.sample(logits, at) for at in range(5)] == expected
    assert logits[0] == 4


def test_logprobs_and_rivals():
    assert log_normaliser(LOGITS * 20) == pytest.approx(torch.tensor(LOGITS * 20).logsumexp(0).item(), rel=1e-6)
    assert likeliest(np.array([1, 5, 5, 7, 5], np.float32), 3) == [3, 1, 2]
    for count in (1, 40, 256, 300):
        assert likeliest(LOGITS.round(), count) == np.argsort(-LOGITS.round(), kind="stable")[:count].tolist()


def test_the_repetition_penalty_counts_the_prompt_as_transformers_does():
    prompt, oracle = random_tokens(60), transformers.AutoModelForCausalLM.from_pretrained(checkpoint())
    options = {"do_sample": False, "max_new_tokens": 30, "repetition_penalty": 1.3, "eos_token_id": None}
    expected = oracle.generate(torch.tensor([prompt]), **options)[0, len(prompt) :].tolist()
    turn = run(tiny(), prompt, "full", max_tokens=30, sampling=Sampling(repetition_penalty=1.3))
    assert [token.id for token in turn.tokens] == expected


def greedy_with(processor, rows, stream):
    """The tokens that one of transformers' logits processors leads to, where the model gives these rows."""
    tokens = list(stream)
    for row in rows:
        tokens.append(int(processor(torch.tensor([tokens]), torch.tensor(row)[None]).argmax()))
    return tokens[len(stream) :]


@pytest.mark.parametrize("window", [1, 3, 9])
def test_repeat_last_n_slides_over_the_prompt_and_the_reply(window):
    rows, stream = np.random.default_rng(0).normal(0, 1, (80, 12)).astype(np.float32), [3, 1, 4, 1, 5, 9, 2]
    penalty = transformers.RepetitionPenaltyLogitsProcessor(3.0)
    expected = greedy_with(lambda tokens, scores: penalty(tokens[:, -window:], scores), rows, stream)
    sampler = Sampler(Sampling(repetition_penalty=3.0, repeat_last_n=window), stream)
    assert [sampler.sample(row, 0) for row in rows] == expected != rows.argmax(1).tolist()
    off = Sampler(Sampling(repetition_penalty=3.0, repeat_last_n=0), stream)
    assert [off.sample(row, 0) for row in rows] == rows.argmax(1).tolist()


def test_bad_words_and_allowed_tokens_ban_what_transformers_bans():
    tokenizer, words = tiny().tokenizer, ["ab", " cca", "d"]
    rows, allowed = np.random.default_rng(0).normal(0, 1, (300, tokenizer.size)), tokenizer.encode("abcd ")
    rows, stream = rows.astype(np.float32), tokenizer.encode("well, a")
    processors = transformers.LogitsProcessorList(
        [
            transformers.SuppressTokensLogitsProcessor(sorted(set(range(tokenizer.size)) - set(allowed))),
            transformers.NoBadWordsLogitsProcessor([tokenizer.encode(word.strip()) for word in words]),
        ]
    )
    sampler = Sampler(Sampling(bad_words=words, allowed_token_ids=allowed), stream, None, tokenizer)
    found = [sampler.sample(row, 0) for row in rows]
    assert found == greedy_with(processors, rows, stream) and set(tokenizer.decode(found)) == set("abc ")


def test_bans_that_leave_no_token_are_an_error_but_min_tokens_gives_way():
    logits = np.array([-np.inf, 1, -np.inf], np.float32)  # as a grammar leaves them
    with pytest.raises(InputError, match="allowed_token_ids leaves no token"):
        Sampler(Sampling(allowed_token_ids=[0, 2])).sample(logits, 0)
    assert Sampler(Sampling(temperature=1)).sample(logits, 0, avoided=[1]) == 1


def test_min_tokens_and_stop_tokens_end_a_reply_where_transformers_does():
    prompt, oracle = random_tokens(20), transformers.AutoModelForCausalLM.from_pretrained(checkpoint())
    stop, lengths = run(tiny(), prompt, "full", max_tokens=4).tokens[-1].id, set()
    for least in (0, 3, 4, 20):
        options = {"do_sample": False, "max_new_tokens": 60, "eos_token_id": [stop, *tiny().end_tokens]}
        expected = oracle.generate(torch.tensor([prompt]), min_new_tokens=least, **options)[0, len(prompt) :].tolist()
        turn = run(tiny(), prompt, "full", max_tokens=60, min_tokens=least, stop_token_ids=[stop], ignore_eos=False)
        assert [token.id for token in turn.tokens] == expected
        lengths.add(len(expected))
    assert len(lengths) > 1
