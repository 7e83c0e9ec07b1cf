"""What a scored policy is shown."""

from collections.abc import Callable
from functools import cached_property
from typing import ClassVar, Protocol

from torch import Tensor


class Details(Protocol):
    """Makes the tensors of `Entries` that few policies need. Each method has the name of its attribute."""

    next_position: int

    def held(self) -> Tensor: ...
    def value_norms(self) -> Tensor: ...
    def token_ids(self) -> Tensor: ...
    def roles(self) -> Tensor: ...
    def queries(self) -> Tensor: ...
    def biases(self) -> Tensor: ...
    def calibrated_shares(self) -> Tensor: ...
    def rotate(self, vectors: Tensor, positions: Tensor) -> Tensor: ...


class Entries:
    """A cache's entries, oldest first. Every tensor is a copy, made when it is first asked for.

    If heads hold unequal numbers, the shorter ones are padded at the start with repeats of their oldest entry. So the
    last column is always the newest entry. kvkeep makes these objects; a policy only reads them.
    """

    ROLES: ClassVar = ("none", "system", "user", "assistant", "tool", "recalled")
    _details: Details

    def __init__(
        self,
        positions: Tensor,
        attention: Tensor | None,
        keys: Callable[[], Tensor],
        values: Callable[[], Tensor],
        details: Details | None = None,
    ) -> None:
        self._positions, self._attention, self._keys, self._values = positions, attention, keys, values
        if details:
            self._details = details

    @cached_property
    def keys(self) -> Tensor:
        """float32 [layers, kv_heads, entries, head_dim], rotated as attention sees them. Rotary pairs are adjacent."""
        return self._keys()

    @cached_property
    def values(self) -> Tensor:
        """float32 [layers, kv_heads, entries, head_dim]."""
        return self._values()

    @cached_property
    def value_norms(self) -> Tensor:
        """float32 [layers, kv_heads, entries]: the same as `values.norm(dim=-1)`, and much quicker."""
        return self._details.value_norms()

    @cached_property
    def positions(self) -> Tensor:
        """int64 [layers, kv_heads, entries]: how many tokens the cache had read before each entry's."""
        return self._positions.clone()

    @cached_property
    def attention(self) -> Tensor:
        """float32 [layers, kv_heads, entries]: summed over `attention_queries`, averaged over the query heads."""
        if self._attention is None:
            raise ValueError('entries.attention needs the class to set attention_queries to a number or "all"')
        return self._attention.float().clone()

    @cached_property
    def held(self) -> Tensor:
        """bool [layers, kv_heads, entries]: true for a real entry, and false for padding."""
        return self._details.held()

    @cached_property
    def token_ids(self) -> Tensor:
        """int64 [layers, kv_heads, entries]."""
        return self._details.token_ids()

    @cached_property
    def roles(self) -> Tensor:
        """int64 [layers, kv_heads, entries]: the role of each entry's message, as an index into `ROLES`."""
        return self._details.roles()

    @cached_property
    def queries(self) -> Tensor:
        """float32 [layers, kv_heads, query heads of each, up to queries_kept, head_dim], oldest first.

        They are scaled and not rotated, so `rotate(queries, position) @ keys.mT` gives attention logits.
        """
        return self._details.queries()

    @cached_property
    def biases(self) -> Tensor:
        """float32 [layers, kv_heads, entries]: what `merge_evicted` last gave each entry, or else 0."""
        return self._details.biases()

    @cached_property
    def calibrated_shares(self) -> Tensor:
        """float32 [layers, kv_heads], with a mean of 1. They are all 1 if the model has no shares."""
        return self._details.calibrated_shares()

    @property
    def next_position(self) -> int:
        """The rotary position that the next token would have beside `keys`."""
        return self._details.next_position

    def rotate(self, vectors: Tensor, positions: Tensor) -> Tensor:
        """Rotate queries or keys [..., head_dim] to rotary `positions`, which broadcast against [...]."""
        return self._details.rotate(vectors, positions)
