"""Downloads from the Hugging Face hub. Files are asked for by name, since a mirror may not list a repository."""

from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import EntryNotFoundError

from kvkeep.errors import ModelError
from kvkeep.models.checkpoint import INDEX, WEIGHTS, weight_files

OPTIONAL = ("generation_config.json", "tokenizer_config.json", "chat_template.jinja", INDEX)


def fetch_config(name: str) -> Path:
    """The folder `name`, or else that of the hub's model of that name, with its config.json."""
    if (folder := Path(name).expanduser()).is_dir():
        return folder
    return _download(name, "config.json", None).parent


def fetch_rest(name: str, folder: Path) -> None:
    """The weights come last, so a folder that has them needs no network."""
    if Path(name).expanduser().is_dir() or all((folder / file).exists() for file in _needed(folder)):
        return
    commit = folder.name
    for file in OPTIONAL:
        try:
            _download(name, file, commit)
        except ModelError as error:
            if not isinstance(error.__cause__, EntryNotFoundError):
                raise
    for file in _needed(folder):
        _download(name, file, commit)


def _needed(folder: Path) -> list[str]:
    return ["tokenizer.json", *weight_files(folder)]


def _download(name: str, file: str, commit: str | None) -> Path:
    try:
        return Path(huggingface_hub.hf_hub_download(name, file, revision=commit))
    except Exception as error:
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        remedy = "only safetensors weights can be loaded" if file == WEIGHTS else "check the name and the network"
        raise ModelError(f"no such folder, and the hub did not give {file} ({reason}); {remedy}") from error
