"""Parses the names in a request: the model's name, which can carry a policy spec, and the chat's name."""

import hashlib
import re
from typing import Annotated

from fastapi import Depends, Header

from kvkeep_server import limits
from kvkeep_server.service import Service

VERSION = re.compile(r"v?\d[\w.-]*|latest|default|main")


def spec_in_name(service: Service, model: str) -> str | None:
    """Return the SPEC of a model name of the form NAME@SPEC, or None if it has none.

    Other services' names may have a version after an @, or begin with an @. Neither counts as a spec.
    """
    if "@" in model:
        limits.check_spec(model)
    if model.startswith(own := f"{service.model.name}@"):
        return model.removeprefix(own)
    name, _, spec = model.rpartition("@")
    is_known = spec.partition(":")[0] in service.policies.classes
    is_version = not name or VERSION.fullmatch(spec)
    return spec if "@" in model and model != service.model.name and (is_known or not is_version) else None


def served_name(service: Service, model: str) -> str:
    """Return the model name for a reply: the served model's, with any @SPEC from the requested `model`."""
    return "@".join(filter(None, [service.model.name, spec_in_name(service, model)]))


async def _chat_name(
    named: Annotated[
        str | None, Header(alias="X-Session-ID", description="Any name that is this chat's alone.")
    ] = None,
) -> str | None:
    return hashlib.sha256(named.encode()).hexdigest()[:32] if named else None


ChatName = Annotated[str | None, Depends(_chat_name)]
