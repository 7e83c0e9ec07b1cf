"""A session's log: the tokens and events from which its cache can always be rebuilt."""

from array import array
from bisect import bisect_left, bisect_right
from dataclasses import dataclass, field
from itertools import islice
from typing import Annotated, Literal, NamedTuple

from pydantic import Field

from kvkeep.models.shares import Share, Shares
from kvkeep.policies.base import LARGEST, Policy, SavedPolicy
from kvkeep.spans import Position, Span, Spans, clipped


@dataclass(frozen=True)
class Switch:
    """An event that changes the policy or the pins, from position `at` on.

    If `kind` is "rebuild", the stream is read again from its start under the new policy and pins, and earlier recalls
    and skims no longer apply.
    """

    at: Position
    policy: SavedPolicy
    kind: Literal["switch", "rebuild"] = "switch"
    # If the policy asked for the model's calibrated shares: those, or an empty tuple if it had none.
    shares: Annotated[tuple[Share, ...], Field(fail_fast=True)] | None = None
    pins: Spans = ()  # all that requests have pinned, in order. Some may still be to come.
    question: Spans = ()  # the open question, which is pinned only until the next one
    lists_question: bool = field(default=False, compare=False)  # its request pinned it, so it is listed among the pins

    @property
    def all_pins(self) -> list[Span]:
        return sorted([*self.pins, *self.question])


@dataclass(frozen=True)
class Recall:
    """An event that reads evicted text again, just before position `at`.

    `tokens` are the text of `spans`, together with any framing around that text.
    """

    at: Position
    spans: Spans
    tokens: Annotated[tuple[Position, ...], Field(fail_fast=True)]
    kind: Literal["recall"] = "recall"


@dataclass(frozen=True)
class Skim:
    """An event that skips the positions from `at` to `end`: they stay in the stream, but are not read."""

    at: Position
    end: Position
    kind: Literal["skim"] = "skim"

    @property
    def span(self) -> Span:
        return self.at, self.end


Event = Switch | Recall | Skim


class RoleStart(NamedTuple):
    """The position at which a message with this role begins."""

    at: Position
    role: Literal["system", "user", "assistant", "tool"]


class TurnEnd(NamedTuple):
    """The state of the log at the end of a turn. A rewind to this position restores that state."""

    position: Position
    events: Position  # the number in the log
    unread: Position  # the last tokens, which the cache had not read yet


class LogSize(NamedTuple):
    """The length of each of a log's lists, which marks a moment in the log's growth."""

    tokens: int = 0
    events: int = 0
    roles: int = 0
    turn_ends: int = 0


