"""Errors whose message is meant for the user: each names the cause and, where there is one, the remedy."""


class KvkeepError(Exception):
    """`param` is the request field or flag at fault, if one is."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class InputError(KvkeepError):
    """A request, a spec or a text that cannot be used as it is."""


class ModelError(KvkeepError):
    """A model that cannot be found, read or run."""


class PolicyError(KvkeepError):
    """A policy's own code failed, or returned scores that cannot be used."""
