import functools
import json

import numpy as np
import pytest
import tokenizers
import torch

from commands import kvkeep
from kvkeep.errors import InputError
from kvkeep.evaluation.intervals import Interval, student_quantile
from kvkeep.evaluation.sequences import cut, first_tokens
from kvkeep.evaluation.study import experiment
from kvkeep.evaluation.study.study import run_study, study_sequences
from kvkeep.evaluation.study.verdicts import judge
from kvkeep.text.tokenizer import Tokenizer
from oracles import masked_logprobs, peer, visible
from paths import FIXTURES
from tiny import BACKENDS, POLICIES, checkpoint, logprobs, random_tokens, save_byte_tokenizer, tiny

FORMAT_1 = FIXTURES / "evaluation/format-1"
SEQUENCES = [random_tokens(128, seed) for seed in range(3)]


def mask_of(spec):
    policy = POLICIES.parse(spec)
    return visible(
        128, getattr(policy, "window", 128), [at for span in policy.resolve(512).pinned for at in range(*span)]
    )


@functools.cache
def masked_losses(spec):
    """[sequences, queries]"""
    rows = [masked_logprobs(checkpoint("gpt2"), tokens, mask_of(spec)) for tokens in SEQUENCES]
    return -torch.stack(rows).gather(2, torch.tensor(SEQUENCES)[:, 1:, None])[..., 0].double().numpy()


@pytest.fixture(scope="module", params=BACKENDS)
def study(request):
    model = tiny("gpt2", request.param)
    torch.set_num_threads(1)  # loading the reference backend raised it
    return run_study(model, SEQUENCES, "text", lambda count: None)


def test_every_loss_and_interval_equals_that_from_explicit_masks(study):
    for table in (study.windows, study.first, study.rivals, study.blocks, study.control):
        baseline = masked_losses(table.baseline)[:, table.first_query :].mean(1)
        for row in table.rows:
            losses = masked_losses(row.policy)[:, table.first_query :].mean(1)
            mean, margin = (losses - baseline).mean(), 4.3027 * (losses - baseline).std(ddof=1) / 3**0.5
            found = row.loss, row.difference.low, row.difference.high
            assert found == pytest.approx((losses.mean(), mean - margin, mean + margin), abs=1e-4)


def test_the_control_begins_when_the_last_block_has_left_the_window(study):
    window, query = visible(128, 16), study.control.first_query
    assert window[query - 1, 99] and not window[query, :100].any()


def test_attention_mass_equals_that_of_a_whole_attention_matrix(study):
    for row in study.attention:
        mask, columns = mask_of(row.policy), slice(row.start, row.start + row.size)
        bias = torch.zeros(128, 128).masked_fill(~mask, -torch.inf).expand(3, 1, -1, -1)
        layers = peer(checkpoint("gpt2"))(torch.tensor(SEQUENCES), attention_mask=bias, output_attentions=True)
        masses = [layer[..., row.first_query :, columns].sum(-1).mean().item() for layer in layers.attentions]
        assert row.by_layer == pytest.approx(masses, abs=1e-5) and row.mass.mean == pytest.approx(np.mean(masses), 1e-3)
        uniform = mask / mask.sum(1, keepdim=True)
        assert row.uniform == pytest.approx(uniform[row.first_query :, columns].sum(-1).mean().item())


def test_memory_is_set_against_the_weights(study):
    parameters = peer(checkpoint("gpt2")).num_parameters()
    assert (study.parameters, study.weight_bytes) == (parameters, 4 * parameters)
    assert [row.bytes for row in study.memory] == [row.entries * 2 * 2 * 40 * 4 for row in study.memory]


def test_a_rotary_model_is_measured_as_the_engine_serves_it():
    found, tokens = experiment.measure(tiny(), SEQUENCES[:1], lambda count: None), SEQUENCES[0]
    for policy, losses in found.losses.items():
        served = -logprobs(tiny(), tokens, policy).gather(1, torch.tensor(tokens)[1:, None])
        assert losses[0] == pytest.approx(served[:, 0].numpy(), abs=1e-6)


