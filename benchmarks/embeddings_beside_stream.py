"""The gaps between a stream's tokens: alone, while the embedding model loads, and during a batch of embeddings.

Run it as `python benchmarks/embeddings_beside_stream.py TEXT`. Further flags go to `kvkeep serve`.
"""

import argparse
import itertools
import tempfile
import textwrap
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from kvkeep.text.files import read_text
from kvkeep_server.tools.bench.served import Served, served
from kvkeep_server.tools.events import events

STREAM = {"prompt": "Once upon a time", "policy": "sink:window=256", "max_tokens": 65536, "ignore_eos": True}
ALONE_SECONDS = 5
PASSAGE_CHARACTERS = 500


def report(server: Served, name: str, work: Callable[[], object]) -> None:
    """Print the gaps of a stream that runs for as long as `work` does."""
    with (
        server.client.stream("POST", "/generate", json=STREAM | {"stream": True}) as response,
        ThreadPoolExecutor(1) as pool,
    ):
        tokens = events(response.raise_for_status())
        for _ in itertools.islice(tokens, 300):  # fills the window, so that all later steps cost the same
            pass
        times, running = [time.perf_counter()], pool.submit(work)
        while not running.done():
            next(tokens)
            times.append(time.perf_counter())
        running.result()
    median, p99, longest = np.percentile(np.diff(times) * 1e3, [50, 99, 100])
    seconds = times[-1] - times[0]
    print(f"| {name} | {seconds:.1f} | {(len(times) - 1) / seconds:.0f} | {median:.1f} | {p99:.1f} | {longest:.0f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--texts", type=int, default=128, help="The number of passages in the batch.")
    arguments, flags = parser.parse_known_args()
    passages = textwrap.wrap(read_text(arguments.text), PASSAGE_CHARACTERS)
    batch = list(itertools.islice(itertools.cycle(passages), arguments.texts))
    with tempfile.TemporaryDirectory() as scratch, served(flags, Path(scratch)) as server:

        def embed(texts: list[str]) -> int:
            response = server.client.post("/v1/embeddings", json={"input": texts, "truncate_prompt_tokens": -1})
            return response.raise_for_status().json()["usage"]["total_tokens"]

        print("| the stream | seconds | tokens/s | median gap, ms | p99 | longest |\n|---|---:|---:|---:|---:|---:|")
        report(server, "alone", lambda: time.sleep(ALONE_SECONDS))
        report(server, "while the model loads", lambda: embed(["a"]))
        report(server, f"beside {len(batch)} texts", lambda: embed(batch))
        report(server, "alone again", lambda: time.sleep(ALONE_SECONDS))
        began, count = time.perf_counter(), embed(batch)
        print(f"\nWith no stream, the batch's {count} tokens take {time.perf_counter() - began:.1f} s.")


if __name__ == "__main__":
    main()
