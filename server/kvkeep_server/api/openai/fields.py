"""The body fields and the route class that OpenAI's generating routes share."""

from collections.abc import Callable, Coroutine, Sequence
from dataclasses import replace
from typing import Annotated, Any

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import ConfigDict, Field, model_validator

from kvkeep.chat.replies.constraints import ConstraintFields
from kvkeep.chat.replies.fields import Tolerant
from kvkeep.errors import InputError
from kvkeep.session.fields import SamplingFields, SkimField, SpecField
from kvkeep.session.requests import DEFAULT_REPLY_TOKENS, Generate
from kvkeep_server.api.caller import Caller, JsonRoute
from kvkeep_server.api.names import served_name, spec_in_name
from kvkeep_server.api.openai.fates import FATES
from kvkeep_server.api.unused_fields import check_fields, extras_of
from kvkeep_server.errors import OverflowApiError, as_api_error

MOST_RIVALS = 20
MOST_BIASES = 1024
MOST_CHOICES = 16
ChoicesField = Annotated[int, Field(ge=1, le=MOST_CHOICES, description="Replies to one prompt, which is read once.")]
# Values that other servers take for "off" or "no limit". Here they count as no field.
OFF: dict[str, tuple[Any, ...]] = {
    "max_tokens": (-1, -2),
    "max_completion_tokens": (-1, -2),
    "repetition_penalty": (0,),
    "stop": ("",),
    "logit_bias": ([],),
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
                raise found.restated(400, found.code) from None
            except OverflowApiError as error:
                raise error.restated(400, "context_length_exceeded") from None

        return handle


class StreamOptions(Tolerant):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = Field(default=None, description="With include_usage: usage in every chunk.")


class CompletionFields(ConstraintFields, SamplingFields):
    """The fields that completions, chat completions and responses share.

    A null counts as an absent field. `fates.py` says how unsupported fields are treated.
    """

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

    def check_unused(self) -> list[str]:
        """Raise for an unsupported field that would change the answer. Returns warnings for the other unused fields."""
        extras = extras_of(self)
        if isinstance(options := extras.get("prompt_cache_options"), dict):
            extras["prompt_cache_options.prewarm"] = options.get("prewarm")
        return check_fields(extras, type(self).model_fields, FATES)

    def request(
        self,
        caller: Caller,
        warnings: Sequence[str],
        max_tokens: int | None,
        logprobs: bool = False,
        top: int = 0,
        **more: Any,
    ) -> Generate:
        """Build the `Generate` for this body.

        `top` is the number of top logprobs to report for each token, and `more` has further fields of `Generate`.
        """
        model, max_tokens = caller.service.model, DEFAULT_REPLY_TOKENS if max_tokens is None else max_tokens
        generation = self.generation(model.generation_config, max_tokens, logprobs, top)
        sampling = replace(generation.sampling, logit_bias=self._biases(model.tokenizer.size))
        policies = [*caller.policies(self.policy), *filter(None, [spec_in_name(caller.service, self.model)])]
        generation = replace(generation, sampling=sampling)
        return Generate(generation=generation, policies=policies, skim=self.skim, warnings=warnings, **more)

    def served_name(self, caller: Caller) -> str:
        return served_name(caller.service, self.model)

    def _biases(self, size: int) -> dict[int, float]:
        for key in self.logit_bias:
            if not (key.isascii() and key.isdigit() and len(key) < 10 and int(key) < size):
                problem = f"logit_bias has the key {key!r:.80}"
                raise InputError(f"{problem}; token ids run from 0 to {size - 1}", "logit_bias")
        return {int(key): bias for key, bias in self.logit_bias.items()}
