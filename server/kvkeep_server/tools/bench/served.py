"""`kvkeep serve` in a process of its own, on loopback, as a contestant."""

import contextlib
import os
import re
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

from kvkeep.errors import KvkeepError
from kvkeep_server.tools.bench.contestant import Trial
from kvkeep_server.tools.events import events

START_SECONDS = 600


class Served:
    def __init__(self, client: httpx.Client, ready_after: float, process_id: int) -> None:
        self.client, self.ready_after, self._process_id = client, ready_after, process_id

    def peak_mib(self) -> float | None:
        """The most resident memory so far. Only Linux tells."""
        status = Path(f"/proc/{self._process_id}/status")
        found = re.search(r"VmHWM:\s*([0-9]+) kB", status.read_text()) if status.exists() else None
        return int(found[1]) / 1024 if found else None

    def decoding(self, prompt: list[int], count: int) -> Trial:
        """Measure tokens a second, from the first event's arrival to the last's."""
        body = {"prompt": prompt, "policy": "full", "max_tokens": count + 1, "temperature": 0, "ignore_eos": True}

        def trial() -> float:
            with self.client.stream("POST", "/generate", json=body | {"stream": True}) as response:
                times = [time.perf_counter() for _ in events(response.raise_for_status())]
            return count / (times[count] - times[0])

        return trial

    def sessions_a_gib(self, prompt: list[int], policy: str, count: int) -> float:
        """Measure sessions to a GiB, by what the server says that it has allocated for `count` idle ones."""
        names = [f"idle-{index}" for index in range(count)]
        for name in names:
            body = {"prompt": prompt, "policy": policy, "max_tokens": 1, "session_id": name}
            self.client.post("/generate", json=body).raise_for_status()
        families = text_string_to_metric_families(self.client.get("/metrics").text)
        allocated = next(each.samples[0].value for each in families if each.name == "kvkeep_cache_allocated_bytes")
        for name in names:
            self.client.delete(f"/sessions/{name}")
        return count * 2**30 / allocated


@contextlib.contextmanager
def served(flags: list[str], scratch: Path, compiled: Path | None = None) -> Iterator[Served]:
    """Start a server. With `compiled`, the kernels are cached in that folder instead of the usual one."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("KVKEEP_")}
    environment |= {"NUMBA_CACHE_DIR": str(compiled)} if compiled else {}
    command = [sys.executable, "-m", "kvkeep_server", "serve", f"--port={port}", f"--store={scratch / f'{port}.db'}"]
    command.append("--no-reuse-prefixes")  # trials repeat their prompts
    log, began = scratch / f"{port}.log", time.perf_counter()
    with (
        log.open("w") as output,
        subprocess.Popen([*command, *flags], env=environment, stdout=output, stderr=output) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=None, trust_env=False) as client,
    ):
        try:
            while not _is_up(client):
                if process.poll() is not None or time.perf_counter() - began > START_SECONDS:
                    raise KvkeepError(f"the server did not start: {log.read_text()[-500:]}")
                time.sleep(0.05)
            yield Served(client, time.perf_counter() - began, process.pid)
        finally:
            process.kill()


def _is_up(client: httpx.Client) -> bool:
    try:
        return client.get("/health").is_success
    except httpx.TransportError:
        return False
