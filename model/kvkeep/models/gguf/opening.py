"""Opens a GGUF file. Its metadata takes seconds to parse, so it is kept in the user's cache folder as JSON files."""

import hashlib
import json
import logging
import tempfile
from pathlib import Path

from platformdirs import user_cache_path

from kvkeep.errors import ModelError
from kvkeep.models.gguf.config import as_config, family_of
from kvkeep.models.gguf.header import Listed, read_header, shards
from kvkeep.models.gguf.sampling import sampling_settings
from kvkeep.models.gguf.tensors import GgufTensors
from kvkeep.models.gguf.tokenizer import build_tokenizer, end_tokens, tokenizer_config, tokenizer_fields
from kvkeep.models.tensors import read_json

CACHE_FORMAT = 2  # it is part of the folder's name, so that a later release makes its own
LISTING = "tensors.json"


def open_gguf(path: Path) -> tuple[Path, GgufTensors]:
    """Return a folder with the files that a Hugging Face model has beside its weights, and the tensors."""
    paths = shards(path)
    if missing := next((each for each in paths if not each.is_file()), None):
        raise ModelError(f"there is no file {missing}")
    versions = [(str(each.resolve()), each.stat().st_size, each.stat().st_mtime_ns) for each in paths]
    folder = (
        user_cache_path("kvkeep") / "gguf" / hashlib.sha256(repr((CACHE_FORMAT, versions)).encode()).hexdigest()[:32]
    )
    if not (folder / LISTING).exists():
        _write_files(paths, folder)
    listed = {name: Listed._make([*each[:-1], tuple(each[-1])]) for name, each in read_json(folder / LISTING).items()}
    tensors = GgufTensors(paths, listed, read_json(folder / "config.json")["model_type"])
    if tensors.converted:
        message = "%s has tensors of the types %s, which have no kernels of their own; they are converted to int8"
        logging.getLogger("kvkeep").warning(message, path.name, ", ".join(tensors.converted))
    return folder, tensors


def _write_files(paths: list[Path], folder: Path) -> None:
    metadata, listed = read_header(paths)
    tensors = GgufTensors(paths, listed, family_of(metadata))
    tensors.check_types()
    try:
        vocabulary = tokenizer_fields(metadata)
        files = {
            "config.json": json.dumps(as_config(metadata, tensors) | {"eos_token_id": end_tokens(vocabulary)}),
            "generation_config.json": json.dumps(sampling_settings(metadata)),
            "tokenizer.json": build_tokenizer(vocabulary).to_str(),
            "tokenizer_config.json": json.dumps(tokenizer_config(vocabulary)),
            LISTING: json.dumps(listed),  # last, since it marks the folder as whole
        }
    except KeyError as error:
        raise ModelError(f"its metadata lacks {error}") from error
    except (TypeError, IndexError, ZeroDivisionError) as error:
        raise ModelError(f"its metadata has a value of the wrong kind ({error})") from error
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        with tempfile.NamedTemporaryFile("w", encoding="utf-8", dir=folder, delete=False) as draft:
            draft.write(text)
        Path(draft.name).replace(folder / name)
