"""How coding agents change their histories. The oracle is /score, on the text that the model should get."""

import pytest

from front_end import App, chatml, exchanges, user
from kvkeep.engine.state_checkpoints import NEAR
from scripted import CLOCK, call, writing
from serving import serve
from tiny import tiny_chat

RULES = "Work step by step, and keep each change small.\n" * 24  # over 1,024 tokens
REMINDER = "\n<system-reminder>\nOnly read, for now.\n</system-reminder>\n"
EVICTING = "sink:window=400"
CLOSING = len("_\n")  # the tokens that end a message


@pytest.fixture(scope="module")
def model():
    return tiny_chat(max_position_embeddings=8192)


def system(text):
    return {"role": "system", "content": text}


def stamped(stamp, label=""):
    return system(f"You are {label}. {stamp}\n{RULES}")


def with_note(messages, opening, stamp):
    return [opening, *messages[1:-1], system(stamp), messages[-1]]


def result(label):
    return {"role": "tool", "content": f"The file {label} has " + "many lines, " * 8}


def as_shown(messages):
    """The template has no tools, so the model gets a result as the user's message."""
    shown = "<tool_response>\n{}\n</tool_response>"
    return [user(shown.format(each["content"])) if each["role"] == "tool" else each for each in messages]


def size(app, messages):
    """The tokens of these messages, and of the next reply's header."""
    return len(app.encode(chatml(as_shown(messages))))


def stream(app, id=None):
    return "".join(app.server.get(f"/sessions/{id or app.id}/tokens?start=0&end=8000").json()["pieces"])


def messages_of(server, id):
    listed = server.get(f"/sessions/{id}/messages").json()["messages"]
    return [{"role": each["role"], "content": each["content"]} for each in listed]


def chat_of(app):
    return app.id.partition("_")[0]


@pytest.mark.slow
@pytest.mark.parametrize(("policy", "name"), [(None, None), (None, "named"), (EVICTING, None)])
def test_a_clock_in_the_system_message_costs_a_note_and_the_model_gets_only_the_newest(server, policy, name):
    app, ids, sent = App(server, [stamped("It is 9:00.")], name, policy=policy), [], []
    for turn in range(6):
        clock, label = f"It is 9:0{turn}.", f"{policy} {name}"
        app.messages[0] = stamped(clock, label)
        read = app.send(f"{label}, question {turn}")
        ids.append(app.id), sent.append(app.messages.copy())
        expected = with_note(app.sent, stamped("", label), clock) if turn else app.sent
        prompt = chatml(as_shown(expected))
        assert stream(app) == prompt + app.text
        assert any("stamp" in each for each in app.cache.get("warnings", [])) == (turn > 0)
        if turn > 1:
            assert read <= size(app, expected[-4:])
    assert app.logprobs == app.scored(app.encode(prompt))
    assert app.cache["kept_messages"][-3:] == [len(app.messages) - back for back in (3, 2, 1)]
    if not name:
        assert [messages_of(server, id) for id in ids[:-1]] == sent[:-1]

    app.messages = app.sent
    assert app.send() <= size(app, expected[-2:]) and stream(app) == prompt + app.text
    app.send("As it is, please.", skim=0)
    assert stream(app) == chatml(as_shown(app.sent)) + app.text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stamps", "first_moved"),
    [
        (["Run 3fa85f64.", "Run 9c0de1b2.", "Run 77aa00ff."], 1),
        (["9,000 tokens are left.", "8,100 tokens are left.", "700 tokens are left.", "90 tokens are left."], 2),
        (["Today is 1 May.", "Today is 1 May.", "Today is 2 May.", "Today is 2 May.", "Today is 3 May."], None),
        (["It is 9:00. Be kind.", "It is 9:01. Be curt.", "It is 9:02. Be kind."], None),
        (["We open at 9:00.", "We open at 9:00.", "We open at 9:00."], None),
    ],
)
def test_only_a_sentence_that_keeps_changing_is_moved(server, stamps, first_moved):
    app = App(server, [stamped("")], policy=None)
    for turn, stamp in enumerate(stamps):
        app.messages[0] = stamped(stamp)
        app.send(f"{stamps[1]} question {turn}")
        is_moved = first_moved is not None and turn >= first_moved
        assert stream(app) == chatml(with_note(app.sent, stamped(""), stamp) if is_moved else app.sent) + app.text


