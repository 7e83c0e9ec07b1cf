"""What a chat completion and a response have in common: tools, the reply's format, and thinking."""

from collections.abc import Collection, Sequence
from typing import Any, Literal

from pydantic import Field

from kvkeep.chat.history import History
from kvkeep.chat.replies.fields import FormFields, KwargsField, ResponseFormat, Tolerant
from kvkeep.errors import InputError
from kvkeep.session.fields import KeepQuestionField
from kvkeep.session.requests import Generate
from kvkeep_server.api.caller import Caller
from kvkeep_server.api.openai.fields import CompletionFields
from kvkeep_server.api.openai.tools import ToolChoice, Toolset
from kvkeep_server.api.unused_fields import MOST_WARNINGS, left_out

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
OFF = (False, "none")


class Reasoning(Tolerant):
    effort: Effort | None = None
    enabled: bool | None = None


class ThinkingSwitch(Tolerant):
    type: Literal["enabled", "disabled", "adaptive"]


class ChatFields(CompletionFields):
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    keep_question: KeepQuestionField = None
    chat_template_kwargs: KwargsField = None
    reasoning_effort: Effort | None = Field(None, description="none turns thinking off, and any other turns it on.")
    # The switches for thinking that other servers have.
    enable_thinking: bool | None = None
    think: bool | Effort | None = Field(None, description="Ollama's name for enable_thinking.")
    thinking: ThinkingSwitch | None = Field(None, description="DeepSeek's and Anthropic's form of it.")
    reasoning: Reasoning = Reasoning()

    def chat_request(
        self,
        caller: Caller,
        history: History,
        tools: Toolset,
        format: ResponseFormat | None,
        warnings: Sequence[str],
        **more: Any,
    ) -> Generate:
        """Build the `Generate` for a chat.

        `warnings` are about the body's fields and its history. `more` is passed on to `request`.
        """
        choice = tools.choice(self.tool_choice)
        form = FormFields(format, tools.functions, choice, self.parallel_tool_calls, self.constraints())
        template, switches = caller.service.toolkit.template, self._thinking_switches()
        thinks = not any(value in OFF for value in switches.values())
        kwargs: dict[str, Any] = {"enable_thinking": thinks} if switches else {}
        if level := next((value for value in switches.values() if isinstance(value, str)), None):
            kwargs["reasoning_effort"] = template.nearest_effort(level)
        kwargs = template.used_kwargs(kwargs | (self.chat_template_kwargs or {}))
        unmet = switches if thinks and not template.thought else ()
        hints = [left_out(f"the field {name!r}", "the model does not think") for name in unmet]
        more |= {"input": history, "form": form, "template_kwargs": kwargs, "keep_question": self.keep_question}
        return self.request(caller, [*warnings, *tools.warnings, *hints], **more)

    def _thinking_switches(self) -> dict[str, bool | str]:
        """Return the thinking fields that the request sets, each with its effort or a bool. Raises if they disagree."""
        switches = {
            "reasoning_effort": self.reasoning_effort,
            "reasoning": self.reasoning.effort or self.reasoning.enabled,
            "enable_thinking": self.enable_thinking,
            "think": self.think,
            "thinking": self.thinking.type != "disabled" if self.thinking else None,
        }
        given: dict[str, bool | str] = {name: value for name, value in switches.items() if value is not None}
        if len({value in OFF for value in given.values()}) > 1:
            raise InputError(f"{' and '.join(given)} disagree about thinking; send one of them", next(iter(given)))
        return given


def unseen_warnings(unseen: Collection[str]) -> list[str]:
    """Return the warnings for what `read_messages` has left out."""
    reason = "kvkeep reads only text, so the model did not see it"
    return [left_out(what, reason) for what in sorted(unseen)[:MOST_WARNINGS]]
