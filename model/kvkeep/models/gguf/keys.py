"""A GGUF file's architecture keys: their other names, and which of them may go unused."""

from typing import Any

from kvkeep.errors import ModelError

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
    *("vocab_size", "feed_forward_length", "attention.value_length", "attention.head_dim"),
    # These have no effect on the text that llama.cpp generates.
    *("attention.layer_norm_epsilon", "pooling_type", "rope.scaling.finetuned", "tensor_data_layout"),
    # These describe sliding layers or YaRN, so they are left over only in a model without.
    *("rope.freq_base_swa", "rope.scaling.yarn_beta_fast", "rope.scaling.yarn_beta_slow"),
}
HARMLESS_PREFIXES = ("vision.", "mm.", "expert_")  # a file that does have experts is refused earlier
# Keys that are not supported, each with the value at which it does nothing.
NEUTRAL = {
    "attention.causal": True,
    "nextn_predict_layers": 0,
    "rope.mrope_section": [],
    "rope.scaling.attn_factor": 1.0,
    "rope.scaling.factor": 1.0,
    "rope.scaling.yarn_ext_factor": 1.0,
}
ROTATED_WEIGHTS = "prism.hadamard.version"  # changes the arithmetic, although it is not an architecture key


def architecture_keys(metadata: dict[str, Any]) -> dict[str, Any]:
    """Return the `<architecture>.*` keys, without that prefix and under llama.cpp's names."""
    prefix = f"{metadata['general.architecture']}."
    own = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
    for alias in ALIASES.keys() & own.keys():
        own.setdefault(ALIASES[alias], own.pop(alias))
    return own


def refuse_unused(metadata: dict[str, Any], unused: dict[str, Any]) -> None:
    """Raise ModelError if any of the architecture keys that the config did not take may matter."""
    names = [
        f"{metadata['general.architecture']}.{key}"
        for key, value in unused.items()
        if key not in HARMLESS and not key.startswith(HARMLESS_PREFIXES) and value != NEUTRAL.get(key)
    ]
    if ROTATED_WEIGHTS in metadata:
        names.append(ROTATED_WEIGHTS)
    if names:
        raise ModelError(
            f"its metadata sets {', '.join(names)}, which is not supported and may change the output; "
            "use another GGUF file of this model, or the original model"
        )
