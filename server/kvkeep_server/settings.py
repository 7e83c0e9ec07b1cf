"""The server's settings. Each is a flag of `kvkeep serve` and a KVKEEP_* variable."""

import json
import logging
import os
import re
from typing import Annotated, Any, Literal, TypeVar

from platformdirs import user_data_path
from pydantic import AfterValidator, BeforeValidator, ByteSize, Field, SecretStr, ValidationError, field_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from kvkeep.defaults import DEFAULT_EMBEDDING_MODEL, DEFAULT_MODEL, DEFAULT_POLICY
from kvkeep.errors import InputError


def _split(value: Any) -> Any:
    return [part.strip() for part in value.split(",")] if isinstance(value, str) else value


def _lower_case(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def _json_object(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError as error:
        raise ValueError(f"""it is not JSON ({error}); quote it as in '{{"temperature": 0.7}}'""") from None


def _origin(value: str) -> str:
    """Normalise an origin to the form that a browser sends: lower case, with no path and no default port."""
    origin = value.lower().removesuffix("/")
    if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[^/?#*\s]+", origin):
        raise ValueError("give a scheme and a host with no path, such as http://localhost:5173, or * for any")
    return origin.removesuffix({"http": ":80", "https": ":443"}.get(origin.partition(":")[0], ""))


Origin = Annotated[str, AfterValidator(_origin)]
Key = Annotated[SecretStr, Field(min_length=1)]


class LogSettings(BaseSettings):
    """The log's settings. They can be read alone, since reading the others may already log a warning."""

    model_config = SettingsConfigDict(env_prefix="KVKEEP_", env_ignore_empty=True, allow_inf_nan=False)

    log_level: Annotated[Literal["debug", "info", "warning", "error"], BeforeValidator(_lower_case)] = Field(
        "info", description="debug, info, warning or error."
    )
    log_format: Literal["text", "json"] = Field("text", description="text, or json for one object a line.")


class Settings(LogSettings):
    model: str = Field(DEFAULT_MODEL, description="A hub name, a folder, a GGUF file or OWNER/REPO:Q4_K_M.")
    alias: str | None = Field(None, pattern=r"\S", description="The model's name in replies. Default: --model.")
    chat_template: str | None = Field(None, description="A file with a Jinja template to use in place of the model's.")
    sampling: Annotated[dict[str, Any] | None, NoDecode, BeforeValidator(_json_object)] = Field(
        None, description='Defaults for requests as JSON, such as {"temperature": 0.7}.'
    )
    host: str = Field("127.0.0.1", description="The address to listen on.")
    port: int = Field(8000, ge=0, le=65535, description="The port to listen on.")
    policy: str = Field(DEFAULT_POLICY, description="The policy of a new session whose request names none.")
    store: str | None = Field(
        None, description="A SQLite file or a redis:// URL. Default: kvkeep/sessions.db in your data folder."
    )
    store_chats: bool = Field(True, description="Store long /v1 chats, so that they survive a restart.")
    store_size: ByteSize | None = Field(
        None,
        description="The cap on the store. Past it the oldest snapshots go, never a log. 0: none. "
        "Default: half of the free space, 16GiB at most.",
    )
    allow_lossy_store: bool = Field(False, description="Use a Redis whose settings could lose acknowledged turns.")
    recall_by: Literal["words", "meaning"] = Field("words", description="words, or meaning: an embedding model too.")
    embedding_model: str = Field(
        DEFAULT_EMBEDDING_MODEL, description="A hub name or folder, for /v1/embeddings and for recall by meaning."
    )
    skim: int | None = Field(
        None,
        ge=0,
        description="For requests that give none: read only so many of the newest tokens; 0: all. "
        "Default: twice the budget for a /v1 chat's earlier messages.",
    )
    reuse_prefixes: bool = Field(True, description="Do not read a prompt's start again if it has just been read.")
    weights: Literal["auto", "int8", "int4"] = Field("auto", description="auto keeps the stored width; int8; int4.")
    speculate: Literal["auto", "off"] = Field(
        "auto", description="auto guesses tokens ahead from the session's log; off."
    )
    kv: Literal["auto", "int8", "int4"] = Field(
        "auto", description="auto is float16 for a 16-bit model, else float32; or int8 or int4."
    )
    device: Literal["auto", "cpu", "cuda"] = Field("auto", description="auto, cpu or cuda.")
    backend: Literal["auto", "reference"] = Field("auto", description="reference runs plain torch on a CPU too.")
    threads: int | None = Field(None, ge=1, le=256, description="CPU threads. Default: the physical cores, 16 at most.")
    shares: str | None = Field(
        None, description="A file from kvkeep calibrate. Default: the one for this model, or else an estimate."
    )
    cache_memory: ByteSize | None = Field(
        None, gt=0, description="The cap on all K/V and indexes. Default: half of what the model leaves."
    )
    api_key: Annotated[list[Key], NoDecode, BeforeValidator(_split)] = Field(
        [], description="A key that clients must send. May be repeated."
    )
    public: bool = Field(False, description="Listen beyond loopback with no key, and take any Host.")
    allow_host: Annotated[list[str], NoDecode, BeforeValidator(_split)] = Field(
        [], description="With no key, take only this Host and loopback's, even with --public. May be repeated."
    )
    allow_origin: Annotated[list[Origin], NoDecode, BeforeValidator(_split)] = Field(
        [], description="A web app's origin, such as http://localhost:5173, that may call the server. May be repeated."
    )
    plugin: Annotated[list[str], NoDecode, BeforeValidator(_split)] = Field(
        [], description="A module or .py file with more policies. May be repeated."
    )
    audit: float = Field(0, ge=0, le=1, description="The share of turns scored again to measure what eviction costs.")
    max_running: int = Field(32, ge=1, description="Turns that run at once.")
    max_queue: int = Field(64, ge=1, description="Turns that may wait; further ones get a 429.")
    max_sessions: int = Field(100_000, ge=1, description="Sessions in the store.")
    expire_seconds: float | None = Field(
        None, ge=0, description="Idle sessions are deleted after this; 0: never. Default: only /v1 chats, in 30 days."
    )
    drain_seconds: int = Field(30, ge=0, description="How long running turns may go on after SIGTERM.")
    read_seconds: float = Field(30, gt=0, description="How long a client may take over headers, or pause in a body.")
    stall_seconds: float = Field(60, gt=0, description="A step this long turns /health to 503.")

    @field_validator("port", mode="before")
    @classmethod
    def _ignore_a_services_address(cls, value: Any) -> Any:
        """Use the default port if KVKEEP_PORT holds an address.

        Kubernetes sets that variable to tcp://ADDRESS:PORT in every pod, once there is a Service named kvkeep.
        """
        if isinstance(value, str) and "://" in value and value == os.environ.get("KVKEEP_PORT"):
            logging.getLogger("kvkeep").warning("ignoring KVKEEP_PORT=%s, which is a Kubernetes Service's", value)
            return cls.model_fields["port"].default
        return value

    @property
    def store_location(self) -> str:
        return self.store or str(user_data_path("kvkeep") / "sessions.db")


S = TypeVar("S", bound=LogSettings)


def read_settings(kind: type[S], given: dict[str, Any]) -> S:
    """Return the settings from `given`, and the rest from the environment. Raises InputError for a bad value."""
    try:
        return kind(**given)
    except ValidationError as error:
        fault = error.errors()[0]
        name = str(fault["loc"][0])
        raise InputError(f"--{name.replace('_', '-')} (KVKEEP_{name.upper()}): {fault['msg']}", name) from None
