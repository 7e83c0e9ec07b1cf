"""What every /v1 request has, and what becomes of the fields that kvkeep lacks."""

import difflib
from collections.abc import Callable, Coroutine
from dataclasses import replace
from typing import Annotated, Any

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, ConfigDict, Field, model_validator

from kvkeep.errors import InputError, check_limit
from kvkeep.session.fields import SamplingFields, SkimField, SpecField
from kvkeep.session.requests import DEFAULT_REPLY_TOKENS, Generate
from kvkeep_server.api.caller import Caller, JsonRoute
from kvkeep_server.api.names import served_name, spec_in_name
from kvkeep_server.errors import ApiError, OverflowApiError, as_api_error

MOST_RIVALS = 20
MOST_BIASES = 1024
MOST_CHOICES = 16
ChoicesField = Annotated[int, Field(ge=1, le=MOST_CHOICES, description="Replies to one prompt, which is read once.")]
# Fields of OpenAI, vLLM, llama.cpp and /generate that would change a reply, with the values at which they would not.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "max_tokens": (),
    "best_of": (1,),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "reasoning_effort": ("none",),
    "verbosity": ("medium",),
    "truncation": ("auto",),
    "add_generation_prompt": (True,),
    "n_predict": (-1, -2, 0),
    "truncate_prompt_tokens": (-1, 0),
    "skip_special_tokens": (True,),
    "length_penalty": (1,),
    "typical_p": (1,),
    "repeat_penalty": (1, 0),
    "tfs_z": (1,),
    "top_n_sigma": (-1, 0),
    "reasoning": ({"effort": "none"}, {"enabled": False}),
} | dict.fromkeys(
    """tools functions audio prediction web_search_options suffix echo top_logprobs min_tokens stop_token_ids bad_words
    allowed_token_ids use_beam_search include_stop_str_in_output continue_final_message pin
    chat_template chat_template_kwargs documents structured_outputs guided_json guided_regex guided_choice
    guided_grammar grammar json_schema mirostat prompt messages max_completion_tokens session_id rebuild
    expect_position recall max_new_tokens max_output_tokens min_new_tokens stop_sequences top_a dry_multiplier
    xtc_probability dynatemp_range mirostat_mode regex ebnf no_repeat_ngram_size custom_logit_processor
    logits_processors lora moderation background conversation context_management previous_response_id""".split(),  # noqa: SIM905
    (False, "", [], {}),
)
UNSUPPORTED |= {"prompt_logprobs": (), "add_special_tokens": ()}
# Values that other servers take for "off" or "no limit". Here they count as no field.
OFF: dict[str, tuple[Any, ...]] = {
    "max_tokens": (-1, -2),
    "max_completion_tokens": (-1, -2),
    "repetition_penalty": (0,),
    "stop": ("",),
    "logit_bias": ([],),
}
REMEDIES = {
    "n": "send one request for each reply",
    "functions": "send them as tools",
    "function_call": "send it as tool_choice",
    "conversation": "use previous_response_id",
    "context_management": "the policy bounds the cache, so leave it out",
    "session_id": "a chat is found by its history, and /generate has named sessions",
    "pin": "it is a field of a message",
    "recall": "it is a parameter of the policy, as in sink:window=256,recall=96",
}


class OpenAIRoute(JsonRoute):
    """A route whose bad input is a 400, which OpenAI's clients expect."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handler = super().get_route_handler()

        async def handle(request: Request) -> Response:
            try:
                return await handler(request)
            except RequestValidationError as error:
                found = as_api_error(error)
                raise ApiError(400, found.code, found.detail, found.param) from None
            except OverflowApiError as error:
                raise ApiError(400, "context_length_exceeded", error.detail, error.param) from None

        return handle


class StreamOptions(BaseModel):
    model_config = ConfigDict(strict=True)

    include_usage: bool | None = None
    continuous_usage_stats: bool | None = Field(default=None, description="With include_usage: usage in every chunk.")


class CompletionFields(SamplingFields):
    """The common fields. A null counts as no field. Others are tolerated, unless they ask for what kvkeep cannot do."""

    model_config = ConfigDict(extra="allow")

    model: str = Field("", description="Any name: there is one model. NAME@SPEC names a policy too.")
    policy: SpecField = None
    skim: SkimField = None
    top_p: float = Field(1.0, ge=0, le=1, description="0 is greedy.")
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    logit_bias: dict[str, Annotated[float, Field(ge=-100, le=100)]] = Field({}, max_length=MOST_BIASES)

    @model_validator(mode="before")
    @classmethod
    def _without_what_is_off(cls, fields: Any) -> Any:
        if type(fields) is not dict:
            return fields
        given = {name: value for name, value in fields.items() if value is not None and value not in OFF.get(name, ())}
        if type(given.get("stop")) is list:
            given["stop"] = [stop for stop in given["stop"] if stop != ""]
        if given.get("logprobs") is False:
            del given["logprobs"]
        return given

    def refuse_unsupported(self) -> None:
        extras = self.model_extra or {}
        check_limit("body", len(extras), 64, "unknown fields", "leave them out")
        for name, value in extras.items():
            if name in UNSUPPORTED:
                if value not in UNSUPPORTED[name]:
                    remedy = REMEDIES.get(name, "leave it out")
                    raise ApiError(400, "unsupported_parameter", f"this route cannot honour {name}; {remedy}", name)
            elif meant := difflib.get_close_matches(name[:80], type(self).model_fields, 1, 0.85):
                raise InputError(f"unknown field {name!r:.80}; did you mean {meant[0]!r}?", meant[0])

    def request(
        self, caller: Caller, max_tokens: int | None, logprobs: bool = False, top: int = 0, **more: Any
    ) -> Generate:
        """Make the request. `top` is the number of rivals for each logprob, and `more` has further fields."""
        model, max_tokens = caller.service.model, DEFAULT_REPLY_TOKENS if max_tokens is None else max_tokens
        generation = self.generation(model.generation_config, max_tokens, logprobs, top)
        sampling = replace(generation.sampling, logit_bias=self._biases(model.tokenizer.size))
        policies = [*caller.policies(self.policy), *filter(None, [spec_in_name(caller.service, self.model)])]
        return Generate(generation=replace(generation, sampling=sampling), policies=policies, skim=self.skim, **more)

    def served_name(self, caller: Caller) -> str:
        return served_name(caller.service, self.model)

    def _biases(self, size: int) -> dict[int, float]:
        for key in self.logit_bias:
            if not (key.isascii() and key.isdigit() and len(key) < 10 and int(key) < size):
                problem = f"logit_bias has the key {key!r:.80}"
                raise InputError(f"{problem}; token ids run from 0 to {size - 1}", "logit_bias")
        return {int(key): bias for key, bias in self.logit_bias.items()}
