"""Whether a server's limits hold. Each command starts a server of its own on loopback, and stops by itself.

python benchmarks/stress.py soak TEXT     # mixed traffic at three times capacity: statuses, memory and the store's size
python benchmarks/stress.py waits TEXT    # how long a one-token turn waits beside replays and large snapshots
python benchmarks/stress.py kills TEXT    # kill -9 at random moments of that traffic, and look for lost turns
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import random
import shutil
import socket
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator
from pathlib import Path

import httpx
import psutil

from kvkeep.text.files import read_text
from traffic import Traffic

MIB = 1 << 20
CACHE_MIB, STORE_MIB = 400, 1024
USERS, CALIBRATION_SECONDS, KILLS = 12, 30, 20
REPLAYS, REPLAY_CHARACTERS, LARGE_TOKENS, PROBES = 60, 85_000, 8000, 300


class Server:
    def __init__(self, folder: Path, *flags: str) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self.folder, self.log = folder, folder.with_suffix(".log")
        self._command = [sys.executable, "-m", "kvkeep_server", "serve", "--weights=int8", f"--port={port}"]
        self._command += [f"--store={folder / 'sessions.db'}", *flags]
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        self.client = httpx.AsyncClient(
            base_url=f"http://127.0.0.1:{port}", timeout=900, limits=limits, trust_env=False
        )

    @contextlib.contextmanager
    def process(self):
        with self.log.open("a") as log, subprocess.Popen(self._command, stdout=log, stderr=log) as process:
            try:
                yield process
            finally:
                process.kill()

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[psutil.Process]:
        with self.process() as process:
            while process.poll() is None:
                with contextlib.suppress(httpx.TransportError):
                    await self.client.get("/health")
                    break
                await asyncio.sleep(0.2)
            else:
                sys.exit(self.log.read_text())
            yield psutil.Process(process.pid)

    def disk_bytes(self) -> int:
        with contextlib.suppress(FileNotFoundError):
            return sum(path.stat().st_size for path in self.folder.rglob("*"))
        return 0


async def closed_loop(traffic: Traffic, seconds: float) -> None:
    async def user(until: float) -> None:
        while time.monotonic() < until:
            await traffic.one()

    await asyncio.gather(*(user(time.monotonic() + seconds) for _ in range(USERS)))


async def soak(folder: Path, text: str, flags: argparse.Namespace) -> None:
    server = Server(folder, f"--cache-memory={CACHE_MIB}MiB", f"--store-size={STORE_MIB}MiB")
    traffic, resident, disk, tasks = Traffic(server.client, text, 0), [], [], set()
    async with server.running() as process:
        await server.client.post("/v1/chat/completions", json={"messages": [{"role": "user", "content": "Hi"}]})
        idle, began = process.memory_info().rss, time.monotonic()
        await closed_loop(traffic, CALIBRATION_SECONDS)
        rate = 3 * sum(count for name, count in traffic.outcomes.items() if "200" in name) / (time.monotonic() - began)
        traffic.outcomes.clear()
        began = time.monotonic()
        for number in range(int(60 * flags.minutes * rate)):
            await asyncio.sleep(began + number / rate - time.monotonic())
            tasks.add(task := asyncio.create_task(traffic.one()))
            task.add_done_callback(tasks.discard)
            resident.append(process.memory_info().rss)
            if number % int(2 * rate) == 0:
                disk.append(server.disk_bytes())
        await asyncio.gather(*tasks)
        lost = await traffic.lost()
    thirds = [max(resident[at * len(resident) // 3 : (at + 1) * len(resident) // 3]) // MIB for at in range(3)]
    print(f"{rate:.1f} requests a second for {flags.minutes} minutes: {dict(traffic.outcomes.most_common())}")
    print(f"resident: {idle // MIB} MiB idle, and at most {thirds} in each third", end=", ")
    print(f"which is {max(resident) / (idle + CACHE_MIB * MIB):.3f} times the idle size plus the cap")
    print(f"store: at most {max(disk) // MIB} of {STORE_MIB} MiB; lost: {lost}")
    print(f"tracebacks in the log: {server.log.read_text().count('Traceback')}")


async def waits(folder: Path, text: str, flags: argparse.Namespace) -> None:
    server, gaps, saves = Server(folder, "--max-queue=128", "--speculate=off"), [], []
    client = server.client

    async def generate(**body: object) -> dict:
        return (await client.post("/generate", json={"max_tokens": 1} | body)).raise_for_status().json()

    async def count_steps() -> None:
        """A stream gets one token in each step."""
        body = {"prompt": "a", "max_tokens": 65536, "ignore_eos": True, "stream": True, "policy": "window:window=16"}
        async with client.stream("POST", "/generate", json=body) as stream:
            async for line in stream.aiter_lines():
                gaps.extend([time.monotonic()] if line else [])

    async def keep_saving(name: str) -> None:
        while True:  # a fork writes a whole snapshot of the cache
            (await client.post(f"/sessions/{name}/fork", json={"session_id": f"{name}-copy"})).raise_for_status()
            saves.append(await client.delete(f"/sessions/{name}-copy"))

    async with server.running():
        long = await generate(session_id="long", prompt=text[:REPLAY_CHARACTERS], policy="sink:window=256")
        file = (await client.get("/sessions/long/export")).content
        tokens = (await client.post("/tokenize", json={"prompt": text[:60_000]})).json()["token_ids"][:LARGE_TOKENS]
        large = [await generate(session_id=name, prompt=tokens, policy="full") for name in ("one", "two")]
        for number in range(REPLAYS):  # an imported session has no snapshot
            (await client.put(f"/sessions/s{number}", content=file)).raise_for_status()
        work = [count_steps(), keep_saving("one"), keep_saving("two")]
        work += [generate(session_id=f"s{number}", prompt=" And") for number in range(REPLAYS)]
        tasks = list(map(asyncio.create_task, work))
        found = sorted([(await generate(prompt="Hi"))["timing"]["queue_seconds"] for _ in range(PROBES)])
        unfinished = sum(not task.done() for task in tasks[3:])
        for task in tasks:
            task.cancel()
    step = statistics.median(later - earlier for earlier, later in itertools.pairwise(gaps))
    size = sum(each["cache"]["bytes"] for each in large) // MIB
    print(f"{REPLAYS} sessions of {long['cache']['position']} tokens replayed; {unfinished} had not finished")
    print(f"{size} MiB in two caches were saved {len(saves) // 2} times; a step took {1e3 * step:.1f} ms")
    for name, wait in (("median", found[PROBES // 2]), ("p99", found[PROBES * 99 // 100]), ("longest", found[-1])):
        print(f"{name} wait: {1e3 * wait:.1f} ms, or {wait / step:.1f} steps")


async def kills(folder: Path, text: str, flags: argparse.Namespace) -> None:
    server, chance = Server(folder, f"--cache-memory={CACHE_MIB}MiB", f"--store-size={STORE_MIB}MiB"), random.Random(0)
    traffic, earlier, lost = Traffic(server.client, text, 0), {}, []
    if flags.old_store:
        shutil.copy(flags.old_store, folder / "sessions.db")
        with contextlib.closing(sqlite3.connect(folder / "sessions.db")) as db:
            earlier = {
                id: json.loads(summary)["state"]["position"]
                for id, summary in db.execute("SELECT id, summary FROM sessions")
            }
        with server.process() as process:
            while process.poll() is None and not any(folder.glob("*-parts/*/*")):
                time.sleep(0.001)
        print(f"killed in the migration, with {len(list(folder.glob('*-parts/*')))} of {len(earlier)} snapshots moved")
    for left in reversed(range(KILLS + 1 - bool(flags.old_store))):
        async with server.running() as process:
            lost += await traffic.lost()
            for id, position in earlier.items():
                lost += (
                    [id] if (await server.client.get(f"/sessions/{id}")).json()["cache"]["position"] != position else []
                )
            if left:
                load = asyncio.create_task(closed_loop(traffic, seconds := chance.uniform(2, 8)))
                await asyncio.sleep(seconds)
                process.kill()
                await load
    print(f"{KILLS} kills: {dict(traffic.outcomes.most_common())}")
    print(f"of {len(traffic.turns) + len(earlier)} sessions and {len(traffic.responses)} responses, lost: {lost}")


def main() -> None:
    commands = {each.__name__: each for each in (soak, waits, kills)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=commands)
    parser.add_argument("text", type=Path)
    parser.add_argument("--minutes", type=float, default=15, help="of the soak")
    parser.add_argument("--old-store", type=Path, help="of format 1. The first kill is then in a copy's migration.")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch, "store")).mkdir()
        asyncio.run(commands[flags.command](folder, read_text(flags.text), flags))


if __name__ == "__main__":
    main()
