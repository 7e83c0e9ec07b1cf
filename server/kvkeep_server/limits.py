"""The fixed limits on a request. docs/api.md states them."""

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
