"""The recall task's results, as a table and as a chart."""

from matplotlib.figure import Figure

from kvkeep.evaluation.compare.recall_task import RecallComparison, RecallResult
from kvkeep.evaluation.report import format_table

KINDS = {"direct": "asked in\nits words", "reworded": "asked in\nother words", "corrected": "corrected\nlater"}


def _counts(result: RecallResult, kind: str) -> tuple[int, int, int]:
    """Count the questions of one kind: those answered right, those whose answer was recalled, and all."""
    answers = [answer for answer in result.answers if answer.kind == kind]
    return sum(each.right for each in answers), sum(each.recalled for each in answers), len(answers)


def recall_table(comparison: RecallComparison) -> str:
    def cell(result: RecallResult, kind: str) -> str:
        right, recalled, asked = _counts(result, kind)
        return f"{right} of {asked}" + (f" ({recalled})" if "recall=" in result.policy else "")

    title = (
        f"{comparison.setup}, seed {comparison.seed}\n"
        "Planted facts that the replies gave back, and in brackets those that the recalled text held.\n"
        "full reads as much as the context allows, and is asked only about that.\n"
    )
    rows = [(row.policy, f"{row.tokens_read:,}", *(cell(row, kind) for kind in KINDS)) for row in comparison.results]
    return format_table(title, ["policy", "tokens\nread", *KINDS.values()], rows)


def recall_plot(comparison: RecallComparison) -> Figure:
    results = comparison.results
    figure = Figure(figsize=(9, 1.5 + 0.6 * len(results)), layout="constrained")
    axes = figure.subplots()
    for rank, (kind, name) in enumerate(KINDS.items()):
        shares = [100 * right / max(1, asked) for right, _, asked in (_counts(row, kind) for row in results)]
        axes.barh([at + 0.27 * (rank - 1) for at in range(len(results))], shares, 0.25, label=name.replace("\n", " "))
    axes.set_yticks(range(len(results)), [row.policy for row in results], parse_math=False)
    axes.set(xlim=(0, 100), xlabel="facts given back (%)")
    axes.invert_yaxis()
    figure.legend(loc="outside upper center", ncols=len(KINDS), frameon=False)
    return figure
