"""The default policy keeps all that fits, and then goes on as `fade` with recall."""

import numpy as np
import pytest

from kvkeep.cache.positional import PositionalCache
from kvkeep.cache.sizing import allocated_bytes, allowance_within
from kvkeep.errors import InputError
from kvkeep.policies.base import Opening
from kvkeep.runtime.runtime import Runtime
from kvkeep.session.toolkit import Toolkit
from tiny import BACKENDS, POLICIES, Session, held, output, random_tokens, run, tiny, tiny_chat


def runtime(model=None, **options):
    return Runtime(Toolkit(model or tiny_chat(), POLICIES, **options))


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma3_text", "gpt2"])
def test_it_gives_the_bits_of_full_up_to_the_last_entry_of_its_allowance(family):
    model = tiny(family)
    size = model.shape.context
    prompt = random_tokens(size // 3)
    auto, full = (run(model, prompt, policy, max_tokens=size - len(prompt)) for policy in ("auto", "full"))
    assert output(auto) == output(full) and auto.session.figures.evicted == 0
    assert auto.plan.policy.budget == size


@pytest.mark.parametrize("backend", BACKENDS)
def test_past_its_allowance_it_stays_within_it_however_the_turns_are_cut(backend):
    model, tokens, policy = tiny(backend=backend), random_tokens(150), "auto:budget=48"
    whole = run(model, tokens, policy, max_tokens=8)
    session = Session()
    for part in np.split(np.array(tokens), [10, 24, 25, 48, 49]):
        session = session.copy()  # through a snapshot
        turn = run(model, part.tolist(), policy, session, max_tokens=8 * (len(part) > 50))
        assert session.figures.entries <= 48
    assert held(session) == held(whole.session) and len({len(head) for head in held(session)}) > 1
    assert np.allclose(output(turn), output(whole), atol=1e-9 if backend == "auto" else 1e-5)


def test_until_it_nears_its_allowance_it_is_the_cache_of_full():
    model = tiny()
    auto, full = (run(model, random_tokens(200), policy).session for policy in ("auto", "full"))
    assert type(auto.loaded.cache) is PositionalCache and auto.nbytes == full.nbytes
    slab = auto.loaded.cache.slab
    run(model, random_tokens(900), "auto", auto)
    assert auto.loaded.cache.slab is slab


def test_only_the_first_reply_that_loses_text_says_so_and_recall_finds_that_text():
    with runtime() as loaded:
        session, warnings = loaded.session(), []
        for text in ["My locker code is 48213.", *(f"Filler {'z' * 60} {at}" for at in range(12))]:
            cache = session.generate(messages=[{"role": "user", "content": text}], max_tokens=2).cache
            warnings.append((bool(cache.evicted), "allowance of 512" in str(cache.warnings)))
        assert warnings.count((True, True)) == 1 and warnings.index((True, True)) == warnings.count((False, False))
        reply = session.generate(messages=[{"role": "user", "content": "What is my locker code?"}], max_tokens=2)
        ((start, end),) = reply.cache.recalled
        assert "48213" in tiny_chat().tokenizer.decode(session.token_ids[start:end])


@pytest.mark.parametrize("named", [None, "auto"])
def test_the_allowance_follows_memory_and_a_session_keeps_its_own(named, tmp_path):
    backend = tiny_chat().backend
    memory = 2 * allocated_bytes(backend, POLICIES.parse("auto:budget=200").resolve(512), 200)
    with runtime(cache_memory=memory) as small, runtime() as large:
        session = small.session()
        assert session.generate("a", policy=named).cache.policy["budget"] == allowance_within(backend, memory) == 192
        session.save(tmp_path / "file")
        again = large.open(tmp_path / "file")
        assert again.generate("a", policy=named).cache.policy["budget"] == 192
        assert again.generate("a", policy="auto:budget=64").cache.policy["budget"] == 64
        assert again.generate("a", policy="auto").cache.policy["budget"] == 512


SIZED = [f"{name}:budget=64" for name in ("auto", "fade", "h2o", "snapkv")]
SIZED += ["sink:window=64", "window:window=64", "block:start=400,size=4,window=60"]


@pytest.mark.parametrize("spec", SIZED)
@pytest.mark.parametrize("length", [100, 470])
def test_the_system_message_lies_on_top_of_every_budget_as_far_as_the_context_allows(spec, length):
    with runtime() as loaded:
        session = loaded.session(spec)
        messages = [{"role": "system", "content": "s" * length}, {"role": "user", "content": "Say hi"}]
        entries = [each.entries for each in session.stream(messages=messages, max_tokens=400, ignore_eos=True)]
        assert max(entries) == min(512, length + len("_system\n_\n") + 64)
        assert session.messages[0].state == "kept"


@pytest.mark.parametrize("spec", [*SIZED, "auto", "fade:budget=400,window=300,recall=100"])
def test_a_resolved_spec_resolves_to_itself_and_a_system_message_that_fills_the_context_is_refused(spec):
    for first in (19, 300, 500):
        resolved = POLICIES.parse(spec).resolve(512, Opening(first, "request"))
        assert POLICIES.parse(str(resolved)).resolve(512, Opening(first, "request")) == resolved
        assert resolved.limit <= 512 and resolved.pinned[0][1] >= first
    with pytest.raises(InputError, match="system message"):
        POLICIES.parse(spec).resolve(512, Opening(511, "request"))
