"""`kvkeep serve`."""

import inspect
import ipaddress
import logging
from typing import Annotated, Any

import typer
from pydantic import ByteSize
from pydantic.fields import FieldInfo

from kvkeep_server.settings import Settings, read_settings

logger = logging.getLogger("kvkeep")


def serve(**flags: Any) -> None:
    """Serve a model over HTTP. Every flag is also a variable: --cache-memory is KVKEEP_CACHE_MEMORY."""
    logger.addHandler(handler := logging.StreamHandler())
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    logger.setLevel(logging.INFO)
    settings = read_settings({name: value for name, value in flags.items() if value is not None})
    if not settings.api_key and not _is_loopback(settings.host):
        logger.warning("listening on %s with no --api-key: whoever reaches it can read every session", settings.host)

    from kvkeep_server.listener import Listener

    Listener(settings).run()


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _flag(name: str, field: FieldInfo) -> inspect.Parameter:
    """Flags are taken as text and left to Settings, so that they are checked exactly as variables are."""
    default = field.default.human_readable() if isinstance(field.default, ByteSize) else field.default
    option = typer.Option(
        help=field.description,
        show_default=str(default) if default else False,
        metavar=None if default is True else "VALUE",
    )
    kind = list[str] if default == [] else bool if isinstance(default, bool) else str
    annotation = Annotated[kind | None, option]  # type: ignore[valid-type]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


serve.__dict__["__signature__"] = inspect.Signature([_flag(*item) for item in Settings.model_fields.items()])
