"""kvkeep's library. What `__all__` lists is its public interface: all that a policy's author needs."""

from kvkeep.policies.base import ScoredPolicy
from kvkeep.policies.entries import Entries

__all__ = ["Entries", "ScoredPolicy"]
