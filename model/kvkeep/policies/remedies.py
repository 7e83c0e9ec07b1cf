"""Finds the parameters that would make a refused spec valid, so that an error can name values that work."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import islice
from typing import NamedTuple

Changes = dict[str, int]


class Fault(NamedTuple):
    """Why a policy's parameters do not fit together."""

    rule: str  # a name for the rule that they break
    reason: str
    # The parameters that may mend it, the likeliest first. Each has its value, and the furthest to which it may move.
    levers: Mapping[str, tuple[int, int]]


def remedies(faults_after: Callable[[Changes], list[Fault]], made: Changes | None = None) -> Iterator[Changes]:
    """Yield the smallest change of each parameter that mends the first fault, with any others that it then needs.

    `faults_after` gives the faults of the spec with some changes. `made` are those that have been settled already.
    """
    if not (faults := faults_after(made := made or {})):
        yield made
        return
    rule, levers = faults[0].rule, {name: lever for name, lever in faults[0].levers.items() if name not in made}

    def mends(name: str, value: int) -> bool:
        return all(fault.rule != rule for fault in faults_after(made | {name: value}))

    steps = [{name: _nearest(partial(mends, name), *lever)} for name, lever in levers.items() if mends(name, lever[1])]
    # If no parameter mends it alone, one goes as far as it can, and the others do the rest.
    steps = steps or [{name: furthest} for name, (value, furthest) in levers.items() if value != furthest][:1]
    for step in steps:
        yield from islice(remedies(faults_after, made | step), 1)


def _nearest(mends: Callable[[int], bool], broken: int, mended: int) -> int:
    while abs(mended - broken) > 1:
        middle = (broken + mended) // 2
        broken, mended = (broken, middle) if mends(middle) else (middle, mended)
    return mended


def describe(changes: Changes) -> str:
    return ",".join(f"{name}={value}" for name, value in changes.items())
