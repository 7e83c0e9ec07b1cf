"""Compares a query with passages by meaning, using an embedding model of the E5 family that transformers runs."""

import threading

import numba
import numpy as np
from numpy.typing import NDArray

from kvkeep.backends.base import Floats
from kvkeep.errors import InputError, ModelError
from kvkeep.recall.corpus import Corpus
from kvkeep.recall.embedding_model import EmbeddingModel
from kvkeep.recall.index import Index
from kvkeep.text.tokenizer import Tokenizer

BACKLOG = 1024  # the most passages that one turn embeds, newest first
MOST_TOKENS = 256  # of one text
Vector = tuple[NDArray[np.int8], float]  # integers, and the scale that makes them a unit vector


class Embedder:
    """Embeds passages and queries for recall by meaning.

    It is thread-safe. It works on the caller's thread and releases the GIL, so callers do not wait for each other.
    """

    def __init__(self, name: str) -> None:
        self.name, self.embedded, self._counting = name, 0, threading.Lock()
        self.model = EmbeddingModel(name)
        try:
            self._network = network = self.model.load()
            self._tokenizer = Tokenizer(network.folder, 1 << 32).inner
            self._tokenizer.enable_truncation(min(MOST_TOKENS, network.module.config.max_position_embeddings - 2))
        except ModelError as error:
            remedy = "give --embedding-model a folder that has it, or use --recall-by words"
            raise ModelError(f"cannot load the embedding model {name!r}: {error}. Or {remedy}", "recall_by") from error
        vector = self.embed("query", "a")[0]
        _dot_products(vector[None], vector)  # compiles it

    def embed(self, kind: str, text: str) -> Vector:
        """Return a text's embedding, quantised to int8. `kind` is "query" or "passage".

        As E5 was trained, the text gets `kind` as a prefix, and its hidden states are averaged.
        """
        tokens = self._tokenizer.encode_batch_fast([f"{kind}: {text}"])[0].ids
        mean = self._network.hidden_states(tokens).mean(0).numpy()
        integers = np.rint(mean * (127 / np.abs(mean).max())).astype(np.int8)
        return integers, 1 / float(np.linalg.norm(integers.astype(np.float32)))

    def catch_up(self, index: Index, corpus: Corpus, tokenizer: Tokenizer) -> Index:
        """Return the index with vectors added for the passages that lack one: at most BACKLOG, newest first."""
        segments, room = list(index.segments), BACKLOG
        for number, segment in reversed(list(enumerate(segments))):
            rows = np.flatnonzero(segment.scales == 0)[::-1][:room].tolist()
            spans = segment.spans + index.starts[number]
            texts = {row: tokenizer.decode(corpus.tokens[slice(*spans[row])]).strip() for row in rows}
            segments[number] = segment.with_vectors({row: self.embed("passage", text) for row, text in texts.items()})
            room -= len(rows)
        with self._counting:
            self.embedded += BACKLOG - room
        return Index(tuple(segments))

    def similarities(self, index: Index, query: str) -> Floats:
        """Return each passage's cosine with the query, or 0 for a passage that has no vector."""
        vector, scale = self.embed("query", query)
        return scale * np.concatenate(
            [_dot_products(segment.vectors, vector) * segment.scales for segment in index.segments]
        )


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
