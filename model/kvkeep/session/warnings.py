"""Builds `cache.warnings`, which tell the user where a turn could not do all that they probably wanted."""

from kvkeep.policies.auto import Auto
from kvkeep.session.reply_plan import ReplyPlan
from kvkeep.session.state import State
from kvkeep.spans import Span, clipped, total, without


def warnings_for(plan: ReplyPlan, after: State) -> list[str]:
    about_recall = plan.found.warnings if plan.found else []
    about_policy = *_about_first_loss(plan, after), *_about_shares(plan), *_about_switch(plan.before, after)
    return [*plan.request.warnings, *_about_stamps(plan), *about_policy, *about_recall]


def _about_stamps(plan: ReplyPlan) -> list[str]:
    problem = "a stamp in the system message keeps changing, so the model got it near the history's end"
    return [f"{problem}; skim: 0 reads the history as it was sent"] if plan.request.moved_stamps else []


def _about_first_loss(plan: ReplyPlan, after: State) -> list[str]:
    before, policy = plan.before, plan.turn.policy
    was_told = before.cache and isinstance(before.cache.policy, Auto) and before.has_lost_text
    if not isinstance(policy, Auto) or not after.has_lost_text or was_told:
        return []
    problem = f"the session has outgrown its allowance of {policy.budget} entries, so older text is now evicted"
    return [problem + ("; recall brings back what a question needs" if policy.recall else "")]


def _about_shares(plan: ReplyPlan) -> list[str]:
    if not plan.lacks_shares or isinstance(plan.turn.policy, Auto):
        return []
    if plan.toolkit.model.shares:
        return ["this session began without shares, so its heads have even budgets; rebuild it to use the model's"]
    return ["the model has no calibrated shares, so its heads have even budgets; kvkeep calibrate finds them"]


def _about_switch(before: State, after: State) -> list[str]:
    if not before.cache or not after.cache or (policy := after.cache.policy).evicts_like(before.cache.policy):
        return []
    found = []
    if policy.limit is not None and _pins_system_message(before) and not _pins_system_message(after):
        remedy = "pin it, or use a policy with first=auto"
        found.append(f"{policy} does not pin the system message, so the model will lose it; {remedy}")
    if lost := total(without(clipped(policy.pinned, after.position), after.held())):
        problem = f"{lost} of the {total(policy.pinned)} positions that {policy} pins had been evicted already"
        found.append(f"{problem}; send rebuild to bring them back")
    return found


def _pins_system_message(state: State) -> bool:
    messages, places = state.transcript.messages, state.transcript.places
    system: list[Span] = [(places[0].content_start, places[0].end)] if messages and messages[0].role == "system" else []
    return bool(system) and not without(system, state.pinned())
