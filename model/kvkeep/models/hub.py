"""Downloads from the Hugging Face hub. Files are asked for by name if they can be, since a mirror may list nothing."""

import logging
import re
from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import GatedRepoError

from kvkeep.errors import ModelError
from kvkeep.models.tensors import INDEX, WEIGHTS, weight_files

OPTIONAL = ("generation_config.json", "tokenizer_config.json", "chat_template.jinja", INDEX, "special_tokens_map.json")
REPOSITORY_AND_TYPE = re.compile(r"([\w.-]+/[\w.-]+):([\w.-]+)")


def find_gguf(name: str) -> Path | None:
    """The file `name`, or the hub's file for OWNER/REPO:TYPE. None if the name is neither."""
    path = Path(name).expanduser()
    if path.is_file() or (name.endswith(".gguf") and ":" not in name and not path.is_dir()):
        return path
    if path.is_dir() or not (found := REPOSITORY_AND_TYPE.fullmatch(name)):
        return None
    repository, kind = found.groups()
    any_case = "".join(f"[{each.lower()}{each.upper()}]" for each in kind)
    patterns = [kind] if kind.endswith(".gguf") else [f"*[-._]{any_case}.gguf", f"*[-._]{any_case}-?????-of-?????.gguf"]
    try:
        folder = Path(
            huggingface_hub.snapshot_download(repository, allow_patterns=patterns, ignore_patterns="*mmproj*")
        )
    except Exception as error:
        raise _failure(f"the hub did not give {repository}", error, "check the name and the network") from error
    files = sorted(file for pattern in patterns for file in folder.rglob(pattern) if "mmproj" not in file.name)
    if not files:
        raise ModelError(f"{repository} has no GGUF file of the type {kind}; look up its files' names on the hub")
    return min(files, key=lambda file: len(file.name))


def fetch_config(name: str) -> Path:
    """The folder `name`, or else that of the hub's model of that name, with its config.json."""
    if (folder := Path(name).expanduser()).is_dir():
        return folder
    return _download(name, "config.json", None).parent


def fetch_rest(name: str, folder: Path) -> None:
    """Download the model's other files. Once each has come, or is known not to exist, no network is needed."""
    if Path(name).expanduser().is_dir():
        return
    commit = folder.name
    absent = folder.parents[1] / ".no_exist" / commit  # where the hub's library notes such files too
    for file in (each for each in OPTIONAL if not (folder / each).exists() and not (absent / each).exists()):
        try:
            _download(name, file, commit)
        except ModelError as error:
            if _status(error) == 404:
                absent.mkdir(parents=True, exist_ok=True)
                (absent / file).touch()
            elif all((folder / each).exists() for each in _needed(folder)):
                logging.getLogger("kvkeep").warning("going on without %s, which the hub may have: %s", file, error)
                return
            else:
                raise
    for file in (each for each in _needed(folder) if not (folder / each).exists()):
        _download(name, file, commit)


def _needed(folder: Path) -> list[str]:
    return ["tokenizer.json", *weight_files(folder)]


def _download(name: str, file: str, commit: str | None) -> Path:
    try:
        return Path(huggingface_hub.hf_hub_download(name, file, revision=commit))
    except Exception as error:
        remedy = "check the name and the network"
        if _status(error) == 404 and file == WEIGHTS:
            remedy = "only safetensors weights and GGUF files can be loaded"
        elif _status(error) == 404 and file == "config.json":
            remedy += ", or for a GGUF repository add a type, as in OWNER/REPO:Q4_K_M"
        raise _failure(f"no such folder, and the hub did not give {file}", error, remedy) from error


def _failure(problem: str, error: Exception, remedy: str) -> ModelError:
    if isinstance(error, GatedRepoError) or isinstance(error.__cause__, GatedRepoError):
        return ModelError(
            "it is gated: accept its licence on its page at the hub, and set HF_TOKEN to your access token"
        )
    reason = str(error.__cause__ or error).strip().partition("\n")[0]
    return ModelError(f"{problem} ({reason}); {remedy}")


def _status(error: BaseException | None) -> int | None:
    """The HTTP status behind an error. The hub's library raises the same kind for a missing file and for an outage."""
    while error is not None and getattr(error, "response", None) is None:
        error = error.__cause__
    return error.response.status_code if error else None  # type: ignore[attr-defined]
