import itertools
import subprocess
import sys
from collections.abc import Callable
from typing import Literal

import pytest
import torch
from pydantic import Field

from commands import kvkeep
from kvkeep import ScoredPolicy, check_policy
from kvkeep.errors import InputError, PolicyError
from paths import ROOT
from tiny import POLICIES, SCORED_NAMES, checkpoint

EXAMPLE = ROOT / "examples" / "weighted_values.py"
CALLS = itertools.count()


def scoring(rule, queries=0):
    class Trial(ScoredPolicy):
        name: Literal["trial"] = "trial"
        attention_queries = queries

        def score(self, entries):
            return rule(entries)

    return Trial(budget=32)


class Newest(ScoredPolicy):
    name: Literal["newest"] = "newest"

    def score(self, entries):
        return entries.positions


class WithFunction(Newest):
    rule: Callable = abs


class Forgetful(Newest):
    level: int = Field(0, exclude=True)


class Unpinned(Newest):
    @property
    def pinned(self):
        return range(0)


class Misnamed(Newest):
    name: Literal["Most Recent"] = "Most Recent"


class Misspelt(Newest):
    def head_share(self, entries, scores):
        return scores[..., 0]


class MisspeltFlag(Newest):
    true_distance: bool = True


class WithHelper(Newest):
    def head_share(self):
        return 2

    def score(self, entries):
        return entries.positions * self.head_share()


class Restless(Newest):
    def merge_evicted(self, entries, kept):
        return entries.values + next(CALLS), None


def standardised(entries):
    sizes = entries.values[..., 0]
    spread = sizes - sizes[..., :1]
    return spread / spread.abs().amax(-1, keepdim=True)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*SCORED_NAMES, "fade"])
def test_the_built_in_policies_conform(name):
    check_policy(POLICIES.parse(f"{name}:budget=32"))


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (scoring(lambda entries: 1 / 0), "'scores'.*ZeroDivisionError"),
        (scoring(lambda entries: entries.keys), "'scores'.*layers, kv_heads, entries"),
        (scoring(lambda entries: entries.positions.transpose(0, 1)), "'scores'.*layers, kv_heads, entries"),
        (scoring(lambda entries: entries.positions.squeeze()), r"'scores'.*\[1, 1, 6\]"),
        (scoring(lambda entries: entries.positions.numpy()), "'scores'.*ndarray"),
        (scoring(lambda entries: entries.values.sum(-1).log()), "'scores'.*NaN"),
        (scoring(lambda entries: entries.attention), "'scores'.*attention_queries"),
        (scoring(lambda entries: entries.attention, queries="every"), "'schema'.*attention_queries"),
        (scoring(standardised), "'repeated token'.*NaN"),
        (scoring(lambda entries: entries.attention / entries.attention.sum(), queries=4), "'switch'.*NaN"),
        (scoring(lambda entries: torch.rand(entries.positions.shape)), "'determinism'"),
        (scoring(lambda entries: (entries.positions * next(CALLS)).sin()), "'determinism'"),
        (WithFunction(), "'schema'"),
        (Forgetful(level=3), "'spec'.*another policy"),
        (Misnamed(), "'spec'.*lower-case"),
        (Unpinned(budget=32), "'budget'"),
        (scoring(lambda entries: entries.keys.mul_(2).sum(-1)), "'writes'.*entries.keys.*merge_evicted"),
        (scoring(lambda entries: entries.values.zero_().sum(-1)), "'writes'.*entries.values"),
        (Misspelt(), "'schema'.*did you mean head_shares"),
        (MisspeltFlag(), "'schema'.*did you mean true_distances"),
        (Restless(budget=32), "'determinism'"),
    ],
)
def test_each_fault_fails_its_check(policy, message):
    with pytest.raises(PolicyError, match=message):
        check_policy(policy)


def test_a_class_is_refused_with_the_remedy():
    with pytest.raises(InputError, match=r"MyPolicy\(\)"):
        check_policy(Newest)


@pytest.mark.slow
def test_the_example_passes_without_transformers_or_the_hub():
    script = (
        "import sys; sys.modules.update(transformers=None, huggingface_hub=None, numba=None);"
        "from kvkeep import check_policy; from weighted_values import WeightedValues;"
        "check_policy(WeightedValues(budget=64, power=2))"
    )
    subprocess.run([sys.executable, "-B", "-c", script], cwd=EXAMPLE.parent, check=True)


@pytest.mark.slow
def test_the_command_checks_each_policy_or_the_specs_given(tmp_path):
    assert kvkeep("check", EXAMPLE).startswith("weighted-values passes: schema, spec, scores")
    needy = tmp_path / "needy.py"
    needy.write_text(EXAMPLE.read_text().replace("Field(1.0, ", "Field("))
    with pytest.raises(InputError, match=r"power.*--policy"):
        kvkeep("check", needy)
    assert "passes" in kvkeep("check", needy, "--policy", "weighted-values:power=2,budget=32")
    with pytest.raises(InputError, match="h2o is not a policy of"):
        kvkeep("check", needy, "--policy", "h2o")


def test_a_helper_that_is_named_like_a_hook_passes():
    check_policy(WithHelper(budget=32))


def test_a_policy_with_weights_for_one_model_is_checked_on_that_model(tmp_path):
    shaped = tmp_path / "shaped.py"
    shaped.write_text(EXAMPLE.read_text().replace("values.norm(dim=-1)", "values.matmul(Tensor([1] * 12)).abs()"))
    flags = "--policy", "weighted-values:budget=32"
    with pytest.raises(PolicyError, match="'scores'"):
        kvkeep("check", shaped, *flags)
    assert "passes" in kvkeep("check", shaped, *flags, "--model", checkpoint())
