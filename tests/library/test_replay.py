"""Whatever happens to a session's turns, its cache is the one that a replay of its log gives."""

import dataclasses
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from kvkeep.cache import positional
from kvkeep.cache.scored import ScoredCache
from kvkeep.conversation.conversation import Conversation
from kvkeep.conversation.messages import Message
from kvkeep.conversation.requests import Generate, Pin, Rewind, Unpin
from kvkeep.conversation.saving.file import decode_file, encode_file
from kvkeep.conversation.toolkit import Toolkit
from kvkeep.engine.engine import Engine
from kvkeep.engine.sampling import Sampling
from kvkeep.engine.session import Session
from kvkeep.errors import InputError
from tiny import POLICIES, POSITIONAL, SCORED, logprobs, new_turn, output, random_tokens, run, tiny, tiny_chat

SPECS = [*SCORED, POSITIONAL[2], "h2o:budget=60,window=48,stride=4,first=2,recall=24"]
TEXTS = ["The code is 7.", "What is the code?", "Rain fell on the hills all through that night. " * 2]
ACTIONS = st.fixed_dictionaries(
    {
        "kind": st.sampled_from(["prompt", "messages", "rebuild", "rewind", "pin", "unpin"]),
        "policy": st.sampled_from([None, *SPECS]),
        "text": st.sampled_from(TEXTS),
        "max_tokens": st.sampled_from([0, 1, 9]),
        "ending": st.sampled_from(["finish", "abort", "abort", "fail"]),
        "skim": st.sampled_from([0, 0, 1, 30]),
        "pin": st.booleans(),
        "steps": st.integers(0, 12),
        "share": st.floats(0, 1),
    }
)


def request_for(action, conversation):
    if action["kind"] == "rewind":
        return Rewind(position=int(action["share"] * conversation.state.size.tokens))
    start, cache = int(action["share"] * conversation.state.size.tokens), conversation.state.cache
    if action["kind"] == "pin":
        return Pin(start, start + 3, action["skim"])
    if action["kind"] == "unpin":
        return Unpin(cache.pins[0][0] if cache and cache.pins else 0)
    policies = [action["policy"]] if action["policy"] else []
    text = (
        {"messages": [Message("user", action["text"])]} if action["kind"] == "messages" else {"prompt": action["text"]}
    )
    options = {"max_tokens": action["max_tokens"], "sampling": Sampling(temperature=1), "ignore_eos": True}
    if action["pin"] and action["kind"] == "prompt":
        text = {"prompt": action["text"][:4], "pin": True}
    return Generate(**text, skim=action["skim"], policies=policies, rebuild=action["kind"] == "rebuild", **options)


def play(model, conversation, request, ending="finish", steps=0):
    """A long prompt is read beside the turn, so that in some steps the turn is given no tokens."""
    engine, planned = Engine(model), conversation.plan(request)
    if planned.turn:
        if ending != "finish":
            engine.add(rival := new_turn(model, None, random_tokens(3000), "window:window=8"))
        engine.add(planned.turn)
        for _ in range(steps):
            engine.step()
        if ending != "finish":
            rival.cancelled, planned.turn.cancelled = True, ending == "abort"
        if ending == "fail":
            read = model.decoder.read
            with mock.patch.object(model.decoder, "read", side_effect=lambda chunks: (read(chunks), 1 / 0)):
                engine.step()
        engine.run([])
    conversation.finish(planned)
    return planned


def inside(session):
    """All that a session's future depends on."""
    reader, contents = session.reader, session.reader.cache.contents()
    arrays = [contents.all_read_indices(), contents.slab.read(contents.all_slots()), *contents.extras.values()]
    arrays += [contents.counts, *contents.carried.values()]
    return reader.position, contents.table_row, [np.asarray(each).tobytes() for each in arrays]


@settings(max_examples=200, derandomize=True, deadline=None, database=None, phases=[Phase.generate])
@given(actions=st.lists(ACTIONS, min_size=2, max_size=7), family=st.sampled_from(["llama", "gpt2"]))
def test_aborts_rewinds_and_failed_steps_leave_the_cache_of_a_replay(actions, family):
    model = tiny_chat(family)
    toolkit = Toolkit(model, POLICIES, SPECS[0])
    conversation = Conversation(toolkit)
    for action in actions:
        before = conversation.state
        try:
            planned = play(model, conversation, request_for(action, conversation), action["ending"], action["steps"])
        except InputError as error:
            assert error.param in ("pin", "start") and conversation.state is before
            continue
        if planned.turn and planned.turn.error:
            assert isinstance(planned.turn.error, ZeroDivisionError) and conversation.state is before
        state = conversation.state
        assert state.log.size == state.size
        replayed = Conversation(toolkit, decode_file(toolkit, encode_file(toolkit, state)))
        assert (replayed.state.log, replayed.state.messages()) == (state.log, state.messages())
        if not state.cache:
            continue
        # A switch shows an eviction that was made too early, which reading on under the same policy would hide.
        live = conversation.fork()
        for each in (live, replayed):
            play(model, each, Generate("a", policies=["h2o:budget=100,first=2"], max_tokens=1))
        assert inside(live.session) == inside(replayed.session)
        assert dataclasses.replace(live.state, transcript=None) == dataclasses.replace(replayed.state, transcript=None)


