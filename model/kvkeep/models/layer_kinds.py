"""Reads from a config which layers have a sliding window, and which have rotary positions."""

from typing import Any

FULL, SLIDING = "full_attention", "sliding_attention"


def sliding_window(config: dict[str, Any], layer: int) -> int | None:
    family, kinds = config["model_type"], config.get("layer_types")
    if family in ("mistral", "phi3"):
        slides = True
    elif family != "gemma3_text" and not config.get("use_sliding_window"):
        slides = False
    elif kinds:
        slides = kinds[layer] == SLIDING
    elif family == "gemma3_text":
        slides = (layer + 1) % config.get("sliding_window_pattern", 6) != 0
    else:
        slides = not is_rotated(config, layer) if family == "smollm3" else layer >= config.get("max_window_layers", 28)
    return config.get("sliding_window") if slides else None


def is_rotated(config: dict[str, Any], layer: int) -> bool:
    if config["model_type"] != "smollm3":
        return True
    if listed := config.get("no_rope_layers"):
        return bool(listed[layer])  # despite its name, 1 means that the layer is rotated
    return (layer + 1) % config.get("no_rope_layer_interval", 4) != 0
