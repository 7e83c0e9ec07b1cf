"""`kvkeep study`: runs the founding experiment on any model. `Study` also defines the layout of the JSON output."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from kvkeep.cache.sizing import occupied_bytes
from kvkeep.errors import InputError
from kvkeep.evaluation.intervals import Interval, Samples
from kvkeep.evaluation.report import Setup
from kvkeep.evaluation.sequences import cut, first_tokens
from kvkeep.evaluation.study import experiment
from kvkeep.evaluation.study.experiment import CONTROL, FULL, LENGTH, MIDDLE, SIZE, STARTS, WINDOW, block, first, window
from kvkeep.evaluation.study.verdicts import Verdict, verdicts
from kvkeep.evaluation.study.weights import weight_size
from kvkeep.evaluation.train.folder import HELD_OUT
from kvkeep.models.load import Model
from kvkeep.policies.base import Policy

# Reading one sequence under all the policies takes a hub model seconds, but the character model only about 50 ms.
DEFAULT_SEQUENCES, HELD_OUT_SEQUENCES = 16, 256
MEMORY_ENTRIES = WINDOW, WINDOW + SIZE, WINDOW + 2 * SIZE, LENGTH, 1024


@dataclass(frozen=True)
class Loss:
    policy: str
    entries: int
    loss: float
    difference: Interval  # this loss minus that of the table's baseline


@dataclass(frozen=True)
class LossTable:
    baseline: str
    first_query: int
    rows: list[Loss]


@dataclass(frozen=True)
class Mass:
    policy: str
    start: int
    size: int
    first_query: int
    uniform: float
    mass: Interval  # the mean over layers
    by_layer: list[float]


@dataclass(frozen=True)
class Memory:
    entries: int
    bytes: int
    share_of_weights: float


@dataclass(frozen=True)
class Study:
    setup: Setup
    parameters: int
    weight_bytes: int
    windows: LossTable
    first: LossTable
    rivals: LossTable
    blocks: LossTable
    control: LossTable
    attention: list[Mass]  # position 0, and then each kept block
    memory: list[Memory]
    verdicts: list[Verdict]


def held_out_text(model: Model) -> Path:
    if not (path := model.folder / HELD_OUT).exists():
        raise InputError(f"{model.name} has no held-out text, as models from kvkeep train do; give a text file", "text")
    return path


def study_sequences(model: Model, text: str, source: str, most: int | None) -> list[list[int]]:
    if model.shape.context < LENGTH:
        raise InputError(f"a study needs a context of {LENGTH}, and this model's is {model.shape.context}", "model")
    most = most or (HELD_OUT_SEQUENCES if (model.folder / HELD_OUT).exists() else DEFAULT_SEQUENCES)
    tokens = first_tokens(model.tokenizer, text, source, most * LENGTH)
    if len(sequences := cut(model.tokenizer, tokens, LENGTH)[:most]) < 2:
        needed = f"a study needs two sequences of {LENGTH}"
        raise InputError(f"{source} has {len(tokens)} tokens, and {needed}; give a longer text", "text")
    return sequences


def run_study(model: Model, sequences: list[list[int]], source: str, advance: Callable[[int], None]) -> Study:
    found, (parameters, weight_bytes) = experiment.measure(model, sequences, advance), weight_size(model)

    def table(baseline: Policy, policies: list[Policy], query: int = 0) -> LossTable:
        against, losses = found.loss(baseline, query), [found.loss(policy, query) for policy in policies]
        rows = [
            Loss(str(policy), policy.limit or LENGTH, float(loss.mean()), Interval.of(loss - against))
            for policy, loss in zip(policies, losses, strict=True)
        ]
        return LossTable(str(baseline), query, rows)

    def mass(policy: Policy, start: int, size: int, uniform: float, samples: Samples) -> Mass:
        query, overall = experiment.ATTENTION_FROM[policy], Interval.of(samples.mean(1))
        return Mass(str(policy), start, size, query, uniform, overall, samples.mean(0).tolist())

    def memory(entries: int) -> Memory:
        size = occupied_bytes(model.backend, entries, entries)
        return Memory(entries, size, size / weight_bytes)

    return Study(
        Setup.of(model, source, sequences),
        parameters,
        weight_bytes,
        windows=table(FULL, [*map(window, experiment.WINDOWS), FULL]),
        first=table(window(), [window(), *map(first, experiment.FIRSTS)]),
        rivals=table(first(SIZE), [first(SIZE), block(MIDDLE), window(WINDOW + SIZE)]),
        blocks=table(window(), list(map(block, STARTS))),
        control=table(window(), list(map(block, STARTS)), CONTROL),
        attention=[
            mass(FULL, 0, 1, experiment.UNIFORM_SINK_MASS, found.sink_mass()),
            *(mass(block(at), at, SIZE, experiment.UNIFORM_BLOCK_MASS, found.block_mass(at)) for at in STARTS),
        ],
        memory=list(map(memory, MEMORY_ENTRIES)),
        verdicts=verdicts(found),
    )
