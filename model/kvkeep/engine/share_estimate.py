"""Estimates the shares of a model that has not been calibrated, so that `fade` works without calibration.

The model reads a short text twice. The heads that look back to the first copy are the ones that need many entries.
docs/benchmarks.md compares the result with even and with calibrated shares.
"""

import contextlib
from array import array
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from platformdirs import user_cache_path

from kvkeep.backends.base import Floats, Tallies
from kvkeep.engine.log import Log, Switch
from kvkeep.engine.reader import Reader
from kvkeep.errors import InputError
from kvkeep.models.load import Model
from kvkeep.models.shares import Shares, encode_shares, find_shares
from kvkeep.policies.base import DEFAULT_FIRST
from kvkeep.policies.positional import Full

TEXT = (
    "The ferry to Skarrow left at seven, and Ines Halloran reached the quay with four minutes to spare. She had a "
    "crate of pears, a borrowed lamp, and a letter for her uncle Tobias, who kept the lighthouse. The captain, a tall "
    "man called Okafor, asked whether she had ever crossed in winter. She said that she had, once, as a child, and "
    "remembered only the smell of tar. Past the breakwater the wind turned north, and the other passengers went below "
    "to play cards. Ines stayed on deck and counted the buoys. There should have been twelve, but she found eleven, "
    "and when she told the captain he took out a green notebook and wrote something down. By noon the island was in "
    "sight. Smoke rose from the bakery, a dog ran along the sea wall, and someone had painted the chapel door yellow. "
    "Her uncle was not at the landing. A boy with a wheelbarrow explained that he had gone to mend the pump at the "
    "farm, and would be back before dark if the rain held off."
)
COPY_TOKENS, FEWEST_COPY_TOKENS = 192, 24
# A share grows more slowly than its head's attention, since that is only a rough sign of what the head needs.
EXPONENT = 0.8
MEAN_SHARE, LEAST_SHARE = 200, 10
SLOW_PRODUCTS = 1 << 28  # for each token. A larger model's estimate takes seconds, and so is kept in a file.


def with_shares(model: Model) -> Model:
    """Return the model with estimated shares, unless it has calibrated ones."""
    if model.shares:
        return model
    path = user_cache_path("kvkeep") / "shares" / f"{model.fingerprint[:16]}.json"
    with contextlib.suppress(InputError):  # there is no such file, or it is damaged
        return replace(model, shares=find_shares(model.fingerprint, model.shape, path))
    shares = estimate_shares(model)
    if shares and model.decoder.block_products >= SLOW_PRODUCTS:
        by_layer = np.reshape(shares, (model.shape.layers, -1)).tolist()
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(encode_shares(model.name, model.fingerprint, by_layer), encoding="utf-8")
    return replace(model, shares=shares)


def estimate_shares(model: Model) -> Shares | None:
    """Estimate each KV head's share from the attention that it pays to the first copy of a repeated text.

    Returns None if the model cannot read the text, or if no head attends to the first copy.
    """
    length = min(COPY_TOKENS, model.shape.context // 2)
    try:
        first, second = (model.tokenizer.encode(TEXT, opening=opening)[:length] for opening in (True, False))
    except InputError:  # a model of characters may lack some
        return None
    if len(second) < FEWEST_COPY_TOKENS:
        return None
    queries = len(second) // 3
    attention, value_norms = _attention_of_last(model, [*first, *second], queries)
    # An entry adds its attention times its value to a head's output. Values have another scale in each layer.
    weights = attention * value_norms / value_norms[..., DEFAULT_FIRST:].mean((1, 2), keepdims=True)
    needs = weights[..., DEFAULT_FIRST : -2 * queries].sum(-1).ravel() ** EXPONENT
    if not 0 < needs.sum() < np.inf:
        return None
    return tuple(np.maximum(LEAST_SHARE, MEAN_SHARE * needs / needs.mean()).round().astype(int).tolist())


def _attention_of_last(model: Model, tokens: Sequence[int], queries: int) -> tuple[Floats, Floats]:
    """Return the attention that the last `queries` tokens pay, and the values' norms, as [layers, kv_heads, tokens]."""
    backend, heads, size = model.backend, model.shape.cache_heads, (model.shape.layers, -1, len(tokens))
    reader = Reader(backend, Log(array("I", tokens), [Switch(0, Full(), "rebuild")]))
    sums = np.zeros((1, heads * len(tokens)), backend.tally_dtype)
    while room := reader.prepare():
        chunk = reader.take(min(room, queries))
        is_counted = reader.position + np.arange(len(chunk.tokens)) >= len(tokens) - queries
        chunk.tallies = Tallies(sums, np.arange(heads) * len(tokens), is_counted.astype(np.int64))
        reader.accept(chunk, model.decoder.read([chunk]))
    return sums.astype(np.float32).reshape(size), reader.cache.contents().value_norms(backend.codec).reshape(size)
