"""What a request asks of its reply's form, and what that comes to for one model and prompt."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from kvkeep.conversation.rendering.tool_style import DEFAULT_FORMAT, CallFormat

THOUGHT_OPENING, THOUGHT_CLOSING = "<think>", "</think>"
# possible: the reply may begin with reasoning. open: the prompt has begun it.
Thinking = Literal["off", "possible", "open"]


class Tool(NamedTuple):
    name: str
    parameters: Mapping[str, Any]  # a JSON schema
    is_strict: bool = False


@dataclass(frozen=True)
class ReplyRules:
    schema: Mapping[str, Any] | None = None  # a reply that is not a call must be JSON that fits it
    tools: tuple[Tool, ...] = ()  # those that may be called
    calling: Literal["none", "auto", "required"] | None = None  # None: the request has no tools
    is_parallel: bool = True


@dataclass(frozen=True)
class ReplyForm:
    rules: ReplyRules = field(default_factory=ReplyRules)
    thinking: Thinking = "off"
    calls: CallFormat = DEFAULT_FORMAT
    # The special tokens that `calls` has, which a reply's text leaves out.
    special: Mapping[int, str] = field(default_factory=dict)
    id: str = field(default_factory=lambda: secrets.token_hex(10))  # its calls' ids are made from it


def thinking_after(header: str) -> Thinking:
    """`header` is the generation prompt of a model that can think."""
    return "off" if THOUGHT_CLOSING in header else "open" if THOUGHT_OPENING in header else "possible"
