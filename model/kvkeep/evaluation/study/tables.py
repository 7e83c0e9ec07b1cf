"""Formats a study's results as text tables."""

from kvkeep.evaluation.report import format_table
from kvkeep.evaluation.study.experiment import CONTROL, SIZE, WINDOW
from kvkeep.evaluation.study.study import LossTable, Study

OUTCOMES = {"holds": "holds", "reversed": "does not repeat: reversed", "unclear": "does not repeat: within noise"}


def study_tables(study: Study) -> str:
    sink = study.attention[0]
    parts = [
        f"{study.setup}\nLosses are in nats. ± is a 95% confidence interval, paired by sequence.\n",
        _losses("The window alone", study.windows),
        _losses(f"A window of {WINDOW}, plus the first positions", study.first),
        _losses(f"Three ways to spend {SIZE} more entries", study.rivals),
        _losses(f"A window of {WINDOW}, plus a block of {SIZE}", study.blocks),
        _losses(f"Control: only the queries from {CONTROL} on, for which every block is outside", study.control),
        format_table(
            "Attention mass, averaged over layers and heads",
            ["policy", "on positions", "queries from", "mass", "uniform"],
            [
                (
                    row.policy,
                    f"{row.start} to {row.start + row.size - 1}" if row.size > 1 else str(row.start),
                    str(row.first_query),
                    str(row.mass).removeprefix("+"),
                    f"{row.uniform:.4f}",
                )
                for row in study.attention
            ],
        ),
        format_table(
            f"Attention mass on position 0 by layer, where uniform is {sink.uniform:.4f}",
            ["layers", "mass"],
            [
                (f"{at} to {at + len(row) - 1}", " ".join(f"{mass:.4f}" for mass in row))
                for at in range(0, len(sink.by_layer), 10)
                for row in [sink.by_layer[at : at + 10]]
            ],
            labels=2,
        ),
        format_table(
            f"Memory, against {study.parameters:,} parameters in {study.weight_bytes / 2**20:.2f} MiB",
            ["entries", "bytes", "MiB", "of the weights"],
            [
                (f"{row.entries:,}", f"{row.bytes:,}", f"{row.bytes / 2**20:.2f}", f"{row.share_of_weights:.1%}")
                for row in study.memory
            ],
            labels=0,
        ),
        format_table(
            "Verdicts. A claim holds if the whole interval of its difference is below zero.",
            ["claim", "verdict", "difference"],
            [(verdict.claim, OUTCOMES[verdict.outcome], str(verdict.difference)) for verdict in study.verdicts],
            labels=2,
        ),
    ]
    return "\n".join(parts)


def _losses(title: str, table: LossTable) -> str:
    rows = [
        (row.policy, str(row.entries), f"{row.loss:.4f}", "" if row.policy == table.baseline else str(row.difference))
        for row in table.rows
    ]
    return format_table(title, ["policy", "entries", "loss", f"minus {table.baseline}"], rows)
