"""What the store costs a turn, and how soon a long session is back after `kill -9`.

Run it as `python benchmarks/store_cost.py TEXT`, with a text of 20,000 tokens or more.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

from kvkeep.text.files import read_text
from kvkeep_server.tools.bench.served import Served, served

TOKENS = 20_000


def turn(server: Served, prompt: list[int], max_tokens: int, session_id: str | None) -> tuple[float, float]:
    """The seconds that the client waited, and those of them that came after the last token or before the engine."""
    body = {"prompt": prompt, "max_tokens": max_tokens, "ignore_eos": True, "session_id": session_id}
    began = time.perf_counter()
    timing = server.client.post("/generate", json=body).raise_for_status().json()["timing"]
    seconds = time.perf_counter() - began
    working = timing["first_token_seconds"] - timing["queue_seconds"]
    return seconds, seconds - working - (max_tokens - 1) * (timing["per_token_seconds"] or 0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--weights", choices=["auto", "int8"], default="auto")
    arguments = parser.parse_args()
    # In the working folder, since a temporary one may not be on a disk.
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        flags = [f"--store={scratch}/sessions.db", f"--weights={arguments.weights}"]
        with served(flags, Path(scratch)) as server:
            text = read_text(arguments.text)[: 8 * TOKENS]
            tokens = server.client.post("/tokenize", json={"prompt": text}).raise_for_status().json()["token_ids"]
            reading = sum(turn(server, tokens[at : at + 500], 1, "long")[0] for at in range(0, TOKENS, 500))
        with served(flags, Path(scratch)) as server:
            back, _ = turn(server, tokens[:1], 1, "long")
            # Enough turns for two snapshots. Those without a session show what HTTP alone costs.
            pairs = [[turn(server, tokens[:1], 64, name) for name in ("long", None)] for _ in range(64)]
    print(f"{TOKENS} tokens: read in {reading:.1f} s, back in {back:.2f} s, {back / reading:.1%}")
    whole = statistics.fmean(stored[0] for stored, _ in pairs)
    storing = statistics.fmean(stored[1] - unstored[1] for stored, unstored in pairs)
    print(f"a 64-token turn: {whole * 1e3:.0f} ms, of which storing {storing * 1e3:.1f} ms, {storing / whole:.1%}")


if __name__ == "__main__":
    main()
