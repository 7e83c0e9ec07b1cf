"""What sampling costs in a real step, by the CPU time of the engine's thread.

Run it as `python benchmarks/sampling_cost.py`. It times the sampler between forward passes, which leave the CPU's
caches cold. A random prompt makes the model unsure, which is the worst case for top_p.
"""

import argparse
import statistics
import time
from dataclasses import replace
from unittest import mock

import numpy as np

from kvkeep.defaults import DEFAULT_MODEL
from kvkeep.engine.engine import Engine
from kvkeep.engine.plan import Generation
from kvkeep.engine.sampling import Sampler, Sampling
from kvkeep.engine.turn import plain_turn
from kvkeep.models.load import Model, load_model
from kvkeep.policies.registry import Registry

USUAL = Sampling(temperature=0.8, top_p=0.95)
SETTINGS = {
    "greedy": Sampling(),
    "temperature 0.8, `top_p` 0.95": USUAL,
    "the same with `top_k` 40 and `min_p` 0.05": replace(USUAL, top_k=40, min_p=0.05),
    "`top_p` and DRY": replace(USUAL, dry_multiplier=0.8),
    "`top_p` and XTC in half of the steps": replace(USUAL, xtc_probability=0.5),
    "`typical_p` alone": Sampling(temperature=0.8, typical_p=0.9),
}
SEEDS, TOKENS = 4, 48


def microseconds(model: Model, prompt: list[int], sampling: Sampling) -> float:
    """Return the mean time that a token spends in the sampler."""
    seconds, sample = [], Sampler.sample

    def timed(*arguments: object) -> int:
        began = time.thread_time()
        token = sample(*arguments)
        seconds.append(time.thread_time() - began)
        return token

    with mock.patch.object(Sampler, "sample", timed):
        for seed in range(SEEDS):
            generation = Generation(TOKENS, replace(sampling, seed=seed), ignore_eos=True)
            Engine(model).run([plain_turn(model, Registry().parse("full"), prompt, generation)])
    return statistics.fmean(seconds[1:]) * 1e6  # the first call also pages in code


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--threads", type=int)
    arguments = parser.parse_args()
    model = load_model(arguments.model, weights="int8", threads=arguments.threads)
    story = model.tokenizer.encode("Once upon a time", opening=True)
    noise = np.random.default_rng(0).integers(0, model.tokenizer.size, 16).tolist()
    print("| microseconds a token | a story | after a random prompt |\n|---|---:|---:|")
    for name, sampling in SETTINGS.items():
        print(f"| {name} | {microseconds(model, story, sampling):.0f} | {microseconds(model, noise, sampling):.0f} |")


if __name__ == "__main__":
    main()
