"""What a conversation can be asked to do. These are plain values, which any thread may make."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from kvkeep.conversation.history import History
from kvkeep.conversation.messages import Message
from kvkeep.conversation.replies.rules import ReplyRules
from kvkeep.engine.sampling import Sampling
from kvkeep.policies.registry import Spec

Prompt = str | Sequence[int]
DEFAULT_REPLY_TOKENS = 2048  # a cache that evicts never fills, so nothing else would stop a model that rambles


@dataclass(frozen=True)
class Generate:
    """Read a prompt, or new `messages`, or what is new in a whole `history`, and then generate."""

    prompt: Prompt = ""
    messages: Sequence[Message] | None = None
    history: History | None = None
    policies: Sequence[Spec] = ()  # every spec that the request gives; they must agree
    rebuild: bool = False
    pin: bool = False  # all of the prompt, or of the new messages
    skim: int | None = None  # see `skimming.py`
    continue_final_message: bool | None = None  # None: if it is the assistant's
    keep_question: bool | None = None  # see `question.py`. None: if the turn could evict it.
    may_evict: bool = True  # False refuses a prompt that does not fit, and ends the reply when the cache is full
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    rules: ReplyRules = field(default_factory=ReplyRules)
    alternatives: int = 0  # the other replies to the same prompt that will follow. See `Alternative`.
    expect_position: int | None = None
    max_tokens: int | None = 0  # None: `DEFAULT_REPLY_TOKENS`, or as many as the context has room for
    sampling: Sampling = field(default_factory=Sampling)
    stop: Sequence[str] = ()
    ignore_eos: bool = False
    logprobs: bool = False
    top_logprobs: int = 0
    score_prompt: bool = False  # give the prompt's tokens logprobs too
    may_recall: bool = True


@dataclass(frozen=True)
class Score:
    """Measure how well the model predicts a text, after whatever the session holds. The session does not change."""

    prompt: Prompt
    policies: Sequence[Spec] = ()


@dataclass(frozen=True)
class Rewind:
    """Go back to a position, or to the end of so many messages."""

    position: int | None = None
    messages: int | None = None


@dataclass(frozen=True)
class ListHeads:
    """Find out what each head holds. If the cache is not in memory, it is brought back first."""


@dataclass(frozen=True)
class Search:
    """Find the passages that recall would consider. The session does not change."""

    query: str


@dataclass(frozen=True)
class Pin:
    """Pin the message that has the position `start`, or else the text from there to `end`."""

    start: int
    end: int | None = None
    skim: int | None = None  # for the rebuild that brings it back, if some of it has been evicted


@dataclass(frozen=True)
class Unpin:
    start: int


Request = Generate | Score | Rewind | ListHeads | Search | Pin | Unpin
