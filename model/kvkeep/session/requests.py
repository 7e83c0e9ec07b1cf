"""A request to generate, as a plain value that any thread may make."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from kvkeep.chat.history import History
from kvkeep.chat.messages import Message
from kvkeep.chat.replies.fields import FormFields
from kvkeep.chat.stamps import MovedStamps
from kvkeep.engine.plan import Generation
from kvkeep.policies.registry import Spec

Prompt = str | Sequence[int]
DEFAULT_REPLY_TOKENS = 2048  # a cache that evicts never fills, so nothing else would stop a model that rambles


@dataclass(frozen=True)
class NewMessages:
    """Messages to add to a session. A `History` has the earlier ones too."""

    messages: Sequence[Message]


@dataclass(frozen=True)
class Generate:
    """A request to generate, which is the same for every protocol: read what is new in `input`, and then reply."""

    input: Prompt | NewMessages | History = ""
    generation: Generation = field(default_factory=Generation)
    policies: Sequence[Spec] = ()  # every spec that the request gives; they must agree
    form: FormFields = field(default_factory=FormFields)
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    continue_final_message: bool | None = None  # None: if it is the assistant's
    rebuild: bool = False
    pin: bool = False  # all of the prompt, or of the new messages
    moves_pins: bool = True  # a pinned message that is rendered anew stays pinned. False if the pins may be another's.
    skim: int | None = None  # see `skims.py`
    keep_question: bool | None = None  # see `question.py`. None: if the turn could evict it.
    may_evict: bool = True  # False refuses a prompt that does not fit, and ends the reply when the cache is full
    may_recall: bool = True
    score_prompt: bool = False  # give the prompt's tokens logprobs too
    choices: int = 1  # the number of replies. The session keeps the first.
    expect_position: int | None = None
    moved_stamps: MovedStamps | None = None  # if `input` is not quite the history that was sent
    warnings: Sequence[str] = ()  # what a route has left out of the request, for the reply's `cache.warnings`

    @property
    def is_history(self) -> bool:
        return isinstance(self.input, History)

    @property
    def has_messages(self) -> bool:
        return isinstance(self.input, NewMessages | History)
