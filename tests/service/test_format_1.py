"""format-1/ was written by the first release, and is never made again: every later release must open it whole."""

import contextlib
import json
import shutil
import sqlite3
from pathlib import Path

import pytest
import redis

from kvkeep.models.load import load_model
from serving import serve

FOLDER = Path(__file__).with_name("format-1")
EXPECTED = list(map(json.loads, (FOLDER / "expected.jsonl").read_text().splitlines()))


def copy_to_redis(db, url):
    """Format 1's layout in Redis, spelled out apart from the code that writes it."""
    with redis.Redis.from_url(url) as client:
        client.set("kvkeep:format", 1)
        for owner, id, life, revision, summary, updated in db.execute("SELECT * FROM sessions"):
            fields = {"life": life, "revision": revision, "summary": summary}
            fields |= db.execute("SELECT 'turn:' || revision, turn FROM turns WHERE life = ?", (life,))
            fields |= db.execute("SELECT 'snapshot', snapshot FROM snapshots WHERE life = ?", (life,))
            client.hset(f"kvkeep:session:{owner}/{id}", mapping=fields)
            client.zadd("kvkeep:names", {f"{owner}/{id}": 0})
            client.zadd("kvkeep:ages", {f"{owner}/{id}": updated})


@pytest.mark.parametrize("snapshots", [True, False])
def test_every_session_opens_and_goes_on(store, snapshots, tmp_path, caplog):
    with contextlib.closing(sqlite3.connect(shutil.copy(FOLDER / "sessions.db", tmp_path), isolation_level=None)) as db:
        assert db.execute("SELECT count(*) FROM snapshots").fetchone()[0] == len(EXPECTED)
        if not snapshots:
            db.execute("DELETE FROM snapshots")
        if "://" in store:
            copy_to_redis(db, store)
    model = load_model(str(FOLDER / "model"), device="cpu")
    with serve(model, store=store, api_key=["alice", "bob"], expire_seconds=0) as client:
        assert client.metric("stored_sessions") == len(EXPECTED)
        for expected in EXPECTED:
            client.headers["Authorization"], name = f"Bearer {expected['key']}", expected["session"]["session_id"]
            assert client.get(f"/sessions/{name}").json() == expected["session"]
            assert client.get(f"/sessions/{name}/tokens").json()["token_ids"] == expected["stream"]
            reply = client.generate("", session_id=name, max_tokens=12)
            assert reply["token_ids"] == expected["next"]
            assert reply["logprobs"] == pytest.approx(expected["logprobs"], abs=2e-3)
    assert "cannot be used" not in caplog.text
