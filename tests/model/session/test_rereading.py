"""A late pin and a switch of policy lose nothing that the cache held, and `cache.evicted` agrees with what is kept."""

import pytest

from kvkeep.errors import InputError
from kvkeep.runtime.runtime import Runtime
from kvkeep.session.toolkit import Toolkit
from kvkeep.spans import total, without
from tiny import POLICIES, random_tokens, tiny_chat

GREEDY = {"max_tokens": 4, "temperature": 0, "logprobs": True, "ignore_eos": True}


@pytest.fixture(scope="module")
def runtime():
    with Runtime(Toolkit(tiny_chat(), POLICIES)) as started:
        yield started


def kept(session):
    return [head.kept for head in session.heads().heads]


def check_evicted(session):
    heads = kept(session)
    assert session.cache.evicted == heads[0][-1][1] - round(sum(map(total, heads)) / len(heads))


@pytest.mark.parametrize("policy", ["fade:budget=64", "auto:budget=64", "h2o:budget=64", "sink:window=60"])
@pytest.mark.parametrize("skim", [0, 700])
def test_a_late_pin_gives_the_cache_that_an_early_one_would_have(runtime, policy, skim):
    late, early, prompt = runtime.session(policy), runtime.session(policy), random_tokens(1500)
    for session in (late, early):
        session.generate(prompt[:20], max_tokens=0)
        if session is early:
            session.pin(10, 20)
        session.generate(prompt[20:40], max_tokens=0)
        session.generate(prompt[40:], max_tokens=0, skim=skim)
    evicted = late.cache.evicted
    assert any(without([(10, 20)], head) for head in kept(late))
    late.pin(10, 20)
    assert kept(late) == kept(early) and late.cache.evicted == evicted
    check_evicted(late)


@pytest.mark.parametrize("policy", ["sink:window=120,recall=60", "fade:budget=160,recall=60"])
def test_recalled_copies_do_not_count_as_evicted(runtime, policy):
    session = runtime.session(policy)
    for text in ("The zebra is called Quentin.", *["Rain fell all night."] * 12, *["What is the zebra called?"] * 3):
        reply = session.generate(messages=[{"role": "user", "content": text}], max_tokens=2)
        check_evicted(session)
    assert reply.cache.recalled


@pytest.mark.parametrize("earlier", ["fade:budget=80", "h2o:budget=80", "auto:budget=80,recall=0"])
@pytest.mark.parametrize("later", ["full", "sink:window=400", "window:window=100"])
@pytest.mark.parametrize("skim", [0, 60])
def test_a_switch_to_a_positional_policy_loses_nothing_that_it_has_room_for(runtime, earlier, later, skim, tmp_path):
    session, prompt = runtime.session(earlier), random_tokens(350)
    session.generate(prompt[:150], max_tokens=0)
    session.generate(prompt[150:], max_tokens=0, skim=skim)
    before, scored = kept(session), session.score([7, 8, 9], policy=later)
    assert kept(session) == before
    session.generate(policy=later, max_tokens=0)
    after, read = kept(session)[0], [(0, 150), (290, 350)] if skim else [(0, 350)]
    if later.startswith("window"):
        assert after == ([(110, 150), (290, 350)] if skim else [(250, 350)])
    else:
        assert after == read and not any(without(head, after) for head in before)
    assert session.score([7, 8, 9]).logprobs == scored.logprobs
    session.save(tmp_path / "saved")
    assert runtime.open(tmp_path / "saved").generate(**GREEDY).logprobs == session.generate(**GREEDY).logprobs


def test_a_switch_that_loses_nothing_reads_nothing_again(runtime):
    session = runtime.session("h2o:budget=80,window=40")
    session.generate(random_tokens(300), max_tokens=0)
    session.generate(policy="sink:window=40", max_tokens=0)
    assert [event.kind for event in session._live.state.log.events] == ["rebuild", "switch"]


def test_a_session_that_full_has_no_room_for_stays_as_it_is_and_the_remedy_works(runtime):
    session = runtime.session("fade:budget=80")
    session.generate(random_tokens(900), max_tokens=0)
    before = kept(session)
    with pytest.raises(InputError, match="such as auto"):
        session.generate(policy="full", max_tokens=1)
    assert kept(session) == before
    session.generate(policy="auto", max_tokens=0)
    assert kept(session) == before
