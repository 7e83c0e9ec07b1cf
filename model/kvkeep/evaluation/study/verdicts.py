"""Judges each claim of the founding experiment by the confidence interval of a paired difference."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

from kvkeep.evaluation.intervals import Interval, Samples
from kvkeep.evaluation.study import experiment
from kvkeep.evaluation.study.experiment import CONTROL, MIDDLE, SIZE, WINDOW, Measurements, block, first, window


@dataclass(frozen=True)
class Verdict:
    name: str
    claim: str
    outcome: Literal["holds", "reversed", "unclear"]
    difference: Interval  # below zero if the claim is true


def judge(name: str, claim: str, *differences: Samples) -> Verdict:
    """Judge the claim that every difference is below zero. The least favourable difference decides the verdict."""
    intervals = [Interval.of(samples) for samples in differences]
    if (worst := max(intervals, key=lambda interval: interval.low)).low > 0:
        return Verdict(name, claim, "reversed", worst)
    worst = max(intervals, key=lambda interval: interval.high)
    return Verdict(name, claim, "holds" if worst.high < 0 else "unclear", worst)


def verdicts(found: Measurements) -> list[Verdict]:
    loss, four, middle, wider = found.loss, first(SIZE), block(MIDDLE), window(WINDOW + SIZE)
    last, sweep = block(max(experiment.STARTS)), [*map(window, experiment.WINDOWS), experiment.FULL]
    return [
        judge(
            "wider_window",
            "Each wider window lowers the loss",
            *(loss(wide) - loss(narrow) for narrow, wide in pairwise(sweep)),
        ),
        judge("first_help", "The first four help a window", loss(four) - loss(window())),
        judge("first_beat_wider", "The first four beat a window wider by four", loss(four) - loss(wider)),
        judge("first_beat_middle", "The first four beat four from the middle", loss(four) - loss(middle)),
        judge("first_beat_late", "The first four beat the latest block", loss(four) - loss(last)),
        judge(
            "control_first_beat_middle",
            "Control: the first four beat four from the middle",
            loss(four, CONTROL) - loss(middle, CONTROL),
        ),
        judge(
            "control_first_beat_late",
            "Control: the first four beat the latest block",
            loss(four, CONTROL) - loss(last, CONTROL),
        ),
        judge("sixteen_worse", "The first sixteen are worse than the first eight", loss(first(8)) - loss(first(16))),
        judge(
            "no_sink",
            "No layer gives position 0 more than uniform attention",
            *(found.sink_mass() - experiment.UNIFORM_SINK_MASS).T,
        ),
        judge(
            "first_less_attended",
            "The first four get less attention than the middle four",
            (found.block_mass(0) - found.block_mass(MIDDLE)).mean(1),
        ),
    ]
