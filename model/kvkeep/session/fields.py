"""The validated fields of a turn, which `Session.generate` and the HTTP routes share."""

import contextlib
import secrets
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from kvkeep.chat.json_messages import read_messages
from kvkeep.chat.replies.constraints import ConstraintFields
from kvkeep.chat.replies.fields import FormatField, FormFields, FunctionTool, KwargsField, ToolChoice
from kvkeep.engine.plan import Generation
from kvkeep.engine.sampling import Sampling
from kvkeep.errors import InputError
from kvkeep.policies.registry import Spec
from kvkeep.session.requests import Generate, NewMessages

SpecField = Annotated[
    str | dict[str, Any] | None,
    Field(
        description="A policy spec. Default: the session's, else the server's.", examples=["sink:first=4,window=252"]
    ),
]
PromptField = str | Annotated[list[int], Field(fail_fast=True)]
Stop = Annotated[str, Field(min_length=1)]
SkimField = Annotated[
    int | None,
    Field(ge=0, le=1 << 40, description="Read only what is pinned and so many of the newest tokens. 0 reads all."),
]
ContinueField = Annotated[
    bool | None, Field(description="Go on with the last message. Default: true if that is the assistant's.")
]
KeepQuestionField = Annotated[
    bool | None, Field(description="false lets the user's last message be evicted before its reply has ended.")
]
NESTED_FIELDS = (
    "type",
    "function",
    "custom",
    "tools",
    "name",
    "parameters",
    "description",
    "strict",
    "json_schema",
    "schema",
    "format",
    "effort",
)
MODEL_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")  # read from generation_config.json
RANDOM_SEEDS = (None, -1, 2**32 - 1)  # llama.cpp and the front ends for it send the last two
Penalty = Annotated[float, Field(ge=-2, le=2)]


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class MessageFields(BaseModel):
    model_config = ConfigDict(extra="allow", strict=True)

    role: str = Field(description="system, developer, user, assistant or tool.", examples=["user"])
    content: str | list[dict[str, Any]] | None = Field(None, description="Text, or parts of type `text`.")
    name: str | None = Field(None, description="The speaker's, which the model sees.")
    pin: bool | None = Field(None, description="Never evict this message.")
    tool_calls: list[dict[str, Any]] | None = Field(None, description="Of the assistant's, as a reply has them.")
    tool_call_id: str | None = Field(None, description="Of a tool's result: the call that it answers.")


MessagesField = Annotated[list[MessageFields], Field(fail_fast=True)]


class SamplingFields(Strict):
    temperature: float = Field(1.0, ge=0, le=1000, description="0 is greedy.")
    top_p: float = Field(1.0, gt=0, le=1)
    top_k: int = Field(0, ge=-1, description="0 and -1 mean no limit.")
    min_p: float = Field(0.0, ge=0, le=1)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64, description="Default, and -1: a random one.")
    stop: Stop | Annotated[list[Stop], Field(fail_fast=True)] | None = None
    ignore_eos: bool = False
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    repetition_penalty: float = Field(1.0, ge=0.01, le=100)

    def sampling(self, generation_config: Mapping[str, Any]) -> Sampling:
        """The request's settings for sampling. Where it is silent, the model's own apply, if they are valid."""
        fields = self.model_dump(include=set(vars(Sampling())) & set(SamplingFields.model_fields))
        for name in (generation_config.keys() & MODEL_DEFAULTS) - self.model_fields_set:
            with contextlib.suppress(ValidationError):
                fields[name] = getattr(SamplingFields(**{name: generation_config[name]}), name)
        fields["seed"] = secrets.randbits(63) if self.seed in RANDOM_SEEDS else self.seed
        return Sampling(**fields)

    def generation(
        self, generation_config: Mapping[str, Any], max_tokens: int, logprobs: bool, top: int = 0
    ) -> Generation:
        stop = [self.stop] if isinstance(self.stop, str) else self.stop or []
        return Generation(max_tokens, self.sampling(generation_config), stop, self.ignore_eos, logprobs, top)


class GenerateFields(ConstraintFields, SamplingFields):
    prompt: PromptField = Field("", description="Text or token ids; in a session, only what is new.")
    messages: MessagesField | None = Field(None, description="In place of `prompt`: a chat's new messages.")
    rebuild: bool = Field(False, description="First read the session's whole stream again under this policy.")
    pin: bool = Field(False, description="Never evict this prompt, or these messages.")
    skim: SkimField = None
    continue_final_message: ContinueField = None
    keep_question: KeepQuestionField = None
    chat_template_kwargs: KwargsField = None
    response_format: FormatField = None
    tools: list[FunctionTool] | None = Field(None, fail_fast=True, description="Default: the session's.")
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    expect_position: int | None = Field(None, ge=0, description="409 unless the session holds this many tokens.")
    max_tokens: int = Field(128, ge=0, description="0 reads the prompt and generates nothing.")
    logprobs: bool = False

    def request(self, policies: Sequence[Spec], generation_config: Mapping[str, Any]) -> Generate:
        if self.messages is not None and "prompt" in self.model_fields_set:
            raise InputError("the request has both prompt and messages; send one of them", "messages")
        tools = None if self.tools is None else [tool.function for tool in self.tools]
        return Generate(
            input=self.prompt if self.messages is None else NewMessages(read_messages(list(map(dict, self.messages)))),
            generation=self.generation(generation_config, self.max_tokens, self.logprobs),
            policies=policies,
            form=FormFields(
                self.response_format, tools, self.tool_choice, self.parallel_tool_calls, self.constraints()
            ),
            template_kwargs=self.chat_template_kwargs or {},
            **self.model_dump(
                include={"continue_final_message", "rebuild", "pin", "skim", "keep_question", "expect_position"}
            ),
        )


def describe_fault(faults: Sequence[Any], skip: int = 0) -> tuple[str, str | None]:
    """Turn pydantic's errors into one message and the field's name. `skip` drops leading parts of each location."""
    # A field that takes several types has a fault for each. The one that got furthest says the most.
    same_field = [fault for fault in faults if fault["loc"][: skip + 1] == faults[0]["loc"][: skip + 1]]
    fault = max(same_field, key=lambda each: (len(each["loc"]), not each["type"].endswith("_type")))
    if not (path := fault["loc"][skip:]):
        return fault["msg"], None
    param = str(path[0])[:80]
    # Beside indexes and field names, a path has the names of a union's types, which mean nothing to a user.
    steps = [step for step in path[1:] if isinstance(step, int) or step in NESTED_FIELDS]
    where = param + "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps)
    if fault["type"] == "extra_forbidden":
        return f"unknown field {str(path[-1])[:80]!r}; remove it, or look up its name in the docs", param
    if fault["type"] == "string_unicode":
        return f"{where} has a lone surrogate; send both halves of the pair, or neither", param
    if fault["type"].endswith("_type") and len(fault["loc"]) == len(faults[0]["loc"]):
        return f"{where}: {' or '.join(dict.fromkeys(each['msg'] for each in same_field))}", param
    return f"{where}: {fault['msg']}", param
