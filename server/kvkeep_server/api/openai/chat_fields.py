"""What a chat completion and a response have in common: tools, the reply's format, and thinking."""

from typing import Any, Literal

from pydantic import Field

from kvkeep.chat.history import History
from kvkeep.chat.replies.fields import FormFields, KwargsField, Tolerant
from kvkeep.errors import InputError
from kvkeep.session.fields import KeepQuestionField
from kvkeep.session.requests import Generate
from kvkeep_server.api.caller import Caller
from kvkeep_server.api.openai.fields import CompletionFields
from kvkeep_server.errors import ApiError

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class Reasoning(Tolerant):
    effort: Effort | None = None
    enabled: bool | None = Field(None, exclude=True)


class ThinkingSwitch(Tolerant):
    type: Literal["enabled", "disabled", "adaptive"]


class ChatFields(CompletionFields):
    parallel_tool_calls: bool = True
    keep_question: KeepQuestionField = None
    chat_template_kwargs: KwargsField = None
    # The switches for thinking that other servers have.
    enable_thinking: bool | None = None
    think: bool | Effort | None = Field(None, description="Ollama's name for enable_thinking.")
    thinking: ThinkingSwitch | None = Field(None, description="DeepSeek's and Anthropic's form of it.")
    reasoning: Reasoning = Reasoning()

    def chat_request(
        self, caller: Caller, history: History, form: FormFields, effort: Effort | None, **more: Any
    ) -> Generate:
        """Make the request. `effort` is the value of `reasoning_effort`, on a route that has that field."""
        kwargs = self._template_kwargs(caller, effort)
        more |= {"input": history, "form": form, "template_kwargs": kwargs, "keep_question": self.keep_question}
        return self.request(caller, **more)

    def _template_kwargs(self, caller: Caller, effort: Effort | None) -> dict[str, Any]:
        template = caller.service.toolkit.template
        switches = {
            "reasoning_effort": effort,
            "reasoning": self.reasoning.effort or self.reasoning.enabled,
            "enable_thinking": self.enable_thinking,
            "think": self.think,
            "thinking": self.thinking and self.thinking.type != "disabled",
        }
        thinks = {name: value not in (False, "none") for name, value in switches.items() if value is not None}
        if len(set(thinks.values())) > 1:
            raise InputError(f"{' and '.join(thinks)} disagree about thinking; send one of them", next(iter(thinks)))
        level = next((value for value in switches.values() if isinstance(value, str)), None)
        if level not in (None, "none") and not template.thought:
            problem = f"this route cannot honour {(param := next(iter(thinks)))}, since the model does not think"
            raise ApiError(400, "unsupported_parameter", f"{problem}; leave it out", param)
        kwargs: dict[str, Any] = {"enable_thinking": all(thinks.values())} if thinks else {}
        kwargs |= {"reasoning_effort": template.nearest_effort(level)} if level else {}
        return template.used_kwargs(kwargs | (self.chat_template_kwargs or {}))
