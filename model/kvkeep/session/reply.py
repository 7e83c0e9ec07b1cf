"""Turns the tokens of a running turn into its reply's events."""

from collections import deque
from collections.abc import Callable, Sequence

from kvkeep.chat.replies.channels import ChannelParser
from kvkeep.chat.replies.parser import ReplyParser
from kvkeep.chat.replies.parts import Part, message_of
from kvkeep.engine.turn import Turn
from kvkeep.engine.writer import Token
from kvkeep.session.events import Done, Event, Generated, Shown, Started
from kvkeep.session.reply_plan import ReplyPlan
from kvkeep.session.results import CacheReply, RecalledAt, Timing
from kvkeep.session.state import State
from kvkeep.session.warnings import warnings_for
from kvkeep.spans import merged, total


class ReplyStream:
    """Creates the engine's turn for a plan, and converts its tokens to reply events, which it passes to `emit`."""

    def __init__(self, plan: ReplyPlan, emit: Callable[[Sequence[Event]], object]) -> None:
        self.plan, self._emit = plan, emit
        self.turn = Turn(plan.toolkit.model, plan.turn)
        self.turn.on_token = self._add
        self._parser = (ChannelParser if plan.form.has_channels else ReplyParser)(plan.form)
        self._parts = list[Part]()
        self._waiting = deque[Token]()  # tokens whose text a stop string may yet turn out to cover
        self._released = 0  # the characters of their text that have been sent

    def _add(self, token: Token) -> None:
        parts = self._parser.add(token.id, token.text) + (self._parser.end() if token.ending else [])
        self._parts += parts
        started = [self._started()] if token is self.turn.tokens[0] else []
        # The whole text has the marks of thoughts and calls, even those that are special tokens.
        mark = "" if token.ending in ("end token", "stop string") else self.plan.form.special.get(token.id, "")
        marked = token._replace(text=token.text + mark) if mark else token
        self._emit([*started, *parts, Generated(marked, self._shown(token), parts if self.plan.form.thought else None)])

    def _started(self) -> Started:
        counts, scorer = self.plan.prompt_counts(self.turn), self.turn.scorer
        return Started(counts, scorer.logprobs, scorer.top) if scorer else Started(counts)

    def _shown(self, token: Token) -> list[Shown]:
        self._waiting.append(token)
        self._released += len(token.text)
        holds_none_back = not self.plan.turn.generation.stop or token.ending in ("end token", "length")
        shown = []
        # A token with no text of its own, such as a part of a character, goes with the next one that has some.
        while self._waiting and (holds_none_back or self._released):
            next_length = next((len(each.own_text) for each in self._waiting if each.own_text), 0)
            if not token.ending and next_length > self._released:
                break
            oldest = self._waiting.popleft()
            shown.append(Shown(oldest, oldest.own_text[: self._released]))
            self._released -= len(shown[-1].text)
        return shown

    def state_after(self) -> State | None:
        """Return the session's state after the turn has ended, or None if the session is to stay unchanged."""
        return self.plan.state_with(self.turn, message_of([*self._parts, *self._parser.end()]))

    def finish(self, after: State, arrived_at: float) -> Done:
        """Emit the last event of a turn that ran to its end. `arrived_at` is when its request came."""
        plan, turn, tokens, counts = self.plan, self.turn, self.turn.tokens, self.plan.prompt_counts(self.turn)
        assert after.cache and after.last_turn
        may_skim = plan.request.is_history or plan.request.skim is not None or plan.toolkit.skim is not None
        cache = CacheReply.of(
            after.cache,
            recalled=merged(span for recall in turn.recalls for span in recall.spans),
            recalled_in_reply=[RecalledAt(at=each.at, spans=list(each.spans)) for each in turn.reply_recalls] or None,
            restarts=turn.restarts if turn.model.shape.learned_positions else None,
            skimmed=(total(plan.skims) if plan.request.rebuild else counts.skimmed) if may_skim else None,
            warnings=warnings_for(plan, after) or None,
        )
        timing = Timing(
            queue_seconds=round(turn.began_at - arrived_at, 6),
            first_token_seconds=round(tokens[0].time - arrived_at, 6) if tokens else None,
            per_token_seconds=round((tokens[-1].time - tokens[0].time) / (len(tokens) - 1), 6) if tokens[1:] else None,
        )
        kept_messages, moved = after.kept_messages() if plan.request.is_history else [], plan.request.moved_stamps
        done = Done(
            finish_reason="stop" if turn.outcome == "stop" else "length",
            has_calls=bool(message_of(self._parts).calls),
            prompt=counts,
            new_prompt_tokens=after.last_turn.prompt_tokens,
            completion_tokens=len(tokens),
            reasoning_tokens=self.reasoning_tokens,
            cache=cache,
            kept_messages=moved.sent_indexes(kept_messages) if moved else kept_messages,
            timing=timing,
        )
        self._emit([done] if tokens else [self._started(), done])
        return done

    @property
    def reasoning_tokens(self) -> int:
        return self._parser.reasoning_tokens
