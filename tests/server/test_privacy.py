"""With default settings, nobody but this machine's own programs can read a session."""

import subprocess

import pytest
import redis

from kvkeep_server.residents.archive import open_store
from kvkeep_server.store.base import StoreError
from serving import KVKEEP, serve
from tiny import tiny

OWN = ["localhost", "LOCALHOST:8000", "127.0.0.1:1", "[::1]", "[::1]:8000", "app.localhost"]
FOREIGN = ["other.example", "localhost.other.example", "127.0.0.1.other.example:8000", "10.0.0.1"]


def statuses(client, hosts, path="/sessions?chats=true", **headers):
    return {client.get(path, headers={"Host": host} | headers).status_code for host in hosts}


def test_without_a_key_a_foreign_host_gets_nothing(shared_client):
    assert statuses(shared_client, OWN) == {200}
    for path in ("/sessions?chats=true", "/sessions/a/tokens", "/", "/v1/models"):
        assert statuses(shared_client, FOREIGN, path) == {403}
    assert statuses(shared_client, FOREIGN, "/health") == statuses(shared_client, FOREIGN, "/metrics") == {200}
    assert "--public" in shared_client.get("/", headers={"Host": FOREIGN[0]}).json()["error"]["message"]


@pytest.mark.parametrize(
    ("settings", "taken"),
    [
        ({"public": True}, FOREIGN),
        ({"api_key": ["k"]}, FOREIGN),
        ({"allow_host": ["Other.example"]}, FOREIGN[:1]),
        ({"public": True, "allow_host": ["other.example"]}, FOREIGN[:1]),
    ],
)
def test_a_key_or_a_flag_lets_other_hosts_in(settings, taken):
    with serve(tiny(), **settings) as client:
        assert [
            host for host in OWN + FOREIGN if statuses(client, [host], Authorization="Bearer k") == {200}
        ] == OWN + taken


def test_it_does_not_start_beyond_loopback_without_a_key():
    flags = ["serve", "--host", "0.0.0.0", "--model", "/no/such/folder"]
    refused = subprocess.run([KVKEEP, *flags], capture_output=True, text=True)
    assert refused.returncode == 1 and "--api-key, or --public" in refused.stderr


@pytest.mark.parametrize(
    ("changes", "remedy"),
    [
        ({"appendonly": "no"}, "appendonly yes"),
        ({"appendfsync": "everysec"}, "appendfsync always"),
        ({"maxmemory": "1gb", "maxmemory-policy": "allkeys-lru"}, "maxmemory-policy noeviction"),
    ],
)
def test_a_redis_that_could_lose_turns_is_refused_unless_that_is_accepted(redis_url, changes, remedy):
    for name, value in changes.items():
        redis.Redis.from_url(redis_url).config_set(name, value)
    with pytest.raises(StoreError, match=f"{remedy}.*--allow-lossy-store"):
        open_store(redis_url)
    with serve(tiny(), store=redis_url, allow_lossy_store=True) as client:
        assert client.generate("a", session_id="s")["session_id"] == "s"


def test_memory_and_the_store_have_caps_by_default(store):
    with serve(tiny(), store=store) as client:
        assert (
            client.metric("cache_capacity_bytes") >= 1 << 26
            and 1 << 28 <= client.metric("store_capacity_bytes") < 17 << 30
        )


def test_the_version_is_printed_and_served(shared_client):
    printed = subprocess.run([KVKEEP, "--version"], capture_output=True, text=True, check=True).stdout
    assert printed == f"kvkeep {shared_client.get('/health').json()['version']}\n"
