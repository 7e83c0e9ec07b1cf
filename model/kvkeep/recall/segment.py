"""A segment: consecutive passages of an index. It is immutable, so forks share it, and it is stored as one part."""

import hashlib
import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from enum import IntFlag
from itertools import chain, count
from typing import Any, Self

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from kvkeep.checksum import is_intact, sealed
from kvkeep.recall.corpus import Corpus, name_of
from kvkeep.recall.keys import implied_keys, index_keys, owned_keys, speaker_key
from kvkeep.recall.passages import Passage
from kvkeep.recall.terms import asks, terms

FORMAT = 1  # of a stored segment. Raise it whenever passages or keys come to be made in another way.
CORRECTION = re.compile(
    r"\b(?:actually|correction|changed|no longer|instead|is now|I meant|not any ?more)\b", re.IGNORECASE
)


class Trait(IntFlag):
    WHOLE_MESSAGE = 1
    ASKS = 2  # it ends in a question mark
    ONLY_ASKS = 4  # and it states nothing before that
    CORRECTS = 8
    BY_ASSISTANT = 16  # who has no name, and so is not one of several people
    NAMED = 32  # its speaker has a name


@dataclass(frozen=True, eq=False)
class Segment:
    # For each passage:
    spans: NDArray[np.uint32]  # [passages, 2]
    traits: NDArray[np.uint8]
    word_counts: NDArray[np.uint16]
    digests: NDArray[np.uint64]  # of its text, by which its vector is found again after an edit
    vectors: NDArray[np.int8]  # [passages, dimensions]. There are no dimensions until one has been embedded.
    scales: NDArray[np.float32]  # 0 if it has not been embedded
    # For each key of each passage, in the keys' order:
    keys: NDArray[np.uint32]
    owners: NDArray[np.uint16]
    # The stream from the end of the segment before to the end of this one, which shows whether that has changed.
    tokens: NDArray[np.uint32]
    id: int = field(default_factory=count().__next__, init=False)  # no other segment in this process has it

    def __len__(self) -> int:
        return len(self.spans)

    @property
    def end(self) -> int:
        return int(self.spans[-1, 1])

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self._arrays().values())

    def _arrays(self) -> dict[str, NDArray[Any]]:
        return {name: array for name, array in vars(self).items() if name != "id"}

    @classmethod
    def of(cls, passages: Sequence[Passage], corpus: Corpus, start: int) -> Self:
        """Build a segment from these passages. `start` is the position at which the previous segment ends."""
        words = [terms(passage.text) for passage in passages]
        keys = list(map(_keys, passages, words))
        every_key = np.fromiter(chain.from_iterable(keys), np.uint32)
        order = np.argsort(every_key, kind="stable")
        digests = (hashlib.blake2b(each.text.encode(), digest_size=8).digest() for each in passages)
        return cls(
            spans=np.array([passage[:2] for passage in passages], np.uint32),
            traits=np.array(list(map(_traits, passages)), np.uint8),
            word_counts=np.array(list(map(len, words)), np.uint16),
            digests=np.frombuffer(b"".join(digests), np.uint64),
            vectors=np.zeros((len(passages), 0), np.int8),
            scales=np.zeros(len(passages), np.float32),
            keys=every_key[order],
            owners=np.repeat(np.arange(len(passages), dtype=np.uint16), list(map(len, keys)))[order],
            tokens=np.array(corpus.tokens[start : passages[-1].stop], np.uint32),
        )

    def first(self, number: int) -> "Segment":
        kept, length = self.owners < number, len(self.tokens) - self.end + int(self.spans[number - 1, 1])
        own = {name: getattr(self, name)[:number].copy() for name in PER_PASSAGE}
        return Segment(**own, keys=self.keys[kept], owners=self.owners[kept], tokens=self.tokens[:length].copy())

    def joined(self, later: "Segment") -> "Segment":
        """Return this segment followed by `later`, which has no vectors yet."""
        later = replace(
            later, vectors=np.zeros((len(later), self.vectors.shape[1]), np.int8), owners=later.owners + len(self)
        )
        both = {name: np.concatenate((array, getattr(later, name))) for name, array in self._arrays().items()}
        order = np.argsort(both["keys"], kind="stable")
        return Segment(**both | {"keys": both["keys"][order], "owners": both["owners"][order]})

    def with_vectors(self, found: dict[int, tuple[NDArray[np.int8], float]]) -> "Segment":
        """Return a copy with more vectors. `found` has a vector and its scale for some of the passages."""
        if not found:
            return self
        vectors, scales = zip(*found.values(), strict=True)
        own = self.vectors.copy() if self.vectors.size else np.zeros((len(self), len(vectors[0])), np.int8)
        segment = replace(self, vectors=own, scales=self.scales.copy())
        segment.vectors[list(found)], segment.scales[list(found)] = vectors, scales
        return segment

    def encode(self, embedder: str) -> bytes:
        """Serialise the segment as a safetensors file followed by its CRC-32.

        The tokens are not stored, only their count and checksum.
        """
        check = np.array(
            [FORMAT, len(self.tokens), zlib.crc32(self.tokens.data), zlib.crc32(embedder.encode())], np.uint32
        )
        data = safetensors.numpy.save(
            {name: array for name, array in self._arrays().items() if name != "tokens"} | {"check": check}
        )
        return sealed(data)

    @classmethod
    def decode(cls, data: bytes, corpus: Corpus, start: int, embedder: str) -> Self | None:
        """Deserialise a segment, or return None if it is damaged or does not match the corpus's tokens.

        Vectors that another embedder made are dropped.
        """
        if len(data) < 12 or not is_intact(data):
            return None
        arrays = safetensors.numpy.load(data[:-4])
        format, length, checksum, made_by = arrays.pop("check").tolist()
        tokens = np.frombuffer(corpus.tokens[start : start + length], np.uint32)
        if (format, checksum) != (FORMAT, zlib.crc32(tokens.data)) or arrays["spans"][-1, 1] != start + len(tokens):
            return None
        if made_by != zlib.crc32(embedder.encode()):
            arrays |= {"vectors": arrays["vectors"][:, :0].copy(), "scales": np.zeros_like(arrays["scales"])}
        return cls(**arrays, tokens=tokens)


PER_PASSAGE = [each.name for each in fields(Segment) if each.name not in ("keys", "owners", "tokens", "id")]


def _keys(passage: Passage, words: list[str]) -> set[int]:
    found = set(chain.from_iterable(map(index_keys, words)))
    name = name_of(passage.message) if passage.message else ""
    if name or not passage.message or passage.message.role == "user":
        found.update(owned_keys(passage.text), implied_keys(passage.text))
    found.update(map(speaker_key, name.split()))
    return found


def _traits(passage: Passage) -> int:
    message, text = passage.message, passage.text
    traits = Trait.WHOLE_MESSAGE.value if passage.is_whole else 0
    if asks(text):
        traits |= Trait.ASKS if ". " in text or "! " in text else Trait.ASKS | Trait.ONLY_ASKS
    if CORRECTION.search(text):
        traits |= Trait.CORRECTS
    if message and name_of(message):
        traits |= Trait.NAMED
    elif message and message.role == "assistant":
        traits |= Trait.BY_ASSISTANT
    return traits
