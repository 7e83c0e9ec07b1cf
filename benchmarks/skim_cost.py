"""What skimming costs: how far it moves the model's predictions for the 128 tokens after a long text.

python benchmarks/skim_cost.py novel.txt play.txt --policy sink:window=256 --policy fade:budget=256 --budgets 2 4 8
"""

import argparse
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
import torch.nn.functional as F

from kvkeep.defaults import DEFAULT_MODEL
from kvkeep.engine.engine import Engine
from kvkeep.engine.log import Log, Switch
from kvkeep.engine.plan import plan_turn
from kvkeep.engine.turn import Turn
from kvkeep.models.load import Model, load_model
from kvkeep.policies.base import Policy
from kvkeep.policies.registry import Registry
from kvkeep.session.skims import default_skim, unpinned
from kvkeep.spans import total
from kvkeep.text.files import read_text

SCORED = 128


def predictions(model: Model, tokens: Sequence[int], policy: Policy, skim: int) -> torch.Tensor:
    """The logprobs [SCORED, vocabulary] of the last tokens, after reading or skimming those before."""
    rows, before = [], len(tokens) - SCORED
    skims = unpinned([(0, before - skim)], policy, ()) if 0 < skim < before else []
    switch = Switch(0, policy.resolve(model.shape.context, has_shares=bool(model.shares)), shares=model.shares)
    turn = Turn(model, replace(plan_turn(model.shape, Log(), None, switch, tokens, skims=skims), observe_from=before))
    turn.observer = lambda _, logits: rows.append(torch.tensor(logits))
    Engine(model).run([turn])
    return torch.cat(rows).log_softmax(-1)


def kl(reference: torch.Tensor, other: torch.Tensor) -> float:
    return F.kl_div(other, reference, reduction="batchmean", log_target=True).item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("texts", nargs="+", type=Path)
    parser.add_argument("--policy", action="append", required=True)
    parser.add_argument("--budgets", nargs="*", type=int, default=[], help="skims to try beside the default")
    parser.add_argument("--length", type=int, default=3072, help="tokens in a passage")
    parser.add_argument("--passages", type=int, default=2, help="from each text's start")
    parser.add_argument("--threads", type=int)
    flags = parser.parse_args()
    model, registry, length = load_model(DEFAULT_MODEL, threads=flags.threads), Registry(), flags.length
    policies = [registry.parse(spec).resolve(model.shape.context) for spec in flags.policy]
    found = defaultdict(list)
    for path in flags.texts:
        tokens = model.tokenizer.encode(read_text(path))
        for start in range(0, len(tokens) - length + 1, length)[: flags.passages]:
            passage = tokens[start : start + length]
            full = predictions(model, passage, registry.parse("full"), 0)
            for policy in policies:
                whole, budget = predictions(model, passage, policy, 0), policy.limit - total(policy.pinned)
                for skim in sorted({default_skim(model.shape, policy, ()), *(each * budget for each in flags.budgets)}):
                    skimmed = predictions(model, passage, policy, skim)
                    found[policy, skim].append((kl(whole, skimmed), kl(full, skimmed) - kl(full, whole)))
    print("KL from the same policy reading all: mean, worst passage. Then the mean rise in KL from the full cache.")
    for (policy, skim), rows in found.items():
        moved, rise = torch.tensor(rows).T
        name = f"{policy}, skim {skim}{' (default)' * (skim == default_skim(model.shape, policy, ()))}"
        print(f"{name}: {moved.mean():.4f}, {moved.max():.4f}; {rise.mean():+.4f} over {len(rows)} passages")


if __name__ == "__main__":
    main()
