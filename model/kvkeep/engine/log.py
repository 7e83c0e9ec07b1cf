"""A session's log: the tokens and events from which its cache can always be made again."""

from array import array
from bisect import bisect_left, bisect_right
from dataclasses import dataclass, field
from typing import NamedTuple

from kvkeep.models.shares import Shares
from kvkeep.policies.base import Policy
from kvkeep.spans import Span, clipped


@dataclass(frozen=True)
class Switch:
    """From position `at` on, `policy`, `pins` and `question` hold.

    A rebuild reads the stream from its start under them, without the earlier recalls and skims.
    """

    at: int
    policy: Policy
    rebuild: bool = False
    # If the policy asked for the model's calibrated shares: those, or an empty tuple if it had none.
    shares: Shares | None = None
    pins: tuple[Span, ...] = ()  # all that requests have pinned, in order. Some may still be to come.
    question: tuple[Span, ...] = ()  # the open question, which is pinned only until the next one
    lists_question: bool = field(default=False, compare=False)  # its request pinned it, so it is listed among the pins

    @property
    def all_pins(self) -> list[Span]:
        return sorted([*self.pins, *self.question])


@dataclass(frozen=True)
class Recall:
    """Before position `at`, `tokens` are read: the text of `spans`, and whatever frames it."""

    at: int
    spans: tuple[Span, ...]
    tokens: "array[int]"


@dataclass(frozen=True)
class Skim:
    """The positions from `at` to `end` are passed over without being read."""

    at: int
    end: int

    @property
    def span(self) -> Span:
        return self.at, self.end


Event = Switch | Recall | Skim


class RoleStart(NamedTuple):
    """From position `at` on, the tokens belong to a message with this role."""

    at: int
    role: str


class TurnEnd(NamedTuple):
    """How a turn left the log. A rewind to this position restores it."""

    position: int
    events: int  # the number in the log
    unread: int  # the last tokens, which the cache had not read yet


class LogSize(NamedTuple):
    """The length of each of a log's lists. It marks a moment in the log's growth."""

    tokens: int = 0
    events: int = 0
    roles: int = 0
    turn_ends: int = 0


@dataclass
class Log:
    """Events are in the order in which they apply. The first is a rebuild at position 0.

    Their positions rise, except that a rebuild's skims may lie before the position at which it was asked for.
    """

    tokens: "array[int]" = field(default_factory=lambda: array("I"))
    events: list[Event] = field(default_factory=list)
    roles: list[RoleStart] = field(default_factory=list)
    turn_ends: list[TurnEnd] = field(default_factory=list)

    @property
    def size(self) -> LogSize:
        return LogSize(len(self.tokens), len(self.events), len(self.roles), len(self.turn_ends))

    @property
    def switch(self) -> Switch | None:
        """The last switch. If the stream was cut short, its pins may reach past the end."""
        return next((event for event in reversed(self.events) if isinstance(event, Switch)), None)

    @property
    def policy(self) -> Policy | None:
        return switch.policy if (switch := self.switch) else None

    def pins_before(self, position: int) -> tuple[Span, ...]:
        return clipped(switch.pins, position) if (switch := self.switch) else ()

    def question_before(self, position: int) -> tuple[Span, ...]:
        return clipped(switch.question, position) if (switch := self.switch) else ()

    def skims(self, since: int | None = None) -> list[Span]:
        """What the events from index `since` on pass over. Default: those since the last rebuild."""
        events = self.events[self.last_rebuild() if since is None else since :]
        return [event.span for event in events if isinstance(event, Skim)]

    @property
    def shares(self) -> Shares | None:
        """Those that the session has had since its last rebuild. None if no policy has asked for any."""
        for event in reversed(self.events):
            if isinstance(event, Switch) and (event.shares is not None or event.rebuild):
                return event.shares
        return None

    def unread_at(self, end: int) -> int:
        """How many of the last tokens the last turn left unread, if it ended at position `end`."""
        return self.turn_ends[-1].unread if self.turn_ends and self.turn_ends[-1].position == end else 0

    def role_at(self, position: int) -> str | None:
        """None for plain text that comes before any message."""
        index = bisect_right(self.roles, position, key=lambda role: role.at)
        return self.roles[index - 1].role if index else None

    def size_at(self, position: int) -> LogSize:
        """The size that the log had when its stream ended at `position`."""
        turn_ends = bisect_right(self.turn_ends, position, key=lambda end: end.position)
        last = self.turn_ends[turn_ends - 1] if turn_ends else TurnEnd(0, 0, 0)
        events = last.events
        while last.position < position and events < len(self.events) and self.events[events].at < position:
            events += 1
        return LogSize(position, events, bisect_left(self.roles, position, key=lambda role: role.at), turn_ends)

    def copy(self, size: LogSize | None = None) -> "Log":
        """Copy the whole log, or its start up to `size`."""
        tokens, events, roles, turn_ends = size or self.size
        return Log(self.tokens[:tokens], self.events[:events], self.roles[:roles], self.turn_ends[:turn_ends])

    def shorten_last_skim(self, is_final: bool) -> None:
        """Call it after cutting the stream within a turn. If that turn skimmed its newest tokens, they are to be read.

        Unless the cut `is_final`, more text will follow it, and so it is enough that the stream ends after the skim.
        """
        last, length, policy = self.events[-1] if self.events else None, len(self.tokens), self.policy
        if not isinstance(last, Skim) or (self.turn_ends and self.turn_ends[-1].events == len(self.events)):
            return
        end = length - 2 * (policy.limit or 1 if policy else 1)
        if last.end >= length or (is_final and last.end > end):
            self.events[-1:] = [Skim(last.at, end)] if end > last.at else []

    def truncate(self, size: LogSize) -> None:
        del self.tokens[size.tokens :], self.events[size.events :]
        del self.roles[size.roles :], self.turn_ends[size.turn_ends :]

    def last_rebuild(self, since: int = 0, until: int | None = None) -> int | None:
        """The index of the last rebuild among events[since:until]."""
        indexes = reversed(range(since, len(self.events) if until is None else until))
        return next((index for index in indexes if getattr(self.events[index], "rebuild", False)), None)
