"""Plans a turn that reads a request's input and generates. Planning has no side effects: it only returns a plan."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from kvkeep.chat.history import History
from kvkeep.chat.messages import Message, Setup, opening_of
from kvkeep.chat.replies.fields import KWARGS_CHARACTERS, as_json, definitions, reply_rules
from kvkeep.chat.replies.rules import ReplyForm
from kvkeep.engine.cache_state import CacheState
from kvkeep.engine.log import Log, Switch
from kvkeep.engine.plan import Generation, TurnPlan, plan_turn
from kvkeep.engine.snapshot import Snapshot, best_start
from kvkeep.engine.turn import Turn
from kvkeep.errors import ContextError, InputError, OverflowingError, PositionError
from kvkeep.policies.base import PLAIN_TEXT, Policy
from kvkeep.recall.in_reply import Sources
from kvkeep.recall.index import Index
from kvkeep.recall.recaller import Lookup
from kvkeep.session.additions import Splicer
from kvkeep.session.histories import HistorySplicer
from kvkeep.session.pins import pins_after
from kvkeep.session.plan import Plan
from kvkeep.session.policy_choice import choose_policy
from kvkeep.session.question import Question, find_question, question_pins
from kvkeep.session.recall import RecallPlan, out_of_reach, plan_recall
from kvkeep.session.reply_recall import ReplyRecallPlan
from kvkeep.session.requests import Generate
from kvkeep.session.rereading import skims_to_switch
from kvkeep.session.results import LastTurn
from kvkeep.session.skims import skims_for
from kvkeep.session.splice import Splice
from kvkeep.session.state import Change, State
from kvkeep.session.toolkit import Toolkit
from kvkeep.spans import Span, clipped, merged, without
from kvkeep.text.thought import Thought

NEW_REPLY = "a constrained reply cannot continue the assistant's last message, so it is a new one"


@dataclass(frozen=True)
class ReplyPlan(Plan):
    """The plan for a `Generate` request. Its `state` has the messages up to the reply, without the reply itself."""

    turn: TurnPlan
    change: Change
    toolkit: Toolkit
    before: State
    request: Generate
    splice: Splice
    form: ReplyForm
    skims: Sequence[Span]
    lacks_shares: bool
    recall: RecallPlan | None  # the search that is still to be made
    found: Lookup | None = None  # its result

    def with_recall(self, index: Index) -> "ReplyPlan":
        """Run the pending recall search, which can be slow, and return the plan with its result.

        `index` is any earlier index of the session, or an empty one.
        """
        if not self.recall:
            return self
        found, recall = self.recall.search(self.toolkit.recaller, index)
        turn = self.turn.with_recall(recall) if recall else self.turn
        if isinstance(in_reply := turn.new_reply_recall, ReplyRecallPlan):
            spans, question = [*self.recall.copies, *(recall.spans if recall else ())], self.recall.query.text
            sources = replace(in_reply.sources, recalled=spans, question=question, index=found.index)
            turn = replace(turn, new_reply_recall=replace(in_reply, sources=sources))
        return replace(self, turn=turn, recall=None, found=found)

    def other_choice(self, number: int) -> "ReplyPlan":
        """Plan another reply to the same prompt, as for `n` > 1. It takes no checkpoint, since no session keeps it."""
        sampling = self.turn.generation.sampling
        generation = replace(self.turn.generation, sampling=replace(sampling, seed=sampling.seed + number))
        return replace(self, turn=replace(self.turn, generation=generation, checkpoint_at=None, is_continued=False))

    def sent_spans(self, start: int, end: int) -> list[Span]:
        return without([(0 if self.request.is_history else start, end)], [self.splice.trimmed_span])

    def state_with(self, turn: Turn, made: Message) -> State | None:
        """Return the session's state after a turn that generated `made`, or None if the session stays unchanged."""
        if not (state := self.state_after(turn)):
            return None
        splice, tokens, tokenizer = self.splice, turn.log.tokens, self.toolkit.model.tokenizer
        transcript, reply = state.transcript, splice.started or Message("assistant", "")
        place = splice.rendered.reply if splice.rendered else None
        if not splice.rendered and self.before.transcript:  # an earlier turn began the reply
            reply, place = self.before.transcript.messages[-1], self.before.transcript.places[-1]
        if place and (len(tokens) > place.end or not splice.rendered):
            # A plain prompt and the generated text both belong to the reply.
            text = reply.content + tokenizer.decode(tokens[place.end : len(tokens) - len(turn.tokens)]) + made.content
            calls, reasoning = reply.calls + made.calls, reply.reasoning + made.reasoning
            reply = reply._replace(content=text, calls=calls, reasoning=reasoning)
            is_clean = place.is_clean and not self._must_drop_stop(turn)
            transcript = transcript.extended([reply], [place._replace(end=len(tokens), is_clean=is_clean)])
        elif place:
            transcript = transcript.extended([reply], [place]) if splice.started else transcript
            transcript = transcript.up_to(tokens, tokenizer)
        if turn.outcome == "aborted" and not turn.tokens:
            # Part of an edited history must not replace the whole, which may hold what the client has trimmed.
            read_no_message = bool(splice.rendered) and transcript.end <= splice.kept_tokens
            whole_messages = len(state.transcript.within((0, len(tokens))))
            read_no_message |= self.request.is_history and whole_messages <= splice.kept_messages
            if read_no_message or self.change.erased:
                return None
        start, added, made_count = self.turn.prompt_start, len(tokens) - self.turn.prompt_start, len(turn.tokens)
        usage = {"prompt_tokens": added - made_count, "completion_tokens": made_count, "total_tokens": added}
        ending = {"finish_reason": turn.outcome, "aborted": turn.outcome == "aborted", "start": start}
        trimmed = range(state.trimmed.start, min(state.trimmed.stop, len(transcript) - 1)) or range(0)
        return replace(state, transcript=transcript, trimmed=trimmed, last_turn=LastTurn.model_validate(usage | ending))

    def _must_drop_stop(self, turn: Turn) -> bool:
        """Whether the next history must render this reply anew, to be rid of the stop string or token that ended it.

        That is done only while the cache can be cut back. After that it would cost a re-read in every turn.
        """
        if not self.request.is_history or not turn.tokens or len(turn.log.tokens) > turn.log.plain_end():
            return False
        last = turn.tokens[-1]
        return last.ending in ("stop string", "end token") and last.id not in self.toolkit.model.end_tokens


