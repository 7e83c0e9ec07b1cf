"""Bounds on a run's figures, which decide its exit status."""

import math
from dataclasses import asdict, dataclass
from typing import Any, Literal, Self

from kvkeep.errors import InputError
from kvkeep_server.tools.load.tally import Group


def flatten(figures: dict[str, Any]) -> dict[str, float | None]:
    flat: dict[str, float | None] = {}
    for name, value in figures.items():
        flat |= {f"{name}.{part}": value[part] for part in value} if isinstance(value, dict) else {name: value}
    return flat


FIGURES = list(flatten(Group().figures(seconds=1)))


@dataclass(frozen=True)
class Threshold:
    figure: str
    bound: Literal["min", "max"]
    limit: float

    @classmethod
    def parse(cls, bound: Literal["min", "max"], text: str) -> Self:
        figure, _, number = (part.strip() for part in text.partition("="))
        if figure not in FIGURES:
            raise InputError(f"--{bound}: unknown figure {figure!r:.80}; the known ones are {', '.join(FIGURES)}")
        try:
            limit = float(number)
        except ValueError:
            limit = math.nan
        if not math.isfinite(limit):
            raise InputError(f"--{bound} {figure} needs a plain number; write --{bound} {figure}=0.5")
        return cls(figure, bound, limit)

    def check(self, figures: dict[str, Any]) -> dict[str, Any]:
        """Return this threshold with the measured value and whether it passed. An unmeasured figure fails."""
        value = flatten(figures)[self.figure]
        passed = value is not None and (value >= self.limit if self.bound == "min" else value <= self.limit)
        return asdict(self) | {"value": value, "passed": passed}
