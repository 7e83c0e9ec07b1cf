"""Whatever a client does to its history, a turn reads little, and sees only what its own request holds."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from front_end import SYSTEM, App, chatml, exchanges, user
from kvkeep.chat.rendering import shared_runs
from kvkeep.policies.base import Policy
from kvkeep.session.toolkit import PromptLimits
from kvkeep_server.turns import replies
from serving import serve, wait_until

FIRST, WINDOW, QUESTION = 19, 64, len("_user\nand now?_\n_assistant\n")
RECALLING = "sink:window=128,recall=48"
NOTE = {"role": "system", "content": "Stay calm."}
EDITS = {
    "clock": lambda messages: [{"role": "system", "content": "It is 10:5"}, *messages[1:]],
    "trim": lambda messages: [messages[0], *messages[3:]],
    "edit": lambda messages: [*messages[:5], user("another"), *messages[6:]],
    "remove": lambda messages: [*messages[:5], *messages[7:]],
    "move": lambda messages: [*messages[:5], *messages[7:-2], *messages[5:7], *messages[-2:]],
    "undo": lambda messages: messages[:-4],
    "insert": lambda messages: [*messages[:-4], NOTE, *messages[-4:]],
}


def long_chat(server, label, count=60, opening=(), **options):
    app = App(server, [SYSTEM, *opening, *exchanges(count, label)], **options)
    for turn in range(3):
        app.send(f"{label} again {turn}")
    return app


def test_a_cold_history_is_read_as_if_its_middle_were_missing(server):
    app = App(server, [SYSTEM, *exchanges(40, "cold")])
    assert app.send("and now?") == FIRST + 2 * WINDOW + QUESTION
    prompt = app.encode(chatml(app.sent))
    assert app.reply["usage"]["prompt_tokens"] == len(prompt) == app.cache["position"] - 6
    assert app.logprobs == app.scored(prompt[:FIRST] + prompt[-2 * WINDOW - QUESTION :])
    assert app.send("x" * 300) > 300 and app.cache["skimmed"] == 0
    assert app.send("y" * 300, skim=50) == 50 + 1  # and the last reply's last token


@pytest.mark.slow
@pytest.mark.parametrize("name", [None, "mine"])
@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_reads_two_budgets_and_tokenises_only_what_is_new(model, edit, name, monkeypatch):
    monkeypatch.setattr(shared_runs, "NEWEST_CHARACTERS", 80)
    with serve(model) as server, serve(model) as cold:
        app = long_chat(server, "long", name=name)
        server.service.toolkit.limits = PromptLimits(messages=24)
        app.messages, earlier_id = EDITS[edit](app.messages), app.id
        other = App(cold, app.messages)
        assert app.send("and now?") <= 2 * (FIRST + WINDOW) + QUESTION
        assert app.reply["usage"]["prompt_tokens"] == len(app.encode(chatml(app.sent)))
        assert (app.id == earlier_id) == (name is not None)
        if edit != "trim":
            other.send("and now?")
            assert app.logprobs == other.logprobs
            assert app.text_at([(0, 8000)]) == chatml(app.sent) + app.text
        assert app.send("and now?") == QUESTION + 3


def test_a_client_that_drops_its_oldest_exchange_each_turn_has_only_its_new_message_read(server):
    app, whole = long_chat(server, "dropping", 12), long_chat(server, "dropping", 12, name="untrimmed")
    for _ in range(8):
        del app.messages[1:3]
        assert app.send("and now?") == whole.send("and now?") == QUESTION + 3
        assert app.logprobs == whole.logprobs
        assert app.cache["kept_messages"][-1] == len(app.messages) - 1


@pytest.mark.parametrize("name", [None, "short"])
@pytest.mark.parametrize("policy", ["sink:window=200", "h2o:budget=200", "fade:budget=60", "full"])
def test_trimmed_text_that_is_still_in_the_cache_leaves_it(server, policy, name):
    app = App(server, [SYSTEM, user(f"#### {policy[0]}"), {"role": "assistant", "content": "%%"}], name, policy=policy)
    app.send("one")
    app.send("two")
    assert "#" in app.held_text()
    del app.messages[1:3]
    app.send("three")
    assert not set("#%") & set(app.held_text()) and app.is_as_fresh()


@pytest.mark.slow
@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("name", [None, "named"])
def test_only_a_named_chat_recalls_what_was_trimmed_and_none_what_was_removed(model, name, restarts, tmp_path):
    facts = [user("My locker code is 48213."), *exchanges(1)[1:], *exchanges(2), user("My zebra is Quill.")]
    with serve(model, store=str(tmp_path / "s.db")) as server, serve(model, store=str(tmp_path / "s.db")) as other:
        app = long_chat(server, "filler", 20, [*facts, *exchanges(1)[1:]], name=name, policy=RECALLING)
        del app.messages[1:3]
        app.server = other if restarts else server
        assert app.send("What is my locker code?") < 128
        assert ("48213" in app.recalled_text()) == (name is not None)
        app.send("Which is my zebra?")
        assert "Quill" in app.recalled_text()
        app.messages = [{"role": "system", "content": "It is 10:5"}, *app.messages[3:5], *app.messages[7:-4]]
        app.send("What is my locker code?")
        assert ("48213" in app.recalled_text()) == (name is not None)
        app.send("Which is my zebra?")
        assert "Quill" not in app.recalled_text() + app.held_text()


def test_a_recalled_copy_of_trimmed_text_leaves_the_cache_too(server):
    app = long_chat(server, "copy", 20, [user("My locker code is 48213."), *exchanges(1)[1:]], policy=RECALLING)
    app.send("What is my locker code?")
    assert "48213" in app.recalled_text()
    del app.messages[1:3]
    app.send("well", skim=4000)
    assert app.is_as_fresh()


def test_of_two_chats_that_end_alike_a_trimmed_history_gets_neither(server):
    ending, apps = exchanges(12, "the same"), []
    for secret in ("apple", "grape"):
        apps.append(App(server, [SYSTEM, user(secret), *ending[1:]], logit_bias={"70": 100}))
        apps[-1].send("thanks")
    stranger = App(server, [SYSTEM, *apps[0].messages[3:]])
    stranger.send("and now?")
    assert stranger.id not in [app.id for app in apps] and stranger.text_at([(0, 8000)]).startswith(
        chatml(stranger.sent)
    )


def test_a_history_with_another_name_or_none_never_gets_what_a_named_chat_trimmed(server):
    app = long_chat(
        server, "private", 12, [user("My locker code is 48213."), *exchanges(1)[1:]], name="a", policy=RECALLING
    )
    del app.messages[1:3]
    app.send("fine")
    for name in ("b", None):
        stranger = App(server, app.messages, name, policy=RECALLING)
        stranger.send("What is my locker code?")
        assert "48213" not in stranger.text_at([(0, 8000)])


def test_a_side_request_under_a_chats_name_leaves_the_chat_alone(server):
    app = long_chat(server, "titled", 12, name="titled")
    App(server, name="titled").send("Give this chat a title.")
    assert app.send("and now?") == QUESTION + 3


@pytest.mark.parametrize("role", ["system", "user"])
@pytest.mark.parametrize("depth", [0, 2])
def test_a_note_that_moves_along_is_read_from_its_old_place_and_recall_follows_the_question(server, depth, role):
    note, fact = NOTE | {"role": role}, [user("My locker code is 48213."), *exchanges(1)[1:]]
    app = long_chat(server, f"{role}{depth}", 20, fact, policy="sink:window=200,recall=48")
    for question in ("one", "two", "three", "What is my locker code?"):
        plain = [*(each for each in app.messages if each is not note), user(question)]
        app.messages = [*plain[: len(plain) - depth], note, *plain[len(plain) - depth :]]
        read = app.send()
    assert read <= len(app.encode(chatml(app.sent[-depth - 3 - (depth == 0) :])))
    assert "48213" in app.recalled_text()


def test_recall_finds_what_was_skimmed(server):
    app = App(server, [SYSTEM, user("My locker code is 48213."), *exchanges(80, "skimmed")[1:]], policy=RECALLING)
    assert app.send("What is my locker code?") < 320
    assert app.recalled_text() == "My locker code is 48213."


@pytest.mark.slow
def test_a_held_chat_goes_on_past_the_limit_on_new_messages(model):
    with serve(model) as server:
        app = App(server)
        for _ in range(4):
            app.send(*exchanges(4096, ""), "more")
        assert len(app.sent) > 32_768 and app.send("and now?") == QUESTION + 3
        refused = server.post("/v1/chat/completions", json=app.body(messages=exchanges(16_385, "other")))
        assert "32770 new messages" in refused.json()["error"]["message"]


def test_a_chat_that_lost_its_cache_and_has_no_snapshot_skims(model):
    with serve(model) as server:
        app = long_chat(server, "lost", 2, store=False)
        app.send("x" * 900)
        for resident in list(server.service.memory.residents):
            resident.session.unload()
        assert app.send("and now?") <= 2 * (FIRST + WINDOW) + QUESTION


STEPS = st.lists(
    st.tuples(
        st.integers(0, 2),
        st.sampled_from(["say", "say", "same", "retry", "pin", *EDITS]),
        st.sampled_from([None, 0]),
    ),
    min_size=4,
    max_size=14,
)


@pytest.mark.slow
@settings(max_examples=30, derandomize=True, deadline=None, database=None, phases=[Phase.generate])
@given(
    steps=STEPS, policy=st.sampled_from([RECALLING, "sink:window=64", "h2o:budget=96,window=16"]), named=st.booleans()
)
@pytest.mark.long
def test_random_edits_by_several_users_never_cross_and_read_whole_give_a_fresh_sessions_tokens(
    model, steps, policy, named
):
    """The users share a key, and their chats begin and end alike. Each has a character that no other writes."""
    marks, alike = "#%&", exchanges(6, "alike")
    with serve(model) as server:
        apps = [
            App(server, [SYSTEM, *alike[:2], user(f"My code is {mark}."), *alike[1:]], mark * named, policy=policy)
            for mark in marks
        ]
        for app in apps:
            app.send("the same")
        for turn, (who, action, skim) in enumerate(steps):
            app, before = apps[who], apps[who].messages
            if action == "retry":
                app.messages = before[:-2]
            elif action == "pin":
                app.messages = [before[0], *(each | {"pin": at == 2} for at, each in enumerate(before[1:]))]
            elif action in EDITS and len(before) > 8:
                app.messages = EDITS[action](before)
            is_edited = app.messages != before and action not in ("retry", "pin")
            app.send(f"{marks[who]} {turn}" if action == "say" else "What is my code?", skim=skim)
            seen = app.held_text() + app.recalled_text()
            assert set(marks) & set(app.text_at([(0, 8000)]) + seen) <= {marks[who]}
            assert named or marks[who] in chatml(app.sent) or marks[who] not in seen
            has_pins = any(each.get("pin") for each in app.sent)
            if skim == 0 and is_edited and not has_pins and not app.cache["recalled"] and policy != RECALLING:
                assert app.is_as_fresh()


FACT = [user("My locker code is 48213."), *exchanges(1)[1:]]


def test_one_identical_exchange_does_not_prove_that_a_history_is_a_chats(model):
    with serve(model) as server:
        app = long_chat(server, "stock", 12, FACT)
        app.send("A stock question that is longer than the window. " * 2)
        stranger = App(server, [SYSTEM, *app.messages[-2:]])
        stranger.send("and now?")
        assert stranger.id != app.id and stranger.is_as_fresh()


def test_a_named_chat_does_not_recall_the_old_text_of_its_first_message(server):
    app = long_chat(server, "redacted", 20, FACT, name="redacted", policy=RECALLING)
    app.messages[1:3] = [user("[redacted]")]
    app.send("What is my locker code?")
    assert "48213" not in app.text_at([(0, 8000)])


@pytest.mark.parametrize("name", [None, "untrimming"])
def test_messages_that_are_sent_again_after_a_trim_are_back(server, name):
    app = long_chat(server, f"back {name}", 12, [FACT[0] | {"pin": True}, FACT[1]], name=name)
    dropped, app.messages[1:3] = app.messages[1:3], []
    app.send("one")
    app.messages[1:1] = dropped
    app.send("two")
    assert "48213" in app.held_text()


def test_a_branch_of_a_chat_that_is_off_the_disk_stays_off_it(model):
    with serve(model) as server:
        app = App(server, [SYSTEM, *exchanges(12)])
        app.send("one", store=False)
        app.messages = EDITS["clock"](app.messages[:-1])
        app.send()
        app.send("two")
        assert server.metric("stored_sessions") == 0


def test_leaving_while_an_edit_is_read_loses_nothing_that_a_named_chat_trimmed(model):
    with serve(model) as server:
        app = long_chat(server, "left", 20, FACT, name="left", policy=RECALLING)
        del app.messages[1:3]
        app.send("fine")
        app.messages, read = EDITS["clock"](app.messages), model.decoder.read

        def read_and_leave(chunks):
            next(iter(server.service.admission.running)).turn.cancelled = True
            return read(chunks)

        with mock.patch.object(model.decoder, "read", side_effect=read_and_leave):
            body = app.body(messages=[*app.messages, user("x")])
            assert server.post("/v1/chat/completions", json=body, headers=app.headers).status_code == 499
        app.send("What is my locker code?")
        assert "48213" in app.recalled_text()


def test_a_turn_whose_cache_is_dropped_while_it_waits_skims(model):
    with serve(model, max_running=1) as server, ThreadPoolExecutor(1) as pool:
        app = long_chat(server, "queued", 2, store=False)
        app.send("x" * 900)
        (resident,) = server.service.memory.residents
        with server.endless():
            sending = pool.submit(app.send, "and now?")
            wait_until(lambda: server.service.admission.waiting == 1)
            resident.session.unload()
        assert sending.result() <= 2 * (FIRST + WINDOW) + QUESTION


def test_a_regenerate_that_loses_its_cache_in_the_queue_and_then_fails_leaves_the_chat_as_it_was(model):
    with serve(model, max_running=1) as server, ThreadPoolExecutor(1) as pool:
        app = long_chat(server, "failing", 2, name="failing", store=False)
        before, (resident,) = app.text_at([(0, 8000)]), server.service.memory.residents
        with server.endless():
            body = app.body(messages=app.messages[:-1])
            sending = pool.submit(server.post, "/v1/chat/completions", json=body, headers=app.headers)
            wait_until(lambda: server.service.admission.waiting == 1)
            resident.session.unload()
            server.service.toolkit.limits = PromptLimits(characters=1)
        assert sending.result().status_code == 413 and app.text_at([(0, 8000)]) == before
        server.service.toolkit.limits = PromptLimits()
        app.send("and now?", skim=0)
        assert app.is_as_fresh()


@pytest.mark.parametrize("name", [None, "named"])
@pytest.mark.parametrize("policy", [None, RECALLING, "h2o:budget=200", "fade:budget=128,recall=32", "full"])
@pytest.mark.parametrize("filler", [1, 8])
@pytest.mark.parametrize("removal", ["edit", "remove", "undo"])
def test_text_that_a_client_has_removed_is_neither_held_nor_recalled(server, removal, filler, policy, name):
    label = f"{removal} {filler} {policy} {name}"
    before, after = exchanges(1, label), exchanges(filler, "later")
    app = App(server, [SYSTEM, *before, user("My code is #%#."), *after[1:]], name and label, policy=policy)
    app.send("What is my code?")
    assert "#%#" in app.text_at([(0, 8000)])
    kept = {"edit": [user("My code is gone."), *app.messages[4:]], "remove": app.messages[5:], "undo": []}[removal]
    app.messages = [*app.messages[:3], *kept]
    app.send("What is my code?")
    assert not set("#%") & set(app.held_text() + app.recalled_text() + app.text_at([(0, 8000)]))


def test_an_edit_of_a_chat_that_has_evicted_nothing_reads_from_the_first_token_that_differs(server):
    app = App(server, [SYSTEM, *exchanges(5, "whole")], policy=None)
    for text in ("one", "two", "six"):  # three exchanges prove that the chat is this user's
        app.send(text, max_tokens=1)
    app.messages[5] = user("whole edited")
    read = app.send("and now?")
    assert read == len(app.encode(chatml(app.sent).partition("edited")[2])) + len("edited")
    assert app.is_as_fresh()


def test_an_edited_history_is_planned_once_and_its_policy_resolved_once(server):
    app = long_chat(server, "traced", 60, FACT, policy=RECALLING)
    app.messages[4] = {"role": "assistant", "content": "edited"}
    with (
        mock.patch.object(Policy, "resolve", autospec=True, side_effect=Policy.resolve) as resolving,
        mock.patch.object(replies, "plan_reply", side_effect=replies.plan_reply) as planning,
    ):
        app.send("What is my locker code?")
    assert (resolving.call_count, planning.call_count) == (1, 1) and "48213" in app.recalled_text()


@pytest.mark.parametrize("name", [None, "stops"])
@pytest.mark.parametrize("kind", ["string", "token"])
def test_the_model_does_not_see_a_stop_that_the_client_never_got(server, kind, name):
    app = App(server, name=name and f"{name}-{kind}", policy="auto", temperature=1)
    stop = {"stop": ["abb"]} if kind == "string" else {"stop_token_ids": app.encode("b")}
    stop |= {"logit_bias": dict.fromkeys(app.encode("ab"), 100), "min_tokens": 2, "max_tokens": 80}
    for turn in range(3):
        read = app.send(question := f"{kind} {name} {turn}", seed=turn, **stop)
        assert app.reply["choices"][0]["finish_reason"] == "stop"
        assert app.text_at([(0, app.reply["usage"]["prompt_tokens"])]) == chatml(app.sent)
        assert not turn or read <= len(app.encode("<|im_end|>\n" + chatml([user(question)]))) + 1
    app.send("Last", temperature=0)
    assert app.is_as_fresh()
