"""Fits the codebooks of `int4` K/V to a model, which reads a short sample text for that as it loads.

The text is fixed, so the codebooks depend only on the model, and what a session stores does not depend on any other.
"""

import hashlib
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from kvkeep.backends.base import Backend, Chunk
from kvkeep.backends.codebook import Codebook
from kvkeep.backends.shape import Shape
from kvkeep.backends.state import FixedState
from kvkeep.errors import InputError
from kvkeep.models.decoder import Decoder
from kvkeep.text.tokenizer import Tokenizer

SAMPLE = """The mill had stood empty for nine years when Mrs. Adeyemi bought it, and nobody in the village thought \
that she would stay the winter. "You will never get the wheel to turn," said her neighbour; but she only laughed, and \
asked him whether he had a ladder to lend. It was, as he afterwards admitted, the beginning of their friendship.

User: Hi! Can you tell me why my bread doesn't rise? I used 500 g of flour and 7 g of yeast.
Assistant: Of course. There are three likely causes:

1. **Old yeast.** Stir some into warm water, and see if it foams within 10 minutes.
2. **A cold kitchen.** Dough rises best at about 26 °C.

What should I do next, then?

## Results (2019-2023)
The median income of households grew by 4.8%, although the effect was not significant in rural districts [12]. Under \
Section 3(b), the Council may refuse any application which, in its opinion, is incomplete.

```python
def mean_price(orders: list[dict]) -> float:
    total = 0
    for order in orders:
        if order["status"] != "cancelled":
            total += order.get("price", 0)  # in cents
    return total / len(orders)
```
{"name": "get_weather", "arguments": {"city": "Lagos", "days": 3, "metric": true}}
ERROR 14:02:57 could not open /var/lib/app/index.db: <Permission denied>

Le train est parti sans nous. Wir warten seit einer Stunde. ¿Dónde está la estación? 今天的天气很好。Спасибо за помощь.

If x^2 - 5x + 6 = 0, then x = 2 or x = 3. I am sorry that I could not write to you sooner, my dear; we have all been \
so very busy, and there is so much to tell.
"""
MOST_TOKENS, CHUNK_TOKENS = 512, 64


def fit_codebooks(backend: Backend, decoder: Decoder, tokenizer: Tokenizer) -> list[Codebook]:
    """Return a codebook for the growing layers, and one for any sliding layers. The backend must still store floats."""
    tokens = _sample_tokens(tokenizer)[: min(MOST_TOKENS, backend.shape.context)]
    shapes = backend.shape, backend.shape.sliding
    samples = [_Sample(shape, len(tokens), backend.precision.kv) for shape in shapes if shape]
    heads, state = backend.shape.cache_heads, FixedState(backend)
    slab, head_starts, read = backend.slab(heads * len(tokens)), np.arange(heads) * len(tokens), 0
    while count := state.room(min(CHUNK_TOKENS, len(tokens) - read)):
        held, order, zeros = np.full(heads, read), np.arange(read), np.zeros(count, np.int64)
        chunk = Chunk(slab, tokens[read : read + count], read, head_starts, held, order, zeros, zeros)
        state.stage(chunk)
        views = [chunk, chunk.sliding] if chunk.sliding else [chunk]
        for view in views:
            view.wants_queries = True
        decoder.read([chunk])
        for sample, view in zip(samples, views, strict=True):
            sample.add(view, read)
        slab.write(head_starts[:, None] + read + np.arange(count), chunk.fresh)
        state.accept(chunk, count)
        read += count
    return [Codebook.fit(sample.entries, sample.query_power) for sample in samples]


def digest_of(codebooks: Sequence[Codebook]) -> str:
    """Hash the codebooks. Rows mean nothing under others, and another device or release may fit different ones."""
    return hashlib.sha256(b"".join(each.numpy().tobytes() for book in codebooks for each in book.tensors)).hexdigest()


class _Sample:
    """What one kind of attention layer makes of the text."""

    def __init__(self, shape: Shape, tokens: int, dtype: torch.dtype) -> None:
        self.entries = torch.empty(shape.cache_heads, tokens, 2, shape.head_dim, dtype=dtype)
        self.query_power = torch.zeros(shape.cache_heads, shape.head_dim, dtype=torch.float64)

    def add(self, chunk: Chunk, first: int) -> None:
        self.entries[:, first : first + len(chunk.tokens)] = torch.as_tensor(chunk.fresh)
        queries: Tensor = chunk.queries.cpu().reshape(len(self.query_power), -1, self.query_power.shape[1])
        self.query_power += queries.double().square().sum(1)


def _sample_tokens(tokenizer: Tokenizer) -> list[int]:
    try:
        return tokenizer.encode(SAMPLE, opening=True)
    except InputError:  # a model of characters has only printable ASCII
        return tokenizer.encode(SAMPLE.encode("ascii", "ignore").decode(), opening=True)
