"""A buffer for a stretch of a panel's weights, once they are unpacked to 8 bits and their scales to floats."""

from functools import partial
from typing import Any

from llvmlite import ir

from kvkeep.backends.cpu.memory import I8, I64, pointer
from kvkeep.backends.cpu.tiles import PANEL
from kvkeep.backends.cpu.unpacking import Group

STRETCH = 4  # groups in the buffer, which is a whole number of any format's steps. More were measured to gain nothing.
VECTOR_BYTES = 4 * PANEL
GROUP_BYTES = 12 * VECTOR_BYTES  # 8 quads and, at most, 2 multipliers, a scale and a minimum


class Unpacked:
    """Emits the buffer's stores and loads. A load may take the columns of several strips at once."""

    def __init__(self, b: Any) -> None:
        with b.goto_entry_block():
            room = b.alloca(I8, STRETCH * GROUP_BYTES)
        room.align = 64
        self._b, self._address = b, b.ptrtoint(room, I64)

    def store(self, group: Group, place: Any, column: Any) -> None:
        """Unpack one strip's group. All the groups in a buffer must be of one format."""
        integers, address = group.integers, self._address_of(place, column)
        self._example, self._elements = group, []
        for index, lazy in enumerate(filter(None, [*integers.quads, *integers.multipliers, *group[1:]])):
            vector = lazy()
            self._b.store(vector, pointer(self._b, address, vector.type, index * VECTOR_BYTES), align=64)
            self._elements.append(vector.type.element)

    def load(self, place: Any, column: Any, columns: int) -> Group:
        b, integers, address = self._b, self._example.integers, self._address_of(place, column)

        def vector(index: int, element: Any) -> Any:
            return b.load(pointer(b, address, ir.VectorType(element, columns), index * VECTOR_BYTES), align=64)

        vectors = (partial(vector, *each) for each in enumerate(self._elements))
        quads, multipliers = ([next(vectors) for _ in each] for each in (integers.quads, integers.multipliers))
        return Group(integers._replace(quads=quads, multipliers=multipliers, columns=columns), *vectors)

    def _address_of(self, place: Any, column: Any) -> Any:
        b = self._b
        return b.add(self._address, b.add(b.mul(place, I64(GROUP_BYTES)), b.mul(column, I64(4))))
