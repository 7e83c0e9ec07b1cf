"""An embedding model that transformers runs. Recall by meaning and /v1/embeddings share one instance."""

import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from torch import Tensor

from kvkeep.errors import ModelError
from kvkeep.models.hub import fetch_config, fetch_rest


class Network(NamedTuple):
    folder: Path
    module: Any  # transformers' model

    def hidden_states(self, texts: Sequence[Sequence[int]]) -> Tensor:  # [texts, tokens, width]
        """Return the last hidden states of some texts, which must all have the same number of tokens."""
        with torch.inference_mode():
            return self.module(input_ids=torch.tensor(texts)).last_hidden_state


class EmbeddingModel:
    """An embedding model, given by hub name or folder, that is loaded at first use. It is thread-safe."""

    def __init__(self, name: str) -> None:
        self.name, self._lock = name, threading.Lock()
        self._network: Network | None = None

    def load(self) -> Network:
        with self._lock:
            self._network = self._network or _load(self.name)
            return self._network


def _load(name: str) -> Network:
    try:
        import transformers
    except ImportError as error:
        raise ModelError("it needs the extra `meaning`: pip install '.[meaning]'") from error
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        fetch_rest(name, folder := fetch_config(name))
        module = transformers.AutoModel.from_pretrained(
            folder, dtype=torch.float32, use_safetensors=True, trust_remote_code=False
        )
        network = Network(folder, module.eval())
        network.hidden_states([[0]])  # a model that is no encoder fails here
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        raise ModelError(str(error)) from error
    return network
