"""Adds recall to a planned turn."""

from dataclasses import replace

from kvkeep.conversation.planned import Alternative, PlannedTurn
from kvkeep.conversation.recall.index import Index
from kvkeep.conversation.requests import Generate, Request, Search
from kvkeep.conversation.searching import source_of
from kvkeep.conversation.transcript import Transcript
from kvkeep.engine.request import pinned_beside
from kvkeep.engine.turn import Turn


def needs_index(planned: PlannedTurn, request: Request | Alternative) -> bool:
    may_recall = isinstance(request, Generate) and request.may_recall
    return isinstance(request, Search) or bool(may_recall and planned.turn and planned.turn.policy.recall_tokens)


def with_recall(planned: PlannedTurn, request: Request | Alternative, index: Index) -> PlannedTurn:
    toolkit, turn, draft = planned.toolkit, planned.turn, planned.draft
    if isinstance(request, Search):
        toolkit.model.tokenizer.check(request.query, "query")
        return replace(planned, found=toolkit.recaller.look_up(index, source_of(planned.before), request.query))
    assert turn and draft and isinstance(request, Generate)
    policy, earlier = turn.request.policy, planned.before.transcript
    query = None
    if request.messages or request.history:
        is_answered = draft.question is None and (
            draft.started or not draft.messages or draft.messages[-1].role == "assistant"
        )
        if not planned.question or is_answered or planned.question.prompt_end <= draft.kept_tokens:
            return planned
        longest = policy.recall_window - pinned_beside(policy, turn.request.pins or ()) - policy.recall_tokens
        query = planned.question.query(earliest=draft.end - longest)
    barred = (0, 0) if request.history and request.history.is_named else draft.trimmed_span
    kept = draft.kept_messages if draft.rendered else len(earlier)
    transcript = Transcript([*earlier.messages[:kept], *draft.messages], [*earlier.places[:kept], *draft.places])
    own, found = toolkit.recaller.add_recall(planned.session, turn.request, query, barred, transcript, index)
    return replace(planned, turn=Turn(toolkit.model, planned.session, own), found=found)