@dataclass
class Log:
    """A stream of tokens, and the events that affect its cache. Only the turn that made a log changes it.

    Events are in the order in which they apply, and the first is a rebuild at position 0. Their positions rise, except
    that a rebuild's skims may lie before the position at which it was asked for.
    """

    tokens: "array[int]" = field(default_factory=lambda: array("I"))
    events: list[Event] = field(default_factory=list)
    roles: list[RoleStart] = field(default_factory=list)
    turn_ends: list[TurnEnd] = field(default_factory=list)

    @property
    def size(self) -> LogSize:
        return LogSize(len(self.tokens), len(self.events), len(self.roles), len(self.turn_ends))

    @property
    def nbytes(self) -> int:
        """About the memory that it takes, if it is the only log that still has its lists' items."""
        recalled = sum(len(event.tokens) for event in self.events if isinstance(event, Recall))
        pins = sum(len(event.pins) for event in self.events if isinstance(event, Switch))
        return 4 * len(self.tokens) + 40 * recalled + 128 * (pins + sum(self.size[1:]))

    @property
    def switch(self) -> Switch | None:
        """The last switch. If the stream was cut short, its pins may reach past the end."""
        return self.switch_before(len(self.events)) if self.events else None

    def switch_before(self, applied: int) -> Switch:
        """Return the switch that is in force once the log's first `applied` events have been applied."""
        return next(event for at in reversed(range(applied)) if isinstance(event := self.events[at], Switch))

    @property
    def policy(self) -> Policy | None:
        return switch.policy if (switch := self.switch) else None

    def pins_before(self, position: int = LARGEST) -> tuple[Span, ...]:
        return clipped(switch.pins, position) if (switch := self.switch) else ()

    def question_before(self, position: int = LARGEST) -> tuple[Span, ...]:
        return clipped(switch.question, position) if (switch := self.switch) else ()

    def skims(self, since: int | None = None) -> list[Span]:
        """Return the spans skimmed by the events from index `since` on, or by default since the last rebuild."""
        events = self.events[self.last_rebuild() if since is None else since :]
        return [event.span for event in events if isinstance(event, Skim)]

    @property
    def shares(self) -> Shares | None:
        """The shares that the session has had since its last rebuild. None if no policy has asked for any."""
        for event in reversed(self.events):
            if isinstance(event, Switch) and (event.shares is not None or event.kind == "rebuild"):
                return event.shares
        return None

    def plain_end(self) -> int:
        """Return the position up to which reading this log only appends the stream's tokens to the cache.

        That ends at the first recall, skim or change of policy, or where the policy starts to evict or sum attention.
        """
        origin = self.last_rebuild() or 0
        policy = self.switch_before(origin + 1).policy
        for event in islice(self.events, origin + 1, None):
            if event.at >= policy.plain_entries or not isinstance(event, Switch) or event.policy != policy:
                return min(event.at, policy.plain_entries)
        return policy.plain_entries

    def unread_at(self, end: int) -> int:
        """Return how many tokens the last turn left unread, or 0 if that turn did not end at position `end`."""
        return self.turn_ends[-1].unread if self.turn_ends and self.turn_ends[-1].position == end else 0

    def role_at(self, position: int) -> str | None:
        """Return the role of the message that contains this position, or None for plain text before any message."""
        index = bisect_right(self.roles, position, key=lambda role: role.at)
        return self.roles[index - 1].role if index else None

    def roles_before(self, position: int) -> list[RoleStart]:
        return self.roles[: bisect_left(self.roles, position, key=lambda role: role.at)]

    def size_at(self, position: int) -> LogSize:
        """Return the size that the log had when its stream ended at `position`."""
        turn_ends = bisect_right(self.turn_ends, position, key=lambda end: end.position)
        last = self.turn_ends[turn_ends - 1] if turn_ends else TurnEnd(0, 0, 0)
        events = last.events
        while last.position < position and events < len(self.events) and self.events[events].at < position:
            events += 1
        return LogSize(position, events, len(self.roles_before(position)), turn_ends) if position else LogSize()

    def copy(self, size: LogSize | None = None) -> "Log":
        """Copy the whole log, or its start up to `size`."""
        tokens, events, roles, turn_ends = size or self.size
        return Log(self.tokens[:tokens], self.events[:events], self.roles[:roles], self.turn_ends[:turn_ends])

    def cut(self, size: LogSize, is_final: bool) -> "Log":
        """Return a copy of the log up to `size`, shortening a skim that would hide the copy's newest tokens.

        That can happen only if the cut falls inside a turn. With `is_final`, the skim is made to end at least twice the
        policy's limit before the cut. Otherwise more text will follow, so the skim is shortened only if it reaches the
        cut.
        """
        log = self.copy(size)
        last, policy = log.events[-1] if log.events else None, log.policy
        if isinstance(last, Skim) and not (log.turn_ends and log.turn_ends[-1].events == len(log.events)):
            end = size.tokens - 2 * (policy.limit or 1 if policy else 1)
            if last.end >= size.tokens or (is_final and last.end > end):
                log.events[-1:] = [Skim(last.at, end)] if end > last.at else []
        return log

    def truncate(self, size: LogSize) -> None:
        del self.tokens[size.tokens :], self.events[size.events :]
        del self.roles[size.roles :], self.turn_ends[size.turn_ends :]

    def last_rebuild(self, since: int = 0, until: int | None = None) -> int | None:
        """Return the index of the last rebuild among events[since:until], or None if there is none."""
        indexes = reversed(range(since, len(self.events) if until is None else until))
        return next((index for index in indexes if self.events[index].kind == "rebuild"), None)
