"""`kvkeep serve`."""

import inspect
from typing import Annotated, Any

import typer
from pydantic.fields import FieldInfo

from kvkeep_server.hosts import check_address
from kvkeep_server.logs.formats import configure_logs
from kvkeep_server.settings import LogSettings, Settings, read_settings


def serve(**flags: Any) -> None:
    """Serve a model over HTTP. Every flag is also a variable: --cache-memory is KVKEEP_CACHE_MEMORY."""
    given = {name: value for name, value in flags.items() if value is not None}
    configure_logs(read_settings(LogSettings, {name: given[name] for name in LogSettings.model_fields.keys() & given}))
    settings = read_settings(Settings, given)
    check_address(settings)

    from kvkeep_server.listener import Listener

    Listener(settings).run()


def _flag(name: str, field: FieldInfo) -> inspect.Parameter:
    """Return the command-line flag for one field of `Settings`.

    Values are taken as text and validated by `Settings`, so that flags and environment variables are checked alike.
    """
    default = field.default
    option = typer.Option(
        help=field.description,
        show_default=str(default) if default else False,
        metavar=None if isinstance(default, bool) else "VALUE",
    )
    kind = list[str] if default == [] else bool if isinstance(default, bool) else str
    annotation = Annotated[kind | None, option]  # type: ignore[valid-type]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


serve.__dict__["__signature__"] = inspect.Signature([_flag(*item) for item in Settings.model_fields.items()])
