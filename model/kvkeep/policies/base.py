"""What every policy has, and the two kinds: those that choose by position and those that choose by score."""

from abc import abstractmethod
from typing import Annotated, Any, ClassVar, Literal, Self, cast

from pydantic import BaseModel, ConfigDict, Field
from torch import Tensor

from kvkeep.errors import InputError
from kvkeep.policies.entries import Entries

DEFAULT_SIZE = 1024
DEFAULT_FIRST = 4
LARGEST = 1 << 40

Count = Annotated[int, Field(ge=0, le=LARGEST)]
Size = Annotated[int, Field(ge=1, le=LARGEST)]
First = Annotated[
    Count | Literal["auto"],
    Field(description="The first positions, which are never evicted. auto: the system message in a chat, else 4."),
]
Recall = Annotated[
    Count, Field(description="Tokens of evicted text that may be read again before a turn; half the window at most.")
]


class Policy(BaseModel):
    """Frozen parameters. Caches take only what `resolve` gives, in which every parameter is a number."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    name: str

    def resolve(self, context: int, first: int = DEFAULT_FIRST, has_shares: bool = True) -> Self:
        """Fill in the defaults for a model's context length and a session's `first: auto`, and check the result.

        Without calibrated shares, `spread: auto` becomes `even`.
        """
        filled: dict[str, Any] = self._defaults(min(DEFAULT_SIZE, context // 2))
        if getattr(self, "first", None) == "auto":
            filled["first"] = first
        if self.wants_calibration and not has_shares and getattr(self, "spread", None) == "auto":
            filled["spread"] = "even"
        resolved = self.model_copy(update=filled)
        resolved._check(context)
        return resolved

    @property
    def limit(self) -> int | None:
        """The most entries that the cache holds, or None if it never evicts."""
        return None

    @property
    def pinned(self) -> range:
        """The positions that are never evicted."""
        return range(0)

    @property
    def pin_room(self) -> int:
        """How many tokens requests may pin, beside `pinned`."""
        return LARGEST

    @property
    def wants_calibration(self) -> bool:
        """Whether `Entries.calibrated_shares` is to have the shares that `kvkeep calibrate` found for the model."""
        return False

    @property
    def recall_tokens(self) -> int:
        return getattr(self, "recall", 0)

    @property
    def recall_window(self) -> int:
        """The newest tokens that the model can be counted on to see.

        Recalled text and its question must fit in them.
        """
        return getattr(self, "window", 0)

    def spec(self) -> dict[str, Any]:
        fields = self.model_dump(mode="json")
        return dict(sorted(fields.items(), key=lambda field: {"name": 0, "window": 2, "recall": 3}.get(field[0], 1)))

    def evicts_like(self, other: "Policy") -> bool:
        return self.spec() | {"recall": 0} == other.spec() | {"recall": 0}

    def __str__(self) -> str:
        spec = self.spec()
        parameters = [
            f"{key}={value}" for key, value in spec.items() if key != "name" and (key, value) != ("recall", 0)
        ]
        return f"{self.name}:{','.join(parameters)}" if parameters else self.name

    def _defaults(self, size: int) -> dict[str, int]:
        return {}

    def _check(self, context: int) -> None:
        if self.limit is None:
            return
        if self.limit > context:
            self._refuse(f"it keeps {self.limit} entries, more than the model's context of {context}; choose fewer")
        if self.recall_tokens > (most := self.recall_window // 2):
            self._refuse(f"recall may be half the window, {most}, at most; lower recall or widen the window")

    def _refuse(self, reason: str) -> None:
        raise InputError(f"policy {self}: {reason}", "policy")


class PositionalPolicy(Policy):
    """Position t sees the `pinned` positions and [t - window + 1, t]."""

    window: Size = Field(DEFAULT_SIZE, description="The newest positions that each token sees, itself included.")
    recall: Recall = 0

    @property
    def limit(self) -> int:
        return len(self.pinned) + self.window

    @property
    def pin_room(self) -> int:
        return self.window - 1  # a token must see itself

    def _defaults(self, size: int) -> dict[str, int]:
        return {} if "window" in self.model_fields_set else {"window": size}


class ScoredPolicy(Policy):
    """Whenever the cache is full, evicts the `stride` entries with the lowest scores, in each K/V head by itself.

    A subclass gives `name` a default and writes `score`. Any fields that it adds become parameters of its spec. The
    other hooks are optional, and cost nothing unless they are set. One that depends on a parameter can be a property.
    """

    # Whose attention `Entries.attention` sums: none, that of the newest so many queries, or of "all".
    attention_queries: ClassVar[int | Literal["all"]] = 0
    # True: a kept entry stays as far from the newest token as it really is. False: the gaps between entries close.
    true_distances: ClassVar[bool] = False
    # How many of the newest tokens' queries `Entries.queries` has.
    queries_kept: ClassVar[int] = 0

    budget: Size = Field(DEFAULT_SIZE, description="The most entries that the cache holds.")
    first: First = "auto"
    window: Count | None = Field(None, description="The newest entries, which are not evicted. Default: budget / 2.")
    stride: Size | None = Field(None, description="Entries evicted at a time. Default: budget / 8.")
    recall: Recall = 0

    @abstractmethod
    def score(self, entries: Entries) -> Tensor:
        """[layers, kv_heads, entries]. High scores stay, and ties go to the newer entry."""

    @property
    def attention_half_life(self) -> float | None:
        """With `attention_queries = "all"`: after this many tokens, a query's attention counts half.

        None: no fading.
        """
        return None

    def default_window(self, budget: int) -> int:
        """The `window` of a spec that gives none."""
        return budget // 2

    def head_shares(self, entries: Entries, scores: Tensor) -> Tensor | None:
        """[layers, kv_heads]: the heads keep entries in proportion to these numbers. None: all keep the same.

        In `scores`, the protected entries have infinity and the padding has minus infinity.
        """
        return None

    def merge_evicted(self, entries: Entries, kept: Tensor) -> tuple[Tensor | None, Tensor | None]:
        """Return new values and new attention biases for the entries where `kept` is true. None: no change.

        They have the shapes of `entries.values` and `entries.biases`.
        """
        return None, None

    @property
    def limit(self) -> int:
        return self.budget

    @property
    def pinned(self) -> range:
        return range(cast(int, self.first))

    @property
    def pin_room(self) -> int:
        return self.budget - len(self.pinned) - cast(int, self.window) - cast(int, self.stride)

    def _defaults(self, size: int) -> dict[str, int]:
        budget = self.budget if "budget" in self.model_fields_set else size
        window = self.default_window(budget) if self.window is None else self.window
        return {"budget": budget, "window": window, "stride": self.stride or max(1, budget // 8)}

    def _check(self, context: int) -> None:
        super()._check(context)
        if (needed := len(self.pinned) + cast(int, self.window) + cast(int, self.stride)) > self.budget:
            self._refuse(f"first + window + stride is {needed}, more than the budget; raise it or lower one of them")


def overrides(policy: ScoredPolicy, hook: str) -> bool:
    return getattr(type(policy), hook) is not getattr(ScoredPolicy, hook)
