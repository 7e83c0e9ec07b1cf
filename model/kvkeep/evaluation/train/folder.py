"""Writes a trained character model's folder: a GPT-2 model, and the held-out text."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import tokenizers
from safetensors.torch import save

from kvkeep.errors import InputError
from kvkeep.evaluation.train.network import ALPHABET, Network
from kvkeep.models.load import CHARACTER_FORMAT, CHARACTER_MODEL

HELD_OUT = "held-out.txt"


def check_free(path: Path) -> None:
    """Raise if `save_model` would refuse this path, so that the error comes before training and not after."""
    with _scratch_beside(path):
        pass


def save_model(path: Path, network: Network, held_out: str) -> None:
    """Write the model's folder atomically. The path must not exist, or must be an empty folder."""
    with _scratch_beside(path) as scratch:
        (draft := scratch / "draft").mkdir()
        _write(draft, network, held_out)
        draft.rename(path.resolve())


@contextmanager
def _scratch_beside(path: Path) -> Iterator[Path]:
    try:
        if path.resolve() == Path.cwd() or (path.exists() and (not path.is_dir() or any(path.iterdir()))):
            raise InputError(f"{path} exists already, and train replaces nothing; name a new folder with --out", "out")
        parent = path.resolve().parent
        parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".kvkeep-", dir=parent) as scratch:
            yield Path(scratch)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}; name another folder with --out", "out") from error


def _write(folder: Path, network: Network, held_out: str) -> None:
    sizes = network.sizes
    config = {
        "model_type": CHARACTER_MODEL,
        "format_version": CHARACTER_FORMAT,
        "vocab_size": len(ALPHABET),
        "n_positions": sizes.context,
        "n_layer": sizes.layers,
        "n_embd": sizes.width,
        "n_head": sizes.heads,
        "activation_function": "gelu_new",
        "layer_norm_epsilon": network.ln_f.eps,
        "tie_word_embeddings": False,
    }
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    # GPT-2 stores the matrices of its blocks as [inputs, outputs].
    tensors = {
        name: tensor.T.contiguous() if name.startswith("h.") and tensor.ndim == 2 else tensor
        for name, tensor in network.state_dict().items()
    }
    (folder / "model.safetensors").write_bytes(save(tensors, {"format": "pt"}))
    # With no merges, byte-pair encoding gives one token a character.
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({text: id for id, text in enumerate(ALPHABET)}, []))
    tokenizer.decoder = tokenizers.decoders.Fuse()
    (folder / "tokenizer.json").write_bytes(tokenizer.to_str().encode() + b"\n")
    (folder / HELD_OUT).write_bytes(held_out.encode())
