"""Reads the sampling settings that a model's makers put into a GGUF file."""

from typing import Any

NAMES = {
    "temp": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}


def sampling_settings(metadata: dict[str, Any]) -> dict[str, Any]:
    """Return the file's sampling keys under the names that they have in generation_config.json."""
    settings = {"suppress_tokens": metadata.get("tokenizer.ggml.suppress_tokens", [])}
    for key, name in NAMES.items():
        if (value := metadata.get(f"general.sampling.{key}")) is not None:
            # The file holds float32, in which 0.6 has become 0.60000002.
            settings[name] = float(f"{value:.6g}") if isinstance(value, float) else value
    if metadata.get("general.sampling.penalty_last_n") == 0:  # llama.cpp's way to turn the penalty off
        settings.pop("repetition_penalty", None)
    return settings
