"""Whether a server's limits hold. Each command starts a server of its own on loopback, and stops by itself.

python benchmarks/stress.py soak TEXT     # mixed traffic at three times capacity: statuses, memory and lost turns
python benchmarks/stress.py kills TEXT    # kill -9 at random moments of that traffic, and look for lost turns
python benchmarks/stress.py large TEXT    # how long small turns wait beside one huge request, and what that leaves
python benchmarks/stress.py waits TEXT    # how long a one-token turn waits beside replays and large snapshots

The server has its default settings, apart from the memory cap in `soak` and `kills`. Any flag that is not listed below
is passed on to it, such as --model or --threads. `soak` and `kills` exit with status 1 if a promise was broken.
"""

import argparse
import asyncio
import contextlib
import itertools
import json
import random
import re
import shutil
import socket
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from functools import partial
from pathlib import Path

import httpx
import psutil

from kvkeep.text.files import read_text
from large_requests import large_requests
from traffic import GREETINGS, Traffic

MIB = 1 << 20
USERS, CALIBRATION_SHARE = 12, 1 / 6  # the share of the soak's length that is first spent on finding the capacity
SAMPLE_SECONDS, QUIET_SECONDS = 0.02, 3
REPLAYS, REPLAY_CHARACTERS, LARGE_TOKENS, PROBES = 60, 85_000, 8000, 300


class Server:
    def __init__(self, folder: Path, *flags: str) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self.folder, self.log = folder, folder.with_suffix(".log")
        self._command = [sys.executable, "-m", "kvkeep_server", "serve", f"--port={port}"]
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

    def errors(self) -> list[str]:
        return [line for line in self.log.read_text().splitlines() if " ERROR " in line or "Traceback" in line]

    def disk_bytes(self) -> int:
        with contextlib.suppress(FileNotFoundError):
            return sum(path.stat().st_size for path in self.folder.rglob("*"))
        return 0


def resident_bytes(process: psutil.Process) -> int:
    """The resident memory of the server and its child processes."""
    size = process.memory_info().rss
    for child in process.children():
        with contextlib.suppress(psutil.Error):
            size += child.memory_info().rss if child.cmdline() != process.cmdline() else 0  # or it shares the server's
    return size


@contextlib.contextmanager
def sampling(process: psutil.Process) -> Iterator[list[int]]:
    """Yield a list that gains the resident memory every SAMPLE_SECONDS."""
    samples, done = [resident_bytes(process)], threading.Event()

    def sample() -> None:
        while not done.wait(SAMPLE_SECONDS):
            samples.append(resident_bytes(process))

    (thread := threading.Thread(target=sample)).start()
    try:
        yield samples
    finally:
        done.set()
        thread.join()


async def idle_bytes(server: Server, process: psutil.Process) -> int:
    """The idle size: resident memory with no session, a few seconds after one greeting on each protocol."""
    for path, body in GREETINGS.items():
        reply = (await server.client.post(path, json=body)).raise_for_status().json()
        (await server.client.delete(f"/sessions/{reply['session_id']}")).raise_for_status()
    await asyncio.sleep(QUIET_SECONDS)
    return resident_bytes(process)


async def closed_loop(traffic: Traffic, until: Callable[[], bool]) -> None:
    async def user() -> None:
        while not until():
            await traffic.one()

    await asyncio.gather(*(user() for _ in range(USERS)))


def conclude(server: Server, traffic: Traffic, lost: list[str], is_within_cap: bool = True) -> None:
    print(f"outcomes: {dict(sorted(traffic.outcomes.items()))}")
    print(f"acknowledged: {traffic.summary()}; lost: {lost}; errors in the log: {server.errors()[:5]}")
    if lost or server.errors() or any(" 5" in name for name in traffic.outcomes) or not is_within_cap:
        sys.exit("a promise was broken")


