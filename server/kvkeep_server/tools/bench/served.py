"""`kvkeep serve` in a process of its own, on loopback, as a contestant."""

import contextlib
import os
import re
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import httpx
from prometheus_client.parser import text_string_to_metric_families

from kvkeep.errors import KvkeepError
from kvkeep_server.tools.bench.contestant import Trial
from kvkeep_server.tools.bench.streams import arrivals, total_rate

START_SECONDS = 600
HEAD_START_TOKENS = 64  # the most that a stream is expected to make before the next one begins


@dataclass(frozen=True)
class Served:
    client: httpx.Client
    ready_after: float
    process_id: int
    fields: Mapping[str, Any] = field(default_factory=dict)  # for each request to generate

    def asking_for(self, **fields: Any) -> "Served":
        return replace(self, fields=fields)

    def peak_mib(self) -> float:
        """The most resident memory so far, or 0 if the system does not tell. Only Linux does."""
        status = Path(f"/proc/{self.process_id}/status")
        found = re.search(r"VmHWM:\s*([0-9]+) kB", status.read_text()) if status.exists() else None
        return int(found[1]) / 1024 if found else 0

    def decoding(self, prompts: Sequence[list[int]], count: int) -> Trial:
        """The streams begin one after another, so each may run on until the last has had its tokens."""
        most = count + 1 + HEAD_START_TOKENS * (len(prompts) - 1)
        return lambda: total_rate(self._arrivals(prompts, count + 1, most))

    def reading(self, prompt: list[int]) -> Trial:
        def trial() -> float:
            began = time.perf_counter()
            [[first_token]] = self._arrivals([prompt], 1, 1)
            return len(prompt) / (first_token - began)

        return trial

    def _arrivals(self, prompts: Sequence[list[int]], count: int, most: int) -> list[list[float]]:
        body = {"policy": "full", "max_tokens": most, "temperature": 0, "ignore_eos": True, **self.fields}
        times = arrivals(self.client.base_url.port or 0, [body | {"prompt": prompt} for prompt in prompts], count)
        while self._metric("kvkeep_num_requests_running"):  # or the server's last step would slow the next trial
            time.sleep(0.02)
        return times

    def _metric(self, name: str) -> float:
        families = text_string_to_metric_families(self.client.get("/metrics").text)
        return next(each.samples[0].value for each in families if each.name == name)

    def sessions_a_gib(self, prompt: list[int], policy: str, count: int) -> float:
        """Measure sessions to a GiB, by what the server says that it has allocated for `count` idle ones."""
        names = [f"idle-{index}" for index in range(count)]
        for name in names:
            body = {"prompt": prompt, "policy": policy, "max_tokens": 1, "session_id": name}
            self.client.post("/generate", json=body).raise_for_status()
        allocated = self._metric("kvkeep_cache_allocated_bytes")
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
