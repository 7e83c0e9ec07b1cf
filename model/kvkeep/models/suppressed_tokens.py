"""Finds the tokens that a model's makers ban from its replies, such as Gemma 4's marks for images and audio."""

from typing import Any

from kvkeep.errors import ModelError


def find_suppressed_tokens(generation_config: dict[str, Any], vocabulary: int) -> tuple[int, ...]:
    """Return the ids in `suppress_tokens`. Those outside the vocabulary are left out, since they are never sampled."""
    given = generation_config.get("suppress_tokens") or []
    if not isinstance(given, list) or not all(isinstance(id, int) for id in given):
        raise ModelError("suppress_tokens in its generation_config.json is not a list of token ids")
    return tuple(id for id in given if 0 <= id < vocabulary)
