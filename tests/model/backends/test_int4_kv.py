import pytest
import torch

from kvkeep.backends.codebook import Codebook
from kvkeep.backends.codec import KEY, VALUE
from kvkeep.backends.precision import Precision
from kvkeep.cache.sizing import allowance_within
from kvkeep.models.load import load_model
from tiny import (
    POSITIONAL,
    SCORED,
    Session,
    checkpoint,
    held,
    logprobs,
    random_tokens,
    run,
    tiny,
    with_shares,
)

TOKENS = random_tokens(60)
HEADS = torch.arange(2)[:, None]


def normal(*size, seed=0):
    return torch.randn(size, generator=torch.Generator().manual_seed(seed))


def with_reference(family="llama", **changes):
    """A model on the kernels, and one on the reference backend with the same codebooks, for its own may differ."""
    tuned = tiny(family, kv="int4", **changes)
    reference = with_shares(load_model(checkpoint(family, **changes), backend="reference", device="cpu"))
    reference.backend.use_codebooks(tuned.backend.codecs)
    return tuned, reference


def round_trip(codebook, values, part):
    return codebook.decode(codebook.encode(values, part, HEADS), part, HEADS)


@pytest.mark.parametrize("head_dim", [64, 80, 96, 128, 256, 512])
def test_an_entry_takes_a_third_of_its_16_bit_size_at_most(head_dim):
    coded, plain = (Precision(torch.float16, kv).slot_bytes(head_dim) for kv in (torch.uint8, torch.float16))
    assert 3 * coded <= plain


@pytest.mark.parametrize("head_dim", [10, 64, 80, 512])
def test_a_large_offset_costs_no_precision(head_dim):
    offsets = 300 * normal(2, 1, 2, head_dim, seed=1)
    codebook = Codebook.fit(offsets + normal(2, 300, 2, head_dim), torch.ones(2, head_dim))
    for part in (KEY, VALUE):
        values = offsets[:, :, part] + normal(2, 200, head_dim, seed=2)
        # Rounding to 32 levels within 3.5 deviations would leave 0.004.
        assert (round_trip(codebook, values, part) - values).square().mean() < 0.005


def test_the_channels_that_queries_weigh_most_are_kept_best():
    power, keys = torch.ones(2, 64), normal(2, 200, 64, seed=1)
    power[0, :4] = power[1, -4:] = 100
    errors = (round_trip(Codebook.fit(normal(2, 300, 2, 64), power), keys, KEY) - keys).square().mean(1)
    assert errors[power > 1].max() < errors[power == 1].min() / 8


@pytest.mark.parametrize("size", [0, 1e-20, 1e-3, 1e6])
@pytest.mark.parametrize("part", [KEY, VALUE])
def test_rows_unlike_the_sample_keep_their_relative_precision(part, size):
    values = size * normal(2, 50, 64, seed=1)
    errors = round_trip(Codebook.fit(normal(2, 300, 2, 64), torch.ones(2, 64)), values, part) - values
    assert (errors.norm(dim=-1) <= 0.1 * values.norm(dim=-1) + 1e-7).all()


@pytest.mark.parametrize("head_dim", [12, 80, 256])
def test_the_kernels_store_and_read_rows_as_torch_does(head_dim):
    """With one layer, K/V does not depend on attention, so the rows before rounding are known."""
    changes = {"head_dim": head_dim, "num_hidden_layers": 1}
    exact, (tuned, reference) = tiny(**changes), with_reference(**changes)
    floats, rows = (run(model, TOKENS, "full").session.loaded.cache.contents().rows() for model in (exact, tuned))
    for part in (KEY, VALUE):
        expected = tuned.backend.codec.encode(floats[:, part].view(2, len(TOKENS), -1), part, HEADS)
        assert (rows[:, part] != expected.flatten(0, 1)).float().mean() < 0.001  # on an edge, either way is right
    ours, theirs, unrounded = (logprobs(model, TOKENS, "full") for model in (tuned, reference, exact))
    assert (ours - theirs).abs().median() < 1e-4 < (ours - unrounded).abs().median()


@pytest.mark.parametrize("policy", POSITIONAL + SCORED)
def test_the_backends_agree_under_every_policy(policy):
    models, sessions = with_reference(), (Session(), Session())
    tuned, reference = (logprobs(model, TOKENS, policy, each) for model, each in zip(models, sessions, strict=True))
    assert held(sessions[0]) == held(sessions[1])
    assert (tuned - reference).abs().quantile(0.9) < 1e-3


@pytest.mark.parametrize("family", ["gpt2", "phi3", "qwen2", "qwen3_5", "lfm2", "gemma4", "gemma4_moe", "gpt_oss"])
def test_every_kind_of_layer_stays_near_exact_kv_and_resumes_exactly(family):
    model, reference = with_reference(family)
    exact, tuned, expected = (logprobs(each, TOKENS, "full") for each in (tiny(family), model, reference))
    int8_error = (logprobs(tiny(family, kv="int8"), TOKENS, "full") - exact).abs().median()
    # Three bits fewer than int8 make an error 8 times as large. Twice that allows for a small model's chance.
    assert 5 * (tuned - expected).abs().median() < (tuned - exact).abs().median() < 16 * int8_error
    resumed = run(model, TOKENS[:23], "full").session.copy()
    assert torch.equal(logprobs(model, TOKENS[23:], "full", resumed), tuned[23:])


def test_a_merge_rounds_only_the_values_that_it_changes():
    model = tiny(kv="int4")
    codec, contents = model.backend.codec, run(model, TOKENS, "full").session.loaded.cache.contents()
    before, heads = contents.rows(), torch.arange(4).repeat_interleave(len(TOKENS))
    values = codec.decode(before[:, VALUE], VALUE, heads)
    values[::2] = values[1::2] * 2
    contents.write_values(codec, values)
    after = contents.rows()
    assert torch.equal(after[1::2], before[1::2]) and torch.equal(after[:, KEY], before[:, KEY])
    assert (codec.decode(after[:, VALUE], VALUE, heads) - values).norm() < 0.05 * values.norm()


def test_the_reference_backend_fits_codebooks_too():
    exact, coded = (logprobs(tiny("gemma4", "reference", kv=kv), TOKENS, "full") for kv in ("auto", "int4"))
    assert 0 < (exact.exp() * (exact - coded)).sum(-1).mean() < 0.02


def test_each_load_fits_the_same_codebooks():
    fingerprints = [load_model(checkpoint(), kv=kv, device="cpu", threads=1).fingerprint for kv in ("int4", "auto")]
    assert fingerprints[0] == tiny(kv="int4").fingerprint != fingerprints[1]


def test_the_allowance_grows_as_entries_shrink():
    wide = {"dtype": torch.bfloat16, "head_dim": 64, "max_position_embeddings": 8192}
    plain, coded = (tiny(kv=kv, **wide).backend for kv in ("auto", "int4"))
    assert (plain.entry_bytes, coded.entry_bytes) == (4 * 256, 4 * 84)
    assert allowance_within(coded, 4 << 20) > 2.3 * allowance_within(plain, 4 << 20)
