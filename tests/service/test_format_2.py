"""format-2/ holds two stores, and format 1 of the session file and of the index.

Once released they are never made again.
"""

import json
import shutil
from pathlib import Path

import pytest

from kvkeep.conversation.recall.chunk import Chunk
from kvkeep.models.load import load_model
from serving import serve
from tiny import CHATML

FOLDER = Path(__file__).with_name("format-2")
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
        assert client.ok("/v1/chat/completions", **chat["request"])["session_id"] == chat["session_id"]


def test_every_session_file_opens_and_goes_on(model):
    with serve(model) as client:
        for expected in EXPECTED:
            data = (FOLDER / "files" / "format-1" / f"{expected['session_id']}.kvkeep").read_bytes()
            assert client.put(f"/sessions/{expected['session_id']}", content=data).status_code == 200
            check(client, expected["session_id"], expected)


def test_responses_with_tools_and_their_index_open_and_go_on(model, tmp_path, monkeypatch):
    folder = shutil.copytree(FOLDER / "agent", tmp_path / "copy")
    expected, cut, of = json.loads((folder / "expected.json").read_text()), [], Chunk.of.__func__
    monkeypatch.setattr(Chunk, "of", classmethod(lambda *given: cut.extend(given[1]) or of(*given)))
    with serve(model, store=str(folder / "sessions.db"), expire_seconds=0) as client:
        for response in expected["responses"]:
            assert response.items() <= client.get(f"/v1/responses/{response['id']}").json().items()
        found = client.ok(f"/sessions/{expected['session_id']}/search", query="locker")
        assert "48213" in found["passages"][0]["text"] and not any("48213" in each.text for each in cut)
        reply = client.ok("/v1/responses", **expected["request"])
        assert (reply["session_id"], reply["cache"]["pins"]) == (expected["session_id"], expected["pins"])
