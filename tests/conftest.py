import gc
import sys

import openai
import pytest

from kvkeep.engine.reader import Reader
from paths import ROOT
from serving import redis_server, serve
from tiny import tiny, tiny_chat


def pytest_collection_finish():
    """Hide the imported modules from the garbage collector, as a real server does, so that its passes are quick."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def chat_model():
    """Makes a tiny model that has a chat template."""
    return tiny_chat


@pytest.fixture(scope="module")
def model():
    return tiny_chat()


@pytest.fixture(scope="module")
def server(model):
    with serve(model) as client:
        yield client


@pytest.fixture(scope="module")
def sdk(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as client:
        yield client


@pytest.fixture
def client():
    """A new server for each test, whose model has no chat template."""
    with serve(tiny(), plugin=[str(ROOT / "tests/faulty_policies.py")], stall_seconds=0.5) as client:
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
def tokens_read(monkeypatch):
    counts, take = [], Reader.take
    monkeypatch.setattr(
        Reader, "take", lambda reader, count, drafts=(): counts.append(count) or take(reader, count, drafts)
    )
    return counts


@pytest.fixture
def redis_url(tmp_path):
    with redis_server(tmp_path, "--appendonly", "yes", "--appendfsync", "always") as url:
        yield url


@pytest.fixture(params=["sqlite", "redis"])
def store(request, tmp_path):
    """A --store of each kind."""
    return request.getfixturevalue("redis_url") if request.param == "redis" else str(tmp_path / "sessions.db")
