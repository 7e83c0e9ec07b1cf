"""The one object between a request and the engine. The library, every route and `compare` all go through it."""

from dataclasses import replace
from typing import cast

from kvkeep.conversation.draft import Draft
from kvkeep.conversation.drafting import draft_addition
from kvkeep.conversation.messages import opening_of
from kvkeep.conversation.pinning import changing_pins, pins_after, question_pins
from kvkeep.conversation.planned import Alternative, PlannedTurn
from kvkeep.conversation.question import find_question
from kvkeep.conversation.recall.index import Index
from kvkeep.conversation.recalling import needs_index, with_recall
from kvkeep.conversation.requests import (
    DEFAULT_REPLY_TOKENS,
    Generate,
    ListHeads,
    Pin,
    Request,
    Rewind,
    Score,
    Search,
    Unpin,
)
from kvkeep.conversation.resending import Bookmark, Resending
from kvkeep.conversation.skimming import skims_for
from kvkeep.conversation.state import Change, ConversationState
from kvkeep.conversation.toolkit import Toolkit
from kvkeep.engine.log import Log, LogSize
from kvkeep.engine.request import TurnRequest
from kvkeep.engine.scoring import Scorer
from kvkeep.engine.session import CacheState, Session
from kvkeep.engine.turn import Turn
from kvkeep.errors import ContextError, InputError, OverflowingError, PositionError
from kvkeep.policies.base import Opening, Policy
from kvkeep.text.thought import Thought


