"""The results of operations on a session. The library returns these objects, and the routes send them as JSON."""

from typing import Any, Literal, Self

from pydantic import BaseModel, Field

from kvkeep.chat.messages import Message
from kvkeep.chat.transcript import MessageState
from kvkeep.engine.cache_state import CacheState


def unless_absent(description: str) -> Any:
    """Return an optional pydantic field that is left out of the JSON when it is None."""
    return Field(None, exclude_if=lambda value: value is None, description=description)


class RecalledAt(BaseModel):
    """One recall in mid-reply."""

    at: int = Field(description="The position of the reply's token before which the text was read.")
    spans: list[tuple[int, int]] = Field(description="The [start, end) ranges that were read again.")


class CacheReply(BaseModel):
    """The policy and the statistics of a session's cache after a turn."""

    policy: dict[str, Any]
    position: int = Field(description="The tokens in the session's stream.")
    entries: int = Field(description="Kept for each layer and K/V head. If they differ, it is their mean.")
    evicted: int = Field(description="The stream's tokens that were evicted or skimmed, as a mean over the heads.")
    bytes: int
    recalled: list[tuple[int, int]] = Field([], description="The [start, end) ranges read again for this turn.")
    recalled_in_reply: list[RecalledAt] | None = unless_absent("If there were any: the recalls made in mid-reply.")
    restarts: int | None = unless_absent("Only with learned positions: how often their table ran out in this turn.")
    skimmed: int | None = unless_absent("If the turn may skim: the tokens that it passed over without reading them.")
    pins: list[tuple[int, int]] | None = unless_absent("If requests have pinned any text: its [start, end) ranges.")
    question: list[tuple[int, int]] | None = unless_absent("The ranges that are kept of the open question, if any.")
    warnings: list[str] | None = unless_absent("Where the policy could not do all that it was asked to.")

    @classmethod
    def of(cls, state: CacheState, **of_the_turn: Any) -> Self:
        own = {"policy": state.policy.spec(), "pins": state.pins or None, "question": state.question or None}
        evicted = {} if state.lost is None else {"evicted": state.lost}
        return cls(**vars(state) | own | evicted | of_the_turn)


class Usage(BaseModel):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int


class PromptDetails(BaseModel):
    cached_tokens: int = Field(description="The prompt tokens that did not have to be read again.")


class CompletionDetails(BaseModel):
    reasoning_tokens: int


class TurnUsage(Usage):
    prompt_tokens_details: PromptDetails | None = unless_absent("Only if some of the prompt had been read before.")
    completion_tokens_details: CompletionDetails | None = unless_absent("Only if the model thought.")


class LastTurn(Usage):
    finish_reason: Literal["stop", "length", "aborted"]
    aborted: bool
    start: int = Field(description="The position of its first token.")


class Timing(BaseModel):
    queue_seconds: float
    first_token_seconds: float | None = Field(description="From the request's arrival.")
    per_token_seconds: float | None = Field(description="The mean time between tokens.")


class CalledFunction(BaseModel):
    name: str
    arguments: str = Field(description="JSON, unless max_tokens cut it short.")


class ToolCall(BaseModel):
    id: str
    type: Literal["function"] = "function"
    function: CalledFunction


def tool_calls(message: Message) -> list[ToolCall] | None:
    functions = ((call.id, CalledFunction(name=call.name, arguments=call.arguments)) for call in message.calls)
    return [ToolCall(id=id, function=function) for id, function in functions] or None


class Reply(BaseModel):
    """A finished turn."""

    text: str
    token_ids: list[int]
    finish_reason: Literal["stop", "length"]
    usage: TurnUsage
    cache: CacheReply
    timing: Timing
    logprobs: list[float] | None = unless_absent("If asked for: one for each generated token.")
    tool_calls: list[ToolCall] | None = unless_absent("If the reply calls any tools.")
    content: str | None = unless_absent("In a chat with a model that thinks: the answer in `text`, without marks.")
    reasoning_content: str | None = unless_absent("Beside `content`: the thoughts in `text`, without marks.")


class Delta(BaseModel):
    """One token of a streamed turn."""

    text: str = Field(description="It may be empty, while a character or a stop string is incomplete.")
    token_ids: list[int]
    entries: int
    logprobs: list[float] | None = unless_absent("If asked for.")
    content: str | None = unless_absent("In a chat with a model that thinks: the next piece of the answer.")
    reasoning_content: str | None = unless_absent("Beside `content`: the next piece of the thoughts.")


class ScoreReply(BaseModel):
    """How well the model predicts a text."""

    loss: float = Field(description="In nats a token.")
    perplexity: float
    logprobs: list[float] = Field(description="One for each token after the first.")
    cache: CacheReply


class TranscriptMessage(BaseModel):
    """A message of a session, with its place in the stream and whether the cache still holds it."""

    role: str
    content: str
    name: str | None = unless_absent("The speaker's, if the message has one.")
    reasoning_content: str | None = unless_absent("What the model thought before this reply.")
    tool_calls: list[ToolCall] | None = unless_absent("The calls that this reply made.")
    start: int = Field(description="The position of its first token, which is part of the template's header.")
    end: int = Field(description="The position after its content.")
    pinned: bool
    state: MessageState
