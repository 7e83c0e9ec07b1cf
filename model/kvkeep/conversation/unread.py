"""Makes sessions without running the model: out of messages alone, or as a copy that lacks some."""

from array import array
from collections.abc import Sequence
from dataclasses import replace

from kvkeep.conversation.draft import Draft
from kvkeep.conversation.messages import Message, opening_of
from kvkeep.conversation.state import ConversationState
from kvkeep.conversation.toolkit import Toolkit
from kvkeep.conversation.transcript import Transcript
from kvkeep.engine.log import Log, Recall, Switch, TurnEnd
from kvkeep.engine.session import CacheState
from kvkeep.spans import common


def unread_state(toolkit: Toolkit, messages: Sequence[Message]) -> ConversationState:
    """A session under the default policy that has these messages, and whose next turn reads them."""
    is_reply = messages[-1].role == "assistant"
    rendered = toolkit.renderer.render(messages, is_started=is_reply)
    places = [*rendered.places, rendered.reply][: len(messages)]
    tokens, opening = array("I", rendered.tokens[: places[-1].end]), opening_of(rendered.first, messages)
    model, policy = toolkit.model, toolkit.choose_policy((), opening)
    shares = model.shares or () if policy.wants_calibration else None
    policy = policy.resolve(model.shape.context, has_shares=bool(shares))
    roles = Draft(0, tokens, 0, messages[: len(rendered.places)], rendered).roles()
    roles = [role for role in roles if role.at < len(tokens)]
    log = Log(tokens, [Switch(0, policy, True, shares)], roles, [TurnEnd(len(tokens), 1, 0)])
    cache = CacheState(policy, len(tokens), 0, 0, 0, [], context_used=len(tokens))
    return ConversationState(log, log.size, Transcript().extended(messages, places), opening.first, cache, spec="")


def without_trimmed(toolkit: Toolkit, state: ConversationState) -> ConversationState:
    """A copy in which the messages that the client has trimmed are spaces, so that all positions stay the same."""
    log, transcript, trimmed = state.log.copy(state.size), state.transcript, state.trimmed
    start, end = transcript.places[trimmed.start].start, transcript.places[trimmed.stop].start
    space = array("I", toolkit.model.tokenizer.encode(" ")[-1:] or [0])
    log.tokens[start:end] = space * (end - start)
    for index, event in enumerate(log.events):
        if isinstance(event, Recall) and (start <= event.at < end or common(event.spans, [(start, end)])):
            log.events[index] = replace(event, tokens=space * len(event.tokens))
    messages, places = transcript.messages[trimmed.stop :], transcript.places[trimmed.stop :]
    return replace(
        state, log=log, transcript=transcript.first(trimmed.start).extended(messages, places), trimmed=range(0)
    )
