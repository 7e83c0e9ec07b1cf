import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import redis

from kvkeep.engine.reader import Reader
from programs import need
from serving import free_port, serve, wait_until
from tiny import tiny

PLUGINS = str(Path(__file__).with_name("faulty_policies.py"))


@pytest.fixture
def client():
    with serve(tiny(), plugin=[PLUGINS], stall_seconds=0.5) as client:
        yield client


@pytest.fixture(scope="module")
def shared_client():
    with serve(tiny()) as client:
        yield client


@pytest.fixture
def faulty(client):
    """The module of the plug-ins that `client`'s server has loaded."""
    return sys.modules[client.service.policies.classes["faulty"].__module__]


@pytest.fixture
def redis_url(tmp_path):
    port = free_port()
    program = shutil.which("valkey-server") or need("redis-server")
    flags = ["--bind", "127.0.0.1", "--port", str(port), "--dir", tmp_path, "--appendonly", "yes", "--save", ""]
    process = subprocess.Popen([program, *flags], stdout=subprocess.DEVNULL)

    def answers():
        try:
            return redis.Redis("127.0.0.1", port).ping()
        except redis.RedisError:
            return False

    try:
        wait_until(answers)
        yield f"redis://127.0.0.1:{port}"
    finally:
        process.kill()
        process.wait()


@pytest.fixture(params=["sqlite", "redis"])
def store(request, tmp_path):
    """A --store of each kind."""
    return request.getfixturevalue("redis_url") if request.param == "redis" else str(tmp_path / "sessions.db")


@pytest.fixture
def tokens_read(monkeypatch):
    counts, take = [], Reader.take
    monkeypatch.setattr(
        Reader, "take", lambda reader, count, drafts: counts.append(count) or take(reader, count, drafts)
    )
    return counts
