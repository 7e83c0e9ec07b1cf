"""Embeds a text as sentence-transformers does, following the config files that it saves beside a model's weights."""

import json
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from kvkeep.backends.base import Floats
from kvkeep.errors import ModelError
from kvkeep.models.hub import fetch_optional
from kvkeep.models.tensors import read_json
from kvkeep.policies.base import LARGEST
from kvkeep.recall.embedding_model import EmbeddingModel
from kvkeep.recall.int8_layers import with_int8_layers
from kvkeep.text.tokenizer import Tokenizer

Step = Callable[[Tensor], Tensor]
CHARACTERS_PER_TOKEN = 32  # far more than any usual text has
BATCH_TOKENS = 384  # the activations of a larger batch would not stay in the CPU's cache


def _weighted_mean(states: Tensor) -> Tensor:
    ranks = torch.arange(1, len(states) + 1, dtype=states.dtype)
    return ranks @ states / ranks.sum()


# Each way to pool [tokens, width] into [width], with its switch in older configs. Several are joined in this order.
POOLINGS: dict[str, tuple[str, Step]] = {
    "cls": ("pooling_mode_cls_token", lambda states: states[0]),
    "max": ("pooling_mode_max_tokens", lambda states: states.amax(0)),
    "mean": ("pooling_mode_mean_tokens", lambda states: states.mean(0)),
    "mean_sqrt_len_tokens": ("pooling_mode_mean_sqrt_len_tokens", lambda states: states.sum(0) / len(states) ** 0.5),
    "weightedmean": ("pooling_mode_weightedmean_tokens", _weighted_mean),
    "lasttoken": ("pooling_mode_lasttoken", lambda states: states[-1]),
}
ACTIVATIONS: dict[str, Step] = {"Tanh": torch.tanh, "Identity": lambda vector: vector}


class SentenceEncoder:
    """An embedding model with its pooling, dense layers, normalisation and maximum length.

    Constructing an encoder loads the model. It is thread-safe, and a text's vector never depends on other texts.
    """

    def __init__(self, model: EmbeddingModel, is_int8: bool = False) -> None:
        """With `is_int8`, the model runs several times faster, and its vectors are a little less exact."""
        self._name, self._network = model.name, model.load()
        # A float product sums in an order that depends on its number of rows, so float texts are never batched.
        self._batch_tokens = BATCH_TOKENS if is_int8 else 0
        if is_int8:
            self._network = self._network._replace(module=with_int8_layers(self._network.module))
        config, folder = self._network.module.config, self._network.folder
        tokenizer, settings = Tokenizer(folder, LARGEST), self._json("sentence_bert_config.json")
        self._tokenizer, self._lowers = tokenizer.inner, bool(settings.get("do_lower_case"))
        self.vocabulary = min(tokenizer.size, config.vocab_size)
        self.frame = tokenizer.encode("", opening=True)  # the tokens around every text, such as [CLS] and [SEP]
        stated = read_json(folder / "tokenizer_config.json").get("model_max_length") or LARGEST
        positions = getattr(config, "max_position_embeddings", LARGEST)
        self.most_tokens = int(settings.get("max_seq_length") or min(stated, positions))

        prompts = self._json("config_sentence_transformers.json")
        self._prompt = prompts.get("prompts", {}).get(prompts.get("default_prompt_name")) or ""
        is_causal = (config.architectures or [""])[0].endswith("ForCausalLM") and getattr(config, "is_causal", True)
        self._steps = [self._step(module) for module in (self._json("modules.json") or [])[1:]]
        self._steps = self._steps or [POOLINGS["lasttoken" if is_causal else "mean"][1]]
        self.dimensions = len(self.embed([[0]])[0])

    def tokenize(self, text: str, most: int) -> list[int]:
        """Return the text's tokens, including the special tokens of `frame`, truncated to `most` tokens in all."""
        text = (self._prompt + text).lower() if self._lowers else self._prompt + text
        # Tokenising needs hundreds of bytes a token, so a text that is far too long is not tokenised whole.
        for part in (text[: 2 * CHARACTERS_PER_TOKEN * most], text):
            [encoding] = self._tokenizer.encode_batch_fast([part], add_special_tokens=False)
            if len(encoding) > 2 * most or len(part) == len(text):
                break
        encoding.truncate(most - len(self.frame))
        return self._tokenizer.post_process(encoding).ids

    def embed(self, texts: Sequence[Sequence[int]], dimensions: int | None = None) -> list[Floats]:
        """Return the embedding of each text's tokens. With fewer `dimensions`, it is truncated and normalised again.

        Only texts of the same length share a batch, so none is padded.
        """
        vectors, shortest_first = dict[int, Floats](), sorted(range(len(texts)), key=lambda at: len(texts[at]))
        for length, group in groupby(shortest_first, key=lambda at: len(texts[at])):
            alike, size = list(group), max(1, self._batch_tokens // length)
            for batch in (alike[first : first + size] for first in range(0, len(alike), size)):
                states = self._network.hidden_states([texts[at] for at in batch])
                vectors |= {at: self._pooled(own, dimensions) for at, own in zip(batch, states, strict=True)}
        return [vectors[at] for at in range(len(texts))]

    def _pooled(self, vector: Tensor, dimensions: int | None) -> Floats:
        for step in self._steps:
            vector = step(vector)
        return (_normalised(vector[:dimensions]) if dimensions and dimensions < len(vector) else vector).numpy().copy()

    def _file(self, name: str) -> Path | None:
        return fetch_optional(self._name, self._network.folder, name)

    def _json(self, name: str) -> Any:
        try:
            return json.loads(path.read_bytes()) if (path := self._file(name)) else {}
        except ValueError as error:
            raise ModelError(f"{name} is not valid JSON: {error}") from error

    def _step(self, module: dict[str, str]) -> Step:
        """Return the function for one of the modules that follow the transformer in modules.json."""
        kind, folder = module["type"].rpartition(".")[2], module["path"]
        if kind == "Normalize":
            return _normalised
        if ".." in folder or folder.startswith("/") or not (config := self._json(f"{folder}/config.json")):
            raise ModelError(f"it lacks {folder}/config.json")
        if kind == "Pooling" and (config.get("include_prompt", True) or not self._prompt):
            modes = config.get("pooling_mode") or [mode for mode, (key, _) in POOLINGS.items() if config.get(key)]
            pools = [POOLINGS[mode][1] for mode in ([modes] if isinstance(modes, str) else modes or ["mean"])]
            return lambda states: torch.cat([pool(states) for pool in pools])
        activation = ACTIVATIONS.get(config.get("activation_function", "Tanh").rpartition(".")[2])
        is_plain_dense = kind == "Dense" and not config.get("use_residual")
        if is_plain_dense and activation and (path := self._file(f"{folder}/model.safetensors")):
            return partial(_dense, {name: tensor.float() for name, tensor in load_file(path).items()}, activation)
        raise ModelError(f"its module {folder} is a {kind} of a form that is not supported")


def _dense(tensors: dict[str, Tensor], activation: Step, vector: Tensor) -> Tensor:
    return activation(torch.nn.functional.linear(vector, tensors["linear.weight"], tensors.get("linear.bias")))


def _normalised(vector: Tensor) -> Tensor:
    return torch.nn.functional.normalize(vector, dim=0)
