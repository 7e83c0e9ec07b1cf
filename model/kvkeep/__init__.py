"""kvkeep's library. What `__all__` lists is its public interface: all that a policy's author needs."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kvkeep.policies.base import ScoredPolicy
    from kvkeep.policies.entries import Entries
    from kvkeep.quality.conformance import check_policy

__all__ = ["Entries", "ScoredPolicy", "check_policy"]
_MODULES = {"Entries": "policies.entries", "ScoredPolicy": "policies.base", "check_policy": "quality.conformance"}


def __getattr__(name: str) -> object:
    """Imports on first use, so that commands which need no torch start without it."""
    if name not in _MODULES:
        raise AttributeError(f"module 'kvkeep' has no attribute {name!r}")
    return getattr(importlib.import_module(f"kvkeep.{_MODULES[name]}"), name)
