"""Tokenises a rendered chat so that special tokens can come only from the template, never from a message."""

import re
import secrets

import tokenizers

from kvkeep.text.tokenizer import Tokenizer

# A lone surrogate. Input that contains one is refused, so no message can forge or undo an escape.
ESCAPE = "\ud800"


class Encoder:
    """A copy of the tokenizer that treats special tokens' names as plain text, and emits them only for secret aliases.

    The template's special tokens are replaced by their aliases, so the whole text can be tokenised in one piece, as in
    training. Many tokenizers would add spaces if it were tokenised piece by piece.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._inner = tokenizers.Tokenizer.from_str(tokenizer.inner.to_str())
        self._inner.encode_special_tokens = True
        special = {id: token for id, token in self._inner.get_added_tokens_decoder().items() if token.special}
        secret = secrets.token_hex(12)
        self._aliases = {token.content: f"<{secret}{id}>" for id, token in special.items()}
        self._inner.add_tokens(
            [
                tokenizers.AddedToken(
                    self._aliases[each.content], lstrip=each.lstrip, rstrip=each.rstrip, normalized=False
                )
                for each in special.values()
            ]
        )
        self._ids = {self._inner.token_to_id(self._aliases[token.content]): id for id, token in special.items()}
        names = "|".join(map(re.escape, sorted(self._aliases, key=len, reverse=True))) or "(?!)"
        self._starts = re.compile(f"(?={names})")
        self.special = re.compile(f"(?<!{ESCAPE})(?:{names})")

    def escape(self, content: str) -> str:
        """Mark the names of special tokens in a message, so that `encode` treats them as plain text."""
        return self._starts.sub(ESCAPE, content)

    def encode(self, parts: list[str]) -> tuple[list[int], list[int], list[bool]]:
        """Tokenise the joined parts.

        Returns the tokens, the index of the token in which each part begins, and whether each part begins on a token
        boundary.
        """
        parts = [self.special.sub(lambda found: self._aliases[found[0]], part).replace(ESCAPE, "") for part in parts]
        # The batch method releases the GIL, which the tokenizer's `encode` does not.
        encoding = self._inner.encode_batch(["".join(parts)], add_special_tokens=False)[0]
        offsets, starts, clean, character, token = encoding.offsets, [], [], 0, 0
        for part in parts:
            while token < len(offsets) and offsets[token][1] <= character:
                token += 1
            starts.append(token)
            clean.append(token == len(offsets) or offsets[token][0] >= character)
            character += len(part)
        return [self._ids.get(id, id) for id in encoding.ids], starts, clean
