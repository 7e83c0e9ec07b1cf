"""What every policy has, and the two kinds: those that choose by position and those that choose by score."""

from abc import abstractmethod
from functools import partial
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self, cast

from pydantic import BaseModel, ConfigDict, Field, PlainSerializer, PlainValidator
from torch import Tensor

from kvkeep.errors import ContextError, InputError
from kvkeep.policies.entries import Entries
from kvkeep.policies.remedies import Changes, Fault, describe, remedies
from kvkeep.spans import Span, merged, total

DEFAULT_SIZE = 1024
DEFAULT_FIRST = 4
LARGEST = 1 << 40

Count = Annotated[int, Field(ge=0, le=LARGEST)]
Size = Annotated[int, Field(ge=1, le=LARGEST)]
First = Annotated[
    Count | Literal["auto"],
    Field(description="The first positions, which are never evicted. auto: the system message in a chat, else 4."),
]
System = Annotated[
    Count,
    Field(
        description="The first positions, kept on top of the budget. Default: a chat's system message and tools.",
        json_schema_extra=lambda schema: schema.update(default=None),
    ),
]
Recall = Annotated[
    Count, Field(description="Tokens of evicted text that may be read again before a turn; half the window at most.")
]


class Opening(NamedTuple):
    """How a stream begins, which decides what `first: auto` means and what `system` is by default."""

    first: int = DEFAULT_FIRST  # the tokens of the system message and the tools, and never fewer than the default
    system_from: Literal["nobody", "template", "request"] = "nobody"  # who wrote that system message


PLAIN_TEXT = Opening()


