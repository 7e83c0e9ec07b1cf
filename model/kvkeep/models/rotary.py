"""Rotary frequencies under each scaling type of a Hugging Face config."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvkeep.errors import ModelError

Frequencies = NDArray[np.float64]


def rotary_frequencies(config: dict[str, Any], head_dim: int) -> tuple[Frequencies, float]:
    """The [head_dim / 2] frequencies, and the factor that the scaling type puts on attention scores."""
    rope = {"rope_theta": config.get("rope_theta", 10000.0)}
    rope |= config.get("rope_scaling") or config.get("rope_parameters") or {}
    if rope.get("partial_rotary_factor", config.get("partial_rotary_factor", 1)) != 1:
        raise ModelError("partial rotary positions are not supported")
    plain = rope["rope_theta"] ** (-np.arange(0, head_dim, 2) / head_dim)
    trained = rope.get("original_max_position_embeddings", config["max_position_embeddings"])
    match rope.get("rope_type", rope.get("type", "default")):
        # Dynamic scaling begins beyond the context length, and no cache holds more entries than that.
        case "default" | "dynamic":
            return plain, 1.0
        case "linear":
            return plain / rope["factor"], 1.0
        case "llama3":
            turns = trained * plain / math.tau
            unscaled = (turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"])
            return _blend(plain, rope["factor"], unscaled), 1.0
        case "yarn":
            factor = rope.get("factor") or config["max_position_embeddings"] / trained
            return _yarn(plain, rope, factor, trained), _yarn_gain(rope, factor) ** 2
        case other:
            raise ModelError(f"rotary scaling {other!r} is not supported; linear, dynamic, llama3 and yarn are")


def _blend(plain: Frequencies, factor: float, unscaled: Frequencies) -> Frequencies:
    share = unscaled.clip(0, 1)
    return plain * (share + (1 - share) / factor)


def _yarn(plain: Frequencies, rope: dict[str, Any], factor: float, trained: int) -> Frequencies:
    def pair_that_turns(times: float) -> float:
        return len(plain) * math.log(trained / (times * math.tau)) / math.log(rope["rope_theta"])

    low, high = pair_that_turns(rope.get("beta_fast") or 32), pair_that_turns(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * len(plain) - 1)
    return _blend(plain, factor, 1 - (np.arange(len(plain)) - low) / max(high - low, 0.001))


def _yarn_gain(rope: dict[str, Any], factor: float) -> float:
    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    if rope.get("attention_factor") is not None:
        return rope["attention_factor"]
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return gain(rope["mscale"]) / gain(rope["mscale_all_dim"])
    return gain(1)