def test_a_turn_that_is_left_while_another_takes_the_whole_step_has_evicted_nothing_early():
    model, differing = tiny(), []
    for steps in range(2, 11):
        engine, session = Engine(model), Session()
        engine.add(rival := new_turn(model, None, random_tokens(4000), "window:window=8"))
        engine.add(turn := new_turn(model, session, random_tokens(900), "h2o:budget=20,stride=4"))
        for _ in range(steps):
            engine.step()
        turn.cancelled = rival.cancelled = True
        engine.run([])
        replayed = Session(session.log.copy(), session.first, session.state)
        one, other = (output(run(model, [9], "h2o:budget=40", each, max_tokens=4)) for each in (session, replayed))
        differing += [steps] * (one != other)
    assert differing == []


@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize("policy", ["sink:first=2,window=8", "h2o:budget=20,stride=4"])
def test_a_step_that_is_read_and_not_accepted_changes_nothing(policy, backend):
    model = tiny(backend=backend)
    session = run(model, random_tokens(41), policy).session
    before = inside(session)
    model.decoder.read([session.reader.cache.stage([5, 6])])
    assert inside(session) == before and session.reader.at_rest


def test_a_failed_first_step_keeps_the_cache_in_memory():
    model = tiny()
    session = run(model, random_tokens(40), "sink:window=8").session
    reader = session.reader
    with mock.patch.object(model.decoder, "read", side_effect=MemoryError), pytest.raises(MemoryError):
        run(model, [5], "sink:window=8", session)
    assert session.reader is reader


def test_rotary_positions_are_shifted_back_unnoticed(monkeypatch):
    tokens, policy = random_tokens(200), "sink:first=3,window=9"
    plain = logprobs(tiny(), tokens, policy)
    monkeypatch.setattr(positional, "SHIFT_TOKENS", 7)
    shifted, session = logprobs(tiny(), tokens, policy), Session()
    assert 0 < (shifted - plain).abs().max() < 1e-4
    run(tiny(), tokens[:77], policy, session)
    assert torch.equal(logprobs(tiny(), tokens[77:], policy, session), shifted[77:])


def test_a_switch_that_fails_during_a_replay_is_tried_again():
    model, policy = tiny(), "h2o:budget=20,stride=4"
    session = run(model, random_tokens(40), "full").session
    run(model, [5], policy, session)
    expected = output(run(model, [9], policy, session.copy(), max_tokens=4))
    session.unload()
    with mock.patch.object(ScoredCache, "inherit", side_effect=MemoryError), pytest.raises(MemoryError):
        run(model, [9], policy, session)
    assert output(run(model, [9], policy, session, max_tokens=4)) == expected


def test_a_restart_may_read_more_tokens_again_than_a_small_cache_had_left():
    model = tiny("gpt2")
    session = run(model, random_tokens(127), "h2o:budget=20,stride=4").session
    session.unload()
    turn = new_turn(model, session, [5, 6], "h2o:budget=100")
    reserved = turn.peak_bytes()
    Engine(model).run([turn])
    assert session.state.entries == 64 + 1 and session.allocated_bytes <= reserved


@pytest.mark.parametrize("position", [500, 872, 873])
def test_a_rewind_to_skimmed_text_or_just_after_it_fills_the_cache_and_can_be_aborted(position):
    model = tiny_chat()
    conversation = Conversation(Toolkit(model, POLICIES, "sink:window=150"))
    play(model, conversation, Generate(random_tokens(900), skim=28))
    expected = play(model, conversation.fork(), Generate([5], max_tokens=4, logprobs=True))
    play(model, conversation, Rewind(position), "abort", steps=3)
    assert output(play(model, conversation, Generate([5], max_tokens=4, logprobs=True)).turn) == output(expected.turn)
    play(model, conversation, Rewind(position))
    assert conversation.state.cache.kept == [(0, 4), (position - 150, position)]
