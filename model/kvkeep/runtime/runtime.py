"""A loaded model, with the engine that runs its sessions."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, Self

from kvkeep.defaults import DEFAULT_EMBEDDING_MODEL, DEFAULT_MODEL, DEFAULT_POLICY
from kvkeep.engine.share_estimate import with_shares
from kvkeep.engine.thread import EngineThread
from kvkeep.errors import InputError
from kvkeep.models.devices import BackendName, Device
from kvkeep.models.load import WeightWidth, Width, load_model
from kvkeep.policies.registry import Registry, Spec
from kvkeep.recall.meaning import load_embedder
from kvkeep.runtime.session import Session
from kvkeep.session.live import LiveSession
from kvkeep.session.overrides import Overrides
from kvkeep.session.results import ScoreReply
from kvkeep.session.saving.file import decode_file
from kvkeep.session.toolkit import Toolkit


def load(
    model: str | os.PathLike[str] = DEFAULT_MODEL,
    *,
    policy: Spec = DEFAULT_POLICY,
    plugin: str | Iterable[str] = (),
    weights: WeightWidth = "auto",
    kv: Width = "auto",
    device: Device = "auto",
    backend: BackendName = "auto",
    threads: int | None = None,
    shares: str | os.PathLike[str] | None = None,
    speculate: Literal["auto", "off"] = "auto",
    recall_by: Literal["words", "meaning"] = "words",
    embedding_model: str | os.PathLike[str] = DEFAULT_EMBEDDING_MODEL,
    chat_template: str | os.PathLike[str] | None = None,
    sampling: Mapping[str, Any] | None = None,
) -> "Runtime":
    """Load a model from the hub, a folder or a file. The arguments mean the same as the flags of `kvkeep serve`."""
    policies = Registry([plugin] if isinstance(plugin, str) else plugin)
    if speculate not in ("auto", "off"):
        raise InputError(f"speculate is {speculate!r}; use auto or off", "speculate")
    policies.parse(policy)  # a bad spec should not cost a download
    overrides = Overrides(chat_template=chat_template, sampling=sampling)
    embedder = load_embedder(recall_by, os.fspath(embedding_model))
    loaded = load_model(
        os.fspath(model), weights=weights, kv=kv, device=device, backend=backend, threads=threads, shares=shares
    )
    loaded = overrides.apply(with_shares(loaded))
    toolkit = Toolkit(loaded, policies, policy, embedder=embedder, chat_template=overrides.chat_template)
    return Runtime(toolkit, speculate == "auto")


class Runtime:
    """A loaded model and its engine, as `load` returns it. Sessions used from several threads are batched together."""

    def __init__(self, toolkit: Toolkit, speculate: bool = True) -> None:
        self._toolkit, self._engine = toolkit, EngineThread(toolkit.model, speculate)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop the engine, and any turns that are running. Sessions can still be saved."""
        self._engine.stop()

    def session(self, policy: Spec | None = None) -> Session:
        """Start an empty session. Without a policy, it gets the one that `load` was given."""
        return Session(self._engine, self._toolkit, LiveSession(), policy)

    def open(self, path: str | os.PathLike[str]) -> Session:
        """Open a file that `Session.save` or the export route wrote. Its first turn reads the log again."""
        try:
            data = Path(path).expanduser().read_bytes()
        except OSError as error:
            raise InputError(f"cannot read {path}: {error.strerror}", "path") from error
        return Session(self._engine, self._toolkit, LiveSession(decode_file(self._toolkit, data)))

    def score(self, prompt: str | Sequence[int], policy: Spec | None = None) -> ScoreReply:
        """Measure how well the model predicts a text under a policy."""
        return self.session(policy).score(prompt)
