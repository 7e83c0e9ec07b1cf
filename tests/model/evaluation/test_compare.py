import csv
import json
import shlex
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from commands import kvkeep
from kvkeep.errors import InputError
from kvkeep.evaluation.compare import measure as measuring
from kvkeep.evaluation.compare.comparison import summarise
from kvkeep.evaluation.compare.plan import plan_comparison
from kvkeep.evaluation.compare.plot import compare_plot
from kvkeep.evaluation.compare.tables import compare_tables, loss_advice
from kvkeep.evaluation.intervals import student_quantile
from oracles import BruteForce, masked_logprobs, visible
from paths import ROOT
from tiny import POLICIES, checkpoint, logprobs, tiny

TEXT = "".join(np.random.default_rng(0).choice(list("abcdefghijklmnopqrstuvwxyz \n"), 700))
EXAMPLE = ROOT / "examples" / "weighted_values.py"


def plan(specs, text=TEXT, model=None, **options):
    return plan_comparison(model or tiny(), {"text": text}, list(map(POLICIES.parse, specs)), **options)


def measure(specs, gap=0.1, model=None, **options):
    model, made = model or tiny(), plan(specs, model=model, **options)
    return summarise(model, made, measuring.measure(model, made, lambda count: None), gap)


def test_the_figures_equal_those_of_masks_and_brute_force():
    specs = ["window:window=12", "h2o:budget=24,first=2,window=5,stride=4"]
    found = measure(specs, start=33, end=100, sequences=2)
    sequences, expected = torch.tensor(tiny().tokenizer.encode(TEXT[:200])).view(2, 100), [[], [], []]
    for tokens in sequences.tolist():
        oracle = BruteForce(checkpoint())
        expected[0] += masked_logprobs(checkpoint(), tokens)[32:]
        expected[1] += masked_logprobs(checkpoint(), tokens, visible(100, 12))[32:]
        expected[2] += [oracle.read_scored(token, "h2o", 24, 2, 5, 4) for token in tokens][32:-1]
    full, targets = torch.stack(expected[0]), sequences[:, 33:].flatten()
    for result, rows in zip(found.results, map(torch.stack, expected), strict=True):
        loss, kl = F.nll_loss(rows, targets), F.kl_div(rows, full, reduction="batchmean", log_target=True)
        figures = loss, loss - F.nll_loss(full, targets), kl, (rows.argmax(1) == full.argmax(1)).float().mean()
        assert (result.loss, result.gap.mean, result.kl, result.agreement) == pytest.approx(
            list(map(float, figures)), abs=1e-4
        )
    assert [result.bytes for result in found.results] == [entries * 2 * 2 * 2 * 12 * 4 for entries in (100, 12, 24)]
    sawtooth = np.mean([21 + position % 4 for position in range(32, 99)])
    assert [result.mean_entries for result in found.results] == pytest.approx([66, 12, sawtooth])


def test_the_loss_is_what_the_engine_serves():
    tokens = tiny().tokenizer.encode(TEXT[:300])
    for result in measure(
        ["sink", "snapkv", "block:start=50,size=6"], budgets=[40], start=1, end=300, sequences=1
    ).results:
        served = F.nll_loss(logprobs(tiny(), tokens, result.policy), torch.tensor(tokens[1:]))
        assert result.loss == pytest.approx(served.item(), abs=1e-5)


def test_budgets_go_to_the_specs_that_state_no_size():
    made = plan(
        ["full", "window", "sink:first=8", "block:start=3,size=2", "tova:window=4", "sink:window=9"], budgets=[32, 32]
    )
    assert list(map(str, made.policies)) == [
        "full",
        "window:window=32",
        "sink:first=8,window=24",
        "block:start=3,size=2,window=30",
        "tova:budget=32,first=4,stride=4,window=4",
        "sink:first=4,window=9",
    ]
    assert made.start == 32


