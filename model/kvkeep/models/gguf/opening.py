"""Opens a GGUF file. Its metadata takes seconds to parse, so it is kept in the user's cache folder as JSON files."""

import hashlib
import json
import logging
import tempfile
from pathlib import Path

from platformdirs import user_cache_path

from kvkeep.errors import ModelError
from kvkeep.models.gguf.families import gemma3, gemma4, gpt_oss, lfm2, llama, qwen3_5
from kvkeep.models.gguf.header import Listed, read_header
from kvkeep.models.gguf.keys import Keys
from kvkeep.models.gguf.listing import text_tensors
from kvkeep.models.gguf.sampling import sampling_settings
from kvkeep.models.gguf.shards import shards
from kvkeep.models.gguf.tensors import GgufTensors
from kvkeep.models.gguf.tokenizer import build_tokenizer, end_tokens, tokenizer_config, tokenizer_fields
from kvkeep.models.tensors import read_json

CACHE_FORMAT = 4  # it is part of the folder's name, so that a later release makes its own
LISTING = "tensors.json"
ARCHITECTURES = {
    name: architecture
    for family in (llama, qwen3_5, gemma3, gemma4, gpt_oss, lfm2)
    for name, architecture in family.ARCHITECTURES.items()
}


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
    kept = read_json(folder / LISTING)
    listing = {name: Listed._make([*each[:-1], tuple(each[-1])]) for name, each in kept["tensors"].items()}
    tensors = GgufTensors(paths, listing, ARCHITECTURES[kept["architecture"]].naming)
    if tensors.converted:
        message = "%s has tensors of the types %s, which have no kernels of their own; they are converted to int8"
        logging.getLogger("kvkeep").warning(message, path.name, ", ".join(tensors.converted))
    return folder, tensors


def _write_files(paths: list[Path], folder: Path) -> None:
    metadata, listing = read_header(paths)
    name = metadata.get("general.architecture")
    if not isinstance(name, str) or name not in ARCHITECTURES:
        raise ModelError(f"its architecture {name!r} is not supported; these are: {', '.join(ARCHITECTURES)}")
    architecture, keys = ARCHITECTURES[name], Keys(metadata)
    listing = text_tensors(listing, keys)
    architecture.arrange(listing, keys)
    tensors = GgufTensors(paths, listing, architecture.naming)
    tensors.check_types()
    config = {"model_type": architecture.model_type} | architecture.config(keys, tensors)
    keys.refuse_unused()
    vocabulary = tokenizer_fields(metadata)
    files = {
        "config.json": json.dumps(config | {"eos_token_id": end_tokens(vocabulary)}),
        "generation_config.json": json.dumps(sampling_settings(metadata)),
        "tokenizer.json": build_tokenizer(vocabulary).to_str(),
        "tokenizer_config.json": json.dumps(tokenizer_config(vocabulary)),
        LISTING: json.dumps({"architecture": name, "tensors": listing}),  # last, since it marks the folder as whole
    }
    folder.mkdir(parents=True, exist_ok=True)
    for file, text in files.items():
        with tempfile.NamedTemporaryFile("w", encoding="utf-8", dir=folder, delete=False) as draft:
            draft.write(text)
        Path(draft.name).replace(folder / file)
