import pytest

from serving import redis_server


@pytest.fixture
def redis_url(tmp_path):
    with redis_server(tmp_path, "--appendonly", "yes", "--appendfsync", "always") as url:
        yield url


@pytest.fixture(params=["sqlite", "redis"])
def store(request, tmp_path):
    """A --store of each kind."""
    return request.getfixturevalue("redis_url") if request.param == "redis" else str(tmp_path / "sessions.db")
