"""Real servers on loopback: in a thread of the tests' process, or as `kvkeep serve`."""

import contextlib
import json
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import httpx
import redis
import uvicorn
from prometheus_client.parser import text_string_to_metric_families

from kvkeep_server.app import create_app
from kvkeep_server.settings import Settings
from programs import need

KVKEEP = str(Path(sys.executable).with_name("kvkeep"))


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return result


def heed_ctrl_c():
    """For `preexec_fn`. A shell's background job ignores SIGINT, and the processes that it starts inherit that."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def events(response):
    """The data of each server-sent event, up to [DONE]."""
    for line in response.iter_lines():
        if line.startswith("data: ") and line != "data: [DONE]":
            yield json.loads(line.removeprefix("data: "))


class Client(httpx.Client):
    def __init__(self, port, **options):
        self.url = f"http://127.0.0.1:{port}"
        # The server speaks plain HTTP, and loading the certificates would take longer than most tests.
        super().__init__(base_url=self.url, timeout=120, trust_env=False, verify=False, **options)

    def ok(self, path, **body):
        response = self.post(path, json=body)
        assert response.status_code == 200, response.text
        return response.json()

    def generate(self, prompt, **body):
        """Greedy, with logprobs, and past any end token, unless the body says otherwise."""
        defaults = {"temperature": 0, "max_tokens": 8, "ignore_eos": True, "logprobs": True}
        return self.ok("/generate", prompt=prompt, **defaults | body)

    def endless(self, **body):
        """A stream that goes on until it is closed."""
        defaults = {"prompt": "go", "max_tokens": 65536, "ignore_eos": True, "stream": True}
        return self.stream("POST", "/generate", json=defaults | body)

    def metric(self, name, **labels):
        """The sum over the series that have these labels."""
        samples = [
            sample for family in text_string_to_metric_families(self.get("/metrics").text) for sample in family.samples
        ]
        found = [
            each.value for each in samples if each.name == f"kvkeep_{name}" and labels.items() <= each.labels.items()
        ]
        assert found, f"no series of {name}"
        return sum(found)

    def is_up(self):
        with contextlib.suppress(httpx.TransportError):
            return self.get("/health").status_code == 200


@contextlib.contextmanager
def serve(model, **settings):
    """Gives a client, whose `service` is the server's. The store is a fresh file unless one is named."""
    with tempfile.TemporaryDirectory() as folder, socket.create_server(("127.0.0.1", 0), backlog=512) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        app = create_app(Settings(**{"store": f"{folder}/sessions.db"} | settings), model)
        server = uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=2))
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            wait_until(lambda: server.started)
            with Client(listener.getsockname()[1]) as client:
                client.service = app.state.service
                yield client
        finally:
            server.should_exit = True
            thread.join(30)


@contextlib.contextmanager
def serve_process(folder, *flags, port=None, **options):
    """`kvkeep serve --model folder`. Gives a client with the `process`, and `log()` for what it has printed."""
    with tempfile.TemporaryDirectory() as scratch, open(f"{scratch}/log", "w") as log:
        port = port or free_port()
        command = [KVKEEP, "serve", "--model", folder, "--port", port, "--store", f"{scratch}/sessions.db", *flags]
        process = subprocess.Popen(list(map(str, command)), stdout=log, stderr=log, **options)
        try:
            with Client(port) as client:
                client.process, client.log = process, Path(log.name).read_text
                wait_until(lambda: process.poll() is not None or client.is_up(), 180)
                assert process.poll() is None, client.log()
                yield client
        finally:
            process.kill()
            process.wait()


@contextlib.contextmanager
def redis_server(folder, *flags):
    """Gives its URL."""
    port, program = free_port(), shutil.which("valkey-server") or need("redis-server")
    command = [program, "--bind", "127.0.0.1", "--port", str(port), "--dir", folder, "--save", "", *flags]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)

    def answers():
        with contextlib.suppress(redis.RedisError):
            return redis.Redis("127.0.0.1", port).ping()

    try:
        wait_until(answers)
        yield f"redis://127.0.0.1:{port}"
    finally:
        process.kill()
        process.wait()