class Policy(BaseModel):
    """Frozen parameters. Caches take only what `resolve` gives, in which every parameter is a number."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    name: str

    _UNSAID: ClassVar[tuple[tuple[str, int], ...]] = (("recall", 0),)  # defaults that a spec's text leaves out

    def resolve(
        self, context: int, opening: Opening = PLAIN_TEXT, has_shares: bool = True, allowance: int | None = None
    ) -> Self:
        """Fill in the defaults for a model's context length and a stream's opening, and check the result.

        Without shares, `spread: auto` becomes `even`. `allowance` is the most entries that memory allows
        one session.
        """
        filled = partial(self._filled, context, opening, has_shares, allowance or context)
        resolved = filled({})
        if faults := resolved._faults(context):
            found = ", or ".join(map(describe, remedies(lambda changes: filled(changes)._faults(context))))
            remedy = f"use {found}" if found else "choose smaller sizes"
            raise InputError(f"policy {resolved}: {faults[0].reason}; {remedy}", "policy")
        return resolved if opening.system_from == "nobody" else self._around_system(resolved, context, opening)

    @property
    def limit(self) -> int | None:
        """The most entries that the cache holds, or None if it never evicts."""
        return None

    @property
    def pinned(self) -> list[Span]:
        """The positions that are never evicted."""
        return merged((0, getattr(self, name, 0)) for name in ("first", "system"))

    @property
    def pin_room(self) -> int:
        """How many tokens requests may pin, beside `pinned`."""
        return self.question_room

    @property
    def question_room(self) -> int:
        """How many tokens requests' pins and the open question may take together."""
        return LARGEST

    @property
    def plain_entries(self) -> int:
        """How many tokens the cache only appends, before it first evicts or sums attention."""
        return LARGEST

    @property
    def wants_calibration(self) -> bool:
        """Whether `Entries.calibrated_shares` is to have the model's shares, whether calibrated or estimated."""
        return False

    @property
    def name_and_size(self) -> tuple[str, int]:
        """The policy's name, and its budget or window. These two do not depend on the system message."""
        return self.name, getattr(self, "budget", getattr(self, "window", 0))

    @property
    def recall_tokens(self) -> int:
        return getattr(self, "recall", 0)

    def most_recalled_in_reply(self, reply_tokens: int) -> int:
        """Return how many tokens recall may add to a reply of this length. This bounds the time per token."""
        return 2 * self.recall_tokens + 3 * reply_tokens if self.recall_tokens else 0

    @property
    def recall_window(self) -> int:
        """The newest tokens that the model can be counted on to see.

        Recalled text and its question must fit in them.
        """
        return getattr(self, "window", 0)

    def spec(self) -> dict[str, Any]:
        fields = self.model_dump(mode="json", exclude={"system"} - self.model_fields_set)
        return dict(sorted(fields.items(), key=lambda field: {"name": 0, "window": 2, "recall": 3}.get(field[0], 1)))

    def evicts_like(self, other: "Policy") -> bool:
        return self.spec() | {"recall": 0} == other.spec() | {"recall": 0}

    def __str__(self) -> str:
        spec = self.spec()
        parameters = [
            f"{key}={value}" for key, value in spec.items() if key != "name" and (key, value) not in self._UNSAID
        ]
        return f"{self.name}:{','.join(parameters)}" if parameters else self.name

    def _filled(self, context: int, opening: Opening, has_shares: bool, allowance: int, changes: Changes) -> Self:
        """Return the policy with these changes to its spec, and then with its defaults filled in."""
        policy = self.model_copy(update=changes) if changes else self
        defaults: dict[str, Any] = policy._defaults(self._default_size(context, allowance))
        if getattr(policy, "first", None) == "auto":
            defaults["first"] = opening.first if opening.system_from == "nobody" else DEFAULT_FIRST
        if self.wants_calibration and not has_shares and getattr(self, "spread", None) == "auto":
            defaults["spread"] = "even"
        return policy.model_copy(update=defaults)

    def _default_size(self, context: int, allowance: int) -> int:
        return min(DEFAULT_SIZE, context // 2)

    def _defaults(self, size: int) -> dict[str, int]:
        return {}

    def _around_system(self, plain: Self, context: int, opening: Opening) -> Self:
        """Put the system message on top of the budget, and shrink the rest to fit the context.

        `plain` is this policy as it resolves for plain text.
        """
        return plain

    def _faults(self, context: int) -> list[Fault]:
        """List what is wrong with a policy whose defaults have been filled in."""
        faults, size = [], "budget" if hasattr(self, "budget") else "window"
        if (self.limit or 0) > context:
            reason = f"it keeps {self.limit} entries, more than the model's context of {context}"
            faults.append(Fault("context", reason, self._levers(**{size: 1}, first=0, size=0, system=0)))
        if self.recall_tokens > (most := self.recall_window // 2):
            reason = f"recall may be {most} at most, which is half of the newest tokens that this cache can count on"
            faults.append(Fault("recall", reason, self._levers(recall=0, budget=context, window=context)))
        return faults

    def _levers(self, **furthest: int) -> dict[str, tuple[int, int]]:
        """Return a `Fault`'s levers, for those of these parameters that the policy has."""
        values = {name: getattr(self, name, None) for name in furthest}
        return {name: (value, furthest[name]) for name, value in values.items() if isinstance(value, int)}


# A policy as a field of saved data: its spec. The validation context is the function that parses one.
SavedPolicy = Annotated[
    Policy,
    PlainValidator(lambda spec, info: cast(Any, info.context)(spec)),
    PlainSerializer(lambda policy: policy.spec()),
]


class PositionalPolicy(Policy):
    """Position t sees the `pinned` positions and [t - window + 1, t]."""

    window: Size = Field(DEFAULT_SIZE, description="The newest positions that each token sees, itself included.")
    recall: Recall = 0

    @property
    def limit(self) -> int:
        return total(self.pinned) + self.window

    @property
    def question_room(self) -> int:
        return self.window - 1  # a token must see itself

    @property
    def plain_entries(self) -> int:
        return self.window + total(span for span in self.pinned if span[0] == 0)

    def _defaults(self, size: int) -> dict[str, int]:
        return {} if "window" in self.model_fields_set else {"window": size}

    def _around_system(self, plain: Self, context: int, opening: Opening) -> Self:
        # A policy without `first` is a control in experiments, so it pins no text that the request did not send.
        pins_system = (
            opening.system_from == "request" and "system" in {*type(self).model_fields} - self.model_fields_set
        )
        wanted = {"first": getattr(self, "first", 0) == "auto", "system": pins_system}
        pinning = plain.model_copy(update={name: opening.first for name, is_wanted in wanted.items() if is_wanted})
        window = min(plain.window, _room_beside_system(context, total(pinning.pinned)))
        return pinning.model_copy(update={"window": window, "recall": min(plain.recall, window // 2)})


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
    system: System = 0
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
        return self.budget + self.system

    @property
    def pin_room(self) -> int:
        return self.question_room - cast(int, self.window)

    @property
    def question_room(self) -> int:
        return self.limit - total(self.pinned) - cast(int, self.stride)

    @property
    def plain_entries(self) -> int:
        return 0

    def _defaults(self, size: int) -> dict[str, int]:
        budget = self.budget if "budget" in self.model_fields_set else size
        return {"budget": budget} | self._defaults_within(budget)

    def _defaults_within(self, room: int) -> dict[str, int]:
        """The parameters that divide `room` entries."""
        window = self.default_window(room) if self.window is None else self.window
        return {"window": window, "stride": self.stride or max(1, room // 8)}

    def _around_system(self, plain: Self, context: int, opening: Opening) -> Self:
        if self.first != "auto":
            return plain
        system = self.system if "system" in self.model_fields_set else min(opening.first, context - plain.budget)
        room = _room_beside_system(plain.budget + system, max(opening.first, system))
        sizes = self._defaults_within(min(room, plain.budget))
        if sizes["window"] + sizes["stride"] > room:
            sizes |= {"window": min(sizes["window"], room // 2), "stride": min(sizes["stride"], max(1, room // 8))}
        fitted = plain.model_copy(update=sizes | {"first": opening.first} | ({"system": system} if system else {}))
        return fitted.model_copy(update={"recall": min(fitted.recall, fitted.recall_window // 2)})

    def _faults(self, context: int) -> list[Fault]:
        if self.pin_room >= 0:
            return super()._faults(context)
        reason = f"first + window + stride is {self.budget - self.pin_room}, more than the budget"
        levers = self._levers(budget=context, window=0, stride=1, first=0)
        return [*super()._faults(context), Fault("layout", reason, levers)]


def _room_beside_system(entries: int, pinned: int) -> int:
    if entries - pinned < 2:
        problem = f"the system message and the tools have {pinned} tokens, and the cache can hold {entries}"
        raise ContextError(f"{problem}; shorten them", "messages")
    return entries - pinned


def overrides(policy: ScoredPolicy, hook: str) -> bool:
    return getattr(type(policy), hook) is not getattr(ScoredPolicy, hook)