def test_a_clock_stays_where_it_is_in_a_chat_that_is_quick_to_read(server):
    app = App(server, policy=None)
    for turn in range(3):
        app.messages[0] = system(f"It is 9:0{turn}.")
        app.send(f"short {turn}")
        assert stream(app) == chatml(app.sent) + app.text


@pytest.mark.slow
def test_a_moved_clock_stays_moved_after_a_restart_and_before_a_started_reply(model, tmp_path):
    app = None
    for turn in range(3):
        with serve(model, store=str(tmp_path / "s.db")) as server:
            app = app or App(server, [stamped(""), *exchanges(30)], policy=None)
            app.server, app.messages[0] = server, stamped(f"It is 9:0{turn}.")
            started = [{"role": "assistant", "content": "Well, "}] * (turn == 2)
            read, shown = app.send(f"question {turn}", *started), stream(app)
    assert shown == chatml(with_note(app.sent[:-1], stamped(""), "It is 9:02.")) + "Well, " + app.text
    assert read <= size(app, [*app.sent[-4:], system("It is 9:02.")])


@pytest.mark.slow
@pytest.mark.parametrize("policy", [None, "sink:window=600"])
def test_in_a_tool_loop_the_clock_goes_before_the_last_call(server, model, policy):
    messages, lengths = [None, *exchanges(20), user(f"Watch the clock under {policy}.")], []
    for step in range(5):
        messages[0] = stamped(f"It is 9:0{step}.")
        with writing(model, call("clock", "{}")):
            reply = server.ok("/v1/chat/completions", messages=messages, tools=[CLOCK], policy=policy)
        made, usage = reply["choices"][0]["message"], reply["usage"]
        messages += [made, result(step) | {"tool_call_id": made["tool_calls"][0]["id"]}]
        lengths.append(usage["prompt_tokens"])
        shown = messages_of(server, reply["session_id"])
        assert [each["content"].count("9:0") for each in shown].count(1) == 1
        if step > 1:
            assert shown[-4] == system(f"It is 9:0{step}.")
            read = usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"]
            assert read <= 2 * (lengths[-1] - lengths[-2]) + size(App(server), shown[-4:-3])


@pytest.mark.slow
def test_a_response_keeps_its_instructions_as_they_were_sent(server):
    previous, made = None, []
    for turn in range(4):
        instructions = stamped(f"It is 9:0{turn}.", "responding")["content"]
        body = {"instructions": instructions, "previous_response_id": previous, "max_output_tokens": 4}
        made.append((server.ok("/v1/responses", input=f"question {turn}", **body), instructions))
        previous = made[-1][0]["id"]
    assert [server.get(f"/v1/responses/{each['id']}").json()["instructions"] for each, _ in made] == [
        each for _, each in made
    ]
    usage, shown = made[-1][0]["usage"], messages_of(server, made[-1][0]["session_id"])
    assert usage["input_tokens"] - usage["input_tokens_details"]["cached_tokens"] < 150
    assert [each["content"] for each in shown if "9:0" in each["content"]] == ["It is 9:03."]


@pytest.mark.slow
def test_chats_that_differ_in_their_billing_line_share_their_system_message(server):
    for number in range(2):
        line = f"x-anthropic-billing-header: cc_version=1.{number}; cch={number}bcde;"
        blocks = [{"type": "text", "text": text} for text in (line, f"Billed. {RULES}")]
        keeping = {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}
        reply = server.ok(
            "/v1/messages", system=blocks, messages=[user(f"{number}?")], max_tokens=2, context_management=keeping
        )
    assert messages_of(server, reply["session_id"])[0] == system(f"Billed. {RULES}")
    assert reply["usage"]["cache_read_input_tokens"] > len(RULES) and not reply["cache"].get("warnings")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "policy", "name"),
    [
        ("llama", None, "named"),
        ("llama", "sink:window=900", "named"),
        ("llama", "sink:window=900", None),
        ("qwen3_5", None, "named"),
    ],
)
def test_a_dropped_reminder_has_only_its_own_turn_read_again(family, policy, name):
    with serve(tiny_chat(family, max_position_embeddings=8192)) as server:
        app = App(server, [system("Be brief."), *exchanges(30)], name, policy=policy)
        for turn in range(3):
            last_turn = app.messages[-8:]
            app.messages = [each | {"content": each["content"].removesuffix(REMINDER)} for each in app.messages]
            read = app.send(f"Task {turn}.{REMINDER}")
            assert stream(app).count(REMINDER) == app.held_text().count(REMINDER) == 1
            if turn:
                assert last_turn[0]["content"].endswith(REMINDER) and app.cache["skimmed"] == 0
                assert read <= size(app, app.sent[-9:]) + NEAR * (family == "qwen3_5")
                assert app.logprobs == app.scored(app.encode(chatml(as_shown(app.sent))))
            for step in range(3):
                assert app.send(result(step)) == size(app, [result(step)]) + CLOSING + 1


