"""How close `fade` stays to the full cache with even, estimated and calibrated shares.

python benchmarks/share_estimate.py TEXT... --model HuggingFaceTB/SmolLM2-135M-Instruct

The model must have calibrated shares. It reads the first 2,048 tokens of each text.
"""

import argparse
import statistics
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from kvkeep.defaults import DEFAULT_MODEL
from kvkeep.engine.share_estimate import estimate_shares
from kvkeep.evaluation.text_reader import Reading, logprobs
from kvkeep.models.load import Model, load_model
from kvkeep.policies.base import Policy
from kvkeep.policies.fade import Fade
from kvkeep.policies.positional import Full
from kvkeep.text.files import read_text

LENGTH, BUDGET = 2048, 288
SCORED = slice(512, None, 3)


def predictions(model: Model, policy: Policy, tokens: list[int]) -> Tensor:
    reading = Reading(model, policy.resolve(model.shape.context), tokens)
    reading.read(len(tokens))
    return torch.cat(list(logprobs(model, reading.hidden[SCORED].copy())))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("texts", type=Path, nargs="+")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--threads", type=int)
    flags = parser.parse_args()
    model = load_model(flags.model, weights="int8", threads=flags.threads)
    if not model.shares:
        parser.error("the model has no calibrated shares to compare with; run kvkeep calibrate")
    kinds = {"even": None, "estimated": estimate_shares(model), "calibrated": model.shares}
    found: dict[str, list[float]] = {name: [] for name in kinds}
    for path in flags.texts:
        tokens = model.tokenizer.encode(read_text(path)[: 20 * LENGTH])[:LENGTH]
        full = predictions(model, Full(), tokens)
        for name, shares in kinds.items():
            own = predictions(replace(model, shares=shares), Fade(budget=BUDGET), tokens)
            found[name].append(float((full.exp() * (full - own)).sum(1).mean()))
        print(f"{path.name}:", ", ".join(f"{name} {kls[-1]:.3f}" for name, kls in found.items()), flush=True)
    print("mean KL:", ", ".join(f"{name} {statistics.fmean(kls):.3f}" for name, kls in found.items()))


if __name__ == "__main__":
    main()
