"""format-1/ was written by the first release, and is never made again: every later release must open it whole."""

import contextlib
import itertools
import json
import shutil
import sqlite3
import subprocess
import sys

import pytest
import redis

from kvkeep.models.load import load_model
from kvkeep_server.residents.archive import open_store
from kvkeep_server.store.base import Key, Version
from paths import FIXTURES
from serving import serve

FOLDER = FIXTURES / "sessions/format-1"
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


@pytest.mark.slow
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


# Opens a store, and dies as `kill -9` would make it at the given step: a statement, a file or a Redis command.
DIE_IN_MIGRATION = """
import os, sqlite3, sys, redis
from kvkeep_server.store.redis import RedisStore
from kvkeep_server.store.sqlite import SqliteStore

def step(*arguments):
    global steps_left
    steps_left -= 1
    if steps_left < 0:
        os._exit(9)

def before_each(call):
    return lambda *arguments, **options: step() or call(*arguments, **options)

def connect(*arguments, plain=sqlite3.connect, **options):
    db = plain(*arguments, **options)
    db.set_trace_callback(step)
    return db

location, steps_left = sys.argv[1], int(sys.argv[2])
sqlite3.connect, os.replace = connect, before_each(os.replace)
redis.Redis.execute_command = before_each(redis.Redis.execute_command)
(RedisStore if "://" in location else SqliteStore)(location)
"""


@pytest.mark.slow
@pytest.mark.long
def test_a_kill_at_any_step_of_the_migration_loses_nothing(store, tmp_path):
    with contextlib.closing(sqlite3.connect(shutil.copy(FOLDER / "sessions.db", tmp_path / "old.db"))) as old:
        sessions = old.execute(
            "SELECT owner, id, life, revision, summary, snapshot FROM sessions JOIN snapshots USING (life)"
        ).fetchall()
        for steps in itertools.count():
            location = store if "://" in store else str(shutil.copy(FOLDER / "sessions.db", tmp_path / f"{steps}.db"))
            if "://" in store:
                redis.Redis.from_url(store).flushall()
                copy_to_redis(old, store)
            status = subprocess.run([sys.executable, "-c", DIE_IN_MIGRATION, location, str(steps)]).returncode
            with contextlib.closing(open_store(location)) as opened:
                for owner, id, life, revision, summary, snapshot in sessions:
                    turns = old.execute("SELECT turn FROM turns WHERE life = ? ORDER BY revision", (life,))
                    head, records, _ = opened.load(Key(owner, id))
                    assert (head, records) == (Version(life, revision, summary), [turn for (turn,) in turns])
                    assert opened.load_part(Key(owner, id), life, "snapshot") == snapshot and head.created > 0
            if status != 9:
                break
    assert (status, steps > 8) == (0, True)
