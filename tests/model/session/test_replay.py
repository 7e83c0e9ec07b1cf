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
from kvkeep.chat.messages import Message
from kvkeep.engine.engine import Engine
from kvkeep.engine.plan import Generation
from kvkeep.engine.sampling import Sampling
from kvkeep.engine.turn import Turn
from kvkeep.errors import InputError
from kvkeep.session.pins import plan_pin, plan_unpin
from kvkeep.session.plan import plan_rewind
from kvkeep.session.reply import ReplyStream
from kvkeep.session.reply_plan import ReplyPlan, plan_reply
from kvkeep.session.requests import Generate, NewMessages
from kvkeep.session.saving.file import decode_file, encode_file
from kvkeep.session.toolkit import Toolkit
from tiny import POLICIES, POSITIONAL, SCORED, Session, logprobs, new_turn, output, random_tokens, run, tiny, tiny_chat

SPECS = [
    *SCORED,
    POSITIONAL[2],
    "auto:budget=96",
    "sink:window=80",
    "h2o:budget=60,window=48,stride=4,first=2,recall=24",
]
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


def plan_for(action, toolkit, session):
    state, shape = session.state, toolkit.model.shape
    start = int(action["share"] * state.position)
    if action["kind"] == "rewind":
        return plan_rewind(toolkit.model.tokenizer, state, start, None)
    if action["kind"] == "pin":
        return plan_pin(shape, state, start, start + 3, action["skim"])
    if action["kind"] == "unpin":
        return plan_unpin(shape, state, state.cache.pins[0][0] if state.cache and state.cache.pins else 0)
    pin = action["pin"] and action["kind"] == "prompt"
    text = NewMessages([Message("user", action["text"])]) if action["kind"] == "messages" else action["text"]
    generation = Generation(action["max_tokens"], Sampling(temperature=1), ignore_eos=True)
    options = {"pin": pin, "skim": action["skim"], "rebuild": action["kind"] == "rebuild"}
    return reply(
        toolkit,
        session,
        text[:4] if pin else text,
        generation,
        [action["policy"]] if action["policy"] else [],
        **options,
    )


def reply(toolkit, session, *arguments, **options):
    plan = plan_reply(toolkit, session.state, Generate(*arguments, **options), session.snapshots)
    return plan.with_recall(session.index)


def play(model, session, plan, ending="finish", steps=0):
    """A long prompt is read beside the turn, so that in some steps the turn is given no tokens."""
    if not plan.turn:
        session.state = plan.state
        return session.unload()
    stream = ReplyStream(plan, lambda _: None) if isinstance(plan, ReplyPlan) else None
    engine, turn = Engine(model), stream.turn if stream else Turn(model, plan.turn)
    if ending != "finish":
        engine.add(rival := new_turn(model, None, random_tokens(3000), "window:window=8"))
    session.lend_to(turn)
    session.hand_over()
    turn.room_for_states = turn.wanted_for_states()
    engine.add(turn)
    for _ in range(steps):
        engine.step()
    if ending != "finish":
        rival.cancelled, turn.cancelled = True, ending == "abort"
    if ending == "fail":
        read = model.decoder.read
        with mock.patch.object(model.decoder, "read", side_effect=lambda chunks: (read(chunks), 1 / 0)):
            engine.step()
    engine.run([])
    session.take_back(turn, stream.state_after() if stream else plan.state_after(turn))
    return turn


def inside(session):
    """All that a session's future depends on."""
    contents = session.loaded.cache.contents()
    arrays = [contents.all_read_indices(), contents.rows(), *contents.extras.values()]
    arrays += [contents.counts, *contents.carried.values()]
    arrays += [each.state for at, each in session.cache.states.items() if at == session.cache.position]
    return session.cache.position, contents.table_row, [np.asarray(each).tobytes() for each in arrays]


@pytest.mark.slow
@settings(max_examples=280, derandomize=True, deadline=None, database=None, phases=[Phase.generate])
@given(
    actions=st.lists(ACTIONS, min_size=2, max_size=7),
    family=st.sampled_from(["llama", "gpt2"] * 2 + ["qwen3_5", "gemma4"]),
)
@pytest.mark.long
def test_aborts_rewinds_and_failed_steps_leave_the_cache_of_a_replay(actions, family):
    model = tiny_chat(family)
    toolkit = Toolkit(model, POLICIES, SPECS[0])
    session = Session()
    for action in actions:
        before, log_before = session.state, session.log.copy()
        try:
            turn = play(model, session, plan_for(action, toolkit, session), action["ending"], action["steps"])
        except InputError as error:
            assert error.param in ("pin", "start") and session.state is before
            continue
        if turn and turn.error:
            assert isinstance(turn.error, ZeroDivisionError) and session.state is before
        state = session.state
        assert before.log == log_before
        replayed = Session(decode_file(toolkit, encode_file(toolkit, state)))
        assert (replayed.state.log, replayed.state.messages()) == (state.log, state.messages())
        if not state.cache:
            continue
        # A switch shows an eviction that was made too early, which reading on under the same policy would hide.
        live = session.copy()
        for each in (live, replayed):
            play(model, each, reply(toolkit, each, "a", Generation(1), ["h2o:budget=100,first=2"]))
        assert inside(live) == inside(replayed)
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
        replayed = Session(session.state)
        one, other = (output(run(model, [9], "h2o:budget=40", each, max_tokens=4)) for each in (session, replayed))
        differing += [steps] * (one != other)
    assert differing == []


@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize("policy", ["sink:first=2,window=8", "h2o:budget=20,stride=4"])
def test_a_step_that_is_read_and_not_accepted_changes_nothing(policy, backend):
    model = tiny(backend=backend)
    session = run(model, random_tokens(41), policy).session
    before = inside(session)
    model.decoder.read([session.loaded.cache.stage([5, 6])])
    assert inside(session) == before and not session.loaded.cache.is_ahead


def test_a_failed_first_step_keeps_the_cache_in_memory():
    model = tiny()
    session = run(model, random_tokens(40), "sink:window=8").session
    cache = session.loaded.cache
    with mock.patch.object(model.decoder, "read", side_effect=MemoryError), pytest.raises(MemoryError):
        run(model, [5], "sink:window=8", session)
    assert session.loaded.cache is cache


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
    assert session.figures.entries == 64 + 1 and session.nbytes <= reserved


@pytest.mark.parametrize("position", [500, 872, 873])
def test_a_rewind_to_skimmed_text_or_just_after_it_fills_the_cache_and_can_be_aborted(position):
    model = tiny_chat()
    toolkit, session, four = Toolkit(model, POLICIES, "sink:window=150"), Session(), Generation(4, logprobs=True)
    play(model, session, reply(toolkit, session, random_tokens(900), skim=28))
    expected = play(model, session.copy(), reply(toolkit, session, [5], four))
    play(model, session, plan_rewind(model.tokenizer, session.state, position, None), "abort", steps=3)
    assert output(play(model, session, reply(toolkit, session, [5], four))) == output(expected)
    play(model, session, plan_rewind(model.tokenizer, session.state, position, None))
    assert session.figures.kept == [(0, 4), (position - 150, position)]
