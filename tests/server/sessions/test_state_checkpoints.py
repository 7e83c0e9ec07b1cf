"""A model with fixed state reads little again after an edit, gives a fresh server's bits, and forgets what is gone."""

import contextlib
from pathlib import Path

import pytest

from front_end import SYSTEM, App, chatml, exchanges, user
from kvkeep.spans import common_start
from kvkeep_server.store import snapshot_format
from serving import serve
from tiny import tiny_chat

HYBRID, SLIDING = "qwen3_5", "gemma4"
NOTE = {"role": "system", "content": "Keep to the style of the story, and be brief. Tokens left: 900"}
QUESTION = "A question that is too long to be read again for nothing. " * 4


def model_of(family, **changes):
    return tiny_chat(family, max_position_embeddings=8192, hidden_size=128, **changes)  # wider reads in fewer steps


def long_chat(server, count=30, **options):
    """Each exchange has 43 tokens."""
    app = App(server, [SYSTEM, *exchanges(count)], **{"policy": None} | options)
    app.send(QUESTION)
    return app


def stream_of(app):
    return app.encode(chatml(app.sent) + app.text)


def send_changed(app, messages):
    """Return how many unchanged tokens were read again, and how many tokens had followed them."""
    before, app.messages = stream_of(app), messages
    app.send()
    same = min(common_start(before, stream_of(app)), app.reply["usage"]["prompt_tokens"])
    return same - app.cached, len(before) - same


def stored_parts(store):
    return {path.name: path.read_bytes() for path in Path(f"{store}-parts").glob("*/*")}


