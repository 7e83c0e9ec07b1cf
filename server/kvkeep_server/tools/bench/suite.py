"""The measures. Each prepares its trials, and says which are to be compared."""

import contextlib
import importlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from kvkeep.backends.base import Floats
from kvkeep.chat.messages import Message
from kvkeep.engine.sampling import Sampling
from kvkeep.errors import InputError
from kvkeep.models.devices import Device
from kvkeep.models.hub import find_gguf
from kvkeep.models.load import Model, WeightWidth, Width, load_model
from kvkeep.policies.registry import Registry
from kvkeep.session.toolkit import Toolkit
from kvkeep_server.tools.bench.contestant import Contestant, HasLogits, Trial
from kvkeep_server.tools.bench.own import Own
from kvkeep_server.tools.bench.served import Served, served
from kvkeep_server.tools.bench.tasks import TASKS

LONG_TOKENS = 6000
TRIAL_BYTES = 32 << 30  # of weights, which one stream reads in about a second
SINK = "sink:first=4,window=252"
SCORED = ("h2o", "tova", "snapkv", "keydiff", "knorm", "random", "fade")
PEER_MODULES = {"llama.cpp": "llama_peer", "transformers": "transformers_peer"}


@dataclass(frozen=True)
class Row:
    """One result: `ours` against the best of `rivals`. A trial that is in several rows is run once a round."""

    measure: str
    ours: Trial
    rivals: dict[str, Trial]
    unit: str = "tokens/s"
    lower_is_better: bool = False
    weight_bytes: int = 0  # read for each token, where memory is the limit
    products: int = 0  # made for each token, where arithmetic is


def known(value: float) -> Trial:
    """Make a trial of a value that is measured only once."""
    return lambda: value


