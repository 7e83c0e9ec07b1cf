"""A planned turn, as a value. Planning has no side effects, so a failed or unwanted plan is simply dropped."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from kvkeep.engine.plan import TurnPlan, plan_catching_up
from kvkeep.engine.turn import Turn
from kvkeep.errors import InputError
from kvkeep.session.state import Change, State
from kvkeep.spans import Span, common, total
from kvkeep.text.tokenizer import Tokenizer


class PromptCounts(NamedTuple):
    """Token counts for a request's prompt or whole history: in total, found in the cache, and skimmed."""

    total: int
    cached: int
    skimmed: int

    @property
    def read(self) -> int:
        return self.total - self.cached - self.skimmed


@dataclass(frozen=True)
class Plan:
    """A turn for the engine, and what the session will be once that has run."""

    turn: TurnPlan | None  # None if the stream is empty, and so there is nothing to read
    state: State  # the next one, apart from the log and the cache that the turn makes
    change: Change | None  # None: the session stays as it is

    def state_after(self, turn: Turn) -> State | None:
        """Return the session's state after the turn, or None if the turn failed or changes nothing."""
        return replace(self.state, log=turn.log, cache=turn.state) if turn.state and self.change else None

    def sent_spans(self, start: int, end: int) -> list[Span]:
        """Return the spans of the tokens that the request sent, given that its prompt runs from `start` to `end`."""
        return [(start, end)]

    def prompt_counts(self, turn: Turn) -> PromptCounts:
        """Count a started turn's prompt tokens.

        If the turn was stopped early, only the tokens that it reached count.
        """
        end = len(turn.plan.log.tokens) if turn.state or not turn.outcome else turn.plan.prompt_start
        sent = self.sent_spans(turn.plan.prompt_start, min(end, len(turn.log.tokens)))
        return PromptCounts(total(sent), total(common(sent, [(0, turn.reused)])), total(common(sent, turn.skims)))


def plan_reading(state: State) -> Plan:
    """Plan a turn that only brings the session's cache into memory."""
    return Plan(plan_catching_up(state.log) if state.position else None, state, None)


def plan_rewind(tokenizer: Tokenizer, state: State, position: int | None, messages: int | None) -> Plan:
    """Plan a turn that cuts the session back to `position` tokens, or to its first `messages` messages."""
    if (position is None) == (messages is None):
        raise InputError("give either position or messages: the number of tokens or of messages to keep", "position")
    param, count, held = "position", position or 0, state.position
    if messages is not None:
        param, count, held = "messages", messages, len(state.transcript)
    if not 0 <= count <= held:
        raise InputError(f"{param} is {count}, and the session has {held}; give a number from 0 to {held}", param)
    if not (position := state.transcript.places[count - 1].end if messages else count):
        return Plan(None, State(), Change(erased=True))
    log = state.log.cut(state.log.size if position == state.position else state.log.size_at(position), is_final=True)
    transcript = state.transcript.up_to(log.tokens, tokenizer)
    trimmed = range(state.trimmed.start, min(state.trimmed.stop, len(transcript) - 1)) or range(0)
    change = Change(log.size, len(state.transcript.within((0, position))), erased=True)
    return Plan(plan_catching_up(log), replace(state, transcript=transcript, trimmed=trimmed, last_turn=None), change)
