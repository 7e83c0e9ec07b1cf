"""A session between two turns: everything that must be saved in order to restore it."""

from dataclasses import dataclass, field

from kvkeep.chat.messages import Setup, opening_of
from kvkeep.chat.transcript import Transcript, state_of
from kvkeep.engine.cache_state import CacheState
from kvkeep.engine.log import Log, LogSize
from kvkeep.policies.base import PLAIN_TEXT, Opening
from kvkeep.session.results import LastTurn, TranscriptMessage, tool_calls
from kvkeep.spans import Span, merged


@dataclass(frozen=True)
class State:
    """A session's state. It is immutable, so any thread may read it, even during the next turn."""

    log: Log = field(default_factory=Log)
    transcript: Transcript = field(default_factory=Transcript)
    setup: Setup = field(default_factory=Setup)  # the tools and the template's variables
    first: int | None = None  # what `first: auto` means
    cache: CacheState | None = None  # None while the stream is empty
    last_turn: LastTurn | None = None
    trimmed: range = range(0)  # the indexes of the messages that the last history had dropped from its start
    # The spec from which the policy was resolved: see `spec_text`. None for a session from an earlier release.
    spec: str | None = None

    @property
    def position(self) -> int:
        return len(self.log.tokens)

    @property
    def opening(self) -> Opening:
        begins_as_chat = self.log.roles and not self.log.roles[0].at
        if not self.first or not begins_as_chat:
            return PLAIN_TEXT
        return opening_of(self.first, self.transcript.messages, self.setup)

    @property
    def read_position(self) -> int:
        """The position up to which the cache has read.

        It can be short of `position`: the last sampled token, for example, is read only by the next turn.
        """
        return self.cache.kept[-1][1] if self.cache and self.cache.kept else 0

    @property
    def has_lost_text(self) -> bool:
        """Whether any text has been evicted or skimmed."""
        return bool(self.cache and (self.cache.evicted or self.cache.kept[1:]))

    def held(self) -> list[Span]:
        """Return the spans that every head holds, extended by the tokens that are still to be read."""
        kept = self.cache.kept if self.cache else []
        return [*kept[:-1], (kept[-1][0], self.position)] if kept else [(0, self.position)]

    def pinned(self) -> list[Span]:
        """Return the spans that the policy and the requests have pinned."""
        cache = self.cache
        return merged([*cache.policy.pinned, *cache.pins]) if cache else []

    def kept_messages(self) -> list[int]:
        """Return the indexes of the messages that are wholly in the cache, not counting trimmed messages."""
        trimmed = self.trimmed
        kept = (index for span in self.held() for index in self.transcript.within(span) if index not in trimmed)
        return [index - len(trimmed) if index >= trimmed.stop else index for index in kept]

    def messages(self, start: int = 0, stop: int | None = None) -> list[TranscriptMessage]:
        held, pinned = self.held(), self.pinned()
        return [
            TranscriptMessage(
                role=message.role,
                content=message.content,
                start=place.start,
                end=place.end,
                name=message.name or None,
                reasoning_content=message.reasoning or None,
                tool_calls=tool_calls(message),
                pinned=any(start <= place.start and place.end <= end for start, end in pinned),
                state=state_of(place, held),
            )
            for message, place in zip(
                self.transcript.messages[start:stop], self.transcript.places[start:stop], strict=True
            )
        ]


@dataclass(frozen=True)
class Change:
    """Where a turn's changes begin. The log up to `size` and the first `messages` messages are unchanged."""

    size: LogSize = field(default_factory=LogSize)
    messages: int = 0
    erased: bool = False  # it removed tokens that had been read
