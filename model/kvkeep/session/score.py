"""Plans a turn that measures how well the model predicts a text, after whatever a session holds."""

import math
from collections.abc import Sequence
from dataclasses import replace

from kvkeep.engine.log import Switch
from kvkeep.engine.plan import plan_turn
from kvkeep.engine.turn import Turn
from kvkeep.errors import InputError
from kvkeep.policies.auto import Auto
from kvkeep.policies.base import PLAIN_TEXT
from kvkeep.session.plan import Plan
from kvkeep.session.policy_choice import choose_policy
from kvkeep.session.requests import Generate
from kvkeep.session.rereading import skims_to_switch
from kvkeep.session.results import CacheReply, ScoreReply
from kvkeep.session.state import State
from kvkeep.session.toolkit import Toolkit


def plan_score(toolkit: Toolkit, state: State, request: Generate) -> Plan:
    """Plan to score a request's prompt under its policy."""
    log, start, prompt = state.log, state.position, request.input
    assert isinstance(prompt, str | Sequence)
    policy, shares, *_ = choose_policy(toolkit, state, request, None if start else PLAIN_TEXT)
    asked = [toolkit.policies.parse(spec) for spec in request.policies]
    if any(each.recall_tokens and not isinstance(each, Auto) for each in asked):
        raise InputError("/score reads one text and has no turns to recall for; leave recall out", "policy")
    tokens = toolkit.tokenize(prompt, opening=not start)
    if len(tokens) < (1 if start else 2):
        remedy = "send some text" if start else "send at least 2, as the first is not scored"
        raise InputError(f"prompt has {len(tokens)} tokens; {remedy}", "prompt")
    policy = policy.model_copy(update={"recall": 0}) if policy.recall_tokens else policy
    switch = Switch(0, policy, "switch", shares, log.pins_before(start), log.question_before(start))
    if (skims := skims_to_switch(toolkit.model.shape, state, switch)) is not None:
        turn = plan_turn(toolkit.model.shape, log, state.cache, replace(switch, kind="rebuild"), tokens, skims=skims)
        return Plan(replace(turn, observe_from=start), state, None)
    turn = plan_turn(toolkit.model.shape, log, state.cache, switch, tokens)
    # The session resumes from the checkpoint afterwards.
    return Plan(replace(turn, observe_from=start or 1, checkpoint_at=start - log.unread_at(start) or None), state, None)


def score_reply(turn: Turn) -> ScoreReply:
    """Return the loss, perplexity and logprobs of a finished turn that `plan_score` planned."""
    assert turn.scorer and turn.state
    logprobs, restarts = turn.scorer.logprobs, turn.restarts if turn.model.shape.learned_positions else None
    loss, cache = -sum(logprobs) / len(logprobs), CacheReply.of(turn.state, restarts=restarts)
    return ScoreReply(loss=loss, perplexity=math.exp(min(loss, 700)), logprobs=logprobs, cache=cache)
