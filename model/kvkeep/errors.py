"""Errors whose message is meant for the user: each names the cause and, where there is one, the remedy."""

from collections.abc import Sequence


class KvkeepError(Exception):
    """The base of kvkeep's errors. `param` is the request field or flag at fault, if one is."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class InputError(KvkeepError):
    """A request, a spec or a text that cannot be used as it is."""


class ModelError(KvkeepError):
    """A model that cannot be found, read or run."""


class PolicyError(KvkeepError):
    """A policy's own code failed, or returned scores that cannot be used."""


class LimitError(InputError):
    """An input that is larger than a stated limit."""


class ContextError(InputError):
    """A chat that fills the model's context, under a policy that never evicts."""


class OverflowingError(InputError):
    """A prompt that passes the model's context together with `max_tokens`, under a policy that never evicts."""


class PositionError(InputError):
    """The session does not hold the number of tokens that the request expects."""


class UnknownPinError(InputError):
    """No pin begins at the position given."""


class OtherModelError(InputError):
    """A saved session that was made with another tokenizer or context length."""


class MissingPolicyError(InputError):
    """A saved session that used a plug-in which is not loaded."""


def check_limit(param: str, count: int, limit: int, unit: str, remedy: str) -> None:
    if count > limit:
        raise LimitError(f"{param} has {count} {unit}, and the limit is {limit}; {remedy}", param)


def check_token_ids(param: str, tokens: Sequence[int], size: int) -> None:
    if tokens and not 0 <= min(tokens) <= max(tokens) < size:
        at = next(at for at, token in enumerate(tokens) if not 0 <= token < size)
        raise InputError(f"{param}[{at}] is {tokens[at]}; token ids run from 0 to {size - 1}", param)
