"""Tells the user where a turn's policy could not do all that they probably wanted."""

from kvkeep.conversation.recall.meaning import BACKLOG
from kvkeep.conversation.recall.recaller import Lookup
from kvkeep.conversation.state import ConversationState
from kvkeep.engine.turn import Turn
from kvkeep.policies.auto import Auto
from kvkeep.spans import Span, clipped, total, without


def warnings_for(turn: Turn, before: ConversationState, after: ConversationState) -> list[str]:
    return [*_about_first_loss(turn, before, after), *_about_shares(turn), *_about_switch(before, after)]


def about_backlog(found: Lookup | None) -> list[str]:
    if not found or not found.unembedded:
        return []
    problem = f"the oldest {found.unembedded} passages were searched only by their words"
    return [f"{problem}, since a turn embeds {BACKLOG} at most; later turns embed the rest"]


def _about_first_loss(turn: Turn, before: ConversationState, after: ConversationState) -> list[str]:
    if not isinstance(turn.policy, Auto) or not after.has_lost_text:
        return []
    if before.cache and isinstance(before.cache.policy, Auto) and before.has_lost_text:
        return []
    problem = f"the session has outgrown its allowance of {turn.policy.budget} entries, so older text is now evicted"
    return [problem + ("; recall brings back what a question needs" if turn.policy.recall else "")]


def _about_shares(turn: Turn) -> list[str]:
    if turn.shares != () or isinstance(turn.policy, Auto):
        return []
    if turn.model.shares:
        return ["this session began without shares, so its heads have even budgets; rebuild it to use the model's"]
    return ["the model has no calibrated shares, so its heads have even budgets; kvkeep calibrate finds them"]


def _about_switch(before: ConversationState, after: ConversationState) -> list[str]:
    if not before.cache or not after.cache or (policy := after.cache.policy).evicts_like(before.cache.policy):
        return []
    found = []
    if policy.limit is not None and _pins_system_message(before) and not _pins_system_message(after):
        remedy = "pin it, or use a policy with first=auto"
        found.append(f"{policy} does not pin the system message, so the model will lose it; {remedy}")
    if lost := total(without(clipped(policy.pinned, after.size.tokens), after.held())):
        problem = f"{lost} of the {total(policy.pinned)} positions that {policy} pins had been evicted already"
        found.append(f"{problem}; send rebuild to bring them back")
    return found


def _pins_system_message(state: ConversationState) -> bool:
    messages, places = state.transcript.messages, state.transcript.places
    system: list[Span] = [(places[0].content_start, places[0].end)] if messages and messages[0].role == "system" else []
    return bool(system) and not without(system, state.pinned())
