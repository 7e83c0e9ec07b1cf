"""Tokenises a rendered chat so that only the template, and never a message, can give a special token."""

import re
import secrets

import tokenizers

from kvkeep.text.tokenizer import Tokenizer

# A lone surrogate, which no accepted text has, so that no message can forge or undo it.
ESCAPE = "\ud800"


class Encoder:
    """A copy of the tokenizer that reads special tokens' text as plain text, and knows them by secret aliases.

    The whole text is then tokenised in one piece, as in training. Piece by piece, many tokenizers would add spaces.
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
        return self._starts.sub(ESCAPE, content)

    def encode(self, parts: list[str]) -> tuple[list[int], list[int], list[bool]]:
        """The tokens of the joined parts, the token in which each part begins, and whether it begins with it."""
        parts = [self.special.sub(lambda found: self._aliases[found[0]], part).replace(ESCAPE, "") for part in parts]
        # Unlike `encode`, this lets other threads run meanwhile.
        encoding = self._inner.encode_batch(["".join(parts)], add_special_tokens=False)[0]
        offsets, starts, clean, character, token = encoding.offsets, [], [], 0, 0
        for part in parts:
            while token < len(offsets) and offsets[token][1] <= character:
                token += 1
            starts.append(token)
            clean.append(token == len(offsets) or offsets[token][0] >= character)
            character += len(part)
        return [self._ids.get(id, id) for id in encoding.ids], starts, clean