def plan_reply(toolkit: Toolkit, state: State, request: Generate, snapshots: Sequence[Snapshot | None]) -> ReplyPlan:
    """Plan the turn for a `Generate`, or raise if it is invalid. `snapshots` are the caches that it could start from.

    If the plan has a `recall`, `with_recall` completes it.
    """
    if request.expect_position not in (None, state.position):
        problem = f"the session holds {state.position} tokens, not {request.expect_position}"
        raise PositionError(f"{problem}; GET it to see its last turn", "expect_position")
    shape, setup = toolkit.model.shape, _setup(toolkit, state, request)
    rules = reply_rules(request.form, setup.tools)
    if isinstance(request.input, History):
        splice = HistorySplicer(toolkit, state, request, setup, snapshots).splice(request.input)
    else:
        splice = Splicer(toolkit, state, request, setup).addition()
    thought = _thought(toolkit, state, splice)
    if rules.is_constrained and _has_begun_answer(splice, thought, request.is_history):
        return plan_reply(toolkit, state, _as_new_reply(request), snapshots)
    new_opening = None
    if not splice.kept_tokens:
        new_opening = opening_of(splice.rendered.first, splice.messages, setup) if splice.rendered else PLAIN_TEXT
    policy, shares, spec, lacks_shares = choose_policy(toolkit, state, request, new_opening)

    question, pins = find_question(toolkit.vocabulary, state, splice), pins_after(state, request, splice)
    kept_question = question_pins(shape, state, request, splice, question, policy, pins, is_task=bool(rules.calling))
    is_listed = bool(request.keep_question or rules.calling)
    switch = Switch(0, policy, "rebuild" if request.rebuild else "switch", shares, pins, kept_question, is_listed)
    skims = skims_for(toolkit, request, splice, policy, switch.all_pins)
    is_switch = not request.rebuild and not new_opening
    if is_switch and (passed_over := skims_to_switch(shape, state, switch)) is not None:
        request, switch = replace(request, rebuild=True), replace(switch, kind="rebuild")
        skims = merged([*clipped(passed_over, splice.kept_tokens), *skims])
    form = toolkit.reply_form(rules, thought)
    constraint = toolkit.guides.compile(form)
    generation = replace(_within_cache(request, splice, policy), thought=form.thought, new_constraint=constraint)

    log, cache, change = _cut(state, splice, snapshots)
    try:
        turn = plan_turn(shape, log, cache, switch, splice.prompt, generation, splice.roles(), skims, splice.unread)
    except OverflowingError as error:
        raise ContextError(str(error), "messages") if request.is_history else error from None
    observe_from = turn.prompt_start + 1 if request.score_prompt else None
    checkpoint_at = _checkpoint_at(state, request, splice, question, policy)
    turn = replace(turn, checkpoint_at=checkpoint_at, observe_from=observe_from)
    transcript = state.transcript.first(splice.kept_messages).extended(splice.messages, splice.places)
    trimmed = splice.trimmed if request.is_history or new_opening else state.trimmed
    first = new_opening.first if new_opening else state.first
    after = State(turn.log, transcript, setup, first, trimmed=trimmed, spec=spec)
    cache = None if request.rebuild else cache
    recall = plan_recall(toolkit, request, splice, question, after, cache, skims)
    if request.may_recall and policy.recall_tokens:
        sources = Sources(turn.log.tokens, out_of_reach(request, splice), toolkit.model.end_tokens)
        turn = replace(turn, new_reply_recall=ReplyRecallPlan(toolkit.vocabulary, turn.log, cache, skims, sources))
    return ReplyPlan(turn, after, change, toolkit, state, request, splice, form, skims, lacks_shares, recall)


