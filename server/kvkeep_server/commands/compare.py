"""`kvkeep compare`."""

import math
from pathlib import Path
from typing import Annotated, Literal

import typer

from kvkeep.defaults import DEFAULT_MODEL
from kvkeep.errors import InputError
from kvkeep_server import options
from kvkeep_server.progress import progress_bar

Policies = Annotated[
    list[str] | None,
    typer.Option(
        metavar="SPEC",
        help="May be repeated. Default: window, sink, h2o, snapkv, fade and the plug-ins (recall: sink).",
    ),
]
Budgets = Annotated[
    list[int] | None,
    typer.Option(
        min=1,
        metavar="ENTRIES",
        help="For each spec that states no size. May be repeated. Default: 1/16, 1/8 and 1/4 of --end (recall: 256).",
    ),
]
Gap = Annotated[float | None, typer.Option(min=0, metavar="NATS", help="The loss over full's to accept. Default: 0.1.")]
Start = Annotated[int | None, typer.Option(min=1, help="The first token scored. Default: the largest cache's size.")]
End = Annotated[
    int | None,
    typer.Option(min=1, help="Tokens in a sequence. Default: 2048 (recall: 4096), or as many as there can be."),
]
Task = Annotated[
    Literal["loss", "recall"], typer.Option(help="recall plants facts in the text, and then asks for them.")
]
Sequences = Annotated[
    int | None, typer.Option(min=1, help="Cut from each text's start. Default: as many as make 2048 tokens.")
]
Against = Annotated[
    str | None, typer.Option(metavar="SPEC", help="The baseline that each other policy is paired with. Default: sink.")
]
Reference = Annotated[
    str | None,
    typer.Option(
        metavar="SPEC", help="What gaps and KL are from. One that evicts lets --end pass the context. Default: full."
    ),
]


def compare(
    texts: Annotated[list[Path], typer.Argument(metavar="TEXT...", help="Text files like what the model will read.")],
    model: options.ModelName = DEFAULT_MODEL,
    task: Task = "loss",
    policy: Policies = None,
    budget: Budgets = None,
    against: Against = None,
    reference: Reference = None,
    gap: Gap = None,
    start: Start = None,
    end: End = None,
    sequences: Sequences = None,
    seed: Annotated[int | None, typer.Option(help="Of the recall task's facts. Default: 0.")] = None,
    out: Annotated[Path, typer.Option(metavar="DIR", help="For the result files.")] = Path("kvkeep-results"),
    plugin: options.Plugins = None,
    shares: options.Shares = None,
    weights: options.Weights = "auto",
    kv: options.Kv = "auto",
    device: options.Device = "auto",
    threads: options.Threads = None,
) -> None:
    """Measure policies and budgets on your text, and name the smallest cache that is good enough."""
    from kvkeep.models.load import load_model
    from kvkeep.policies.registry import Registry
    from kvkeep.quality.candidates import default_policies
    from kvkeep.quality.compare import summarise
    from kvkeep.quality.compare_plan import plan_comparison
    from kvkeep.quality.compare_tables import compare_tables
    from kvkeep.quality.measuring import measure, write_token_table
    from kvkeep.quality.plots import compare_plot
    from kvkeep.quality.recall_report import recall_plot, recall_table
    from kvkeep.quality.recall_task import plan_recall, run_recall
    from kvkeep.quality.report import check_writable, write_report, writing_in
    from kvkeep.text.files import read_text

    for_loss = {"gap": gap, "start": start, "sequences": sequences, "against": against, "reference": reference}
    others = for_loss if task == "recall" else {"seed": seed}
    if name := next((name for name, value in others.items() if value is not None), None):
        raise InputError(f"--{name} means nothing to --task {task}; leave it out", name)
    if not math.isfinite(gap := 0.1 if gap is None else gap):
        raise InputError(f"--gap is {gap}; give a number of nats, such as 0.1", "gap")
    if task == "recall" and len(texts) > 1:
        raise InputError(f"--task recall takes one text, not {len(texts)}; run it once for each", "text")
    contents, registry = {str(path): read_text(path) for path in texts}, Registry(plugin or ())
    policies = list(map(registry.parse, policy or ()))
    baseline, yardstick = (registry.parse(spec) if spec else None for spec in (against, reference))
    loaded = load_model(model, weights=weights, kv=kv, device=device, threads=threads, shares=shares)
    if task == "recall":
        ((source, content),) = contents.items()
        asking = plan_recall(loaded, content, source, policies, budget or (), end, seed or 0)
        check_writable(out)
        with progress_bar("asking", asking.steps) as advance:
            answers = run_recall(loaded, asking, advance)
        print(recall_table(answers))
        print(write_report(out, "recall", answers, recall_plot(answers)))
        return
    policies = policies or default_policies(registry, bool(loaded.shares))
    plan = plan_comparison(loaded, contents, policies, budget or (), start, end, sequences, baseline, yardstick)
    check_writable(out)
    with progress_bar("measuring", plan.tokens) as advance:
        measured = measure(loaded, plan, advance)
    result = summarise(loaded, plan, measured, gap)
    print(compare_tables(result))
    with writing_in(out), (table := out / "compare-tokens.csv").open("w", encoding="utf-8") as file:
        write_token_table(file, plan, measured)
    print(f"{write_report(out, 'compare', result, compare_plot(result))}, and each token's figures to {table}")
