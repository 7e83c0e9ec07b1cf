"""Downloads from the Hugging Face hub. Files are asked for by name if they can be, since a mirror may list nothing."""

import logging
import re
from pathlib import Path

import huggingface_hub
from huggingface_hub.errors import GatedRepoError

from kvkeep.errors import ModelError
from kvkeep.models.gguf.shards import shards
from kvkeep.models.tensors import INDEX, WEIGHTS, weight_files

OPTIONAL = (
    "generation_config.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    INDEX,
    "special_tokens_map.json",
    "additional_chat_templates/tool_use.jinja",
)
# Ollama's names begin with the hub's host, and may then leave out the type.
GGUF_NAME = re.compile(
    r"(?P<host>(?:https://)?(?:hf|huggingface)\.co/)?(?P<repository>[\w.-]+/[\w.-]+)(?::(?P<wanted>.*))?"
)
USUAL_TYPES = ("Q4_K_M", "Q8_0")
# GGUF files that lie beside a model's: its vision part, its importance matrix, and its draft models.
SIDE_FILE = re.compile(r"mmproj|imatrix|mtp-|dflash-|eagle3-|dspark-")


def find_gguf(name: str) -> Path | None:
    """Return the file `name`, or download the hub's file for OWNER/REPO:TYPE. Return None if the name is neither."""
    path = Path(name).expanduser()
    if path.exists():
        return None if path.is_dir() else path
    found = GGUF_NAME.fullmatch(name)
    if found and (found["host"] or found["wanted"] is not None):
        return _fetch_gguf(found["repository"], "" if found["wanted"] in (None, "latest") else found["wanted"])
    return path if name.endswith(".gguf") else None


def _fetch_gguf(repository: str, wanted: str) -> Path:
    """Download every part of the chosen file, and return the first. Without the hub, choose among the cached files."""
    outage = None
    try:
        files = huggingface_hub.list_repo_files(repository)
    except Exception as error:
        files, outage = _cached_files(repository), error
    if not (chosen := _choose_gguf(files, wanted)):
        if not outage:
            models = ", ".join(filter(_is_model, files))
            choices = f"it has {models}" if models else f"for its safetensors weights, name it as {repository}"
            raise ModelError(f"{repository} has no GGUF file for {wanted or 'a model'}; {choices}")
        if not wanted.endswith(".gguf"):
            remedy = "check the name and the network, or give the file's whole name in place of its type"
            raise _failure(f"the hub did not list the files of {repository}", outage, remedy) from outage
        chosen = wanted
    first, *others = (part.as_posix() for part in shards(Path(chosen)))
    path = _download(repository, first, None)
    for part in others:
        _download(repository, part, commit=path.parents[first.count("/")].name)
    return path


def _cached_files(repository: str) -> list[str]:
    try:
        folder = Path(huggingface_hub.snapshot_download(repository, allow_patterns=[], local_files_only=True))
    except (OSError, ValueError):
        return []
    return sorted(file.relative_to(folder).as_posix() for file in folder.rglob("*.gguf"))


def _choose_gguf(files: list[str], wanted: str) -> str | None:
    """Return the file that a name or a type stands for.

    A type is chosen as in llama.cpp: the first model in the listing that has the type as a whole word in its path.
    """
    if wanted.endswith(".gguf"):
        return wanted if wanted in files else next((file for file in files if file.endswith(f"/{wanted}")), None)
    patterns = [rf"(^|[-./]){re.escape(kind)}[.-]" for kind in ([wanted] if wanted else USUAL_TYPES)]
    # The last resort is a name such as model_q4_0.gguf or, if no type was asked for, any model.
    patterns.append(rf"_{re.escape(wanted)}[.-]" if wanted else "")
    models = list(filter(_is_model, files))
    return next((file for pattern in patterns for file in models if re.search(pattern, file, re.IGNORECASE)), None)


def _is_model(file: str) -> bool:
    """Return True for a GGUF file that holds a model, or the first part of one."""
    path = Path(file)
    return path.suffix == ".gguf" and not SIDE_FILE.search(path.name) and shards(path)[0] == path


def fetch_config(name: str) -> Path:
    """The folder `name`, or else that of the hub's model of that name, with its config.json."""
    if (folder := Path(name).expanduser()).is_dir():
        return folder
    return _download(name, "config.json", None).parent


def fetch_rest(name: str, folder: Path) -> None:
    """Download the model's other files. Once each has come, or is known not to exist, no network is needed."""
    if Path(name).expanduser().is_dir():
        return
    for file in OPTIONAL:
        try:
            fetch_optional(name, folder, file)
        except ModelError as error:
            if not all((folder / each).exists() for each in _needed(folder)):
                raise
            logging.getLogger("kvkeep").warning("going on without %s, which the hub may have: %s", file, error)
            return
    for file in (each for each in _needed(folder) if not (folder / each).exists()):
        _download(name, file, commit=folder.name)


def fetch_optional(name: str, folder: Path, file: str) -> Path | None:
    """Return a file of the model whose folder `fetch_config` gave, or None if the model has no such file."""
    if not (folder / file).exists() and not Path(name).expanduser().is_dir():
        absent = folder.parents[1] / ".no_exist" / folder.name / file  # where the hub's library notes such files too
        try:
            if not absent.exists():
                _download(name, file, commit=folder.name)
        except ModelError as error:
            if _status(error) != 404:
                raise
            absent.parent.mkdir(parents=True, exist_ok=True)
            absent.touch()
    return folder / file if (folder / file).exists() else None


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
