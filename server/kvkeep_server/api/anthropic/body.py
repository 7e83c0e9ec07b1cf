"""The body of a request to /v1/messages, and the `Generate` that it stands for."""

from dataclasses import replace
from typing import Any, Literal

from pydantic import ConfigDict, Field, SkipValidation, ValidationError, model_validator

from kvkeep.chat.history import History
from kvkeep.chat.replies.fields import (
    MOST_LISTED_TOOLS,
    FormFields,
    Function,
    KwargsField,
    NamedChoice,
    ResponseFormat,
    Tolerant,
)
from kvkeep.errors import InputError
from kvkeep.session.fields import KeepQuestionField, SamplingFields, SkimField, SpecField, Stop, describe_fault
from kvkeep.session.requests import DEFAULT_REPLY_TOKENS, Generate
from kvkeep_server import limits
from kvkeep_server.api.anthropic.history import HistoryReader
from kvkeep_server.api.caller import Caller
from kvkeep_server.api.names import spec_in_name
from kvkeep_server.api.unused_fields import EMPTY, Fates, check_fields, left_out

# Claude Code asks in this way that no thought be cleared, and none is.
KEEPS_THOUGHTS = {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}
FATES = Fates(
    # kvkeep caches every prompt, and never declines a request. The rest concern accounts and data centres.
    inert="""cache_control fallbacks fallback_credit_token metadata service_tier speed inference_geo billing_policy
    user_profile_id workspace_id betas""".split(),  # noqa: SIM905
    hints=dict.fromkeys(("container", "mcp_servers", "diagnostics", "resumption", "server_timeout_minutes"), EMPTY)
    | {"context_management": (*EMPTY, KEEPS_THOUGHTS)},
    refused=dict.fromkeys(("compaction", "thread"), EMPTY),
    remedies={"compaction": "the policy bounds the cache, so leave it out", "thread": "send the whole history"},
)
Blocks = SkipValidation[str | list[dict[str, Any]]]  # `HistoryReader` checks them


class Thinking(Tolerant):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: int | None = Field(None, description="A hint. Only max_tokens bounds a thought.")
    display: str | None = Field(None, description="omitted leaves the thought's text out of the reply.")


class Tool(Tolerant):
    type: str = Field("custom", description="A tool of any other type is left out.")
    name: str = ""
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None
    input_examples: list[Any] | None = Field(None, description="A hint.")


class ToolChoice(Tolerant):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class OutputConfig(Tolerant):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: ResponseFormat | None = None
    task_budget: Any = Field(None, description="A hint.")


def _without_nulls(value: Any) -> Any:
    return {name: each for name, each in value.items() if each is not None} if type(value) is dict else value


class MessagesBody(SamplingFields):
    """The body of a request to /v1/messages. A null counts as an absent field."""

    model_config = ConfigDict(extra="allow")

    model: str = Field("", description="Any name: there is one model. NAME@SPEC names a policy too.")
    messages: SkipValidation[list[dict[str, Any]]] = Field(description="The whole history.")
    system: Blocks = ""
    max_tokens: int = Field(DEFAULT_REPLY_TOKENS, ge=0, description=f"At most {limits.MAX_TOKENS} are generated.")
    stop_sequences: list[Stop] = Field([], fail_fast=True)
    top_p: float = Field(1.0, ge=0, le=1, description="0 is greedy.")
    tools: list[Tool] = Field([], fail_fast=True, max_length=MOST_LISTED_TOOLS)
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking = Thinking(type="disabled")
    output_config: OutputConfig = OutputConfig()
    output_format: ResponseFormat | None = Field(None, description="The older name of output_config.format.")
    stream: bool = False
    policy: SpecField = None
    skim: SkimField = None
    keep_question: KeepQuestionField = None
    chat_template_kwargs: KwargsField = None
    store: bool = Field(True, description="false keeps this chat off the disk, from now on.")

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, fields: Any) -> Any:
        if type(fields) is dict and type(fields.get("tools")) is list:
            fields = fields | {"tools": list(map(_without_nulls, fields["tools"]))}
        return _without_nulls(fields)

    def request(self, caller: Caller, is_named: bool) -> Generate:
        service, reader = caller.service, HistoryReader()
        warnings = check_fields(self.model_extra or {}, type(self).model_fields, FATES)
        history = History.of(reader.read(self.system, self.messages), is_named)
        generation = self.generation(service.model.generation_config, min(self.max_tokens, limits.MAX_TOKENS), False)
        return Generate(
            input=history,
            generation=replace(generation, stop=[*generation.stop, *self.stop_sequences]),
            policies=[*caller.policies(self.policy), *filter(None, [spec_in_name(service, self.model)])],
            form=self._form(),
            template_kwargs=self._template_kwargs(caller),
            skim=self.skim,
            keep_question=self.keep_question,
            warnings=[*warnings, *reader.warnings, *self._hints(bool(service.toolkit.template.thought))],
        )

    def _form(self) -> FormFields:
        choice, functions = self.tool_choice, []
        for index, tool in enumerate(self.tools):
            try:
                if tool.type == "custom":
                    shown = tool.model_dump(include={"name", "description", "strict"})
                    functions.append(Function(**shown, parameters=tool.input_schema))
            except ValidationError as error:
                raise InputError(f"tools[{index}].{describe_fault(error.errors())[0]}", "tools") from None
        named = NamedChoice.model_validate({"type": "function", "function": {"name": choice.name}})
        calling: Any = {"any": "required", "tool": named}.get(choice.type, choice.type)
        output_format = self.output_config.format or self.output_format
        return FormFields(output_format, functions, calling, not choice.disable_parallel_tool_use)

    def _template_kwargs(self, caller: Caller) -> dict[str, Any]:
        template, thinks, effort = (
            caller.service.toolkit.template,
            self.thinking.type != "disabled",
            self.output_config.effort,
        )
        kwargs: dict[str, Any] = {"enable_thinking": thinks}
        if level := effort if thinks else "none":
            kwargs["reasoning_effort"] = template.nearest_effort(level)
        return template.used_kwargs(kwargs | (self.chat_template_kwargs or {}))

    def _hints(self, can_think: bool) -> list[str]:
        """Return warnings for the declared fields and the tools that this request has and kvkeep cannot use."""
        thinks = self.thinking.type != "disabled"
        unused = {
            "thinking": thinks and not can_think,
            "thinking.budget_tokens": thinks and can_think and self.thinking.budget_tokens,
            "output_config.effort": self.output_config.effort and not (thinks and can_think),
            "output_config.task_budget": self.output_config.task_budget,
            "input_examples": any(tool.input_examples for tool in self.tools),
        }
        foreign = list(dict.fromkeys(tool.type for tool in self.tools if tool.type != "custom"))[:16]
        return [
            *(left_out(f"the field {name!r}", "this model cannot use it") for name in unused if unused[name]),
            *(left_out(f"the tool of the type {kind!r:.80}", "kvkeep cannot run it") for kind in foreign),
        ]
