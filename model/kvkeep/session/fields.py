"""The validated fields of a turn, which `Session.generate` and the HTTP routes share."""

import contextlib
import json
import secrets
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from kvkeep.chat.json_messages import read_messages
from kvkeep.chat.replies.constraints import ConstraintFields
from kvkeep.chat.replies.fields import MOST_LISTED_TOOLS, FormatField, FormFields, FunctionTool, KwargsField, ToolChoice
from kvkeep.engine.dry import DEFAULT_BREAKERS, LONGEST_REPEAT, Dry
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
RANDOM_SEEDS = (None, -1, 2**32 - 1)  # llama.cpp and the front ends for it send the last two
LIMIT_FIELDS = ("max_tokens", "max_completion_tokens", "max_output_tokens")  # the routes' names for one thing
REPETITION_FIELDS = ("repetition_penalty", "repeat_penalty")  # two forms of one penalty
OTHER_NAMES = {"num_predict": "n_predict", "typical": "typical_p"}  # in Ollama and KoboldCpp
LEAST_REPETITION_PENALTY = 0.01
REPEAT_LAST_N = 64  # llama.cpp's default
Penalty = Annotated[float, Field(ge=-2, le=2)]
Word = Annotated[str, Field(min_length=1, max_length=64)]


def _list_in_text(value: Any) -> Any:
    """Parse a value that is a string of JSON, and return any other value unchanged.

    The clients of text-generation-webui send DRY's list of breakers as such a string.
    """
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(value or "[]") if isinstance(value, str) and len(value) < 1 << 16 else value
    return value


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
    repetition_penalty: float = Field(1.0, ge=LEAST_REPETITION_PENALTY, le=100)
    repeat_penalty: float = Field(1.0, ge=0, le=100, description="llama.cpp's form of it. 0 is off, as 1 is.")
    repeat_last_n: int = Field(-1, ge=-1, description=f"Either penalty's window. For repeat_penalty: {REPEAT_LAST_N}.")
    dry_multiplier: float = Field(0.0, ge=0, description="Turns DRY on. 0.8 is usual.")
    dry_base: float = Field(Dry.dry_base, ge=0, description="A value below 1 means the default.")
    dry_allowed_length: int = Field(Dry.dry_allowed_length, ge=0, le=LONGEST_REPEAT)
    dry_penalty_last_n: int = Field(-1, ge=-1, description="-1: as many tokens as the cache could hold.")
    dry_sequence_breakers: Annotated[list[Word], BeforeValidator(_list_in_text)] = Field(
        list(DEFAULT_BREAKERS), max_length=64, fail_fast=True
    )
    top_n_sigma: float = Field(-1.0, le=1000, description="0 and less mean no limit.")
    typical_p: float = Field(1.0, gt=0, le=1)
    xtc_probability: float = Field(0.0, ge=0, le=1)
    xtc_threshold: float = Field(Sampling.xtc_threshold, ge=0, le=1)
    bad_words: list[Word] = Field([], max_length=1024, fail_fast=True)
    allowed_token_ids: list[int] = Field([], max_length=1 << 18, fail_fast=True, description="Empty: all.")
    min_tokens: int = Field(0, ge=0)
    n_predict: int = Field(-1, ge=-2, description="llama.cpp's name for max_tokens. -1 and -2 count as no field.")
    stop_token_ids: list[int] = Field([], max_length=1024, fail_fast=True)
    include_stop_str_in_output: bool = False

    @model_validator(mode="before")
    @classmethod
    def _by_usual_names(cls, fields: Any) -> Any:
        """Rename the aliases in OTHER_NAMES to their usual names. If a request has both, the usual name wins."""
        if type(fields) is not dict:
            return fields
        renamed = {OTHER_NAMES[name]: fields[name] for name in OTHER_NAMES if fields.get(name) is not None}
        return renamed | {name: value for name, value in fields.items() if name not in OTHER_NAMES}

    def sampling(self, defaults: Mapping[str, Any]) -> Sampling:
        """Return the request's sampling settings. The valid `defaults` fill in the fields that it did not set."""
        return self._with(defaults)._sampling()

    def generation(self, defaults: Mapping[str, Any], max_tokens: int, logprobs: bool, top: int = 0) -> Generation:
        """Return the request's `Generation`. `max_tokens` is the value of the route's own field, or its default."""
        fields, has_limit = self._with(defaults), not self.model_fields_set.isdisjoint(LIMIT_FIELDS)
        if fields.n_predict >= 0 and not has_limit:
            max_tokens = fields.n_predict
        elif self.n_predict >= 0:
            max_tokens = min(max_tokens, self.n_predict)
        if self.min_tokens > max_tokens:
            problem = f"min_tokens is {self.min_tokens}, and the reply may have {max_tokens} tokens at most"
            raise InputError(f"{problem}; lower it, or raise max_tokens", "min_tokens")
        return Generation(
            max_tokens=max_tokens,
            sampling=fields._sampling(),
            stop=[fields.stop] if isinstance(fields.stop, str) else fields.stop or [],
            logprobs=logprobs,
            top_logprobs=top,
            **fields.model_dump(include={"ignore_eos", "min_tokens", "stop_token_ids", "include_stop_str_in_output"}),
        )

    def _with(self, defaults: Mapping[str, Any]) -> Self:
        """Return a copy that has the valid defaults for the fields that are not set."""
        given, valid = self.model_fields_set, {}
        given = given if given.isdisjoint(REPETITION_FIELDS) else given.union(REPETITION_FIELDS)
        for name in (defaults.keys() & SamplingFields.model_fields.keys()) - given:
            with contextlib.suppress(ValidationError):
                valid[name] = getattr(SamplingFields(**{name: defaults[name]}), name)
        return self.model_copy(update=valid)

    def _sampling(self) -> Sampling:
        fields = self.model_dump(include=set(vars(Sampling())) & set(SamplingFields.model_fields))
        fields["seed"] = secrets.randbits(63) if self.seed in RANDOM_SEEDS else self.seed
        fields["dry_base"] = self.dry_base if self.dry_base >= 1 else Dry.dry_base
        if self.repeat_penalty not in (0, 1):
            if self.repetition_penalty not in (1, self.repeat_penalty):
                raise InputError("repeat_penalty and repetition_penalty differ; send one of them", "repeat_penalty")
            fields["repetition_penalty"] = max(self.repeat_penalty, LEAST_REPETITION_PENALTY)
            fields["repeat_last_n"] = self.repeat_last_n if "repeat_last_n" in self.model_fields_set else REPEAT_LAST_N
        return Sampling(**fields)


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
    tools: list[FunctionTool] | None = Field(
        None, fail_fast=True, max_length=MOST_LISTED_TOOLS, description="Default: the session's."
    )
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    expect_position: int | None = Field(None, ge=0, description="409 unless the session holds this many tokens.")
    max_tokens: int = Field(128, ge=0, description="0 reads the prompt and generates nothing.")
    logprobs: bool = False

    def request(self, policies: Sequence[Spec], defaults: Mapping[str, Any]) -> Generate:
        if self.messages is not None and "prompt" in self.model_fields_set:
            raise InputError("the request has both prompt and messages; send one of them", "messages")
        tools = None if self.tools is None else [tool.function for tool in self.tools]
        return Generate(
            input=self.prompt if self.messages is None else NewMessages(read_messages(list(map(dict, self.messages)))),
            generation=self.generation(defaults, self.max_tokens, self.logprobs),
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
