"""kvkeep's library. What `__all__` lists is its public interface: all that a policy's author needs."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kvkeep.policies.base import ScoredPolicy
    from kvkeep.policies.conformance import check_policy
    from kvkeep.policies.entries import Entries

__all__ = ["Entries", "ScoredPolicy", "check_policy"]
_MODULES = {"Entries": "entries", "ScoredPolicy": "base", "check_policy": "conformance"}


def __getattr__(name: str) -> object:
    """Imports on first use, so that commands which need no torch start without it."""
    if name not in _MODULES:
        raise AttributeError(f"module 'kvkeep' has no attribute {name!r}")
    return getattr(importlib.import_module(f"kvkeep.policies.{_MODULES[name]}"), name)
