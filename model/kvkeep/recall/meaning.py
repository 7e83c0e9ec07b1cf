"""Compares a query with passages by meaning, using an embedding model of the E5 family that transformers runs."""

import threading
from collections.abc import Mapping, Sequence

import numba
import numpy as np
from numpy.typing import NDArray

from kvkeep.backends.base import Floats
from kvkeep.errors import InputError, ModelError
from kvkeep.recall.corpus import Corpus
from kvkeep.recall.embedding_model import EmbeddingModel
from kvkeep.recall.index import Index
from kvkeep.recall.segment import Vector
from kvkeep.recall.sentence_encoder import SentenceEncoder
from kvkeep.text.tokenizer import Tokenizer

BACKLOG = 1024  # the most passages that one turn embeds, newest first
MOST_TOKENS = 256  # of one text


class Embedder:
    """Embeds passages and queries for recall by meaning.

    It is thread-safe. It works on the caller's thread and releases the GIL, so callers do not wait for each other.
    """

    def __init__(self, name: str) -> None:
        self.name, self.embedded, self._counting = name, 0, threading.Lock()
        self.model = EmbeddingModel(name)
        try:
            self._encoder = SentenceEncoder(self.model, is_int8=True)
        except ModelError as error:
            remedy = "give --embedding-model a folder that has it, or use --recall-by words"
            raise ModelError(f"cannot load the embedding model {name!r}: {error}. Or {remedy}", "recall_by") from error
        [(vector, _)] = self.embed("query", ["a"])
        _dot_products(vector[None], vector)  # compiles it

    def embed(self, kind: str, texts: Sequence[str]) -> list[Vector]:
        """Return the texts' embeddings, quantised to int8. As E5 was trained, `kind` is "query" or "passage"."""
        most = min(MOST_TOKENS, self._encoder.most_tokens)
        tokens = [self._encoder.tokenize(f"{kind}: {text}", most) for text in texts]
        return list(map(_quantised, self._encoder.embed(tokens)))

    def catch_up(self, index: Index, corpus: Corpus, tokenizer: Tokenizer, lent: Mapping[int, Vector]) -> Index:
        """Return the index with vectors added for the passages that lack one: at most BACKLOG, newest first.

        `lent` has vectors that need not be made again, by their passages' digests. They count against BACKLOG all the
        same, so that the result does not depend on what happened to be in memory.
        """
        missing = np.flatnonzero(index.column("scales") == 0)[-BACKLOG:]
        digests = dict(zip(missing.tolist(), index.column("digests")[missing].tolist(), strict=True))
        new = {digest: index.span(passage) for passage, digest in digests.items() if digest not in lent}
        texts = [tokenizer.decode(corpus.tokens[start:stop]).strip() for start, stop in new.values()]
        made = dict(zip(new, self.embed("passage", texts), strict=True))
        with self._counting:
            self.embedded += len(made)
        return index.with_vectors({passage: made.get(digest) or lent[digest] for passage, digest in digests.items()})

    def similarities(self, index: Index, query: str) -> Floats:
        """Return each passage's cosine with the query, or 0 for a passage that has no vector."""
        [(vector, scale)] = self.embed("query", [query])
        return scale * np.concatenate(
            [_dot_products(segment.vectors, vector) * segment.scales for segment in index.segments]
        )


def _quantised(vector: Floats) -> Vector:
    integers = np.rint(vector * (127 / np.abs(vector).max())).astype(np.int8)
    return integers, 1 / float(np.linalg.norm(integers.astype(np.float32)))


@numba.njit(nogil=True, cache=True)
def _dot_products(vectors: NDArray[np.int8], query: NDArray[np.int8]) -> Floats:
    """Return the dot product of each int8 vector with the query.

    numpy would first convert every vector to floats, which takes ten times as long.
    """
    products = np.empty(len(vectors), np.float32)
    for row in range(len(vectors)):
        total = np.int32(0)
        for at in range(vectors.shape[1]):
            total = np.int32(total + np.int32(vectors[row, at]) * np.int32(query[at]))
        products[row] = total
    return products


def load_embedder(recall_by: str, name: str) -> Embedder | None:
    if recall_by not in ("words", "meaning"):
        raise InputError(f"recall_by is {recall_by!r}; use words or meaning", "recall_by")
    return Embedder(name) if recall_by == "meaning" else None
