"""Edits a GGUF file's list of tensors, so that it has the same tensors as the original model."""

import re

from kvkeep.errors import ModelError
from kvkeep.models.gguf.header import Listed
from kvkeep.models.gguf.keys import Keys

Listing = dict[str, Listed]  # by GGUF's names

LAYER = re.compile(r"blk\.([0-9]+)\.")
OTHER_MEDIA = ("v.", "a.", "mm.")  # Ollama keeps a model's vision and audio parts in the same file


def text_tensors(listing: Listing, keys: Keys) -> Listing:
    """Leave out the parts for other media, and the layers that only draft tokens."""
    layers = {name: int(found[1]) for name in listing if (found := LAYER.match(name))}
    if missing := set(range(keys.layers)) - set(layers.values()):
        raise ModelError(
            f"its block_count is {keys.blocks}, but it has no tensors for layer {min(missing)}; "
            "download it again, or if it is a side file such as mtp-*.gguf, use the model's own file"
        )
    drafting = range(keys.layers, keys.blocks)
    return {
        name: listed
        for name, listed in listing.items()
        if not name.startswith(OTHER_MEDIA) and layers.get(name, -1) not in drafting
    }


def split_rows(listing: Listing, fused: str, parts: dict[str, int]) -> None:
    """Replace a tensor by runs of its rows. `parts` gives the name and the number of rows of each."""
    whole = listing.pop(fused)
    rows, offset = whole.shape[0], whole.offset
    if sum(parts.values()) != rows or min(parts.values()) < 1:
        raise ModelError(f"its tensor {fused!r} has {rows} rows, which do not fit its layer; download it again")
    for name, count in parts.items():
        listing[name] = whole._replace(offset=offset, size=whole.size // rows * count, shape=(count, *whole.shape[1:]))
        offset += listing[name].size


def split_qkv(listing: Listing, layer: int, has_gate: bool = False) -> None:
    """Undo the converter's --fuse-qkv in one layer. With `has_gate`, the queries have twice the rows."""
    at = f"blk.{layer}.attn"
    for suffix in ("weight", "bias"):
        if f"{at}_qkv.{suffix}" in listing and f"{at}_output.weight" in listing:
            queries = listing[f"{at}_output.weight"].shape[-1] * (2 if has_gate else 1)
            keys = (listing[f"{at}_qkv.{suffix}"].shape[0] - queries) // 2
            parts = {f"{at}_q.{suffix}": queries, f"{at}_k.{suffix}": keys, f"{at}_v.{suffix}": keys}
            split_rows(listing, f"{at}_qkv.{suffix}", parts)
