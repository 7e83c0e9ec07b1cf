"""A chat's messages."""

import json
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

Role = Literal["system", "user", "assistant", "tool"]


class Call(NamedTuple):
    """The assistant's call of a tool."""

    name: str
    arguments: str  # JSON, unless the reply was cut short
    id: str = ""  # only the client needs it

    def parsed_arguments(self) -> Any:
        """The arguments as a value, or their text if that is not JSON."""
        try:
            return json.loads(self.arguments)
        except (ValueError, RecursionError):
            return self.arguments


class Setup(NamedTuple):
    """What a history's request gives the chat template beside its messages. Both are JSON, or empty."""

    tools: str = ""
    template_kwargs: str = ""


class Receipt(NamedTuple):
    """Kept with a reply that its client may ask for again."""

    id: str
    request: str  # JSON: whatever the route wants to remember of the request
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    reasoning_tokens: int = 0
    outcome: str = ""


class Message(NamedTuple):
    role: Role
    content: str
    name: str = ""  # the speaker's
    pin: bool = False
    calls: tuple[Call, ...] = ()
    # Only on a history's first message, so that a change of tools counts as a change of the system message.
    setup: Setup | None = None
    # Only on a reply that was generated here. Clients need not send them back, so they are never compared.
    reasoning: str = ""
    receipt: Receipt | None = None


def with_setup(messages: list[Message], setup: Setup) -> list[Message]:
    """Attach the setup to the system message. If there is none, an empty one is added, which is not rendered."""
    if not any(setup):
        return messages
    if messages[0].role == "system":
        return [messages[0]._replace(setup=setup), *messages[1:]]
    return [Message("system", "", setup=setup), *messages]


def opening_length(messages: Sequence[Message]) -> int:
    """The number of system messages at the start."""
    return next((index for index, message in enumerate(messages) if message.role != "system"), len(messages))
