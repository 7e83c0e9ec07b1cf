"""A GGUF file's architecture keys. Each is checked as it is taken, and one that is never taken is refused."""

import math
import reprlib
from collections.abc import Callable
from typing import Any

from kvkeep.errors import ModelError

LARGEST_SIZE = 1 << 16  # of a width, or of a number of layers, heads or experts
LONGEST_TEXT = 1 << 24  # in tokens

# Ollama's names, and an early one of llama.cpp's, with llama.cpp's present names.
ALIASES = {
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.scale_linear": "rope.scaling.factor",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.extrapolation_factor": "rope.scaling.yarn_ext_factor",
}
HARMLESS = {
    # The tensors' shapes say the same.
    *("vocab_size", "feed_forward_length", "expert_feed_forward_length", "expert_shared_feed_forward_length"),
    *("attention.value_length", "attention.value_length_swa", "attention.head_dim"),
    # These have no effect on the text that llama.cpp generates.
    *("attention.layer_norm_epsilon", "pooling_type", "rope.scaling.finetuned", "tensor_data_layout"),
    # These describe sliding layers or YaRN, so they are left over only in a model without.
    *("rope.freq_base_swa", "rope.scaling.yarn_beta_fast", "rope.scaling.yarn_beta_slow"),
}
HARMLESS_PREFIXES = ("vision.", "audio.", "mm.")
# Keys that are not supported, each with the values at which it does nothing.
NEUTRAL: dict[str, tuple[Any, ...]] = {
    "attention.causal": (True,),
    "attention.sliding_window": (0,),
    "expert_group_count": (0, 1),
    "expert_group_used_count": (0, 1),
    "expert_weights_norm": (True,),
    "expert_weights_scale": (0.0, 1.0),
    "rope.mrope_section": ([],),
    "rope.scaling.attn_factor": (1.0,),
    "rope.scaling.factor": (1.0,),
    "rope.scaling.yarn_ext_factor": (1.0,),
}
ROTATED_WEIGHTS = "prism.hadamard.version"  # changes the arithmetic, although it is not an architecture key


class Keys:
    """The `<architecture>.*` keys, without that prefix and under llama.cpp's names.

    The methods that return a value take its key out of `unused`. A key without a default is required.
    """

    def __init__(self, metadata: dict[str, Any]) -> None:
        self.metadata, self._prefix = metadata, f"{metadata['general.architecture']}."
        self.unused = {
            key.removeprefix(self._prefix): value for key, value in metadata.items() if key.startswith(self._prefix)
        }
        for alias in ALIASES.keys() & self.unused.keys():
            self.unused.setdefault(ALIASES[alias], self.unused.pop(alias))
        # The count includes layers that only draft further tokens. They come last, and are not run.
        self.blocks = self.size("block_count")
        self.layers = self.blocks - self.size("nextn_predict_layers", 0, least=0, most=self.blocks - 1)

    def __contains__(self, key: str) -> bool:
        return key in self.unused

    def size(self, key: str, default: int | None = None, *, least: int = 1, most: int = LARGEST_SIZE) -> int:
        kind = f"a whole number from {least:,} to {most:,}" if least < most else str(least)
        return self._take(key, default, kind, lambda value: type(value) is int and least <= value <= most)

    def length(self, key: str, default: int | None = None, *, least: int = 1) -> int:
        """Take a number of tokens."""
        return self.size(key, default, least=least, most=LONGEST_TEXT)

    def number(self, key: str, default: float | None = None, *, may_be_zero: bool = False) -> float:
        def is_valid(value: Any) -> bool:
            return type(value) in (int, float) and 0 <= value < math.inf and (may_be_zero or value > 0)

        return self._take(key, default, "a number of 0 or more" if may_be_zero else "a number above 0", is_valid)

    def choice(self, key: str, default: Any, choices: tuple[Any, ...]) -> Any:
        return self._take(key, default, f"one of {', '.join(map(repr, choices))}", lambda value: value in choices)

    def sizes(self, key: str, default: int | None = None) -> list[int]:
        """Take a size for each layer. The file has either a list, or one size for all."""
        if isinstance(self.unused.get(key), list):
            return self._per_layer(key, "sizes", lambda value: type(value) is int and 0 <= value <= LARGEST_SIZE)
        return [self.size(key, default)] * self.layers

    def flags(self, key: str, default_period: int | None = None) -> list[bool]:
        """Take a flag for each layer. The file has either a list, or a period as `periodic` takes it."""
        if isinstance(self.unused.get(key), list):
            return [bool(flag) for flag in self._per_layer(key, "flags", lambda value: value in (0, 1))]
        return periodic(self.size(key, default_period, least=0), self.layers)

    def only_size(self, key: str, sizes: list[int]) -> int:
        """Return the one size that these layers have under `key`."""
        if len(set(sizes)) != 1 or not sizes[0]:
            raise self.invalid(key, sorted(set(sizes)), "one size above 0 for all layers of a kind")
        return sizes[0]

    def ignore(self, prefix: str) -> None:
        self.unused = {key: value for key, value in self.unused.items() if not key.startswith(prefix)}

    def invalid(self, key: str, value: Any, expected: str) -> ModelError:
        return ModelError(
            f"its {self._prefix}{key} is {reprlib.repr(value)}, and must be {expected}; "
            "download it again, or use another GGUF file of this model"
        )

    def refuse_unused(self) -> None:
        """Raise ModelError if any key that was not taken may matter."""
        names = [
            f"{self._prefix}{key}"
            for key, value in self.unused.items()
            if key not in HARMLESS and not key.startswith(HARMLESS_PREFIXES) and value not in NEUTRAL.get(key, ())
        ]
        if ROTATED_WEIGHTS in self.metadata:
            names.append(ROTATED_WEIGHTS)
        if names:
            raise ModelError(
                f"its metadata sets {', '.join(names)}, which is not supported and may change the output; "
                "use another GGUF file of this model, or the original model"
            )

    def _take(self, key: str, default: Any, expected: str, is_valid: Callable[[Any], bool]) -> Any:
        if key not in self.unused:
            if default is None:
                raise ModelError(f"its metadata lacks {self._prefix}{key}; use another GGUF file of this model")
            return default
        if not is_valid(value := self.unused.pop(key)):
            raise self.invalid(key, value, expected)
        return value

    def _per_layer(self, key: str, noun: str, is_valid: Callable[[Any], bool]) -> list[Any]:
        def is_valid_list(values: list[Any]) -> bool:
            return len(values) in (self.layers, self.blocks) and all(map(is_valid, values))

        return self._take(key, None, f"a list of {self.blocks} {noun}", is_valid_list)[: self.layers]


def periodic(period: int, layers: int) -> list[bool]:
    """Return a flag for each layer, which is off in the last layer of each period. With a period of 0, all are on."""
    return [period == 0 or (layer + 1) % period != 0 for layer in range(layers)]
