"""What a state and a request give. There is no server, and the model runs only to make the first state."""

import copy

import pytest

from kvkeep.chat.history import History
from kvkeep.chat.messages import Message
from kvkeep.engine.engine import Engine
from kvkeep.engine.plan import Generation
from kvkeep.errors import InputError
from kvkeep.session.live import LiveSession
from kvkeep.session.reply import ReplyStream
from kvkeep.session.reply_plan import plan_reply
from kvkeep.session.requests import Generate, NewMessages
from kvkeep.session.toolkit import Toolkit
from kvkeep.session.trimmed import put_back_trimmed
from tiny import POLICIES, tiny_chat

POLICY = "sink:window=100,recall=40"
SYSTEM, ASK = Message("system", "Be brief."), Message("user", "and now?")
PAST = [Message(role, f"{role} {at}") for at in range(12) for role in ("user", "assistant")]
CHAT = [SYSTEM, Message("user", "My code is 4821."), *PAST[1:], Message("user", "the last")]


@pytest.fixture(scope="module")
def toolkit():
    return Toolkit(tiny_chat(), POLICIES, POLICY)


@pytest.fixture(scope="module")
def session(toolkit):
    """It has read CHAT whole, and has replied with one token."""
    session, request = LiveSession(), Generate(History.of(CHAT), Generation(1), skim=0, keep_question=False)
    stream = ReplyStream(plan_reply(toolkit, session.state, request, []), lambda _: None)
    session.lend_to(stream.turn)
    Engine(toolkit.model).run([stream.turn])
    session.take_back(stream.turn, stream.state_after())
    return session


def history(edit):
    return lambda messages: History.of(edit(messages))


CASES = {
    # name: the input, given the session's messages; further fields; then the messages kept, and the new events
    "a prompt": (lambda _: " more", {}, 26, []),
    "new messages": (lambda _: NewMessages([ASK]), {}, 27, []),
    "another policy": (lambda _: " more", {"policies": ["h2o:budget=64"]}, 26, ["switch"]),
    "a rebuild": (lambda _: " more", {"rebuild": True}, 26, ["rebuild"]),
    "a pinned message": (lambda _: NewMessages([ASK]), {"pin": True}, 27, ["switch"]),
    "a question about the past": (lambda _: NewMessages([Message("user", "What is my code?")]), {}, 27, ["recall"]),
    "a history that goes on": (history(lambda all: [*all, ASK]), {}, 27, []),
    "a regenerate": (history(lambda all: all[:-1]), {}, 25, []),
    "an edit of the last": (history(lambda all: [*all[:-2], ASK]), {}, 25, []),
    "an edit of an early one": (history(lambda all: [*all[:3], ASK, *all[4:], ASK]), {}, 0, ["rebuild", "skim"]),
    "the same, read whole": (history(lambda all: [*all[:3], ASK, *all[4:], ASK]), {"skim": 0}, 0, ["rebuild"]),
    "another system message": (
        history(lambda all: [SYSTEM._replace(content="No."), *all[1:], ASK]),
        {},
        0,
        ["rebuild", "skim"],
    ),
    "a trimmed history": (history(lambda all: [all[0], *all[5:], ASK]), {}, 27, []),
}


@pytest.mark.parametrize(("given", "fields", "kept_messages", "events"), CASES.values(), ids=CASES)
def test_a_plan(toolkit, session, given, fields, kept_messages, events):
    state, input = session.state, given(session.state.transcript.messages)
    log_before, messages_before = copy.deepcopy(state.log), list(state.transcript.messages)
    input = put_back_trimmed(state, input) if isinstance(input, History) else input
    request = Generate(input, Generation(4), keep_question=False, **fields)
    plan, again = (plan_reply(toolkit, state, request, session.snapshots).with_recall(session.index) for _ in range(2))
    new_events = plan.turn.log.events[len(state.log.events) if kept_messages else 0 :]
    assert (plan.change.messages, [event.kind for event in new_events]) == (kept_messages, events)
    assert plan.turn.log == again.turn.log
    assert (state.log, state.transcript.messages) == (log_before, messages_before)


@pytest.mark.parametrize(
    ("request_", "param"),
    [
        (Generate("a", expect_position=1), "expect_position"),
        (Generate("a" * 600, Generation(1), ["full"]), "prompt"),
        (Generate("a" * 200, pin=True), "pin"),
        (Generate("a", policies=["full", "sink"]), "policy"),
    ],
)
def test_a_refusal_names_its_field(toolkit, session, request_, param):
    with pytest.raises(InputError) as caught:
        plan_reply(toolkit, session.state, request_, session.snapshots)
    assert caught.value.param == param
