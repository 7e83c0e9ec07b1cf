"""Compares /v1/embeddings with sentence-transformers, which must be installed, on real models.

Run it as `python benchmarks/embeddings_accuracy.py MODEL...`, with hub names or folders.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from sentence_transformers import SentenceTransformer

from kvkeep_server.tools.bench.served import served

TEXTS = [
    "Hello, world!",
    "query: How do glaciers move?",
    "  Space around a text\t\n",
    " ",
    "Ça coûte 5 € à İstanbul. 東京は大きい。 🙂",
    "[SEP] and <s> spell special tokens",
    "def add(a, b):\n    return a + b",
    "A glacier moves because its own weight deforms the ice. " * 20,
    "This text is longer than any of these models takes, so both sides cut it. " * 900,
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--model", help="The server's language model, which plays no part.")
    arguments = parser.parse_args()
    for name in arguments.models:
        flags = [f"--embedding-model={name}", *([f"--model={arguments.model}"] if arguments.model else [])]
        with tempfile.TemporaryDirectory() as scratch, served(flags, Path(scratch)) as server:
            response = server.client.post("/v1/embeddings", json={"input": TEXTS, "truncate_prompt_tokens": -1})
        found = np.array([each["embedding"] for each in response.raise_for_status().json()["data"]])
        expected = SentenceTransformer(name, device="cpu").encode(TEXTS, batch_size=4)
        print(f"{name}: {found.shape[1]} dimensions, largest difference {np.abs(found - expected).max():.1e}")


if __name__ == "__main__":
    main()
