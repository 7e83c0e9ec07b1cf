"""Rotary frequencies under each scaling type of a Hugging Face config."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvkeep.backends.shape import Rotary
from kvkeep.errors import ModelError

Frequencies = NDArray[np.float64]


def rotary_parameters(config: dict[str, Any], layer_kind: str = "full_attention") -> dict[str, Any]:
    """Gather them from where old and new configs have them. In Gemma they depend on the kind of layer."""
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    keys = "rope_theta", "partial_rotary_factor", "original_max_position_embeddings"
    outer = {"rope_theta": 10000.0} | {key: config[key] for key in keys if config.get(key)}
    if layer_kind in given:
        return outer | given[layer_kind]
    if layer_kind == "sliding_attention" and config["model_type"] == "gemma3_text":
        return {"rope_theta": config.get("rope_local_base_freq", 10000.0)}
    return outer | given


def rotated_channels(rope: dict[str, Any], head_dim: int) -> int:
    """The channels that form rotary pairs. Under "proportional" all do, and the slower pairs have the frequency 0."""
    if rope.get("rope_type") == "proportional":
        return head_dim
    return int(head_dim * rope.get("partial_rotary_factor", 1))


def usable_context(config: dict[str, Any]) -> int:
    """LongRoPE changes every frequency once a text passes its original length. A cache stays below that."""
    rope, context = rotary_parameters(config), config["max_position_embeddings"]
    return min(context, rope.get("original_max_position_embeddings", context)) if "short_factor" in rope else context


def read_rotary(config: dict[str, Any], layer_kind: str, head_dim: int) -> tuple[Rotary, float]:
    """The rotation, and the factor that its scaling type puts on attention scores."""
    rope = rotary_parameters(config, layer_kind)
    frequencies, gain = _scaled(config, rope, rotated_channels(rope, head_dim))
    if not (unrotated := head_dim // 2 - len(frequencies)):
        return Rotary(frequencies), gain
    gains = np.pad(np.full(len(frequencies), math.sqrt(gain)), (0, unrotated), constant_values=1)
    return Rotary(np.pad(frequencies, (0, unrotated)), gains), 1.0


def _scaled(config: dict[str, Any], rope: dict[str, Any], channels: int) -> tuple[Frequencies, float]:
    plain = rope["rope_theta"] ** (-np.arange(0, channels, 2) / channels)
    trained = rope.get("original_max_position_embeddings", config["max_position_embeddings"])
    match rope.get("rope_type", rope.get("type", "default")):
        # Dynamic scaling begins beyond the context length, and no cache holds more entries than that.
        case "default" | "dynamic":
            return plain, 1.0
        case "linear":
            return plain / rope["factor"], 1.0
        case "proportional":
            turning = np.arange(len(plain)) < int(rope.get("partial_rotary_factor", 1) * channels // 2)
            return plain * turning / rope.get("factor", 1), 1.0
        case "llama3":
            turns = trained * plain / math.tau
            unscaled = (turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"])
            return _blend(plain, rope["factor"], unscaled), 1.0
        case "yarn":
            factor = rope.get("factor") or config["max_position_embeddings"] / trained
            return _yarn(plain, rope, factor, trained), _yarn_gain(rope, factor) ** 2
        case "longrope" | "su":
            if len(rope.get("short_factor", ())) != len(plain):
                raise ModelError(f"its rotary scaling 'longrope' needs a short_factor of {len(plain)} numbers")
            factor = rope.get("factor") or config["max_position_embeddings"] / trained
            gain = rope.get("attention_factor") or math.sqrt(1 + math.log(max(factor, 1)) / math.log(trained))
            return plain / np.array(rope["short_factor"]), gain**2
        case other:
            known = "linear, dynamic, proportional, llama3, yarn and longrope are"
            raise ModelError(f"rotary scaling {other!r} is not supported; {known}")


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
