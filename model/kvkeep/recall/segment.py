"""A segment: consecutive passages of an index. It is immutable, so forks share it, and it is stored as one part.

A segment holds no position in the stream, so it still serves when an edit before it has moved its text.
"""

import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import IntFlag
from itertools import chain, count
from typing import Any, Self

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from kvkeep.checksum import is_intact, sealed
from kvkeep.recall.corpus import Corpus
from kvkeep.recall.excerpt import Excerpt
from kvkeep.recall.keys import implied_keys, index_keys, owned_keys, speaker_key
from kvkeep.recall.layout import Form
from kvkeep.recall.passages import Passage, reach
from kvkeep.recall.terms import asks, terms

FORMAT = 2  # of a stored segment. Raise it whenever passages or keys come to be made in another way.
FEWEST_PASSAGES, MOST_PASSAGES = 256, 1024  # in a segment, of which only the last may have fewer
PER_PASSAGE = ("spans", "traits", "levels", "word_counts", "digests", "vectors", "scales")
ASSISTANT_LABELS = ("assistant", "ai", "bot", "chatgpt")
Vector = tuple[NDArray[np.int8], float]  # integers, and the scale that makes them a unit vector
CORRECTION = re.compile(
    r"\b(?:actually|correction|changed|no longer|instead|is now|I meant|not any ?more)\b", re.IGNORECASE
)


class Trait(IntFlag):
    WHOLE_MESSAGE = 1  # or a whole turn of a transcript
    ASKS = 2  # it ends in a question mark
    ONLY_ASKS = 4  # and it states nothing before that
    CORRECTS = 8
    BY_ASSISTANT = 16  # who has no name, and so is not one of several people
    NAMED = 32  # its speaker has a name
    LABELLED = 64  # its text begins with its speaker's name or role
    OPENS_MESSAGE = 128
    ENTRY = 256  # this one and the next two are its `Form`
    HEAD = 512
    SPEECH = 1024


FORM_TRAITS = {
    Form.TEXT: 0,
    Form.ENTRY: Trait.ENTRY.value,
    Form.HEAD: Trait.HEAD.value,
    Form.MESSAGE: Trait.WHOLE_MESSAGE.value,
    Form.SPEECH: Trait.SPEECH.value,
}


def ends_segment(number: int, digest: int) -> bool:
    """Whether a segment ends with its passage `number`, counted from 1, which has this digest.

    The text decides, and not the count alone. So after an edit, segments soon end where they ended before.
    """
    return number >= MOST_PASSAGES or (number >= FEWEST_PASSAGES and digest % FEWEST_PASSAGES == 0)


