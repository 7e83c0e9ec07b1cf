"""Keeps a server that has no API key private to its own machine.

A web page can point a name of its own at 127.0.0.1 (DNS rebinding), and then read the server as if it were the page's
own site. The browser still sends that name as the Host header, which is how such a request is recognised.
"""

import ipaddress
import re

from kvkeep.errors import InputError
from kvkeep_server.settings import Settings


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")


def check_address(settings: Settings) -> None:
    if not (settings.api_key or settings.public or is_loopback(settings.host)):
        problem = f"whoever reaches {settings.host} could read every session"
        raise InputError(f"{problem}; set --api-key, or --public if you mean that", "host")


def takes_host(settings: Settings, header: str) -> bool:
    """Whether to answer a request with this Host header. Browsers always send one, so an empty one is safe."""
    if settings.api_key or (settings.public and not settings.allow_host) or not header:
        return True
    return is_loopback(name := _name_in(header)) or name in map(_name_in, settings.allow_host)


def _name_in(header: str) -> str:
    return re.sub(r"(?<!:):\d*$", "", header.lower()).strip("[]").removesuffix(".")
