"""Several users behind one key: an id shows only its holder's text, and deleting takes only its holder's chat."""

import contextlib
import random
from pathlib import Path

import pytest

from front_end import SYSTEM, App, chatml, exchanges, user
from serving import serve, wait_until


def shown(server, id):
    """All the text that the routes give for an id, or None if it is unknown."""
    if server.get(f"/sessions/{id}").status_code == 404:
        return None
    messages = server.get(f"/sessions/{id}/messages").json()["messages"]
    found = server.ok(f"/sessions/{id}/search", query="secret PIN")["passages"]
    exported = server.get(f"/sessions/{id}/export").content.partition(b'"keeps"')[2].partition(b"\n")[0].decode()
    pieces = server.get(f"/sessions/{id}/tokens").json()["pieces"]
    return "".join([*pieces, *(each["content"] for each in messages), *(each["text"] for each in found), exported])


def listed(server):
    return [each["session_id"] for each in server.get("/sessions?chats=true").json()["sessions"]]


def on_disk(folder):
    with contextlib.suppress(FileNotFoundError):
        return b"".join(path.read_bytes() for path in Path(folder).rglob("*") if path.is_file())
    return on_disk(folder)


class User(App):
    """Has a mark that nobody else writes."""

    def __init__(self, server, mark, policy):
        super().__init__(server, policy=policy)
        self.mark, self.ids, self.marked_ids = mark, [], []

    def send(self, *added, **more):
        super().send(*added, **more)
        self.ids.append(self.id)
        self.marked_ids += [self.id] * (self.mark in chatml(self.sent))


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1, 2, *(pytest.param(seed, marks=pytest.mark.long) for seed in range(3, 12))])
def test_no_id_ever_shows_or_deletes_another_users_text(model, seed, tmp_path):
    choose, marks = random.Random(seed), "#%&"
    policy, opening = choose.choice(["auto", "sink:window=48"]), choose.choice([["Hi"], ["Hi", "Go on"]])
    actions = ["say"] * 6 + ["stock", "regenerate", "edit", "clock", "trim", "delete", "unstore", "anew", "restart"]
    with contextlib.ExitStack() as running:
        start = lambda: running.enter_context(serve(model, store=str(tmp_path / "s.db")))  # noqa: E731
        server = start()
        users = [User(server, mark, policy) for mark in marks]
        texts = {}  # what each user's newest ids showed after the last step
        for step in range(60):
            own, action = choose.choice(users), choose.choice(actions)
            before = {id: texts[id] for each in users if each is not own for id in each.marked_ids[-3:]}
            if action == "restart":
                running.close()
                server = start()
                for each in users:
                    each.server = server
                texts = {id: shown(server, id) for id in texts}  # a chat that was not stored is gone
                continue
            if action == "anew":
                own.messages = [SYSTEM]
            elif action == "delete" and own.ids:
                server.delete(f"/sessions/{(id := choose.choice(own.ids[-3:]))}")
                assert shown(server, id) is None
            elif (turns := len(own.messages) // 2) < len(opening) and own.mark not in chatml(own.messages):
                own.send(opening[turns])
            else:
                if action in ("regenerate", "edit"):
                    own.messages = own.messages[: -1 if action == "regenerate" else -2]
                elif action == "clock":
                    own.messages = [SYSTEM | {"content": f"It is {step}."}, *own.messages[1:]]
                elif action == "trim" and turns > 2:
                    del own.messages[1:3]
                said = [] if action == "regenerate" else ["Go on" if action == "stock" else f"secret {own.mark} {step}"]
                own.send(*said, store=action != "unstore")
            newest_ids = dict.fromkeys(id for each in users for id in (*each.marked_ids[-3:], *each.ids[-2:]))
            texts = {id: shown(server, id) for id in newest_ids}
            assert {id: texts[id] for id in before} == before
            for each in users:
                assert set(marks) & set("".join(texts[id] or "" for id in each.ids[-2:])) <= {each.mark}
        for each in users:
            assert set(marks) & set("".join(shown(server, id) or "" for id in each.ids)) <= {each.mark}


@pytest.mark.parametrize("route", ["chat", "responses"])
def test_of_two_users_who_said_hi_one_goes_on_and_the_other_deletes(model, route):
    def say(messages):
        if route == "chat":
            return server.ok("/v1/chat/completions", messages=messages, max_tokens=4, temperature=0)
        return server.ok("/v1/responses", input=messages, max_output_tokens=4, temperature=0)

    with serve(model) as server:
        _, his = say([SYSTEM, user("Hi")]), say([SYSTEM, user("Hi")])
        answer = his["output"] if route == "responses" else [his["choices"][0]["message"]]
        hers = say([SYSTEM, user("Hi"), *answer, user("my PIN is 4711")])
        assert "4711" not in shown(server, his["session_id"])
        server.delete(f"/sessions/{his['session_id']}").raise_for_status()
        assert "4711" in shown(server, hers["session_id"]) and shown(server, his["session_id"]) is None
        assert route == "chat" or server.get(f"/v1/responses/{hers['id']}").status_code == 200


def test_a_history_that_is_the_end_of_a_stored_chat_gets_its_own_session(model, tmp_path):
    with serve(model, store=str(tmp_path / "s.db")) as server:
        hers = App(server)
        for text in ("my PIN is 4711", *(f"question {at}" for at in range(6))):
            hers.send(text)
    with serve(model, store=str(tmp_path / "s.db")) as server:
        before, his = shown(server, hers.id), App(server, [SYSTEM, *hers.messages[-4:]])
        his.send("and now?", store=False)
        assert "4711" not in shown(server, his.id) and shown(server, hers.id) == before
        assert server.metric("stored_sessions") == 1


def test_an_id_does_not_show_what_its_history_had_trimmed(server):
    app = App(server, [SYSTEM, user("my PIN is 4711"), *exchanges(9)[1:]])
    for at in range(4):
        app.send(f"hidden {at}")
    del app.messages[1:3]
    assert app.send("and now?") < 40 and "4711" not in shown(server, app.id)
    server.ok(f"/sessions/{app.id}/fork", session_id="trimmed")
    assert "4711" not in shown(server, "trimmed")


CHANGES = {
    "regenerate": lambda messages, at: (messages[:-1], []),
    "edit": lambda messages, at: (messages[:-2], [f"edited {at}"]),
    "undo": lambda messages, at: (messages[:-4] if at == 0 else messages, [f"undone {at}"]),
    "clock": lambda messages, at: ([SYSTEM | {"content": f"It is {at}."}, *messages[1:]], [f"later {at}"]),
}


@pytest.mark.slow
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("removal", ["delete", "store: false"])
@pytest.mark.parametrize("restarts", [False, True])
def test_a_chat_is_stored_once_and_is_removed_with_all_its_branches(model, change, removal, restarts, store, tmp_path):
    with serve(model, store=store) as server, serve(model, store=store) as restarted:
        app, other, ids = App(server), App(server), []
        for each, word in ((app, "swordfish"), (other, "kept")):
            for text in ("Hi", f"{word} " * 9, f"{word}?", f"{word}!"):
                each.send(text)
        app.server = restarted if restarts else server
        for at in range(3):
            app.messages, added = CHANGES[change](app.messages, at)
            app.send(*added, temperature=5, seed=at)
            ids.append(app.id)
        assert server.metric("stored_sessions") == 2 and all("swordfish" in shown(server, id) for id in ids)
        app.server.delete(f"/sessions/{app.id}") if removal == "delete" else app.send("Forget it", store=False)
        assert "kept" in shown(server, other.id)
    with serve(model, store=store) as server:
        assert not any("swordfish" in shown(server, id) for id in listed(server)) and other.id in listed(server)
        wait_until(lambda: b"swordfish" not in on_disk(tmp_path))


def test_a_branch_that_ran_beside_its_chat_is_deleted_with_it(model):
    with serve(model) as server:
        app = App(server)
        for at in range(4):
            app.send(f"question {at}")
        body = app.body(messages=[*app.messages, user("long")], stream=True, max_tokens=60_000)
        with server.stream("POST", "/v1/chat/completions", json=body):
            app.send("beside")
        wait_until(lambda: server.metric("num_requests_running") == 0 and server.metric("stored_sessions") == 2)
        server.delete(f"/sessions/{app.id}")
        assert listed(server) == []


@pytest.mark.slow
def test_responses_whose_instructions_change_are_stored_once(model, tmp_path):
    made, rules, sizes = [], "Follow these rules. " * 8, []
    with serve(model, store=str(tmp_path / "s.db"), policy="sink:window=32") as server:
        for at in range(60):
            body = {"input": f"{at} " + "words " * 60, "instructions": f"{rules}It is {at}. {rules}"}
            made.append(
                server.ok(
                    "/v1/responses", previous_response_id=made[-1]["id"] if made else None, max_output_tokens=2, **body
                )
            )
            sizes.append(server.service.archive.store.usage().logs)
        assert server.metric("stored_sessions") == 1 and sizes[59] - sizes[29] < 1.5 * sizes[29]
    with serve(model, store=str(tmp_path / "s.db")) as server:
        for response in made[::7]:
            assert server.get(f"/v1/responses/{response['id']}").json().items() <= response.items()
