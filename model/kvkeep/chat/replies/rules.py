"""What a request asks of its reply's form, and what that comes to for one model and prompt."""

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

    @property
    def arguments_schema(self) -> Mapping[str, Any]:
        """The schema that a call must fit. A tool that describes no parameters takes none."""
        is_empty = set(self.parameters) <= {"type", "properties", "required", "title"} and not any(
            self.parameters.get(key) for key in ("properties", "required")
        )
        return {"type": "object", "additionalProperties": False} if is_empty else {**self.parameters, "type": "object"}


@dataclass(frozen=True)
class ReplyRules:
    """What a request allows its reply to be."""

    schema: Mapping[str, Any] | None = None  # a reply that is not a call must be JSON that fits it
    tools: tuple[Tool, ...] = ()  # those that may be called
    calling: Literal["none", "auto", "required"] | None = None  # None: the request has no tools
    is_parallel: bool = True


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