@dataclass(frozen=True, eq=False)
class Segment:
    # For each passage:
    spans: NDArray[np.uint32]  # [passages, 2], counted from the end of the segment before
    traits: NDArray[np.uint16]
    levels: NDArray[np.uint8]  # in the outline
    word_counts: NDArray[np.uint16]
    digests: NDArray[np.uint64]  # of its text, by which its vector is found again after an edit
    vectors: NDArray[np.int8]  # [passages, dimensions]. There are no dimensions until one has been embedded.
    scales: NDArray[np.float32]  # 0 if it has not been embedded
    # For each key of each passage, in the keys' order:
    keys: NDArray[np.uint32]
    owners: NDArray[np.uint16]
    excerpt: Excerpt | None  # None if it was stored for other text, and only its vectors are of use
    id: int = field(default_factory=count().__next__, init=False)  # no other segment in this process has it

    def __len__(self) -> int:
        return len(self.spans)

    @property
    def length(self) -> int:
        """The number of tokens that it covers."""
        return int(self.spans[-1, 1])

    @property
    def is_closed(self) -> bool:
        """Whether the passage after its last belongs to another segment."""
        return ends_segment(len(self), int(self.digests[-1]))

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self._arrays().values()) + (self.excerpt.nbytes if self.excerpt else 0)

    def _arrays(self) -> dict[str, NDArray[Any]]:
        return {name: getattr(self, name) for name in (*PER_PASSAGE, "keys", "owners")}

    @classmethod
    def of(cls, passages: Sequence[Passage], corpus: Corpus, start: int) -> Self:
        """Build a segment from these passages. `start` is the position at which the previous segment ends."""
        words = [terms(passage.text) for passage in passages]
        keys = list(map(_keys, passages, words))
        every_key = np.fromiter(chain.from_iterable(keys), np.uint32)
        order = np.argsort(every_key, kind="stable")
        return cls(
            spans=np.array([(each.start - start, each.stop - start) for each in passages], np.uint32),
            traits=np.array(list(map(_traits, passages)), np.uint16),
            levels=np.array([passage.cut.level for passage in passages], np.uint8),
            word_counts=np.array(list(map(len, words)), np.uint16),
            digests=np.array([passage.digest for passage in passages], np.uint64),
            vectors=np.zeros((len(passages), 0), np.int8),
            scales=np.zeros(len(passages), np.float32),
            keys=every_key[order],
            owners=np.repeat(np.arange(len(passages), dtype=np.uint16), list(map(len, keys)))[order],
            excerpt=Excerpt.of(corpus, start, reach(corpus, passages[-1].stop)),
        )

    def after(self, earlier: "Segment", number: int) -> "Segment":
        """Return this segment, which has no vectors yet, with the first `number` passages of `earlier` before it.

        Both must count their spans from the same position.
        """
        own = replace(self, vectors=np.zeros((len(self), earlier.vectors.shape[1]), np.int8))
        both = {name: np.concatenate((getattr(earlier, name)[:number], getattr(own, name))) for name in PER_PASSAGE}
        kept = earlier.owners < number
        keys = np.concatenate((earlier.keys[kept], self.keys))
        owners, order = np.concatenate((earlier.owners[kept], self.owners + number)), np.argsort(keys, kind="stable")
        return Segment(**both, keys=keys[order], owners=owners[order], excerpt=self.excerpt)

    def with_vectors(self, found: dict[int, Vector]) -> "Segment":
        """Return a copy with more vectors. `found` has a vector and its scale for some of the passages."""
        if not found:
            return self
        vectors, scales = zip(*found.values(), strict=True)
        own = self.vectors.copy() if self.vectors.size else np.zeros((len(self), len(vectors[0])), np.int8)
        segment = replace(self, vectors=own, scales=self.scales.copy())
        segment.vectors[list(found)], segment.scales[list(found)] = vectors, scales
        return segment

    def without_vectors(self) -> "Segment":
        return replace(self, vectors=self.vectors[:, :0].copy(), scales=np.zeros_like(self.scales))

    def known_vectors(self, count: int | None = None) -> dict[int, Vector]:
        """Return the vectors of its first `count` passages, or of all, by the passages' digests."""
        rows = np.flatnonzero(self.scales[:count])
        return {int(self.digests[row]): (self.vectors[row], float(self.scales[row])) for row in rows}

    def encode(self, embedder: str) -> bytes:
        """Serialise the segment as a safetensors file followed by its CRC-32.

        The excerpt is not stored, only its size and checksum.
        """
        size, checksum = (self.excerpt.size, self.excerpt.checksum()) if self.excerpt else (0, 0)
        check = np.array([FORMAT, size, checksum, zlib.crc32(embedder.encode())], np.uint32)
        return sealed(safetensors.numpy.save(self._arrays() | {"check": check}))

    @classmethod
    def decode(cls, data: bytes, corpus: Corpus, start: int, embedder: str) -> "Segment | None":
        """Deserialise a segment that begins at `start`, or return None if it is damaged or has another format.

        It has no excerpt if it does not match the corpus. Vectors that another embedder made are dropped.
        """
        if len(data) < 12 or not is_intact(data):
            return None
        arrays = safetensors.numpy.load(data[:-4])
        format, size, checksum, made_by = arrays.pop("check").tolist()
        if format != FORMAT:
            return None
        excerpt = Excerpt.of(corpus, start, start + size)
        segment = cls(**arrays, excerpt=excerpt if size and excerpt.checksum() == checksum else None)
        return segment if made_by == zlib.crc32(embedder.encode()) else segment.without_vectors()


def _speaker(passage: Passage) -> tuple[str, str]:
    """Return the name of the passage's speaker, if there is one, and their role. A label in the text comes first."""
    label, message = passage.cut.speaker, passage.message
    if label.casefold() in ASSISTANT_LABELS:
        return "", "assistant"
    if label.casefold() in ("user", "human"):
        return "", "user"
    return label or (message.name if message else ""), message.role if message else "user"


def _keys(passage: Passage, words: list[str]) -> set[int]:
    found = set(chain.from_iterable(map(index_keys, words)))
    name, role = _speaker(passage)
    if name or role == "user":
        found.update(owned_keys(passage.text), implied_keys(passage.text))
    found.update(map(speaker_key, name.split()))
    return found


def _traits(passage: Passage) -> int:
    (name, role), text = _speaker(passage), passage.text
    traits = FORM_TRAITS[passage.cut.form]
    if asks(text):
        traits |= Trait.ASKS if ". " in text or "! " in text else Trait.ASKS | Trait.ONLY_ASKS
    if CORRECTION.search(text):
        traits |= Trait.CORRECTS
    if name or role == "assistant":
        traits |= Trait.NAMED if name else Trait.BY_ASSISTANT
    if passage.cut.speaker:
        traits |= Trait.LABELLED
    if passage.opens_message:
        traits |= Trait.OPENS_MESSAGE
    return traits
