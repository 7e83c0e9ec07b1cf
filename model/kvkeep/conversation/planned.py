"""A conversation's turn, from its planning to its result."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, cast

from kvkeep.conversation.draft import Draft
from kvkeep.conversation.heads import HeadsReply, HeldPositions, list_heads
from kvkeep.conversation.messages import Message
from kvkeep.conversation.question import Question
from kvkeep.conversation.recall.recaller import Lookup
from kvkeep.conversation.replies.parsing import ReplyParser
from kvkeep.conversation.replies.rules import ReplyForm
from kvkeep.conversation.results import (
    CacheReply,
    Delta,
    LastTurn,
    PromptDetails,
    Reply,
    ScoreReply,
    Timing,
    TurnUsage,
    Usage,
)
from kvkeep.conversation.searching import SearchReply, search_reply
from kvkeep.conversation.state import Change, ConversationState
from kvkeep.conversation.toolkit import Toolkit
from kvkeep.conversation.transcript import Place, Transcript
from kvkeep.conversation.warnings import about_backlog, warnings_for
from kvkeep.engine.scoring import Scorer
from kvkeep.engine.session import Session
from kvkeep.engine.turn import Token, Turn
from kvkeep.spans import common, total, without


class PromptCounts(NamedTuple):
    """The tokens of a request's prompt or whole history, by what the turn did with them."""

    total: int
    cached: int
    skimmed: int

    @property
    def read(self) -> int:
        return self.total - self.cached - self.skimmed


