"""Models with fixed state give the same bits in any batch, and from any snapshot or state checkpoint."""

import dataclasses
from array import array
from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kvkeep.engine.engine import Engine
from kvkeep.engine.log import Log, Recall, RoleStart, Switch
from kvkeep.engine.sampling import Sampling
from kvkeep.engine.snapshot import best_start
from kvkeep.engine.state_checkpoints import CheckpointRule, spaced_positions
from kvkeep.policies.positional import Full
from kvkeep.runtime.runtime import Runtime
from kvkeep.session.toolkit import Toolkit
from tiny import POLICIES, POSITIONAL, SCORED, Session, new_turn, output, random_tokens, run, tiny

FAMILIES = ["qwen3_5", "lfm2", "gemma4", "gpt_oss"]
EVERY = [*POSITIONAL, *SCORED, "auto:budget=64"]
TOKENS = random_tokens(70)
# With two tokens to choose from, many drafts are right and many are wrong.
SAMPLED = {"max_tokens": 30, "sampling": Sampling(temperature=1, seed=3, logit_bias={5: 100.0, 6: 100.0})}
GREEDY = {"max_tokens": 4, "temperature": 0, "ignore_eos": True, "logprobs": True}
LONG = {"max_position_embeddings": 4096}


@pytest.mark.slow
@pytest.mark.parametrize(("family", "backend"), [*((each, "auto") for each in FAMILIES), ("qwen3_5", "reference")])
def test_batched_speculating_and_resumed_turns_equal_a_single_unbroken_one_under_every_policy(family, backend):
    model, drafts_kept = tiny(family, backend, dtype=torch.bfloat16), 0
    policies = EVERY if backend == "auto" else EVERY[2::4]
    batch = [new_turn(model, None, TOKENS[index:], policy, **SAMPLED) for index, policy in enumerate(policies)]
    Engine(model).run(batch)
    for index, (policy, among) in enumerate(zip(policies, batch, strict=True)):
        alone = output(run(model, TOKENS[index:], policy, **SAMPLED))
        copy = run(model, TOKENS[index:40], policy).session.copy()
        Engine(model, speculate=True).run([resumed := new_turn(model, copy, TOKENS[40:], policy, **SAMPLED)])
        assert output(among) == output(resumed) == alone
        assert copy.cache.states[copy.cache.position].state.tobytes() == fixed_state(among.session)
        drafts_kept += resumed.drafts_kept
    assert drafts_kept


def fixed_state(session):
    return session.cache.states[session.cache.position].state.tobytes()


@pytest.mark.parametrize("family", ["qwen3_5", "gemma4"])
def test_a_replay_of_switches_recalls_and_pins_gives_the_same_state(family):
    model, session = tiny(family), Session()
    run(model, TOKENS, EVERY[2], session, pins=((20, 23),))
    run(model, TOKENS[:9], EVERY[4], session, recall=Recall(74, ((30, 35),), tuple(TOKENS[30:35])))
    replayed = Session(session.state)
    one, other = (output(run(model, [9], EVERY[1], each, **SAMPLED)) for each in (session, replayed))
    assert one == other and fixed_state(session) == fixed_state(replayed)


@pytest.mark.parametrize("family", ["qwen3_5", "gemma4"])
def test_bytes_count_the_fixed_state_and_a_turn_stays_within_what_it_reserved(family):
    model, session = tiny(family, **LONG), Session()
    backend = model.backend
    for count in (3, 1100, 40):
        turn = new_turn(model, session, random_tokens(count), "full", max_tokens=2)
        turn.room_for_states = turn.wanted_for_states()
        reserved = turn.peak_bytes() + turn.room_for_states
        Engine(model).run([turn])
        assert session.figures.bytes == session.figures.entries * backend.entry_bytes + len(fixed_state(session))
        assert session.figures.bytes + session.state_checkpoint_bytes <= session.nbytes <= reserved
    assert len(fixed_state(session)) == backend.state_bytes
    assert session.state_checkpoint_bytes == (len(session.cache.states) - 1) * backend.state_bytes > 0