class Conversation:
    """A session, with its messages. One turn at a time goes through three steps:

    1. `plan` turns a request into a turn for the engine.
    2. The caller runs that turn.
    3. `finish` makes its result the conversation's `state`, or `abandon` puts everything back.
    """

    def __init__(self, toolkit: Toolkit, state: ConversationState | None = None) -> None:
        self.toolkit, self.state = toolkit, state or ConversationState()
        self.session = Session(self.state.log, self.state.first, self.state.cache)
        self.index = Index()  # recall's. Like the K/V, it may be dropped at any time, and is then made again.

    @property
    def allocated_bytes(self) -> int:
        return self.session.allocated_bytes + self.index.nbytes

    def unload(self) -> None:
        """Free all that can be made again from the log."""
        self.session.unload()
        self.index = Index()

    def branch(self) -> "Conversation":
        """Copy the conversation as it was after its last finished turn. Of the K/V, only the checkpoint is shared."""
        state, checkpoint = self.state, self.session.checkpoint
        copy = Conversation(self.toolkit, replace(state, log=state.log.copy(state.size)))
        copy.index = self.index
        if self.session.log is state.log:
            copy.session.checkpoint = checkpoint
            copy.session.go_back(copy.session.log)
        return copy

    def fork(self) -> "Conversation":
        """Copy the conversation with its K/V. No turn may be running."""
        copy = self.branch()
        copy.session.resume = self.session.reader.snapshot() if self.session.reader else self.session.resume
        return copy

    def plan(self, request: Request | Alternative, stored: Bookmark | None = None) -> PlannedTurn:
        """Tokenise, render and search for recall, which can take a while. A bad request raises and changes nothing.

        `stored` is a cache that the caller could load before it runs the turn.
        """
        return self.add_recall(request, self.plan_without_recall(request, stored))

    def add_recall(self, request: Request | Alternative, planned: PlannedTurn) -> PlannedTurn:
        """The second half of `plan`. It brings `index` up to date, if the turn needs it."""
        try:
            planned = with_recall(planned, request, self.index) if needs_index(planned, request) else planned
        except BaseException:
            self._restore(self.state)
            raise
        self.index = planned.found.index if planned.found else self.index
        return planned

    def plan_without_recall(self, request: Request | Alternative, stored: Bookmark | None = None) -> PlannedTurn:
        try:
            if isinstance(request, Search):
                return PlannedTurn(self.toolkit, self.state, self.session, Change(), None, None, only_looks=True)
            if isinstance(request, Alternative):
                return self._plan_alternative(request)
            if isinstance(request, Rewind):
                return self._plan_rewind(request)
            if isinstance(request, ListHeads):
                return self._plan_list_heads()
            if isinstance(request, Pin | Unpin):
                return self._plan_pin(request)
            return self._plan_score(request) if isinstance(request, Score) else self._plan_generate(request, stored)
        except BaseException:
            self._restore(self.state)
            raise

    def finish(self, planned: PlannedTurn) -> bool:
        """Call it when the engine has ended the turn. Returns False if the turn left no trace."""
        if (state := planned.outcome()) is None or planned.only_looks:
            self.abandon(planned)
            return False
        self.state = state
        return True

    def abandon(self, planned: PlannedTurn) -> None:
        """Take back a turn that is not in the engine, whether or not it has run or been finished."""
        if planned.turn:
            planned.turn.undo()
        self._restore(planned.before)

    def _restore(self, state: ConversationState) -> None:
        session, self.state = self.session, state
        session.first, session.state = state.first, state.cache
        session.go_back(state.log)

    def _plan_generate(self, request: Generate, stored: Bookmark | None) -> PlannedTurn:
        toolkit, session, position = self.toolkit, self.session, self.state.size.tokens
        if request.expect_position not in (None, position):
            problem = f"the session holds {position} tokens, not {request.expect_position}"
            raise PositionError(f"{problem}; GET it to see its last turn", "expect_position")
        if request.history:
            draft = Resending(toolkit, self.state, session, request, stored).draft(request.history)
        else:
            draft = draft_addition(toolkit, self.state, request)
        opening, policy = self._choose_policy(request, draft)
        question = find_question(toolkit.vocabulary, self.state, draft)
        pins = pins_after(self.state, request, draft)
        kept_question = question_pins(toolkit.model.shape, self.state, request, draft, question, policy, pins)
        form = toolkit.reply_form(request.rules, self._thought(request, draft))
        new_constraint = toolkit.guides.compile(form)
        skims = skims_for(toolkit, request, draft, policy, [*pins, *kept_question])
        max_tokens = self._max_tokens(request, draft, policy)
        change = self._cut(draft.kept_tokens, draft.kept_messages)
        turn_request = TurnRequest(
            draft.prompt,
            policy,
            first=opening.first,
            rebuild=request.rebuild,
            max_tokens=max_tokens,
            sampling=request.sampling,
            stop=request.stop,
            thought=form.thought,
            ignore_eos=request.ignore_eos,
            new_constraint=new_constraint,
            logprobs=request.logprobs,
            top_logprobs=request.top_logprobs,
            pins=pins,
            question=kept_question,
            lists_question=bool(request.keep_question or request.rules.calling),
            skims=skims,
            roles=draft.roles(),
            unread=draft.unread,
            checkpoint_at=self._checkpoint_position(request, draft) or None,
            shares_checkpoint=request.alternatives > 0,
            observer=Scorer(draft.prompt, request.top_logprobs) if request.score_prompt else None,
        )
        is_history = request.history is not None
        try:
            turn = Turn(toolkit.model, session, turn_request)
        except OverflowingError as error:
            raise ContextError(str(error), "messages") if is_history else error from None
        may_skim = is_history or request.skim is not None or toolkit.skim is not None
        planned = PlannedTurn(toolkit, self.state, session, change, turn, draft, form)
        keeps_spec = not request.policies and not is_history and self.state.cache
        spec = None if keeps_spec else toolkit.spec_text(request.policies)
        return replace(planned, is_history=is_history, may_skim=may_skim, question=question, spec=spec)

    def _thought(self, request: Generate, draft: Draft) -> Thought | None:
        """Where the reply stands with regard to its thought. None for plain text, or a model that does not think."""
        state, rendered = self.state, draft.rendered
        if not rendered and not state.transcript:
            return None
        places = [*state.transcript.places[max(0, draft.kept_messages - 1) : draft.kept_messages], *draft.places]
        reply, thought = rendered.reply if rendered else state.transcript.places[-1], self.toolkit.template.thought

        def text(start: int, end: int) -> str:
            return "".join(self.toolkit.vocabulary.pieces(draft.tokens_at(state.log, start, end)))

        if thought:
            header = text(places[-1].end if places else 0, reply.content_start)
            thought = thought.after_header(header).after(text(reply.content_start, draft.end))
        is_constrained = request.rules.schema is not None or request.rules.calling == "required"
        has_begun = (draft.started and draft.started.content) or (request.history and not rendered)
        if is_constrained and has_begun and not (thought and thought.state == "open"):
            problem = "a reply that has been started cannot be constrained"
            raise InputError(f"{problem}; end with the user's message, or drop the constraint", "messages")
        return thought

    def _plan_alternative(self, request: Alternative) -> PlannedTurn:
        """This conversation is empty, and lasts for only this turn."""
        planned, turn = request.to, cast(Turn, request.to.turn)
        self.session = turn.branch()
        sampling = replace(turn.request.sampling, seed=turn.request.sampling.seed + request.number)
        own = Turn(self.toolkit.model, self.session, replace(turn.request, sampling=sampling, checkpoint_at=None))
        form = replace(planned.form, id=f"{planned.form.id}{request.number:x}x")
        # Its log is a copy, so that taking it back leaves the other turn's alone.
        return replace(planned, before=replace(planned.before, log=Log()), session=self.session, turn=own, form=form)

    def _choose_policy(self, request: Generate, draft: Draft) -> tuple[Opening, Policy]:
        state, toolkit, is_history = self.state, self.toolkit, request.history is not None
        if draft.kept_tokens or not draft.rendered:
            return state.opening, toolkit.next_policy(request.policies, state, state.opening, is_history)
        opening = opening_of(draft.rendered.first, draft.messages)
        if is_history or not state.cache:
            policy = toolkit.choose_policy(request.policies, opening)
        else:
            policy = toolkit.next_policy(request.policies, state, opening)
        if opening.system_from == "request" and opening.first > (policy.limit or opening.first):
            problem = f"the system message and the tools have {opening.first} tokens, more than {policy} keeps"
            raise InputError(f"{problem}; leave first and system out of the policy, so that it pins them", "messages")
        return opening, policy

    def _max_tokens(self, request: Generate, draft: Draft, policy: Policy) -> int:
        wanted = DEFAULT_REPLY_TOKENS if request.max_tokens is None else request.max_tokens
        if request.may_evict or policy.limit is None:
            return wanted
        if (room := policy.limit - draft.end) < 1:
            problem = f"the input has {draft.end} tokens, and {policy} keeps {policy.limit} without evicting"
            raise ContextError(f"{problem}; shorten it, or send truncation: auto", "input")
        return min(wanted, room)

    def _checkpoint_position(self, request: Generate, draft: Draft) -> int:
        """Where to keep a copy of the cache, so that taking the newest message back needs no replay. 0: nowhere."""
        if request.alternatives:
            return max(draft.kept_tokens, min(draft.start_of(None), draft.end - 1))
        if request.history:
            return draft.start_of(draft.unsettled) if draft.rendered else 0
        return min(self.state.read_position, draft.kept_tokens) if request.messages and not request.rebuild else 0

    def _cut(self, position: int, messages: int) -> Change:
        """Make the session's stream end at `position`. The log is copied, so that `_restore` can bring it back."""
        state, session = self.state, self.session
        if position == state.size.tokens:
            return Change(state.size, messages)
        erases = position < state.read_position
        size = state.log.size_at(position) if position else LogSize()
        if not erases:  # an event may stand right where the unread tokens began
            size = size._replace(events=state.size.events)
        log = state.log.copy(size)
        log.shorten_last_skim(is_final=False)
        session.go_back(log)
        session.first = state.first if position else None
        if erases or not state.cache:
            resume, session.state = session.resume, None
            if resume and resume.position == position:
                session.state = CacheState.of_snapshot(resume, session.log, self.toolkit.model.backend)
        else:
            removed = state.size.tokens - position
            session.state = replace(state.cache, position=position, context_used=state.cache.context_used - removed)
        return Change(size, messages, erases)

    def _plan_score(self, request: Score) -> PlannedTurn:
        toolkit, state, start = self.toolkit, self.state, self.state.size.tokens
        policy = toolkit.next_policy(request.policies, state, state.opening)
        if policy.recall_tokens and request.policies:
            raise InputError("/score reads one text and has no turns to recall for; leave recall out", "policy")
        tokens = toolkit.tokenize(request.prompt, opening=not start)
        if len(tokens) < (1 if start else 2):
            remedy = "send some text" if start else "send at least 2, as the first is not scored"
            raise InputError(f"prompt has {len(tokens)} tokens; {remedy}", "prompt")
        turn_request = TurnRequest(
            tokens,
            policy.model_copy(update={"recall": 0}) if policy.recall_tokens else policy,
            observer=Scorer(tokens, start=start),
            observe_after=0 if start else 1,
            checkpoint_at=start - state.log.unread_at(start) or None,  # to come back to
        )
        turn = Turn(toolkit.model, self.session, turn_request)
        return PlannedTurn(toolkit, state, self.session, Change(), turn, None, only_looks=True)

    def _plan_list_heads(self) -> PlannedTurn:
        return PlannedTurn(self.toolkit, self.state, self.session, Change(), self._catching_up(), None, only_looks=True)

    def _plan_pin(self, request: Pin | Unpin) -> PlannedTurn:
        state = self.state
        turn = Turn(self.toolkit.model, self.session, changing_pins(state, request))
        return PlannedTurn(self.toolkit, state, self.session, Change(state.size, len(state.transcript)), turn, None)

    def _plan_rewind(self, request: Rewind) -> PlannedTurn:
        state, session = self.state, self.session
        position = _rewind_position(state, request)
        size = state.log.size_at(position) if position else LogSize()
        log = state.log.copy(state.size if position == state.size.tokens else size)
        log.shorten_last_skim(is_final=True)
        session.go_back(log, read_limit=position - log.unread_at(position))
        session.first, session.state = state.first if position else None, None
        change = Change(log.size, len(state.transcript.within((0, position))) if position else 0, erased=True)
        return PlannedTurn(self.toolkit, state, session, change, self._catching_up(), None)

    def _catching_up(self) -> Turn | None:
        """A turn that adds nothing, and only reads the log as far as its last turn did. None for an empty log."""
        log = self.session.log
        if log.policy is None:
            return None
        return Turn(
            self.toolkit.model, self.session, TurnRequest([], log.policy, unread=log.unread_at(len(log.tokens)))
        )


def _rewind_position(state: ConversationState, request: Rewind) -> int:
    if (request.position is None) == (request.messages is None):
        raise InputError("give either position or messages: the number of tokens or of messages to keep", "position")
    param, count, held = "position", request.position or 0, state.size.tokens
    if request.messages is not None:
        param, count, held = "messages", request.messages, len(state.transcript)
    if not 0 <= count <= held:
        raise InputError(f"{param} is {count}, and the session has {held}; give a number from 0 to {held}", param)
    return state.transcript.places[count - 1].end if request.messages else count