@pytest.mark.slow
@pytest.mark.parametrize("policy", [None, EVICTING])
@pytest.mark.parametrize("edits_files", [False, True])
def test_files_that_move_along_are_read_from_their_old_place_in_one_chat(model, policy, edits_files):
    """The client puts its files and a reply of its own before each question, and a reminder after that."""
    with serve(model) as server:
        app, past, ids = App(server, policy=policy), [system("Be brief."), *exchanges(30)], []
        for turn in range(5):
            files = [user(f"main.py: print({turn * edits_files})"), {"role": "assistant", "content": "I see them."}]
            app.messages = [*past, *files]
            read = app.send(f"Task {turn}.\n\nSend whole files.", temperature=1, seed=turn)
            past += [user(f"Task {turn}. \n"), app.messages[-1]]
            ids.append(app.id)
            assert stream(app) == chatml(app.sent) + app.text
            assert turn < 2 or read <= size(app, app.sent[-5:])
        assert len(server.get("/sessions?chats=true").json()["sessions"]) == 1
        assert messages_of(server, ids[0])[-4:-1] == [
            user("main.py: print(0)"),
            files[1],
            user("Task 0.\n\nSend whole files."),
        ]
        server.delete(f"/sessions/{app.id}")
        assert {server.get(f"/sessions/{id}").status_code for id in ids} == {404}


def test_a_note_after_each_question_leaves_one_chat(server):
    app, note, chats = App(server, policy=None), system("Stay calm."), set()
    for turn in range(4):
        app.messages = [each for each in app.messages if each != note]
        app.send(f"noted {turn}", note, temperature=1, seed=turn)
        chats.add(chat_of(app))
    assert len(chats) == 1 and stream(app) == chatml(app.sent) + app.text


@pytest.mark.parametrize("ending", ["\n\nMy PIN is 4711.", None])
def test_a_history_that_has_a_chats_reply_and_not_all_its_question_is_not_that_chats(server, ending):
    first = App(server, policy=None)
    first.send(f"Hello {ending is None}.{ending or ''}", *[system("Stay calm.")] * (ending is None))
    question = "Hello False." if ending else "Another question."
    other = App(server, [first.messages[0], user(question), first.messages[-1]], policy=None)
    other.send("And now?", *[system("Stay calm.")] * (ending is None))
    assert chat_of(other) != chat_of(first) and stream(other) == chatml(other.sent) + other.text


@pytest.mark.parametrize("policy", [None, "sink:window=200"])
def test_notes_that_stay_and_side_requests_cost_only_themselves(server, policy):
    app = App(server, [system(f"Be {policy}."), *exchanges(8)], policy=policy)
    app.send("Begin.")
    for step in range(3):
        added = [result(step), system(f"{900 - step} tokens are left.")]
        assert app.send(*added) <= size(app, added) + CLOSING + 1
        App(server, [system("Write a title.")], policy=policy).send("Begin.")
        if step:
            App(server, app.messages, policy=policy).send("Guess what the user will ask next.")
    assert app.logprobs == app.scored(app.encode(chatml(as_shown(app.sent))))


def test_a_cleared_result_is_gone_and_what_came_before_it_is_not_read_again(server):
    app = App(server, [system("Be tidy.")], policy=None)
    for added in ("Begin.", result("first"), result("second"), result("third")):
        app.send(added)
    app.messages[5] = {"role": "tool", "content": "[cleared]"}
    assert app.send("Go on.") < size(app, app.sent[5:])
    assert "second" not in stream(app) and app.logprobs == app.scored(app.encode(chatml(as_shown(app.sent))))
