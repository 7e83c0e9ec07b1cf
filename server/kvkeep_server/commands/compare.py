"""`kvkeep compare`."""

import math
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

import typer

from kvkeep.defaults import DEFAULT_EMBEDDING_MODEL, DEFAULT_MODEL
from kvkeep.errors import InputError
from kvkeep_server import options
from kvkeep_server.progress import progress_bar

Policies = Annotated[
    list[str] | None,
    typer.Option(
        metavar="SPEC",
        help="May be repeated. Default: window, sink, h2o, snapkv, fade and the plug-ins. For lookups: auto and sink.",
    ),
]
Budgets = Annotated[
    list[int] | None,
    typer.Option(
        min=1,
        metavar="ENTRIES",
        help="For each spec that states no size. May be repeated. Default: 1/16, 1/8 and 1/4 of --end (chats: 256).",
    ),
]
Gap = Annotated[float | None, typer.Option(min=0, metavar="NATS", help="The loss over full's to accept. Default: 0.1.")]
Start = Annotated[int | None, typer.Option(min=1, help="The first token scored. Default: the largest cache's size.")]
End = Annotated[
    int | None,
    typer.Option(min=1, help="Tokens in a sequence. Default: 2048 (lookups: 4096), or as many as there can be."),
]
Task = Annotated[
    Literal["loss", "lookups", "recall"] | None,
    typer.Option(
        help="lookups asks about tasks planted in the text. recall asks the questions of a .json of chats. "
        "Default: loss, and then lookups for the best caches."
    ),
]
Sequences = Annotated[
    int | None,
    typer.Option(min=1, help="Cut from each text's start. Default: as many as make 2048 tokens (lookups: 1)."),
]
Kinds = Annotated[
    list[str] | None, typer.Option(metavar="NAME", help="Plant only this kind of task. May be repeated. Default: all.")
]
Points = Annotated[
    float | None, typer.Option(min=0, max=100, help="How far below full's a score of 100 points may be. Default: 5.")
]
Skim = Annotated[
    int | None,
    typer.Option(min=0, metavar="N", help="The newest tokens that a cache reads; 0 is all. Default: as for serve."),
]
Against = Annotated[
    str | None, typer.Option(metavar="SPEC", help="The baseline that each other policy is paired with. Default: sink.")
]
Reference = Annotated[
    str | None,
    typer.Option(
        metavar="SPEC",
        help="What gaps and KL are from; for lookups, it may be none. Default: full.",
    ),
]
# The flags that only some tasks take.
TAKEN_BY = {
    "loss": {"against", "reference", "gap", "start", "end", "sequences"},
    "lookups": {"reference", "points", "end", "sequences", "kind", "seed", "skim", "recall-by"},
    "recall": {"chat", "answers", "recall-by"},
}