def stored_states(store):
    return {name: data for name, data in stored_parts(store).items() if name.count("-") == 2}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "restarts", "name"), [(HYBRID, False, None), (HYBRID, True, None), (SLIDING, True, "named")]
)
def test_an_edit_reads_little_again_and_gives_the_bits_of_a_fresh_read(family, restarts, name, tmp_path):
    with contextlib.ExitStack() as running:

        def start():
            running.close()  # nothing is saved when a server stops
            return running.enter_context(serve(model_of(family), store=str(tmp_path / "s.db")))

        def check(messages, is_near_the_end):
            app.server = start() if restarts else app.server
            read_again, following = send_changed(app, messages)
            assert read_again <= (64 if is_near_the_end else max(512, following // 4)) and app.is_as_fresh()

        app = long_chat(start(), 50, name=name)
        check(app.messages[:-1], True)
        app.send(QUESTION, max_tokens=100)
        check([*app.messages[:-1], {"role": "assistant", "content": f"so: {app.text[-5:]}"}, user("and?"), NOTE], True)
        check([*app.messages[:-2], NOTE | {"content": NOTE["content"][:-3] + "850"}], True)
        check([*app.messages[:-2], app.messages[-1], user(QUESTION), NOTE], True)
        for at in (91, 41):
            check([*app.messages[:at], user("edited"), *app.messages[at + 1 :], user("and?")], False)


def test_a_turn_stores_only_its_new_states_and_a_damaged_one_is_not_used(tmp_path, monkeypatch):
    monkeypatch.setattr(snapshot_format, "STATE_PIECE_BYTES", model_of(HYBRID).backend.state_bytes // 2 + 1)
    with serve(model_of(HYBRID), store=(store := str(tmp_path / "s.db"))) as server:
        app = long_chat(server)
        before = stored_states(store)
        app.send("more")
        after = stored_states(store)
        assert len(before) >= 2 * 6 and 2 <= len(after.keys() - before.keys()) <= 2 * 2
    for name, data in after.items():
        next(Path(f"{store}-parts").glob(f"*/{name}")).write_bytes(bytes([data[0] ^ 1]) + data[1:])
    with serve(model_of(HYBRID), store=store) as app.server:
        app.send("more")
        assert app.cached == 0 and app.is_as_fresh()


@pytest.mark.slow
@pytest.mark.parametrize(("family", "store"), [(HYBRID, "sqlite"), (SLIDING, "redis")], indirect=["store"])
def test_a_fork_has_the_checkpoints_and_a_rewind_leaves_nothing_of_what_it_took_back(family, store):
    start, other = "Rain fell on the hills all through that night. " * 47, "It was dry. " * 60
    with serve(model_of(family), store=store) as server:
        server.generate(start + "My code is 48213. " * 40, session_id="first")
    with serve(model_of(family), store=store) as server:
        server.ok("/sessions/first/fork", session_id="fork")
        server.ok("/sessions/fork/rewind", position=len(start))
        server.delete("/sessions/first").raise_for_status()
        server.generate(start + other, session_id="fresh", max_tokens=0)
        (fork,) = (each for each in server.service.memory.residents if each.key.session_id == "fork")
        positions = {*fork.session.cache.states, *fork.stored.snapshot.states}
        assert max(positions) == len(start) and {512, 1024} < positions
    with serve(model_of(family), store=store) as server:
        assert (
            server.generate(other, session_id="fork")["logprobs"] == server.generate("", session_id="fresh")["logprobs"]
        )


def test_choices_and_other_chats_start_from_checkpoints_and_prefixes(tokens_read):
    system = {"role": "system", "content": "Answer as a sailor would. " * 30}
    with serve(model_of(HYBRID)) as server:
        first = App(server, [system], policy=None, temperature=1, seed=7)
        first.send(QUESTION, n=3)
        assert sum(tokens_read) <= first.reply["usage"]["total_tokens"] + 2 * 64
        for number, choice in enumerate(first.reply["choices"]):
            again = App(server, [system], policy=None, temperature=1, seed=7 + number)
            assert again.send(QUESTION) <= 64 and again.text == choice["message"]["content"] and again.is_as_fresh()
        other = App(server, [system], policy=None)
        assert other.send("Another question") <= 64 and other.is_as_fresh()


@pytest.mark.parametrize(("spare_states", "kept_states"), [(1, 0), (7, 3)])
def test_when_memory_is_short_fewer_checkpoints_are_kept_and_nothing_is_refused(spare_states, kept_states):
    backend = model_of(HYBRID).backend  # the chat's cache has room for 1,536 entries
    cap = 1536 * (backend.entry_bytes + 24) + (1 + spare_states) * backend.state_bytes
    with serve(model_of(HYBRID), cache_memory=cap) as server:
        app = long_chat(server, policy="full")
        assert server.metric("cache_checkpoint_bytes") == kept_states * backend.state_bytes
        assert server.metric("cache_bytes") == app.cache["bytes"]
        assert app.cache["bytes"] == app.cache["entries"] * backend.entry_bytes + backend.state_bytes
        assert app.cache["bytes"] + kept_states * backend.state_bytes < server.metric("cache_allocated_bytes") <= cap
        read_again, _ = send_changed(app, app.messages[:-1])
        assert (read_again <= 64) == bool(kept_states) and server.metric("cache_allocated_bytes") <= cap
        logprobs = app.logprobs
    with serve(model_of(HYBRID)) as server:
        assert long_chat(server, policy="full").logprobs == logprobs


@pytest.mark.parametrize("family", [HYBRID, SLIDING])
def test_once_a_chat_evicts_its_whole_checkpoint_carries_the_state(family):
    with serve(model_of(family)) as server:
        app = long_chat(server, 6, policy="sink:window=64", skim=0)
        app.send("and now?")
        assert send_changed(app, app.messages[:-1])[0] <= 64 and app.is_as_fresh()


def test_a_rewind_drops_a_whole_checkpoint_whose_state_has_read_further():
    with serve(model_of(HYBRID)) as server:
        server.ok("/generate", session_id="s", messages=[user("a")], max_tokens=4, policy="sink:window=200")
        server.ok("/generate", session_id="s", messages=[user("b" * 300)], max_tokens=4)
        (resident,) = server.service.memory.residents
        assert resident.session.checkpoint.position > 200
        server.ok("/sessions/s/rewind", messages=2)
        assert max(at for each in resident.snapshots if each for at in each.states) < 40


def test_a_delta_net_skims_only_when_it_is_asked_to():
    with serve(model_of(HYBRID)) as server:
        app = long_chat(server, 12, policy="sink:window=64")
        assert app.cache["skimmed"] == 0 and app.is_as_fresh()
        app.messages[3] = user("edited")
        app.send("and now?")
        assert app.cache["skimmed"] == 0 and app.is_as_fresh()
        assert App(server, [SYSTEM, *exchanges(12, "other")], skim=100).send("and now?") == 19 + 100


def test_a_skim_fills_the_sliding_layers_windows_first():
    with serve(model_of(SLIDING, sliding_window=300)) as server:
        app = App(server, [SYSTEM, *exchanges(20)])
        assert app.send("a") == 19 + 300 + 2 * 64 + len("_user\na_\n_assistant\n")


@pytest.mark.parametrize("name", [None, "named"])
@pytest.mark.parametrize(("family", "changes"), [(HYBRID, {}), (SLIDING, {"sliding_window": 400})])
def test_trimmed_text_that_was_evicted_leaves_the_fixed_state_too(family, changes, name):
    def trimmed_chat(secret):
        with serve(model_of(family, **changes)) as server:
            app = App(server, [SYSTEM, user(secret), *exchanges(5)[1:]], name, logit_bias={"70": 100})
            for turn in range(3):
                app.send(f"again {turn}")
            del app.messages[1:3]
            app.send("and now?")
            assert app.send("and now?") == len("_\n_user\nand now?_\n_assistant\n") + 1
            return app.logprobs

    assert trimmed_chat("My code is 48213.") == trimmed_chat("My code is 70956.")