def test_defaults_shrink_to_the_context_and_the_text():
    assert np.shape(plan(["sink"], model=tiny("gpt2")).sequences) == (5, 128)
    short = plan(["sink"], TEXT[:200])
    assert np.shape(short.sequences) == (1, 200) and [policy.limit for policy in short.policies] == [None, 16, 25, 50]


def test_it_names_the_smallest_cache_within_the_gap_or_says_that_none_is():
    options = {"specs": ["window", "knorm"], "budgets": [16, 64, 150], "end": 160, "sequences": 1}
    tried = measure(**options).results[1:]
    for gap in sorted(result.gap.mean for result in tried):
        found = measure(**options, gap=gap)
        (best,) = [result for result in tried if result.policy == found.smallest]
        assert best.gap.mean <= gap
        assert all(other.gap.mean > gap for other in tried if (other.bytes, other.loss) < (best.bytes, best.loss))
    none = measure(**options, gap=-99)
    assert none.smallest is None and "No cache tried" in loss_advice(none, "")


def test_memory_does_not_grow_with_policies_or_sequences(monkeypatch):
    tables, alive = [], []

    class Watched(measuring.Reading):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            tables.append(weakref.ref(self.hidden))
            alive.append(sum(table() is not None for table in tables))

    monkeypatch.setattr(measuring, "Reading", Watched)
    measure(["window", "sink"], budgets=[16, 20, 24], end=64, sequences=4)
    assert len(alive) > 28 and max(alive) <= 3


@pytest.mark.parametrize(
    ("specs", "options", "message"),
    [
        (["sink"], {"text": "too short"}, "9 tokens, too few"),
        (["sink"], {"end": 400, "sequences": 2}, "700 tokens, too few for 2 x 400"),
        (["sink"], {"end": 513}, "context of 512"),
        (["sink"], {"sequences": 9999}, "lower --sequences"),
        (["sink"], {"start": 500}, "lower --start"),
        (["sink"], {"budgets": [4]}, "leaves no window"),
        (["h2o"], {"budgets": [4]}, "more than the budget"),
        (["sink"], {"budgets": range(8, 200)}, "192 caches"),
        (["sink"], {"budgets": [300], "end": 200}, "would evict nothing"),
        (["sink:window=8"], {"budgets": [16]}, "--budget would do nothing"),
        (["sink:recall=4"], {}, "recall"),
        (["full"], {}, "a policy that evicts"),
    ],
)
def test_what_cannot_be_measured_is_refused(specs, options, message):
    with pytest.raises(InputError, match=message):
        plan(specs, **options)


def test_the_command_tries_plug_ins_and_gives_a_spec_to_paste(tmp_path):
    def run(name, data, *flags):
        (path := tmp_path / f"$x^$ [red]{name}").write_bytes(data)
        common = "--model", checkpoint(), "--plugin", EXAMPLE, "--out", tmp_path / name, "--gap", 99, "--threads", 1
        printed = kvkeep("compare", path, *common, "--start", 32, *flags)
        assert path.name in printed and (tmp_path / name / "compare.png").read_bytes().startswith(b"\x89PNG")
        results = json.loads((tmp_path / name / "compare.json").read_text())["results"]
        return printed, {result["policy"]: result["loss"] for result in results}

    printed, losses = run("clean", TEXT[:200].encode(), "--budget", 32)
    assert [spec.partition(":")[0] for spec in losses] == [
        "full",
        "window",
        "sink",
        "h2o",
        "snapkv",
        "fade",
        "weighted-values",
    ]
    assert "by loss alone" in printed and "Lookups could not check that" in printed
    (pasted,) = [shlex.split(line) for line in printed.splitlines() if line.startswith("  --policy")]
    _, again = run("windows", TEXT[:200].replace("\n", "\r\n").encode("utf-8-sig"), *pasted)
    assert again == {spec: losses[spec] for spec in ("full", pasted[1])}