def compare(
    texts: Annotated[list[Path], typer.Argument(metavar="TEXT...", help="Text files like what the model will read.")],
    model: options.ModelName = DEFAULT_MODEL,
    task: Task = None,
    policy: Policies = None,
    budget: Budgets = None,
    against: Against = None,
    reference: Reference = None,
    gap: Gap = None,
    start: Start = None,
    end: End = None,
    sequences: Sequences = None,
    kind: Kinds = None,
    points: Points = None,
    skim: Skim = None,
    seed: Annotated[int | None, typer.Option(help="Of the planted tasks. Default: 0.")] = None,
    chat: Annotated[list[str] | None, typer.Option(metavar="ID", help="Use only this chat. May be repeated.")] = None,
    answers: Annotated[
        int | None, typer.Option(min=0, help="How many of the chats' questions the model answers. Default: 100.")
    ] = None,
    recall_by: Annotated[Literal["words", "meaning"] | None, typer.Option(help="Default: words.")] = None,
    embedding_model: Annotated[str, typer.Option(metavar="NAME|PATH", help="As for serve.")] = DEFAULT_EMBEDDING_MODEL,
    out: Annotated[Path, typer.Option(metavar="DIR", help="For the result files.")] = Path("kvkeep-results"),
    plugin: options.Plugins = None,
    shares: options.Shares = None,
    weights: options.Weights = "auto",
    kv: options.Kv = "auto",
    device: options.Device = "auto",
    threads: options.Threads = None,
) -> None:
    """Measure policies and budgets on your text, and name the smallest cache that is good enough."""
    from kvkeep.engine.share_estimate import with_shares
    from kvkeep.evaluation.compare.asker import Asker
    from kvkeep.evaluation.compare.candidates import default_policies
    from kvkeep.evaluation.compare.chat_files import read_chats
    from kvkeep.evaluation.compare.chat_recall import chat_plot, chat_table, plan_chats, run_chats
    from kvkeep.evaluation.compare.comparison import summarise
    from kvkeep.evaluation.compare.finalists import answer_until_good, choose_finalists
    from kvkeep.evaluation.compare.lookups.plan import DEFAULT_TOKENS, FULL, plan_lookups
    from kvkeep.evaluation.compare.lookups.plot import lookup_plot
    from kvkeep.evaluation.compare.lookups.results import summarise_lookups
    from kvkeep.evaluation.compare.lookups.run import answer, answer_reference
    from kvkeep.evaluation.compare.lookups.tables import lookup_tables
    from kvkeep.evaluation.compare.measure import measure, write_token_table
    from kvkeep.evaluation.compare.plan import plan_comparison
    from kvkeep.evaluation.compare.plot import compare_plot
    from kvkeep.evaluation.compare.tables import compare_tables, loss_advice
    from kvkeep.evaluation.report import check_writable, write_report, writing_in
    from kvkeep.models.load import load_model
    from kvkeep.policies.registry import Registry
    from kvkeep.recall.meaning import load_embedder
    from kvkeep.text.files import read_text

    is_chats = task == "recall" and texts[0].suffix.lower() == ".json"
    task = "lookups" if task == "recall" and not is_chats else task
    given: dict[str, object] = {
        "against": against,
        "reference": reference,
        "gap": gap,
        "start": start,
        "end": end,
        "sequences": sequences,
    }
    given |= {"kind": kind, "points": points, "skim": skim, "seed": seed, "chat": chat, "answers": answers}
    named = [name for name, value in (given | {"recall-by": recall_by}).items() if value is not None]
    taken = TAKEN_BY[task] if task else TAKEN_BY["loss"] | TAKEN_BY["lookups"]
    if name := next((name for name in named if name not in taken), None):
        chosen = f"--task {task}" + " with a file of chats" * is_chats if task else "loss and lookups"
        raise InputError(f"--{name} means nothing to {chosen}; leave it out", name)
    if math.isnan(points := 5 if points is None else points):
        raise InputError("--points is nan; give a number from 0 to 100", "points")
    if not math.isfinite(gap := 0.1 if gap is None else gap):
        raise InputError(f"--gap is {gap}; give a number of nats, such as 0.1", "gap")
    if is_chats and len(texts) > 1:
        raise InputError(f"--task recall takes one file, not {len(texts)}; run it once for each", "text")
    contents, registry = {str(path): read_text(path) for path in texts}, Registry(plugin or ())
    policies = list(map(registry.parse, policy or ()))
    baseline = registry.parse(against) if against else None
    yardstick = None if (task, reference) == ("lookups", "none") else registry.parse(reference) if reference else FULL
    source, content = next(iter(contents.items()))
    chats = read_chats(content, source, chat or ()) if is_chats else []
    loaded = load_model(model, weights=weights, kv=kv, device=device, threads=threads, shares=shares)
    loaded = with_shares(loaded)
    embedder = load_embedder(recall_by or "words", embedding_model)
    if is_chats:
        tried = plan_chats(loaded, policies, budget or ())
        check_writable(out)
        with progress_bar("asking", len(chats) * len(tried)) as advance:
            found = run_chats(loaded, embedder, source, chats, tried, 100 if answers is None else answers, advance)
        print(chat_table(found))
        print(write_report(out, "recall-chats", found, chat_plot(found)))
        return
    asker, by = Asker(loaded, embedder), recall_by or "words"
    plan_asking = partial(
        plan_lookups,
        asker,
        contents,
        sequences=sequences,
        reference=yardstick,
        kinds=kind or (),
        seed=seed or 0,
        skim=skim,
    )
    if task == "lookups":
        asking = plan_asking(policies, budget or (), end)
        check_writable(out)
        with progress_bar("asking", asking.steps) as advance:
            answered = answer_reference(asker, asking, advance), answer(asker, asking, asking.policies, advance)
        scored = summarise_lookups(loaded, asking, *answered, points / 100, by)
        print(lookup_tables(scored), write_report(out, "lookups", scored, lookup_plot(scored)), sep="\n")
        return

    policies = policies or default_policies(registry, bool(loaded.shares))
    sizes = budget or (), start, end, sequences
    plan = plan_comparison(loaded, contents, policies, *sizes, baseline, yardstick, allows_recall=not task)
    final, doubt = None, "Leave --task out to check that too."
    try:
        final = None if task else plan_asking(plan.specs, (), end if (end or 0) > DEFAULT_TOKENS else None)
    except InputError as error:
        if set(named) - TAKEN_BY["loss"]:  # the user has asked for lookups
            raise
        doubt = f"Lookups could not check that: {error}."
    check_writable(out)
    with progress_bar("measuring", plan.tokens) as advance:
        measured = measure(loaded, plan, advance)
    result = summarise(loaded, plan, measured, gap)
    print(compare_tables(result))
    with writing_in(out), (table := out / "compare-tokens.csv").open("w", encoding="utf-8") as file:
        write_token_table(file, plan, measured)
    print(f"{write_report(out, 'compare', result, compare_plot(result))}, and each token's figures to {table}\n")
    if final and (finalists := choose_finalists(plan, result)):
        final = replace(final, policies=finalists)
        print(f"Of each size, the cache with the lowest loss goes on to lookups, if it is within {gap:g} nats.\n")
        with progress_bar("asking", final.steps) as advance:
            scored = summarise_lookups(
                loaded, final, *answer_until_good(asker, final, points / 100, advance), points / 100, by
            )
        print(lookup_tables(scored), write_report(out, "lookups", scored, lookup_plot(scored)), sep="\n")
        if scored.can_judge:
            return
        doubt = "This model answers too few lookups to check that."
    print(loss_advice(result, doubt))