async def soak(folder: Path, text: str, flags: argparse.Namespace) -> None:
    server = Server(folder, f"--cache-memory={flags.cache_mib}MiB", *flags.server)
    traffic, tasks = Traffic(server.client, text, 0), set()
    async with server.running() as process:
        cold, idle = resident_bytes(process), await idle_bytes(server, process)
        with sampling(process) as resident:
            began, seconds = time.monotonic(), 60 * flags.minutes
            await closed_loop(traffic, lambda: time.monotonic() > began + CALIBRATION_SHARE * seconds)
            answered = sum(count for name, count in traffic.outcomes.items() if " 200" in name)
            rate, began = 3 * answered / (time.monotonic() - began), time.monotonic()
            for number in range(int(seconds * rate)):
                await asyncio.sleep(began + number / rate - time.monotonic())
                tasks.add(task := asyncio.create_task(traffic.one()))
                task.add_done_callback(lambda done: done.exception() or tasks.discard(done))
            await asyncio.gather(*tasks)
        metrics = (await server.client.get("/metrics")).text
        lost = await traffic.lost()
    thirds = [max(resident[at * len(resident) // 3 : (at + 1) * len(resident) // 3]) // MIB for at in range(3)]
    bound = idle + flags.cache_mib * MIB
    gauges = re.findall(r"^kvkeep_(cache_allocated|session_log)_bytes (.*)", metrics, re.M)
    print(f"{rate:.1f} requests a second for {flags.minutes} minutes; the store has {server.disk_bytes() // MIB} MiB")
    print(f"resident MiB: {cold // MIB} before any request, {idle // MIB} idle, {bound // MIB} with the cap", end=", ")
    print(f"and at most {thirds} in each third; at the end", {name: int(float(size)) // MIB for name, size in gauges})
    conclude(server, traffic, lost, max(resident) <= bound)


async def large(folder: Path, text: str, flags: argparse.Namespace) -> None:
    server = Server(folder, *flags.server)
    async with server.running() as process:
        idle = await idle_bytes(server, process)
        print("request: status; a small turn's worst wait and the server's CPU time in it; peak and left MiB over idle")
        for name, path, body in large_requests(text):
            if not re.search(flags.only, f"{name} {path}"):
                continue
            data, worst = json.dumps(body, separators=(",", ":")), (0.0, 0.0)
            with sampling(process) as resident:
                sent = asyncio.create_task(server.client.post(path, content=data))
                while not sent.done():
                    used, began = sum(process.cpu_times()[:2]), time.monotonic()
                    (await server.client.post("/generate", json={"prompt": "Hi", "max_tokens": 1})).raise_for_status()
                    worst = max(worst, (sum(process.cpu_times()[:2]) - used, time.monotonic() - began))
                    await asyncio.wait([sent], timeout=SAMPLE_SECONDS)
            if session := sent.result().json().get("session_id"):
                await server.client.delete(f"/sessions/{session}")
            await asyncio.sleep(QUIET_SECONDS)
            peak, left = ((size - idle) // MIB for size in (max(resident), resident_bytes(process)))
            print(f"{name}, {path}: {sent.result().status_code}; {worst[1]:.2f} s, {worst[0]:.2f} s; {peak}, {left}")


async def waits(folder: Path, text: str, flags: argparse.Namespace) -> None:
    server, gaps, saves = Server(folder, "--max-queue=128", "--speculate=off", *flags.server), [], []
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
    server, chance = Server(folder, f"--cache-memory={flags.cache_mib}MiB", *flags.server), random.Random(0)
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
    for left in reversed(range(flags.kills + 1 - bool(flags.old_store))):
        async with server.running() as process:
            lost += await traffic.lost()
            for id, position in earlier.items():
                lost += (
                    [id] if (await server.client.get(f"/sessions/{id}")).json()["cache"]["position"] != position else []
                )
            if left:
                # The kill comes a random time after a turn was acknowledged, so that each round has one to lose.
                before, load = (
                    traffic.acknowledged,
                    asyncio.create_task(closed_loop(traffic, partial(has_died, process))),
                )
                while traffic.acknowledged == before and not load.done():
                    await asyncio.sleep(SAMPLE_SECONDS)
                await asyncio.sleep(chance.uniform(0, flags.round_seconds))
                process.kill()
                await load
    print(f"{flags.kills} kills")
    conclude(server, traffic, lost)


def has_died(process: psutil.Process) -> bool:
    return process.status() == psutil.STATUS_ZOMBIE


def tiny_model(family: str, folder: Path) -> Path:
    """Save one of the tests' tiny random models, with a chat template."""
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from tiny import CHATML, make_checkpoint

    make_checkpoint(folder, family, max_position_embeddings=8192)
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": CHATML}))
    return folder


def main() -> None:
    commands = {each.__name__: each for each in (soak, kills, large, waits)}
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter, allow_abbrev=False)
    parser.add_argument("command", choices=commands)
    parser.add_argument("text", type=Path)
    parser.add_argument("--tiny", metavar="FAMILY", help="serve a tiny random model, such as the hybrid qwen3_5")
    parser.add_argument("--cache-mib", type=int, default=400, help="the memory cap in soak and kills")
    parser.add_argument("--minutes", type=float, default=15, help="of the soak")
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--round-seconds", type=float, default=6, help="the longest traffic before a kill")
    parser.add_argument("--old-store", type=Path, help="of format 1. The first kill is then in a copy's migration.")
    parser.add_argument("--only", default="", metavar="REGEX", help="of the large requests")
    flags, server_flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch, "store")).mkdir()
        model = [f"--model={tiny_model(flags.tiny, Path(scratch, 'model'))}"] if flags.tiny else []
        flags.server = [*server_flags, *model]
        asyncio.run(commands[flags.command](folder, read_text(flags.text), flags))


if __name__ == "__main__":
    main()
