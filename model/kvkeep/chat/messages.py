"""A chat's messages."""

import json
from collections.abc import Sequence
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field

from kvkeep.policies.base import DEFAULT_FIRST, Opening

Role = Literal["system", "user", "assistant", "tool"]

MESSAGE_BYTES, CALL_BYTES, STRING_BYTES = 128, 128, 80  # that CPython takes for each, beside its text


class Call(NamedTuple):
    """The assistant's call of a tool."""

    name: str
    arguments: str  # JSON, unless the reply was cut short
    id: str = ""  # only the client needs it

    def parsed_arguments(self) -> Any:
        """Return the arguments parsed from JSON, or their raw text if that is not valid JSON."""
        try:
            return json.loads(self.arguments)
        except (ValueError, RecursionError):
            return self.arguments


class Setup(NamedTuple):
    """The tools and variables that the chat template gets with a chat's messages. Each field is JSON, or empty."""

    tools: str = ""
    template_kwargs: str = ""


class Message(NamedTuple):
    """One message of a chat."""

    role: Role
    content: str
    name: str = ""  # the speaker's
    pin: bool = False
    calls: Annotated[tuple[Call, ...], Field(fail_fast=True)] = ()
    # The thought before a reply. Clients need not send it back, so it is never compared.
    reasoning: str = ""

    @property
    def nbytes(self) -> int:
        """About the memory that it takes."""
        size = MESSAGE_BYTES + text_bytes(self.content) + text_bytes(self.name) + text_bytes(self.reasoning)
        return size + sum(CALL_BYTES + sum(map(text_bytes, call)) for call in self.calls) if self.calls else size


def text_bytes(text: str) -> int:
    """Return about the memory that a string takes. One beyond ASCII may have a cached copy in UTF-8."""
    return STRING_BYTES + len(text) * (1 if text.isascii() else 5) if text else 0


def opening_length(messages: Sequence[Message]) -> int:
    """Return the number of system messages at the start of the chat."""
    return next((index for index, message in enumerate(messages) if message.role != "system"), len(messages))


def opening_of(first: int, messages: Sequence[Message], setup: Setup) -> Opening:
    """Return the `Opening` of a chat: its length, and whether the request or the template supplied its system text.

    `first` is the number of tokens before the first message that is not a system message.
    """
    if setup.tools or (messages and messages[0].role == "system"):
        return Opening(first, "request")
    return Opening(first, "template" if first > DEFAULT_FIRST else "nobody")