class Suite:
    def __init__(
        self,
        name: str,
        device: Device,
        threads: int,
        peers: list[str],
        text: str | None,
        scratch: Path,
        original: str | None = None,
    ) -> None:
        self._original = original
        self._name, self._device, self._threads, self._text, self._scratch = name, device, threads, text, scratch
        self._modules = {peer: _import_peer(peer) for peer in peers}
        self.cleanup = contextlib.ExitStack()
        # A GGUF file runs as it is, beside llama.cpp on the same file. Any other model runs in int8, beside Q8_0.
        self.plain, self._file = self._load("auto", "auto"), find_gguf(name)
        self._narrow: WeightWidth = "auto" if self._file else "int8"
        self._peer_type = "same file" if self._file else "Q8_0"
        self._flags = [f"--model={self._file or self.plain.folder}", f"--weights={self._narrow}", "--speculate=off"]
        self._flags += [f"--threads={threads}", f"--device={device}"]
        self._peak_at_start = 0.0
        if self._file:
            self._modules.pop("transformers", None)

    def _load(self, weights: WeightWidth, kv: Width) -> Model:
        return load_model(self._name, weights=weights, kv=kv, device=self._device, threads=self._threads)

    @cached_property
    def narrow(self) -> Model:
        return self.plain if self._file else self._load("int8", "auto")

    @cached_property
    def _server(self) -> Served:
        server = self.cleanup.enter_context(served(self._flags, self._scratch))
        self._peak_at_start = server.peak_mib()
        return server

    @cached_property
    def _lossless_server(self) -> Served:
        return self.cleanup.enter_context(served([*self._flags, "--weights=auto"], self._scratch))

    @cached_property
    def _stream_tokens(self) -> int:
        return min(max(TRIAL_BYTES // self.narrow.decoder.bytes_read, 32), 128)

    @cached_property
    def _llamas(self) -> dict[str, Any]:
        module = self._modules.get("llama.cpp")
        return module.contestants(self.plain, self._file, self._threads, self._scratch) if module else {}

    @cached_property
    def _transformers(self) -> dict[str, Any]:
        module = self._modules.get("transformers")
        return {"transformers": module.Transformers(self.plain, self._threads)} if module else {}

    @property
    def peer_builds(self) -> dict[str, str]:
        return {peer: module.build() for peer, module in self._modules.items()}

    def _tokens(self, count: int, seed: int = 0) -> list[int]:
        return np.random.default_rng(seed).integers(0, self.plain.tokenizer.size, count).tolist()

    def _rivals(self, contestants: dict[str, Any], word: str, make: Callable[[Any], Trial]) -> dict[str, Trial]:
        return {name: make(contestant) for name, contestant in contestants.items() if word in name}

    def _against_peers(self, name: str, make: Callable[[Contestant], Trial], **limits: int) -> Iterator[Row]:
        """Compare the server with llama.cpp's best on quantised weights, and with transformers on lossless ones."""
        if self._llamas or not self._transformers:
            yield Row(name, make(self._server), self._rivals(self._llamas, "", make), **limits)  # type: ignore[arg-type]
        if self._transformers:
            rivals = self._rivals(self._transformers, "", make)
            yield Row(f"{name}, lossless weights", make(self._lossless_server), rivals)

    def _one_stream(self, contestant: Contestant) -> Trial:
        return contestant.decoding([self._tokens(16)], self._stream_tokens)

    def stream(self) -> Iterator[Row]:
        yield from self._against_peers("one stream", self._one_stream, weight_bytes=self.narrow.decoder.bytes_read)
        if rivals := self._rivals(self._llamas, "F16", self._one_stream):
            name, size = "one stream, lossless weights", self.plain.decoder.bytes_read
            yield Row(name, self._one_stream(self._lossless_server), rivals, weight_bytes=size)

    def sampling(self) -> Iterator[Row]:
        sampled = self._one_stream(self._server.asking_for(temperature=0.8, top_p=0.95, seed=0))
        yield Row("one stream, temperature 0.8, top_p 0.95", sampled, {"greedy": self._one_stream(self._server)})

    def batch(self) -> Iterator[Row]:
        def decoding(contestant: Contestant) -> Trial:
            return contestant.decoding([self._tokens(16, seed) for seed in range(16)], self._stream_tokens // 4)

        products = self.narrow.decoder.block_products + self.narrow.shape.vocabulary * self.narrow.shape.width
        yield from self._against_peers("16 streams, in total", decoding, products=products)

    def prompt(self) -> Iterator[Row]:
        tokens, products = self._tokens(512), self.narrow.decoder.prompt_products
        yield from self._against_peers(
            "reading a 512-token prompt", lambda each: each.reading(tokens), products=products
        )

    def long(self) -> Iterator[Row]:
        """Measure a cache that keeps a whole long text, as `auto` does while the text fits."""
        tokens = self._tokens(min(LONG_TOKENS, self.plain.shape.context - 64))
        yield from self._against_peers(f"reading {len(tokens):,} tokens", lambda each: each.reading(tokens))
        yield from self._against_peers(
            f"one stream, with all {len(tokens):,} kept", lambda each: each.decoding([tokens], 32)
        )

    def _sink_at(self, depth: int) -> Trial:
        return Own(self.narrow, SINK).decoding([self._tokens(depth)], 96)

    def deep(self) -> Iterator[Row]:
        tokens = self._tokens(4096)
        rivals = self._rivals(self._llamas, self._peer_type, lambda contestant: contestant.decoding([tokens], 32))
        ours = self._server.asking_for(policy=SINK).decoding([tokens], 96)
        yield Row("4,096 tokens in, sink at 256 entries", ours, rivals)

    def flat(self) -> Iterator[Row]:
        yield Row("20,000 tokens in, sink at 256 entries", self._sink_at(20_000), {"500 tokens in": self._sink_at(500)})

    def scored(self) -> Iterator[Row]:
        """Measure the scored policies from 1,500 tokens in, by when the heads of `fade` have their unequal sizes."""
        depth = 1500
        sink = {"sink at 256 entries": self._sink_at(depth)}
        for name in SCORED:
            yield Row(
                f"{name} at 256 entries",
                Own(self.narrow, f"{name}:budget=256").decoding([self._tokens(depth)], 96),
                sink,
            )

    def speculation(self) -> Iterator[Row]:
        """Measure what speculation gains. All other measures run without it."""
        toolkit, own = Toolkit(self.narrow, Registry()), Own(self.narrow, "sink", Sampling(temperature=0.7))
        for name, (asked, begun) in TASKS.items():
            try:
                messages = [Message("user", asked), Message("assistant", begun)]
                prompt = list(toolkit.renderer.render(messages, is_started=True).tokens)
            except InputError:  # the model has no chat template
                prompt = toolkit.tokenize(f"{asked}\n\n{begun}", opening=True)
            on, off = (own.replying(prompt, 100, speculate) for speculate in (True, False))
            yield Row(f"speculation, {name}", on, {"without it": off})

    def http(self) -> Iterator[Row]:
        alone = Own(self.narrow).decoding([self._tokens(16)], self._stream_tokens)
        yield Row("one stream over HTTP", self._one_stream(self._server), {"the engine alone": alone})

    def gaps(self) -> Iterator[Row]:
        own, prompt = Own(self.narrow, "sink"), self._tokens(16)
        alone = {"its median gap alone": own.gaps(prompt, None, 50)}
        yield Row("p99 gap beside a 4,000-token prompt", own.gaps(prompt, self._tokens(4000), 99), alone, "ms", True)

    def memory(self) -> Iterator[Row]:
        with served([*self._flags, "--kv=int8"], self._scratch) as server:
            sessions = server.sessions_a_gib(self._tokens(300), SINK, 4)
        whole = {"8,192 tokens of 16-bit K/V": known(2**30 / (8192 * self.plain.backend.entry_bytes))}
        yield Row("idle sessions a GiB, sink at 256 entries, int8 K/V", known(sessions), whole, "sessions")

    def start(self) -> Iterator[Row]:
        seconds = []
        for _ in range(2):
            with served(self._flags, self._scratch, self._scratch / "compiled") as server:
                seconds.append(server.ready_after)
        yield Row("a second start", known(seconds[1]), {"the first": known(seconds[0])}, "s", True)
        if self._file:
            with served([f"--threads={self._threads}"], self._scratch, self._scratch / "compiled") as server:
                yield Row(
                    "a second start", known(seconds[1]), {"the default model's": known(server.ready_after)}, "s", True
                )

    def peak(self) -> Iterator[Row]:
        """Measure the server's peak memory: once it has started, and through the trials of the other measures."""
        server, size = self._server, self._file.stat().st_size if self._file else self.narrow.decoder.weight_bytes
        rivals = {"the file" if self._file else "the weights": known(size / 2**20)}
        if self._peak_at_start:
            yield Row("peak memory at the start", known(self._peak_at_start), rivals, "MiB", True)
            yield Row("peak memory in this run", server.peak_mib, rivals, "MiB", True)

    def quality(self) -> Iterator[Row]:
        """Mean KL from transformers, else from our lossless weights. The peers' shows that they got the same model."""
        if self._text:
            tokens = self.plain.tokenizer.encode(self._text[:20_000], opening=True)[:1024]
        else:
            tokens = Own(self.plain, sampling=Sampling(temperature=1)).written(self._tokens(1), 512)
        if len(tokens) < 2:
            raise InputError("--text has fewer than 2 tokens; give a longer one", "text")
        if self._file:
            yield from self._quality_of_file(tokens)
            return
        divergence = _divergence_from(next(iter(self._transformers.values()), Own(self.plain)), tokens)
        weights = divergence(Own(self.narrow))
        yield Row(
            "KL, lossless weights",
            divergence(Own(self.plain)),
            self._rivals(self._llamas, "F16", divergence),
            "nats",
            True,
        )
        yield Row("KL, int8 weights", weights, self._rivals(self._llamas, "Q8_0", divergence), "nats", True)
        both = divergence(Own(self._load("int8", "int8")))
        yield Row("KL, int8 weights and K/V", both, {"int8 weights alone": weights}, "nats", True)

    def _quality_of_file(self, tokens: list[int]) -> Iterator[Row]:
        """KL from the model that the file was made from, at its own width."""
        if not self._original:
            return
        divergence = _divergence_from(
            Own(load_model(self._original, device=self._device, threads=self._threads)), tokens
        )
        yield Row(
            "KL from the original",
            divergence(Own(self.plain)),
            self._rivals(self._llamas, "", divergence),
            "nats",
            True,
        )


def _divergence_from(original: HasLogits, tokens: list[int]) -> Callable[[HasLogits], Trial]:
    exact = original.logits(tokens)
    return lambda contestant: known(_mean_kl(exact, contestant.logits(tokens)))


def _mean_kl(exact: Floats, other: Floats) -> float:
    first, second = (torch.from_numpy(logits).log_softmax(-1) for logits in (exact, other))
    return float((first.exp() * (first - second)).sum(-1).mean())


def _import_peer(peer: str) -> Any:
    try:
        return importlib.import_module(f"kvkeep_server.tools.bench.{PEER_MODULES[peer]}")
    except ImportError as error:
        remedy = "pip install '.[bench]', or choose others with --peer"
        raise InputError(f"the peer {peer} needs the package {error.name}: {remedy}", "peer") from error
