"""format-3/ holds stores of format 3, files of format 2, and what their release answered. It is never made again."""

import json
import shutil
from contextlib import nullcontext
from functools import partial

import pytest

from kvkeep.models.load import load_model
from paths import FIXTURES
from serving import redis_server, serve
from tiny import CHATML

FOLDER = FIXTURES / "sessions/format-3"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = shutil.copytree(FOLDER.with_name("format-1") / "model", tmp_path_factory.mktemp("model") / "model")
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": CHATML}))
    return load_model(str(folder), device="cpu")


@pytest.fixture(params=["sqlite", "redis"])
def stored(request, model, tmp_path):
    """Gives a function that starts a server on a copy of the store, and the answers to expect."""
    folder = shutil.copytree(FOLDER, tmp_path / "copy")
    with redis_server(folder, "--dbfilename", "redis.rdb") if request.param == "redis" else nullcontext() as url:
        options = {"store": url or str(folder / "sessions.db"), "expire_seconds": 0, "allow_lossy_store": True}
        yield partial(serve, model, **options), json.loads((folder / f"{request.param}.json").read_text())


def check_whole(client, name, expected):
    assert client.get(f"/sessions/{name}").json()["cache"].items() >= expected["cache"].items()
    assert client.get(f"/sessions/{name}/tokens").json()["token_ids"] == expected["stream"]
    messages = client.get(f"/sessions/{name}/messages").json()["messages"]
    assert all(old.items() <= new.items() for old, new in zip(expected["messages"], messages, strict=True))


def test_sessions_open_whole_and_go_on_from_their_snapshots(stored, tokens_read):
    start, expected = stored
    with start(speculate="off") as client:
        listed = [each["session_id"] for each in client.get("/sessions?chats=true").json()["sessions"]]
        assert listed == list(expected["sessions"])
        for name, session in expected["sessions"].items():
            check_whole(client, name, session)
            if "next" in session:
                assert client.generate("", session_id=name, max_tokens=12)["token_ids"] == session["next"]
    assert sum(tokens_read) == 3 * 12


def test_session_files_open_whole_and_go_on(model):
    sessions, files = json.loads((FOLDER / "sqlite.json").read_text())["sessions"], list(FOLDER.glob("*.kvkeep"))
    assert len(files) == 3
    with serve(model) as client:
        for path in files:
            client.put(f"/sessions/{path.stem}", content=path.read_bytes()).raise_for_status()
            check_whole(client, path.stem, sessions[path.stem])
            assert client.generate("", session_id=path.stem, max_tokens=12)["token_ids"] == sessions[path.stem]["next"]


def test_chats_responses_and_their_branches_stay_what_they_were_and_go_on(stored):
    start, expected = stored
    with start() as client:
        for chat in expected["chats"].values():
            reply = client.post("/v1/chat/completions", json=chat["request"], headers=chat["headers"]).json()
            assert (reply["choices"][0]["message"]["content"], reply["usage"]) == (chat["reply"], chat["usage"])
        for response in expected["responses"]:
            assert client.get(f"/v1/responses/{response['id']}").json()["output"] == response["output"]
            client.ok("/v1/responses", input="more", previous_response_id=response["id"], max_output_tokens=1)
        ((left, messages),) = expected["branches"].items()
        shown = client.get(f"/sessions/{left}/messages").json()["messages"]
        assert [{"role": each["role"], "content": each["content"]} for each in shown] == messages
        client.delete(f"/sessions/{left}").raise_for_status()
        assert client.get(f"/sessions/{expected['chats']['auto']['session_id']}").status_code == 404


@pytest.mark.parametrize(("rewinds", "most_read"), [(False, 8), (True, 520 - 512 + len("_\n_assistant\n") + 8)])
def test_a_hybrid_goes_on_from_its_state_and_rewinds_to_a_state_checkpoint(rewinds, most_read, tmp_path, tokens_read):
    folder = shutil.copytree(FOLDER / "hybrid", tmp_path / "copy")
    expected, hybrid = (
        json.loads((folder / "expected.json").read_text()),
        load_model(str(folder / "model"), device="cpu"),
    )
    with serve(hybrid, store=str(folder / "sessions.db"), expire_seconds=0, speculate="off") as client:
        assert client.get("/sessions/hybrid").json()["cache"].items() >= expected["cache"].items()
        assert client.get("/sessions/hybrid/tokens").json()["token_ids"] == expected["stream"]
        if rewinds:
            client.ok("/sessions/hybrid/rewind", position=520)
        reply, wanted = client.generate("", session_id="hybrid"), expected["after_rewind" if rewinds else "next"]
    assert reply["token_ids"] == wanted["token_ids"] and sum(tokens_read) <= most_read
    assert reply["logprobs"] == pytest.approx(wanted["logprobs"], abs=2e-2)
