"""What a scored policy is shown."""

from collections.abc import Callable
from functools import cached_property

from torch import Tensor


class Entries:
    """A cache's entries, oldest first. Every tensor is a copy, made when it is first asked for.

    kvkeep makes these; a policy only reads them.
    """

    def __init__(
        self, positions: Tensor, attention: Tensor | None, keys: Callable[[], Tensor], values: Callable[[], Tensor]
    ) -> None:
        self._positions, self._attention, self._keys, self._values = positions, attention, keys, values

    @cached_property
    def keys(self) -> Tensor:
        """float32 [layers, kv_heads, entries, head_dim], rotated by slot. Rotary pairs are adjacent channels."""
        return self._keys()

    @cached_property
    def values(self) -> Tensor:
        """float32 [layers, kv_heads, entries, head_dim]."""
        return self._values()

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
