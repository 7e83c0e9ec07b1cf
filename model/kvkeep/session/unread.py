"""Builds session states without running the model: from messages alone, or as a copy without the trimmed messages."""

import json
from array import array
from collections.abc import Sequence
from dataclasses import replace

from kvkeep.chat.messages import Message, Setup, opening_of
from kvkeep.chat.transcript import Transcript
from kvkeep.engine.cache_state import CacheState
from kvkeep.engine.log import Log, Recall, Switch, TurnEnd
from kvkeep.session.policy_choice import choose_policy
from kvkeep.session.requests import Generate
from kvkeep.session.splice import Splice
from kvkeep.session.state import State
from kvkeep.session.toolkit import Toolkit
from kvkeep.spans import common


def unread_state(toolkit: Toolkit, messages: Sequence[Message], setup: Setup) -> State:
    """Return a state that has these messages under the default policy, and an empty cache. Its next turn reads them."""
    is_reply, kwargs = messages[-1].role == "assistant", json.loads(setup.template_kwargs or "{}")
    rendered = toolkit.renderer.render(messages, is_started=is_reply, template_kwargs=kwargs, tools_json=setup.tools)
    places = [*rendered.places, rendered.reply][: len(messages)]
    tokens, opening = array("I", rendered.tokens[: places[-1].end]), opening_of(rendered.first, messages, setup)
    policy, shares, spec, _ = choose_policy(toolkit, State(), Generate(), opening)
    roles = Splice(0, tokens, 0, messages[: len(rendered.places)], rendered).roles()
    roles = [role for role in roles if role.at < len(tokens)]
    log = Log(tokens, [Switch(0, policy, "rebuild", shares)], roles, [TurnEnd(len(tokens), 1, 0)])
    cache = CacheState(policy, len(tokens), 0, 0, 0, [], context_used=len(tokens))
    return State(log, Transcript().extended(messages, places), setup, opening.first, cache, spec=spec)


def without_trimmed(toolkit: Toolkit, state: State) -> State:
    """Return a copy of the state without the messages that the client has trimmed.

    Their tokens are overwritten with spaces, so that all positions stay the same.
    """
    log, transcript, trimmed = state.log.copy(), state.transcript, state.trimmed
    start, end = transcript.places[trimmed.start].start, transcript.places[trimmed.stop].start
    space = array("I", toolkit.model.tokenizer.encode(" ")[-1:] or [0])
    log.tokens[start:end] = space * (end - start)
    for index, event in enumerate(log.events):
        if isinstance(event, Recall) and (start <= event.at < end or common(event.spans, [(start, end)])):
            log.events[index] = replace(event, tokens=tuple(space * len(event.tokens)))
    messages, places = transcript.messages[trimmed.stop :], transcript.places[trimmed.stop :]
    transcript = transcript.first(trimmed.start).extended(messages, places)
    return replace(state, log=log, transcript=transcript, trimmed=range(0))
