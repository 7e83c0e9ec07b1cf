import contextlib
import os
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from serving import Client, events, free_port, serve, wait_until
from tiny import checkpoint, random_tokens, tiny

pytestmark = pytest.mark.slow

DRIVER = """
import sys, ray
from ray import serve
from kvkeep_server.ray import build
port, *pairs = sys.argv[1:]
ray.init("local", num_cpus=2, num_gpus=0, include_dashboard=False, object_store_memory=100 << 20)
serve.start(http_options={"host": "127.0.0.1", "port": int(port)})
serve.run(build(dict(pair.split("=", 1) for pair in pairs)))
sys.stdin.read()
"""
SESSIONS = range(12)


@pytest.fixture
def cluster(redis_url, tmp_path):
    # Without this file Ray asks the clouds' metadata services where it runs, even with its usage reports off.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    loopback_only = {"HOME": str(tmp_path), "RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    port, metrics_port = free_port(), free_port()
    arguments = [f"model={checkpoint()}", f"store={redis_url}", "threads=1", f"metrics_port={metrics_port}"]
    command = [sys.executable, "-c", DRIVER, str(port), *arguments]
    driver = psutil.Popen(command, env=os.environ | loopback_only, stdin=subprocess.PIPE)
    try:
        with Client(port) as client:
            client.replicas = [Client(metrics_port), Client(metrics_port + 1)]
            wait_until(
                lambda: driver.poll() is not None or all(each.is_up() for each in (*client.replicas, client)), 240
            )
            assert driver.poll() is None
            wait_until(lambda: routes_to_both(client))
            client.driver = driver
            yield client
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in [*driver.children(recursive=True), driver]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()


def routes_to_both(client):
    """A replica serves its metrics a moment before Ray's router has it in the ring."""
    client.post("/score", json={"prompt": "ab"}, headers={"X-Session-ID": uuid.uuid4().hex})
    return all(replica.metric("prompt_tokens_total") for replica in client.replicas)


def turn(client, index, number):
    """Retries as a client should: `expect_position` makes that safe."""
    body = {"prompt": random_tokens(22, 100 * index + number), "max_tokens": 8, "ignore_eos": True, "temperature": 0}
    body |= {"policy": ["sink:window=16", "h2o:budget=24"][index % 2], "expect_position": 30 * number, "logprobs": True}

    def attempt():
        with contextlib.suppress(httpx.TransportError):
            response = client.post("/generate", json=body, headers={"X-Session-ID": f"s{index}"})
            return response.status_code < 500 and response.json()["logprobs"]

    return wait_until(attempt, 180)


def rounds(client, numbers):
    with ThreadPoolExecutor(len(SESSIONS)) as pool:
        return [
            list(pool.map(turn, [client] * len(SESSIONS), SESSIONS, [number] * len(SESSIONS))) for number in numbers
        ]


@pytest.mark.long
def test_turns_reach_their_cache_and_outlive_a_replica(cluster):
    said = rounds(cluster, range(5))
    held = [replica.metric("sessions") for replica in cluster.replicas]
    assert (
        sum(held) == len(SESSIONS) and sum(replica.metric("session_loads_total") for replica in cluster.replicas) == 0
    )

    with cluster.endless() as stream:
        assert next(events(stream))["entries"] == 2
    wait_until(lambda: sum(replica.metric("num_requests_running") for replica in cluster.replicas) == 0)

    busiest = cluster.replicas[held.index(max(held))].base_url.port
    owners = {each.pid for each in psutil.net_connections() if each.status == "LISTEN" and each.laddr.port == busiest}
    (victim,) = (process for process in cluster.driver.children(recursive=True) if process.pid in owners)
    victim.kill()
    said += rounds(cluster, range(5, 8))
    with serve(tiny()) as never_killed:
        assert said == rounds(never_killed, range(8))
