"""The description of one GGUF architecture. Each file in `families/` has one or more."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from kvkeep.models.gguf.keys import Keys
from kvkeep.models.gguf.listing import Listing
from kvkeep.models.gguf.naming import Naming
from kvkeep.models.gguf.tensors import GgufTensors


@dataclass(frozen=True)
class Architecture:
    model_type: str  # of the original model's config.json
    config: Callable[[Keys, GgufTensors], dict[str, Any]]  # makes the rest of that config
    naming: Naming = field(default_factory=Naming)
    arrange: Callable[[Listing, Keys], None] = lambda listing, keys: None  # splits or drops tensors, in place
