"""The text and the bytes of individual tokens."""

import itertools
import re
from collections.abc import Sequence

from kvkeep.text.stream import PARTIAL
from kvkeep.text.tokenizer import Tokenizer

# Byte-level tokenizers write the printable bytes as themselves, and the others as the characters from 256 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTES = {chr(byte): byte for byte in _PRINTABLE}
_BYTES |= {chr(256 + rank): byte for rank, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))}


class Vocabulary(dict[int, str]):
    """Maps a token id to its text in the middle of a stream, decoded on first use. Partial characters are U+FFFD."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.special = set(tokenizer.special)
        # Some tokenizers drop the first token's leading space, so each is decoded after a letter.
        self._letter = tokenizer.encode("a")
        self._skip = len(tokenizer.decode(self._letter))

    def __missing__(self, token: int) -> str:
        text = self[token] = self.tokenizer.inner.decode([*self._letter, token], False)[self._skip :]
        return text

    def pieces(self, tokens: Sequence[int]) -> list[str]:
        """Return the same as `Tokenizer.pieces`, but many times faster on a long text."""
        pieces = list(map(self.__getitem__, tokens))
        if PARTIAL in "".join(pieces):
            start = 0
            for partial, run in itertools.groupby([PARTIAL in piece for piece in pieces]):
                stop = start + len(list(run))
                if partial:
                    pieces[start:stop] = self.tokenizer.pieces(tokens[start:stop], self._letter)
                start = stop
        return pieces

    def utf8(self, token: int) -> bytes:
        """Return the token's raw bytes, even if they are only part of a character."""
        if PARTIAL in self[token]:
            name = self.tokenizer.inner.id_to_token(token) or ""
            if byte := re.fullmatch("<0x([0-9A-F]{2})>", name):
                return bytes.fromhex(byte[1])
            if set(name) <= _BYTES.keys():
                return bytes(map(_BYTES.__getitem__, name))
        return self[token].encode()
