import sys
from pathlib import Path

import pytest

from kvkeep.engine.reader import Reader
from serving import serve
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
def tokens_read(monkeypatch):
    counts, take = [], Reader.take
    monkeypatch.setattr(
        Reader, "take", lambda reader, count, drafts: counts.append(count) or take(reader, count, drafts)
    )
    return counts
