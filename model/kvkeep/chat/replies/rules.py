"""The rules that a request sets for its reply, and their combination with a model's own formats."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from kvkeep.chat.formats.calls import CallFormat
from kvkeep.chat.formats.families import DEFAULT_FORMAT
from kvkeep.text.thought import Thought, ThoughtState


class Tool(NamedTuple):
    name: str
    parameters: Mapping[str, Any]  # a JSON schema
    is_strict: bool = False
    is_loosened: bool = False  # its schema could not be compiled as it is

    @property
    def arguments_schema(self) -> Mapping[str, Any]:
        """The schema that a call must fit. A tool that describes no parameters takes none."""
        is_empty = set(self.parameters) <= {"type", "properties", "required", "title"} and not any(
            self.parameters.get(key) for key in ("properties", "required")
        )
        return {"type": "object", "additionalProperties": False} if is_empty else {**self.parameters, "type": "object"}


@dataclass(frozen=True)
class AnswerFormat:
    """What a reply that is not a call must fit: either a JSON schema, or a grammar in llguidance's Lark."""

    param: str  # the request's field that gave it
    schema: Mapping[str, Any] | None = None
    grammar: str | None = None


@dataclass(frozen=True)
class ReplyRules:
    """What a request allows its reply to be."""

    answer: AnswerFormat | None = None  # None: any text
    tools: tuple[Tool, ...] = ()  # those that may be called
    calling: Literal["none", "auto", "required"] | None = None  # None: the request has no tools
    is_parallel: bool = True

    @property
    def schema(self) -> Mapping[str, Any] | None:
        return self.answer.schema if self.answer else None

    @property
    def is_constrained(self) -> bool:
        """Whether the reply is constrained from its first token, by an answer format or a required call."""
        return self.answer is not None or self.calling == "required"


@dataclass(frozen=True)
class ReplyForm:
    """A reply's rules, together with the marks that this model writes."""

    rules: ReplyRules = field(default_factory=ReplyRules)
    thought: Thought | None = None  # as the prompt leaves it. None if the model does not think.
    calls: CallFormat = DEFAULT_FORMAT
    # The special tokens that `calls` and the thought's marks have, which decoded text leaves out.
    special: Mapping[int, str] = field(default_factory=dict)

    @property
    def thinking(self) -> ThoughtState:
        return self.thought.state if self.thought else "off"

    @property
    def has_channels(self) -> bool:
        return bool(self.thought and self.thought.answer)