@pytest.mark.parametrize(("freedom", "tabled"), [(1, 12.706), (2, 4.303), (15, 2.131), (45, 2.014), (1000, 1.962)])
def test_students_quantiles_equal_the_tables(freedom, tabled):
    assert student_quantile(freedom) == pytest.approx(tabled, abs=1e-3)


def test_intervals_cover_the_mean_95_times_in_100():
    intervals = map(Interval.of, np.random.default_rng(0).normal(3, 2, (1000, 5)))
    assert 930 <= sum(each.low < 3 < each.high for each in intervals) <= 970


def test_a_verdict_follows_the_difference_that_speaks_most_against_the_claim():
    below, above, noisy = np.array([-1, -1.1, -0.9]), np.array([0.1, 0.11, 0.09]), np.array([-9, 1, 2.0])
    cases = {"holds": [below, 2 * below], "unclear": [below, noisy], "reversed": [below, noisy, above]}
    assert [judge("", "", *differences).outcome for differences in cases.values()] == list(cases)


def test_verdicts_follow_the_tables(study):
    verdicts = {verdict.name: verdict.difference.mean for verdict in study.verdicts}
    loss = {row.policy: row.loss for table in (study.first, study.rivals) for row in table.rows}
    four, control = loss["sink:first=4,window=16"], study.control.rows
    assert verdicts["first_beat_wider"] == pytest.approx(four - loss["window:window=20"])
    assert verdicts["first_beat_middle"] == pytest.approx(four - loss["block:start=60,size=4,window=16"])
    assert verdicts["control_first_beat_middle"] == pytest.approx(control[0].loss - control[-2].loss)
    assert verdicts["sixteen_worse"] == pytest.approx(loss["sink:first=8,window=16"] - loss["sink:first=16,window=16"])


def test_the_command_studies_the_held_out_text(tmp_path):
    printed = kvkeep("study", "--model", FORMAT_1, "--out", tmp_path / "new", "--threads", 1)
    data = json.loads((tmp_path / "new/study.json").read_text())
    assert data["format_version"] == 1 and data["setup"]["sequences"] == 2
    assert data["windows"]["rows"][-1]["loss"] == pytest.approx(0.826695, abs=1e-4) and "0.8267" in printed
    for verdict in data["verdicts"]:
        (line,) = [line for line in printed.splitlines() if line.startswith(verdict["claim"])]
        assert ("does not repeat" in line) == (verdict["difference"]["high"] >= 0)
    assert (tmp_path / "new/study.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("text", "message"), [("a" * 255, "255 tokens.*two sequences of 128"), ("a" * 300 + "\n€", "line 2, column 1")]
)
def test_a_bad_text_is_refused(tmp_path, text, message):
    (path := tmp_path / "text.txt").write_bytes(text.encode())
    with pytest.raises(InputError, match=message):
        kvkeep("study", path, "--model", FORMAT_1, "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_other_models_need_a_text_and_a_context_of_128():
    with pytest.raises(InputError, match="no held-out text"):
        kvkeep("study", "--model", checkpoint())
    with pytest.raises(InputError, match="context of 128"):
        study_sequences(tiny("gpt2", n_positions=64), "a" * 999, "text", None)


def test_each_sequence_opens_as_the_model_expects(tmp_path):
    save_byte_tokenizer(tmp_path)
    inner = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    inner.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    inner.save(str(tmp_path / "tokenizer.json"))
    assert cut(Tokenizer(tmp_path, 999), [5, 6, 7, 8, 9], 3) == [[1, 5, 6], [1, 7, 8]]


def test_a_text_of_long_tokens_is_tokenised_far_enough():
    assert first_tokens(tiny().tokenizer, "<|endoftext|>" * 2000, "text", 1500) == [0] * 1500
