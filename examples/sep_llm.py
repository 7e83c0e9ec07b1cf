"""SepLLM (arXiv 2412.12094): a sentence's meaning gathers in the punctuation that ends it, so keep that.

The paper gives separators a store of fixed size, and drops all other old tokens at once. Here those fill whatever room
the separators leave, newest first. The paper also trains with this pattern, and this does not.
"""

from typing import Literal

import torch
from pydantic import Field
from torch import Tensor

from kvkeep import Entries, ScoredPolicy


class SepLLM(ScoredPolicy):
    """Keep the first tokens, the newest, and between them the separators."""

    name: Literal["sep-llm"] = "sep-llm"
    separators: str = Field(
        "30-28-47-17-43-42-216-197-198",
        pattern=r"^[0-9]{1,9}(-[0-9]{1,9})*$",
        max_length=2048,
        description="Token ids, joined by -. The default is SmolLM2's . , ? ! ; : space, tab and line feed.",
    )

    def score(self, entries: Entries) -> Tensor:
        separators = torch.tensor(list(map(int, self.separators.split("-"))), device=entries.token_ids.device)
        return torch.isin(entries.token_ids, separators).float()  # ties go to the newer entry