@dataclass
class PlannedTurn:
    toolkit: Toolkit
    before: ConversationState
    session: Session
    change: Change
    turn: Turn | None  # for the engine; None if there is nothing to read
    draft: Draft | None  # None unless it generates
    form: ReplyForm = field(default_factory=ReplyForm)
    question: Question | None = None
    spec: str | None = None  # see `ConversationState.spec`. None: the same as before.
    found: Lookup | None = None  # by recall's search, if there was one
    only_looks: bool = False  # it is taken back once it has run
    is_history: bool = False  # its request has the whole stream, and not only what is new
    may_skim: bool = False
    after: ConversationState | None = None  # once it is finished
    _held: HeldPositions | None = None

    def outcome(self) -> ConversationState | None:
        """The conversation after the turn, or None if the turn failed or was stopped before it had added anything."""
        turn, session, log = self.turn, self.session, self.session.log
        if turn and not turn.is_kept:
            return None
        if self.only_looks:
            self._held = HeldPositions.of(turn.reader) if turn and not turn.request.prompt else None
            self.after = replace(self.before, cache=session.state)
            return self.after
        transcript = self._transcript()
        if turn and turn.outcome == "aborted" and self.draft and not turn.tokens:
            # Part of an edited history must not replace the whole, which may hold what the client has trimmed.
            read_no_message = self.draft.rendered and transcript.end <= self.draft.kept_tokens
            if read_no_message or (self.is_history and self.change.erased):
                return None
        trimmed = self.draft.trimmed if self.draft and self.is_history else self.before.trimmed
        trimmed = range(trimmed.start, min(trimmed.stop, len(transcript))) or range(0)
        last_turn = None if self.change.erased else self.before.last_turn
        if turn and self.draft:
            ending = {"finish_reason": turn.outcome, "aborted": turn.outcome == "aborted", "start": turn.start}
            last_turn = LastTurn.model_validate(ending | dict(self._usage(len(log.tokens))))
        spec = self.before.spec if self.spec is None else self.spec
        self.after = ConversationState(
            log, log.size, transcript, session.first, session.state, last_turn, trimmed, spec
        )
        return self.after

    def _transcript(self) -> Transcript:
        earlier, draft, kept = self.before.transcript, self.draft, self.change.messages
        if draft is None:
            return earlier.first(kept).extended(
                *self._read_part(earlier.messages[kept:][:1], earlier.places[kept:][:1])
            )
        if not draft.rendered and not earlier:
            return earlier
        # A plain prompt and the generated text both belong to the reply, which an earlier turn may have begun.
        reply = (draft.started or Message("assistant", "")) if draft.rendered else earlier.messages[-1]
        place = draft.rendered.reply if draft.rendered else earlier.places[-1]
        tokens, turn = self.session.log.tokens, cast(Turn, self.turn)
        if len(tokens) <= place.end and draft.started:
            return earlier.first(kept).extended(*self._read_part([*draft.messages, reply], [*draft.places, place]))
        transcript = earlier.first(kept).extended(*self._read_part(draft.messages, draft.places))
        if len(tokens) <= place.end and draft.rendered:
            return transcript
        text = self.toolkit.model.tokenizer.decode(tokens[place.end : len(tokens) - len(turn.tokens)])
        made = self.parsed.message()
        reply = reply._replace(
            content=reply.content + text + made.content,
            calls=reply.calls + made.calls,
            reasoning=reply.reasoning + made.reasoning,
        )
        return transcript.extended([reply], [place._replace(end=len(tokens))])

    @cached_property
    def parsed(self) -> ReplyParser:
        """What the turn generated, once it has ended."""
        return ReplyParser.of(self.form, cast(Turn, self.turn).tokens)

    def _read_part(self, messages: Sequence[Message], places: Sequence[Place]) -> tuple[list[Message], list[Place]]:
        """Those of the messages that the stream holds. If it ends inside one, that one is cut short."""
        tokens = self.session.log.tokens
        whole = sum(place.end <= len(tokens) for place in places) if tokens else 0
        found = list(messages[:whole]), list(places[:whole])
        if whole < len(places) and places[whole].content_start < len(tokens):
            content = self.toolkit.model.tokenizer.decode(tokens[places[whole].content_start :])
            found[0].append(messages[whole]._replace(content=content, name="", calls=()))  # the tokens have those
            found[1].append(places[whole]._replace(end=len(tokens), is_clean=True))
        return found

    def _usage(self, position: int) -> Usage:
        """The tokens that the turn added to the stream."""
        turn = cast(Turn, self.turn)
        made = len(turn.tokens)
        return Usage(
            prompt_tokens=position - turn.start - made, completion_tokens=made, total_tokens=position - turn.start
        )

    def prompt_counts(self) -> PromptCounts:
        """Valid once the turn has begun. If it was stopped early, they are of the part that it got to."""
        turn, draft = cast(Turn, self.turn), self.draft
        end = min(turn.start + len(turn.request.prompt), len(self.session.log.tokens))
        sent = without([(0 if self.is_history else turn.start, end)], [draft.trimmed_span] if draft else [])
        return PromptCounts(total(sent), total(common(sent, [(0, turn.reused)])), total(common(sent, turn.skims)))

    def delta(self, token: Token, logprobs: bool) -> Delta:
        scores = [token.logprob or 0.0] if logprobs else None
        return Delta(text=token.text, token_ids=[token.id], entries=token.entries, logprobs=scores)

    def cache(self) -> CacheReply:
        """This and the methods below are for a turn that has been finished."""
        assert self.turn and self.after and self.after.cache
        recall, learned = self.turn.request.recall, self.turn.model.shape.learned_positions
        recalled = list(recall.spans) if recall else []
        skimmed = total(self.turn.request.skims) if self.turn.request.rebuild else self.prompt_counts().skimmed
        return CacheReply.of(
            self.after.cache,
            recalled=recalled,
            restarts=self.turn.restarts if learned else None,
            skimmed=skimmed if self.may_skim else None,
            warnings=[*warnings_for(self.turn, self.before, self.after), *about_backlog(self.found)] or None,
        )

    def search(self) -> SearchReply:
        return search_reply(self.toolkit.model.tokenizer, self.before, cast(Lookup, self.found))

    def heads(self) -> HeadsReply:
        return list_heads(self.toolkit.model.shape, self.before.size.tokens, self._held)

    def reply(self, arrived_at: float, logprobs: bool) -> Reply:
        assert self.turn and self.after
        turn, tokens, cached = self.turn, self.turn.tokens, self.prompt_counts().cached
        details = PromptDetails(cached_tokens=cached) if cached else None
        return Reply(
            text=turn.text,
            token_ids=[token.id for token in tokens],
            finish_reason="stop" if turn.outcome == "stop" else "length",
            usage=TurnUsage(**dict(self._usage(self.after.size.tokens)), prompt_tokens_details=details),
            cache=self.cache(),
            timing=Timing(
                queue_seconds=round(turn.began_at - arrived_at, 6),
                first_token_seconds=round(tokens[0].time - arrived_at, 6) if tokens else None,
                per_token_seconds=round((tokens[-1].time - tokens[0].time) / (len(tokens) - 1), 6)
                if tokens[1:]
                else None,
            ),
            logprobs=[token.logprob or 0.0 for token in tokens] if logprobs else None,
        )

    def score(self) -> ScoreReply:
        scorer = cast(Scorer, cast(Turn, self.turn).request.observer)
        perplexity = math.exp(min(scorer.loss, 700))
        return ScoreReply(loss=scorer.loss, perplexity=perplexity, logprobs=scorer.logprobs, cache=self.cache())


class Alternative(NamedTuple):
    """A request for one more reply to a planned turn's prompt, once that turn has read it. It starts from that turn's
    checkpoint, and the session does not keep it.
    """

    to: PlannedTurn
    number: int  # from 1. It is added to the seed.
