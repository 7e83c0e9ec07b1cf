"""Arithmetic on ranges of positions."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from typing import Annotated

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

Position = Annotated[int, Field(ge=0, lt=1 << 32)]  # the bounds are checked when a saved session is read
Span = tuple[Position, Position]  # [start, end)
Spans = Annotated[tuple[Span, ...], Field(fail_fast=True)]


def merged(spans: Iterable[Span]) -> list[Span]:
    """Sort the spans, join those that touch or overlap, and drop empty ones."""
    result: list[Span] = []
    for start, stop in sorted(spans):
        if result and start <= result[-1][1]:
            result[-1] = (result[-1][0], max(stop, result[-1][1]))
        elif start < stop:
            result.append((start, stop))
    return result


def common(some: Iterable[Span], others: Iterable[Span]) -> list[Span]:
    """The positions that are in both."""
    sorted_others = merged(others)
    stops = [stop for _, stop in sorted_others]
    return [
        (max(a, c), min(b, d))
        for a, b in merged(some)
        for c, d in sorted_others[bisect_right(stops, a) : bisect_left(stops, b) + 1]
        if c < b
    ]


def without(some: Iterable[Span], others: Iterable[Span]) -> list[Span]:
    """The positions that are in `some` and not in `others`."""
    some = merged(some)
    edges = [0, *(edge for span in merged(others) for edge in span), some[-1][1] if some else 0]
    return common(some, zip(edges[::2], edges[1::2], strict=True))


def total(spans: Iterable[Span]) -> int:
    """The number of positions in spans that do not overlap."""
    return sum(stop - start for start, stop in spans)


def clipped(spans: Iterable[Span], position: int) -> tuple[Span, ...]:
    """The parts of the spans that lie before `position`."""
    return tuple((start, min(end, position)) for start, end in spans if start < position)


def common_start(one: Sequence[int] | NDArray[np.integer], other: Sequence[int] | NDArray[np.integer]) -> int:
    """The length of the longest start that two sequences have in common."""
    length = min(len(one), len(other))
    differs = np.asarray(one[:length]) != np.asarray(other[:length])
    return int(differs.argmax()) if differs.any() else length
