"""A model's tokenizer."""

import hashlib
import json
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import tokenizers

from kvkeep.errors import InputError, ModelError
from kvkeep.text.stream import Detokenizer


class Tokenizer:
    def __init__(self, folder: Path, embedding_rows: int, by_character: bool = False) -> None:
        try:
            self.inner = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        except Exception as error:
            raise ModelError(f"cannot read tokenizer.json: {error}") from error
        self.inner.no_truncation()
        self.inner.no_padding()
        vocabulary = self.inner.get_vocab()
        # Embeddings are often padded with rows that stand for no text.
        self.size = min(max(vocabulary.values()) + 1, embedding_rows)
        added = self.inner.get_added_tokens_decoder()
        self.special = {id: token.content for id, token in added.items() if token.special}  # `decode` leaves these out
        self._alphabet = frozenset(vocabulary) if by_character else None

    def encode(self, text: str, *, opening: bool = False, param: str = "prompt") -> list[int]:
        """Tokenise text. `opening` adds what the model expects at the start of a stream, such as a BOS token."""
        self.check(text, param)
        # The batch method releases the GIL, which `inner.encode` does not.
        return self.inner.encode_batch_fast([text], add_special_tokens=opening)[0].ids

    def encode_plain(self, text: str) -> list[int]:
        """Tokenise a user's short text, leaving out any special token that it spells."""
        return [token for token in self.encode(text) if token not in self.special]

    def decode(self, tokens: Sequence[int]) -> str:
        return self.inner.decode(list(tokens))

    def pieces(self, tokens: Sequence[int], before: Sequence[int] = ()) -> list[str]:
        """Return each token's text, special tokens included.

        When a character spans several tokens, it appears in the last one's piece.
        """
        detokenizer = Detokenizer(partial(self.inner.decode, skip_special_tokens=False), before)
        return [detokenizer.add(token) for token in tokens]

    def digest(self) -> str:
        """Return a hash of the vocabulary. Two tokenizers have the same digest if their ids mean the same."""
        return hashlib.sha256(json.dumps(sorted(self.inner.get_vocab().items())).encode()).hexdigest()

    def check(self, text: str, param: str) -> None:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            problem = f"a lone surrogate at character {error.start}"
            raise InputError(f"{param} has {problem}; send both halves of the pair, or neither", param) from error
        if self._alphabet is not None:
            check_alphabet(text, self._alphabet, param)


def check_alphabet(text: str, alphabet: frozenset[str], param: str) -> None:
    if unknown := set(text) - alphabet:
        at = min(map(text.index, unknown))
        line, column = text.count("\n", 0, at) + 1, at - text.rfind("\n", 0, at)
        others = f", and {len(unknown) - 1} other such characters" if len(unknown) > 1 else ""
        raise InputError(
            f"{param} has {text[at]!r} (U+{ord(text[at]):04X}) at line {line}, column {column}{others}: "
            "the model's vocabulary is printable ASCII, so replace or remove them",
            param,
        )
