"""kvkeep's library. Its public interface is what `__all__` lists; every other name is private."""

import importlib
from typing import TYPE_CHECKING

from kvkeep.errors import InputError, KvkeepError

if TYPE_CHECKING:
    from kvkeep.evaluation.check.conformance import check_policy
    from kvkeep.policies.base import ScoredPolicy
    from kvkeep.policies.entries import Entries
    from kvkeep.runtime.runtime import Runtime, load
    from kvkeep.runtime.session import Session
    from kvkeep.runtime.stream import Stream
    from kvkeep.session.results import Delta, Reply, ScoreReply

__all__ = [
    "Delta",
    "Entries",
    "InputError",
    "KvkeepError",
    "Reply",
    "Runtime",
    "ScoreReply",
    "ScoredPolicy",
    "Session",
    "Stream",
    "check_policy",
    "load",
]
_MODULES = {
    "session.results": ("Delta", "Reply", "ScoreReply"),
    "policies.base": ("ScoredPolicy",),
    "policies.entries": ("Entries",),
    "evaluation.check.conformance": ("check_policy",),
    "runtime.stream": ("Stream",),
    "runtime.runtime": ("Runtime", "load"),
    "runtime.session": ("Session",),
}


def __getattr__(name: str) -> object:
    """Import a public name on first use, so that commands which need no torch start without it."""
    for module, names in _MODULES.items():
        if name in names:
            return getattr(importlib.import_module(f"kvkeep.{module}"), name)
    raise AttributeError(f"module 'kvkeep' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