@pytest.mark.parametrize("most", [0, 2, 100])
def test_checkpoints_that_are_taken_while_speculating_are_those_of_a_plain_read(most):
    model = tiny("qwen3_5", **LONG)
    turn = new_turn(model, None, random_tokens(1000), "full", **SAMPLED | {"max_tokens": 80})
    turn.room_for_states = most * model.backend.state_bytes
    Engine(model, speculate=True).run([turn])
    states = turn.session.cache.states
    assert turn.drafts_kept and sorted(states) == {0: [1079], 2: [512, 1024, 1079]}.get(
        most, [512, 832, 896, 960, 1024, 1079]
    )
    for position, checkpoint in states.items():
        assert checkpoint.state.tobytes() == fixed_state(run(model, turn.log.tokens[:position], "full").session)


@pytest.mark.parametrize("family", ["qwen3_5", "gemma4"])
def test_the_library_rewinds_forks_and_scores_from_checkpoints(family, tokens_read):
    tokens = random_tokens(1500)
    with Runtime(Toolkit(tiny(family, **LONG), POLICIES)) as runtime:
        expected = runtime.session().generate(tokens[:1100] + TOKENS, **GREEDY).logprobs
        (session := runtime.session()).generate(tokens, **GREEDY)
        tokens_read.clear()
        (fork := session.fork()).rewind(position=1100)
        assert max(fork._live.cache.states) == 1100 and sum(tokens_read) == 1100 - 1024
        fork.score(TOKENS[::-1])
        tokens_read.clear()
        assert fork.generate(TOKENS, **GREEDY).logprobs == expected and sum(tokens_read) <= 32 + len(TOKENS) + 3
        assert session.cache.position == 1504


def chat_log(lengths):
    starts = [sum(lengths[:index]) for index in range(len(lengths))]
    roles = [RoleStart(at, "user" if index % 2 else "assistant") for index, at in enumerate(starts)]
    roles[0] = RoleStart(0, "system")
    return Log(array("I", bytes(4 * sum(lengths))), [Switch(0, Full(), "rebuild")], roles)


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(
    turns=st.lists(st.tuples(st.integers(9, 99) | st.integers(9, 4000), st.integers(1, 900)), min_size=1, max_size=25)
)
def test_checkpoints_are_few_and_no_edit_is_far_from_one(turns):
    """No model runs. A turn has a question and a reply of these lengths, and a header of 12 tokens between them."""
    lengths, kept, position = [200], [], 0
    for question, reply in turns:
        log = chat_log([*lengths, question, 12])
        rule, prompt_end = CheckpointRule(log), len(log.tokens)
        end = prompt_end + reply - 1
        while position is not None and position <= end:
            kept, position = rule.choose(position, [*kept, position], most=1000)
            assert len(kept) <= rule.most_wanted(end) <= 9 + 5 * max(0, end.bit_length() - 9)
        lengths, position, edges = [*lengths, question, 12 + reply], end, sorted({0, *kept, end})
        for before, after in pairwise(edges):
            assert after - before <= max(512, (end - after) // 4)
        for edit in (prompt_end - 12 - question, *range(prompt_end - min(128, 12 + question), prompt_end + 1)):
            assert edit - max(at for at in edges if at <= edit) <= 64


def test_the_number_of_spaced_checkpoints_is_the_documented_one():
    most = [max(len(spaced_positions(end)) for end in range(0, length + 1, 512)) for length in (8192, 32_768, 262_144)]
    assert most == [12, 22, 37]


def test_a_snapshot_with_fixed_state_is_cut_back_only_to_a_checkpoint():
    model = tiny("lfm2", **LONG)
    turn = new_turn(model, None, random_tokens(1100), "full")
    turn.room_for_states = turn.wanted_for_states()
    Engine(model).run([turn])
    snapshot, starts = turn.session.cache, []
    for same in (511, 512, 959, 1099):
        edited = dataclasses.replace(turn.log, tokens=turn.log.tokens[:same] + array("I", [0] * 50))
        starts.append([best_start(edited, same + 50, [each]).position for each in (snapshot, snapshot.within(0))])
    assert starts == [[0, 0], [512, 0], [512, 0], [1088, 0]]
