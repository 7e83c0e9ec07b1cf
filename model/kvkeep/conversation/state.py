"""A conversation between two turns: all that must be saved to have it again."""

from dataclasses import dataclass, field

from kvkeep.conversation.messages import opening_of
from kvkeep.conversation.results import LastTurn, TranscriptMessage, tool_calls
from kvkeep.conversation.transcript import Transcript, state_of
from kvkeep.engine.log import Log, LogSize
from kvkeep.engine.session import CacheState
from kvkeep.policies.base import PLAIN_TEXT, Opening
from kvkeep.spans import Span, merged


@dataclass(frozen=True)
class ConversationState:
    """Any thread may read it, even during the next turn. That turn only adds to `log`, beyond `size`."""

    log: Log = field(default_factory=Log)
    size: LogSize = field(default_factory=LogSize)
    transcript: Transcript = field(default_factory=Transcript)
    first: int | None = None  # what `first: auto` means
    cache: CacheState | None = None  # None while the stream is empty
    last_turn: LastTurn | None = None
    trimmed: range = range(0)  # the indexes of the messages that the last history had dropped from its start
    # The spec from which the policy was resolved: see `Toolkit.spec_text`. None for a session from an earlier release.
    spec: str | None = None

    @property
    def opening(self) -> Opening:
        messages, roles = self.transcript.messages, self.log.roles
        return opening_of(self.first, messages) if self.first and roles and not roles[0].at else PLAIN_TEXT

    @property
    def read_position(self) -> int:
        """How far the cache has read. The last sampled token, for one, is read only by the next turn."""
        return self.cache.kept[-1][1] if self.cache and self.cache.kept else 0

    @property
    def has_lost_text(self) -> bool:
        """Whether any text has been evicted or skimmed."""
        return bool(self.cache and (self.cache.evicted or self.cache.kept[1:]))

    def held(self) -> list[Span]:
        """The spans that every head holds, and the tokens still to be read."""
        kept = self.cache.kept if self.cache else []
        return [*kept[:-1], (kept[-1][0], self.size.tokens)] if kept else [(0, self.size.tokens)]

    def pinned(self) -> list[Span]:
        """What the policy and the requests have pinned."""
        cache = self.cache
        return merged([*cache.policy.pinned, *cache.pins]) if cache else []

    def kept_messages(self, trimmed: range = range(0)) -> list[int]:
        """The indexes of the messages that are wholly in the cache, in a history that lacks the `trimmed` ones."""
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
    erased: bool = False  # it removed tokens that had been read, so that earlier snapshots no longer fit the log
