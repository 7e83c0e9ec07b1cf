"""format-2/ holds several stores, and format 1 of the session file and of the index.

Once released they are never made again.
"""

import json
import shutil
from contextlib import nullcontext
from functools import partial

import pytest

from kvkeep.models.load import load_model
from paths import FIXTURES
from serving import redis_server, serve
from tiny import CHATML

FOLDER = FIXTURES / "sessions/format-2"
EXPECTED = list(map(json.loads, (FOLDER / "expected.jsonl").read_text().splitlines()))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = shutil.copytree(FOLDER.with_name("format-1") / "model", tmp_path_factory.mktemp("model") / "model")
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": CHATML}))
    return load_model(str(folder), device="cpu")


def check(client, name, expected):
    assert client.get(f"/sessions/{name}").json()["cache"] == expected["cache"]
    assert client.get(f"/sessions/{name}/tokens").json()["token_ids"] == expected["stream"]
    messages = client.get(f"/sessions/{name}/messages").json()["messages"]
    assert all(old.items() <= new.items() for old, new in zip(expected["messages"], messages, strict=True))
    reply = client.generate("", session_id=name, max_tokens=12)
    assert reply["token_ids"] == expected["next"]
    assert reply["logprobs"] == pytest.approx(expected["logprobs"], abs=2e-3)


@pytest.mark.parametrize("snapshots", [True, False])
def test_every_session_opens_and_goes_on(model, snapshots, tmp_path, tokens_read):
    ignored = None if snapshots else shutil.ignore_patterns("*-parts")
    folder = shutil.copytree(FOLDER, tmp_path / "copy", ignore=ignored)
    with serve(model, store=str(folder / "sessions.db"), expire_seconds=0) as client:
        assert client.metric("stored_sessions") == len(EXPECTED)
        for expected in EXPECTED:
            check(client, expected["session_id"], expected)
    assert (sum(tokens_read) < 30 * len(EXPECTED)) == snapshots


def test_a_stored_chat_is_found_by_its_history(model, tmp_path):
    (chat,) = [each for each in EXPECTED if "request" in each]
    with serve(
        model, store=str(shutil.copytree(FOLDER, tmp_path / "copy") / "sessions.db"), expire_seconds=0
    ) as client:
        assert client.ok("/v1/chat/completions", **chat["request"])["session_id"].startswith(chat["session_id"])


def test_every_session_file_opens_and_goes_on(model):
    with serve(model) as client:
        for expected in EXPECTED:
            data = (FOLDER / "files" / "format-1" / f"{expected['session_id']}.kvkeep").read_bytes()
            assert client.put(f"/sessions/{expected['session_id']}", content=data).status_code == 200
            check(client, expected["session_id"], expected)


def test_responses_with_tools_open_and_go_on_and_their_old_index_is_made_again(model, tmp_path):
    folder = shutil.copytree(FOLDER / "agent", tmp_path / "copy")
    expected = json.loads((folder / "expected.json").read_text())
    with serve(model, store=str(folder / "sessions.db"), expire_seconds=0) as client:
        for response in expected["responses"]:
            assert response.items() <= client.get(f"/v1/responses/{response['id']}").json().items()
        found = client.ok(f"/sessions/{expected['session_id']}/search", query="locker")
        assert "48213" in found["passages"][0]["text"]
        reply = client.ok("/v1/responses", **expected["request"])
        assert (reply["session_id"], reply["cache"]["pins"]) == (expected["session_id"], expected["pins"])


@pytest.fixture(params=["sqlite", "redis"])
def chats(request, model, tmp_path):
    """Starts servers on a copy of chats/, which e78b6b8 wrote. Gives that function, and what the release answered."""
    folder = shutil.copytree(FOLDER / "chats", tmp_path / "copy")
    with redis_server(folder, "--dbfilename", "redis.rdb") if request.param == "redis" else nullcontext() as url:
        options = {"store": url or str(folder / "sessions.db"), "expire_seconds": 0, "allow_lossy_store": True}
        yield partial(serve, model, **options), json.loads((folder / f"{request.param}.json").read_text())


def test_the_last_releases_sessions_and_files_open_whole_and_keep_their_policies(chats):
    start, expected = chats
    with start() as client:
        listed = [each["session_id"] for each in client.get("/sessions?chats=true").json()["sessions"]]
        assert listed == list(expected["sessions"])
        for name, session in expected["sessions"].items():
            if "next" in session:
                client.put(f"/sessions/file-{name}", content=(FOLDER / "chats" / f"{name}.kvkeep").read_bytes())
            for id in (name, f"file-{name}") if "next" in session else (name,):
                assert client.get(f"/sessions/{id}").json()["cache"] == session["cache"]
                assert client.get(f"/sessions/{id}/tokens").json()["token_ids"] == session["stream"]
                assert client.get(f"/sessions/{id}/messages").json()["messages"] == session["messages"]
                if "next" in session:
                    assert client.generate("", session_id=id, max_tokens=12)["token_ids"] == session["next"]


@pytest.mark.slow
@pytest.mark.parametrize("label", ["default", "named", "trimmed"])
def test_the_last_releases_chats_go_on_from_their_caches_and_are_deleted_whole(chats, label):
    start, expected = chats
    chat = expected["chats"][label]
    with start() as client:
        reply = client.post("/v1/chat/completions", json=chat["request"], headers=chat["headers"]).json()
        assert (reply["choices"][0]["message"]["content"], reply["usage"]) == (chat["reply"], chat["usage"])
        assert reply["cache"]["policy"] == expected["sessions"][chat["session_id"]]["cache"]["policy"]
    with start() as client:
        assert client.get(f"/sessions/{chat['session_id']}").status_code == 200
        client.delete(f"/sessions/{reply['session_id']}").raise_for_status()
        assert client.metric("stored_sessions") == len(expected["sessions"]) - 1


def test_the_last_releases_responses_stay_what_they_were_when_their_chats_go_on(chats):
    start, expected = chats
    for _ in range(2):
        with start() as client:
            for response in expected["responses"]:
                assert client.get(f"/v1/responses/{response['id']}").json().items() <= response.items()
                client.ok("/v1/responses", input="more", previous_response_id=response["id"], max_output_tokens=1)
            assert {client.get(f"/v1/responses/{id}").status_code for id in expected["deleted_responses"]} == {404}