def test_several_texts_are_reported_apart_and_paired_token_by_token(tmp_path):
    texts, specs = [tmp_path / "=one.txt", tmp_path / "two.txt"], ["fade:budget=24", "h2o:budget=60"]
    for path, text in zip(texts, (TEXT[:300], TEXT[300:]), strict=True):
        path.write_text(text)
    flags = "--against", "window", "--budget", 24, "--budget", 64, "--start", 32, "--end", 96, "--sequences", 2
    flags += "--model", checkpoint(), "--out", tmp_path, "--threads", 1, *(f"--policy={spec}" for spec in specs)
    printed = kvkeep("compare", *texts, *flags)
    found = json.loads((tmp_path / "compare.json").read_text())
    with (tmp_path / "compare-tokens.csv").open() as file:
        names, *rows = csv.reader(file)
    table = dict(zip(names, np.array(rows, float).T, strict=True))
    assert len(rows) == 4 * 64 and "=one.txt" in printed and found["texts"] == list(map(str, texts))

    tokens = tiny().tokenizer.encode(TEXT[396:492])
    served = -logprobs(tiny(), tokens, specs[1])[range(31, 95), tokens[32:]]
    assert table["token_id"][-64:].tolist() == tokens[32:]
    assert table[f"loss {found['results'][2]['policy']}"][-64:] == pytest.approx(served.numpy(), abs=1e-4)
    kl = {each["policy"]: table[f"kl {each['policy']}"] for each in found["results"]}
    for result in found["results"]:
        means = kl[result["policy"]].reshape(2, -1).mean(1)
        assert [each["kl"] for each in result["by_text"]] == pytest.approx(means, abs=1e-5)

    baselines = ["window:window=24", "window:window=64"]
    assert [pair["against"] for pair in found["pairs"]] == baselines
    for pair in found["pairs"]:
        own, other = kl[pair["policy"]], kl[pair["against"]]
        runs = (own - other).reshape(16, -1).mean(1)
        assert pair["kl"]["high"] == pytest.approx(runs.mean() + student_quantile(15) * runs.std(ddof=1) / 4, abs=1e-4)
        assert pair["kl_ratio"] == pytest.approx(own.mean() / other.mean(), rel=1e-3)
        assert pair["as_good"] == next((each for each in baselines if kl[each].mean() <= own.mean()), None)


def test_a_reference_that_evicts_measures_past_the_context():
    reference, tokens = "sink:first=4,window=200", tiny().tokenizer.encode(TEXT)
    found = measure(["fade:budget=32"], start=600, end=700, reference=POLICIES.parse(reference))
    expected, own = (logprobs(tiny(), tokens, spec)[599:] for spec in (reference, "fade:budget=32"))
    assert found.results[1].kl == pytest.approx(
        F.kl_div(own, expected, reduction="batchmean", log_target=True).item(), abs=1e-5
    )
    assert found.results[0].policy == reference and "the reference" in compare_tables(found)


def test_the_plot_has_results_at_their_true_sizes_on_labelled_axes():
    figure = compare_plot(measure(["window", "sink:first=0"], budgets=[16, 32], end=64, sequences=1))
    for axes in figure.axes:
        drawn = [
            line.get_xydata().tolist()
            for line in axes.lines
            if line.get_fillstyle() == "none" and line.get_marker() != "_"
        ]
        assert drawn[0] == drawn[1] and [size for size, _ in drawn[0]] == [16, 32]
        for axis in (axes.xaxis, axes.yaxis):
            assert axis.get_label_text() and ("log" in axis.get_label_text()) == (axis.get_scale() != "linear")


def test_the_plot_tells_apart_policies_that_differ_in_more_than_size():
    found = measure(["fade", "fade:spread=even", "sink"], budgets=[16, 32], end=64, sequences=1)
    labels = {text.get_text() for text in compare_plot(found).legends[0].get_texts()}
    assert labels == {"gap allowed", "fade spread=auto", "fade spread=even", "sink"}
