import numpy as np
import pytest
import torch
import transformers

from kvkeep.engine.sampling import Sampler, Sampling, likeliest, log_normaliser
from tiny import checkpoint, random_tokens, run, tiny

LOGITS = np.random.default_rng(0).normal(0, 3, 700).astype(np.float32)
DRAWS = 6000


@pytest.mark.parametrize(
    "settings",
    [{}, {"temperature": 0.5}, {"top_k": 5}, {"top_p": 0.7}, {"min_p": 0.2}, {"top_k": 9, "top_p": 0.8, "min_p": 0.05}],
    ids=str,
)
def test_draws_follow_the_distribution_that_transformers_gives(settings):
    sampling = Sampling(**{"temperature": 1.0} | settings)
    scores = torch.tensor(LOGITS)[None] / sampling.temperature
    scores = transformers.MinPLogitsWarper(sampling.min_p)(None, scores)
    scores = transformers.TopKLogitsWarper(sampling.top_k or len(LOGITS))(None, scores)
    expected = transformers.TopPLogitsWarper(sampling.top_p)(None, scores)[0].softmax(-1).numpy()
    sampler = Sampler(sampling)
    found = np.bincount([sampler.sample(LOGITS, at) for at in range(DRAWS)], minlength=len(LOGITS)) / DRAWS
    assert not found[expected == 0].any()
    assert np.abs(found.cumsum() - expected.cumsum()).max() < 0.025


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


def test_the_repetition_penalty_counts_the_prompt_as_transformers_does():
    prompt, oracle = random_tokens(60), transformers.AutoModelForCausalLM.from_pretrained(checkpoint())
    options = {"do_sample": False, "max_new_tokens": 30, "repetition_penalty": 1.3, "eos_token_id": None}
    expected = oracle.generate(torch.tensor([prompt]), **options)[0, len(prompt) :].tolist()
    turn = run(tiny(), prompt, "full", max_tokens=30, sampling=Sampling(repetition_penalty=1.3))
    assert [token.id for token in turn.tokens] == expected
