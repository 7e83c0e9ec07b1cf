"""The fixed limits on a request. docs/api.md states them."""

from kvkeep.engine.plan import Generation
from kvkeep.errors import check_limit

BODY_BYTES = 8 << 20
FILE_BYTES = 64 << 20
NESTING = 32
BODY_VALUES = 1_200_000  # a body that is full of the shortest messages has fewer
FILE_VALUES = 4_000_000
OBJECT_KEYS = 16_384
SPEC_CHARACTERS = 16_384
PROMPT_TOKENS = 262_144
PROMPT_CHARACTERS = 2_000_000  # checked first, since counting the tokens of so much text is slow
MAX_TOKENS = 65_536
STOP_STRINGS = 32
STOP_CHARACTERS = 256
MESSAGES = 32_768
CALL_ID_CHARACTERS = 65_536  # some gateways put a thought's signature into the id
QUERY_CHARACTERS = 16_384
EMBEDDING_INPUTS = 2048


def check_spec(spec: object) -> None:
    check_limit("policy", len(str(spec)), SPEC_CHARACTERS, "characters", "shorten it")


def check_generation(generation: Generation) -> None:
    """Check the limits that need no tokeniser."""
    check_limit("max_tokens", generation.max_tokens, MAX_TOKENS, "tokens", "lower it, and go on in another turn")
    check_limit("stop", len(generation.stop), STOP_STRINGS, "strings", "send fewer")
    check_limit("stop", max(map(len, generation.stop), default=0), STOP_CHARACTERS, "characters", "shorten it")
