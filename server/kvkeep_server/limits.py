"""The fixed limits on a request. docs/api.md states them."""

from collections.abc import Sequence

from kvkeep.text.tokenizer import Tokenizer
from kvkeep_server.errors import ApiError

BODY_BYTES = 8 << 20
NESTING = 32
PROMPT_TOKENS = 262_144
PROMPT_CHARACTERS = 2_000_000  # checked first, since counting the tokens of so much text is slow
MAX_TOKENS = 65_536
STOP_STRINGS = 32
STOP_CHARACTERS = 256


def check_limit(param: str, count: int, limit: int, unit: str, remedy: str) -> None:
    if count > limit:
        raise ApiError(413, "limit_exceeded", f"{param} has {count} {unit}, and the limit is {limit}; {remedy}", param)


def check_text(param: str, texts: Sequence[str], tokenizer: Tokenizer, remedy: str) -> None:
    """Refuse what has far too many tokens without tokenising it whole, which could take a gigabyte."""
    characters, piece, tokens = sum(map(len, texts)), 1 << 16, 0
    check_limit(param, characters, PROMPT_CHARACTERS, "characters", remedy)
    if 4 * characters <= PROMPT_TOKENS:
        return
    for text in texts:
        for at in range(0, len(text), piece):
            # A lone surrogate is reported later, with its place in the whole text.
            part = text[at : at + piece].encode(errors="ignore").decode()
            tokens += len(tokenizer.inner.encode_batch_fast([part])[0]) - 8  # a cut may add a few
            check_limit(param, tokens, PROMPT_TOKENS, "tokens or more", remedy)