def history_tokens(toolkit: Toolkit, request: Generate, with_header: bool = True) -> list[int]:
    """Return the tokens of a request's history and tools. `with_header` adds the header of a reply not yet begun."""
    assert isinstance(request.input, History)
    state = State()
    splice = HistorySplicer(toolkit, state, request, _setup(toolkit, state, request), ()).splice(request.input)
    return list(splice.prompt if with_header or splice.started else splice.prompt[: splice.start_of(None)])


def _setup(toolkit: Toolkit, state: State, request: Generate) -> Setup:
    """Return the turn's `Setup`: its tools and template variables.

    A history brings its own. Any other request keeps the session's, except for tools that it gives.
    """
    tools = state.setup.tools if request.form.tools is None else definitions(request.form.tools)
    as_json(request.template_kwargs, "chat_template_kwargs", KWARGS_CHARACTERS)
    if not request.is_history:
        return state.setup._replace(tools=tools)
    kwargs = toolkit.template.used_kwargs(request.template_kwargs)
    return Setup(tools, as_json(kwargs, "chat_template_kwargs", KWARGS_CHARACTERS))


def _cut(state: State, splice: Splice, snapshots: Sequence[Snapshot | None]) -> tuple[Log, CacheState | None, Change]:
    """Cut the log to the part that the splice keeps.

    Returns that log, its cache's statistics if they are known, and the `Change` that marks the unchanged part.
    """
    position, cache, removed = splice.kept_tokens, state.cache, state.position - splice.kept_tokens
    if not removed or not cache:
        return state.log, cache, Change(state.log.size, splice.kept_messages)
    size, erases = state.log.size_at(position), position < state.read_position or not position
    # An event may stand right where the unread tokens began.
    log = state.log.cut(size if erases else size._replace(events=len(state.log.events)), is_final=False)
    # The last event is saved again, since the cut may have shortened a skim.
    change = Change(log.size._replace(events=max(0, len(log.events) - 1)), splice.kept_messages, erases)
    if not erases:
        return log, replace(cache, position=position, context_used=cache.context_used - removed), change
    start = best_start(log, position, snapshots) if position else None
    loaded = (
        start.snapshot.loaded if start and start.snapshot and not start.is_cut and start.position == position else None
    )
    return log, CacheState.of(loaded, log, 0) if loaded else None, change


def _thought(toolkit: Toolkit, state: State, splice: Splice) -> Thought | None:
    """Return the state of the model's thought where generation begins, such as whether one is open.

    Returns None for plain text, or a model that does not think.
    """
    if not splice.rendered and not state.transcript:
        return None
    places = [*state.transcript.places[max(0, splice.kept_messages - 1) : splice.kept_messages], *splice.places]
    reply, thought = splice.rendered.reply if splice.rendered else state.transcript.places[-1], toolkit.template.thought
    if thought:
        spans = (places[-1].end if places else 0, reply.content_start), (reply.content_start, splice.end)
        header, begun = ("".join(toolkit.vocabulary.pieces(splice.tokens_at(state.log, *span))) for span in spans)
        thought = thought.after_header(header).after(begun)
    return thought


def _has_begun_answer(splice: Splice, thought: Thought | None, is_history: bool) -> bool:
    has_begun = bool(splice.started and splice.started.content) or (is_history and not splice.rendered)
    return has_begun and not (thought and thought.state == "open")


def _as_new_reply(request: Generate) -> Generate:
    """Return the request with its last message treated as finished, so that the reply is a new message.

    A constraint can apply only from the start of an answer. Raises if the request set `continue_final_message`.
    """
    if request.continue_final_message is not None:
        problem = "a reply that has been started cannot be constrained"
        raise InputError(f"{problem}; end with the user's message, or drop the constraint", "messages")
    return replace(request, continue_final_message=False, warnings=[*request.warnings, NEW_REPLY])


def _within_cache(request: Generate, splice: Splice, policy: Policy) -> Generation:
    """Return the request's `Generation`, with `max_tokens` lowered to fit the cache if the request forbids eviction."""
    if request.may_evict or policy.limit is None:
        return request.generation
    if (room := policy.limit - splice.end) < 1:
        problem = f"the input has {splice.end} tokens, and {policy} keeps {policy.limit} without evicting"
        raise ContextError(f"{problem}; shorten it, or send truncation: auto", "input")
    return replace(request.generation, max_tokens=min(request.generation.max_tokens, room))


def _checkpoint_at(
    state: State, request: Generate, splice: Splice, question: Question | None, policy: Policy
) -> int | None:
    """Return the position for the turn's checkpoint, or None for no new one.

    The checkpoint lets a later turn undo the newest message without a replay.
    """
    if request.choices > 1:  # the other choices start from it
        return max(splice.kept_tokens, min(splice.start_of(None), splice.end - 1))
    if request.is_history and question and question.has_reminder and not splice.notes:
        return question.whole[0]  # it stays there through the tool calls that follow
    if request.is_history:
        return splice.unsettled_from(bool(policy.recall_tokens)) if splice.rendered else None
    return min(state.read_position, splice.kept_tokens) if request.has_messages and not request.rebuild else None
