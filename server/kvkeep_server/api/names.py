"""The names in a request: a model's, which can carry a policy, and a chat's."""

import hashlib
import re
from typing import Annotated

from fastapi import Depends, Header

from kvkeep_server.service import Service

VERSION = re.compile(r"v?\d[\w.-]*|latest|default|main")


def spec_in_name(service: Service, model: str) -> str | None:
    """The SPEC of NAME@SPEC. Other services put a version after an @, or begin a name with one. Those are no specs."""
    if model.startswith(own := f"{service.model.name}@"):
        return model.removeprefix(own)
    name, _, spec = model.rpartition("@")
    is_known = spec.partition(":")[0] in service.policies.classes
    is_version = not name or VERSION.fullmatch(spec)
    return spec if "@" in model and model != service.model.name and (is_known or not is_version) else None


def served_name(service: Service, model: str) -> str:
    """The model's name in the reply to a request that asked for `model`."""
    return "@".join(filter(None, [service.model.name, spec_in_name(service, model)]))


async def _chat_name(
    named: Annotated[
        str | None, Header(alias="X-Session-ID", description="Any name that is this chat's alone.")
    ] = None,
) -> str | None:
    return hashlib.sha256(named.encode()).hexdigest()[:32] if named else None


ChatName = Annotated[str | None, Depends(_chat_name)]
