"""Tokenises a rendered chat so that special tokens can come only from the template, never from a message."""

import os
import re
import secrets
from collections.abc import Iterable
from itertools import groupby
from typing import Any

import tokenizers

from kvkeep.text.tokenizer import Tokenizer

# It is secret, so no message can forge or undo an escape. It is plain ASCII, so a template's filters leave it as it is.
ESCAPE = secrets.token_hex(12)
# Some tokenizers have these as tokens of their own without calling them special.
TAGS = ("<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>")
CONTROL = re.compile(r"<[|\uff5c].+[|\uff5c]>")


class Encoder:
    """A copy of the tokenizer that treats special tokens' names as plain text, and emits them only for secret aliases.

    The template's special tokens are replaced by their aliases, so the whole text can be tokenised in one piece, as in
    training. Many tokenizers would add spaces if it were tokenised piece by piece.
    """

    def __init__(self, tokenizer: Tokenizer, template: str = "") -> None:
        """Copy the tokenizer, and add an alias for each control token. `template` is the chat template's source."""
        self._inner = _copy(tokenizer.inner)
        self._inner.encode_special_tokens = True
        added = self._inner.get_added_tokens_decoder()
        controls = {id: token.content for id, token in added.items() if _is_control(token, template)}
        aliased = {id: token for id, token in added.items() if id in controls or token.content in TAGS}
        self._inner.add_special_tokens([token.content for token in aliased.values() if not token.special])
        secret = secrets.token_hex(12)
        self._aliases = {token.content: f"<{secret}{id}>" for id, token in aliased.items()}
        self._inner.add_tokens(
            [
                tokenizers.AddedToken(
                    self._aliases[each.content], lstrip=each.lstrip, rstrip=each.rstrip, normalized=False
                )
                for each in aliased.values()
            ]
        )
        self._ids = {self._inner.token_to_id(self._aliases[token.content]): id for id, token in aliased.items()}
        special, with_tags = _any_of(controls.values()), _any_of(self._aliases)
        self._starts = {False: re.compile(f"(?={special})"), True: re.compile(f"(?={with_tags})")}
        self.special = re.compile(f"(?<!{ESCAPE}){special}")
        self._aliased = re.compile(f"(?<!{ESCAPE}){with_tags}")

    def escape(self, content: str, tags_too: bool = False) -> str:
        """Mark the names of special tokens in a message, so that `encode` treats them as plain text."""
        return self._starts[tags_too].sub(ESCAPE, content)

    def escape_value(self, value: Any) -> Any:
        """Escape every string in a JSON value."""
        if isinstance(value, dict):
            return {self.escape_value(key): self.escape_value(each) for key, each in value.items()}
        if isinstance(value, list):
            return list(map(self.escape_value, value))
        return self.escape(value, tags_too=True) if isinstance(value, str) else value

    def encode(self, parts: list[str]) -> tuple[list[int], list[int], list[bool]]:
        """Tokenise the joined parts.

        Returns the tokens, the index of the token in which each part begins, and whether each part begins on a token
        boundary.
        """
        parts = [self._aliased.sub(lambda found: self._aliases[found[0]], part).replace(ESCAPE, "") for part in parts]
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


def _copy(tokenizer: tokenizers.Tokenizer) -> tokenizers.Tokenizer:
    """Return a copy that encodes alike, and shares the vocabulary and merges, which can take over 100 MB."""
    copy = tokenizers.Tokenizer(tokenizer.model)
    for step in ("normalizer", "pre_tokenizer", "post_processor"):
        setattr(copy, step, getattr(tokenizer, step))
    copy.add_tokens([token for _, token in sorted(tokenizer.get_added_tokens_decoder().items())])
    return copy


def _is_control(token: tokenizers.AddedToken, template: str) -> bool:
    """Whether a token is a control token, which frames messages.

    The `special` flag is not enough: some tokenizers, such as DeepSeek's, do not set it on their role tokens.
    """
    is_written = token.content in template and not token.content.isspace() and not token.content.isalnum()
    return token.special or (token.content not in TAGS and (is_written or bool(CONTROL.fullmatch(token.content))))


def _any_of(names: Iterable[str]) -> str:
    """Return a regular expression that matches any of the names, preferring the longest.

    Names with a common prefix share a branch, as in a trie. Some vocabularies have thousands, which would otherwise be
    tried one by one.
    """
    branches = []
    for _, alike in groupby(sorted(set(names), reverse=True), key=lambda name: name[:1]):
        group = list(alike)
        start = os.path.commonprefix(group)  # noqa: RUF071
        branches.append(re.escape(start) + (_any_of(name[len(start) :] for name in group) if group[1:] else ""))
    return f"(?:{'|'.join(branches)})" if branches else "(?!)"
