"""The typed events that make up a turn's reply as it is generated. `Whole` collects them into a complete reply.

A reply is one `Started`, then for each token its parts and a `Generated`, and at last a `Done`. The parts are `Text`,
`Reasoning`, `CallStarted` and `Arguments`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from kvkeep.chat.messages import Message
from kvkeep.chat.replies.parts import Arguments, CallStarted, Part, Reasoning, Text, message_of
from kvkeep.engine.writer import Token
from kvkeep.session.plan import PromptCounts
from kvkeep.session.results import (
    CacheReply,
    CompletionDetails,
    Delta,
    PromptDetails,
    Reply,
    Timing,
    TurnUsage,
    tool_calls,
)

__all__ = ["Arguments", "CallStarted", "Done", "Event", "Generated", "Reasoning", "Shown", "Started", "Text", "Whole"]


@dataclass(frozen=True)
class Started:
    """The first event of a reply, sent once the turn has read its prompt."""

    prompt: PromptCounts
    # Only if the prompt was scored: for each of its tokens after the first, its logprob and the likeliest tokens.
    logprobs: Sequence[float] = ()
    top: Sequence[tuple[tuple[int, float], ...]] = ()


class Shown(NamedTuple):
    """A token whose text the client has been sent."""

    token: Token
    text: str  # its own text, or the part of that before a stop string

    @property
    def is_cut(self) -> bool:
        return self.text != self.token.own_text


@dataclass(frozen=True)
class Generated:
    """The event for one generated token. It comes after the parts of the reply that the token completed."""

    token: Token
    # The tokens whose text has now been sent, so that logprobs describe that text and no other. Those of a stop
    # string never are.
    shown: Sequence[Shown]
    parts: Sequence[Part] | None = None  # those that it completed; only in a chat with a model that thinks

    def delta(self, logprobs: bool) -> Delta:
        token = self.token
        scores = [token.logprob] if logprobs else None
        delta = Delta(text=token.text, token_ids=[token.id], entries=token.entries, logprobs=scores)
        if self.parts is not None:
            message = message_of(self.parts)
            delta.content, delta.reasoning_content = message.content, message.reasoning
        return delta


@dataclass(frozen=True)
class Done:
    """The last event of a reply, sent once the turn has ended and any write to the store is done."""

    finish_reason: Literal["stop", "length"]
    has_calls: bool
    prompt: PromptCounts
    new_prompt_tokens: int  # those that the turn added to the stream
    completion_tokens: int
    reasoning_tokens: int
    cache: CacheReply
    kept_messages: list[int]  # the indexes of those that are wholly in the cache
    timing: Timing


Event = Started | Part | Generated | Done


@dataclass(frozen=True)
class Whole:
    """A complete reply, collected from its events."""

    started: Started
    generated: list[Generated]
    message: Message
    done: Done

    @classmethod
    def of(cls, events: Sequence[Event]) -> "Whole":
        started, done = events[0], events[-1]
        assert isinstance(started, Started) and isinstance(done, Done)
        return cls(started, [each for each in events if isinstance(each, Generated)], message_of(events), done)

    def reply(self, logprobs: bool) -> Reply:
        """Convert to the `Reply` that /generate and the library return."""
        done, tokens = self.done, [each.token for each in self.generated]
        usage = TurnUsage(
            prompt_tokens=done.new_prompt_tokens,
            completion_tokens=len(tokens),
            total_tokens=done.new_prompt_tokens + len(tokens),
            prompt_tokens_details=PromptDetails(cached_tokens=done.prompt.cached) if done.prompt.cached else None,
        )
        if done.reasoning_tokens:
            usage.completion_tokens_details = CompletionDetails(reasoning_tokens=done.reasoning_tokens)
        may_think = any(each.parts is not None for each in self.generated)
        return Reply(
            text="".join(token.text for token in tokens),
            token_ids=[token.id for token in tokens],
            finish_reason=done.finish_reason,
            usage=usage,
            cache=done.cache,
            timing=done.timing,
            logprobs=[token.logprob for token in tokens] if logprobs else None,
            tool_calls=tool_calls(self.message),
            content=self.message.content if may_think else None,
            reasoning_content=self.message.reasoning if may_think else None,
        )
