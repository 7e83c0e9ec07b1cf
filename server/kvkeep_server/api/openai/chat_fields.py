"""What a chat completion and a response have in common: tools, the reply's format, and thinking."""

from collections.abc import Sequence
from typing import Any, Literal

from kvkeep.conversation.fields import KeepQuestionField
from kvkeep.conversation.history import History
from kvkeep.conversation.messages import Message, Setup, with_setup
from kvkeep.conversation.replies.fields import (
    KWARGS_CHARACTERS,
    Function,
    KwargsField,
    ResponseFormat,
    ToolChoice,
    as_json,
    definitions,
    reply_rules,
)
from kvkeep.conversation.requests import Generate
from kvkeep_server.api.openai.fields import CompletionFields
from kvkeep_server.api.reading import Caller
from kvkeep_server.errors import ApiError

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class ChatFields(CompletionFields):
    parallel_tool_calls: bool = True
    keep_question: KeepQuestionField = None
    chat_template_kwargs: KwargsField = None

    def chat_request(
        self,
        caller: Caller,
        messages: list[Message],
        functions: Sequence[Function],
        choice: ToolChoice,
        format: ResponseFormat | None,
        effort: tuple[str, Effort | None],
        is_named: bool = False,
        **more: Any,
    ) -> Generate:
        """`effort` is that field's name on the route, and its value."""
        kwargs = self._template_kwargs(caller, *effort)
        setup = Setup(definitions(functions), as_json(kwargs, "chat_template_kwargs", KWARGS_CHARACTERS))
        return self.request(
            caller,
            history=History.of(with_setup(messages, setup), is_named),
            rules=reply_rules(format, functions, choice, self.parallel_tool_calls),
            template_kwargs=kwargs,
            keep_question=bool(functions) if self.keep_question is None else self.keep_question,
            **more,
        )

    def _template_kwargs(self, caller: Caller, param: str, effort: Effort | None) -> dict[str, Any]:
        template = caller.service.toolkit.template
        if effort not in (None, "none") and not template.thinks:
            problem = f"this route cannot honour {param}, since the model does not think"
            raise ApiError(400, "unsupported_parameter", f"{problem}; leave it out", param)
        from_effort = {"enable_thinking": effort != "none", "reasoning_effort": effort} if effort else {}
        return template.used_kwargs(from_effort | (self.chat_template_kwargs or {}))
