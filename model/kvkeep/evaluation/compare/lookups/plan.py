"""What `kvkeep compare --task lookups` will read and ask, and under which policies."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from kvkeep.errors import InputError
from kvkeep.evaluation.compare.asker import Asker, Question
from kvkeep.evaluation.compare.candidates import candidates, check_budgets, default_budgets, with_sizes
from kvkeep.evaluation.compare.lookups.planting import PlantedText, Tasks
from kvkeep.evaluation.compare.lookups.scoring import question_for
from kvkeep.evaluation.compare.lookups.tasks import KINDS, Lookup
from kvkeep.evaluation.sequences import first_tokens
from kvkeep.policies.auto import Auto
from kvkeep.policies.base import Policy
from kvkeep.policies.positional import Full, Sink
from kvkeep.text.tokenizer import Tokenizer

DEFAULT_TOKENS, MOST_TOKENS, MOST_SEQUENCES = 4096, 1 << 20, 64
FULL = Full()


@dataclass(frozen=True)
class Exam:
    """One text with tasks planted in it, and the questions about it."""

    source: str
    planted: PlantedText
    questions: list[Question]  # one for each of `lookups`

    @property
    def lookups(self) -> list[tuple[str, Lookup]]:
        return self.planted.lookups


@dataclass(frozen=True)
class LookupPlan:
    exams: list[Exam]
    seed: int
    length: int  # of each text, in tokens
    reference: Policy | None  # None if it is left out
    reference_length: int  # less than `length` if `full` has no room for the whole text
    policies: list[Policy]  # unresolved, as a request would give them
    skim: int | None  # None: the server's default

    @property
    def steps(self) -> int:
        """The questions that will be asked."""
        return (len(self.policies) + bool(self.reference)) * sum(len(exam.questions) for exam in self.exams)


def plan_lookups(
    asker: Asker,
    texts: Mapping[str, str],
    policies: Sequence[Policy] = (),
    budgets: Sequence[int] = (),
    end: int | None = None,
    sequences: int | None = None,
    reference: Policy | None = FULL,
    kinds: Sequence[str] = (),
    seed: int = 0,
    skim: int | None = None,
) -> LookupPlan:
    """Fill in the defaults, and refuse what cannot be measured before the model runs. `texts` are by source."""
    model, count = asker.model, sequences or 1
    if unknown := set(kinds) - set(KINDS):
        raise InputError(f"there is no kind {min(unknown)!r}; the kinds are {', '.join(KINDS)}", "kind")
    if count * len(texts) > MOST_SEQUENCES or count * len(texts) * (end or 0) > MOST_TOKENS:
        limits = f"{MOST_SEQUENCES} sequences and {MOST_TOKENS:,} tokens"
        raise InputError(f"the lookups task takes {limits} in all at most; lower --sequences or --end")
    kinds = [kind for kind in KINDS if kind in (kinds or KINDS)]
    tasks = [Tasks.generate(model.tokenizer, kinds, f"{seed}/{number}") for number in range(count * len(texts))]
    length, exams = _plant(model.tokenizer, texts, tasks, end)

    policies, context = policies or [Auto(), Sink()], model.shape.context
    check_budgets(policies, budgets)
    sizes = budgets or default_budgets(min(length, context))
    resolved = candidates(policies, sizes, context, bool(model.shares))
    if largest := next((each for each in resolved if (each.limit or 0) >= length), None):
        raise InputError(f"{largest} would evict nothing from {length} tokens; give a smaller cache or a larger --end")
    tried = {str(asker.resolve(each)): each for each in with_sizes(policies, sizes, context)}

    reach = length
    if reference and asker.resolve(reference).limit is None:
        reach = min(length, asker.room_for_text([question for exam in exams for question in exam.questions]))
    if reach < max(each.shortest_text for each in tasks):
        problem = f"the model's context of {context} has no room for full to read these tasks"
        raise InputError(f"{problem}; name fewer with --kind, or give --reference none", "reference")
    return LookupPlan(exams, seed, length, reference, reach, list(tried.values()), skim)


def _plant(
    tokenizer: Tokenizer, texts: Mapping[str, str], tasks: Sequence[Tasks], end: int | None
) -> tuple[int, list[Exam]]:
    """Plant each set of tasks in a stretch of its own, and return the texts' length with the exams.

    A text's stretches follow each other, or overlap if it is too short for that.
    """
    count, added = len(tasks) // len(texts), min(each.added_tokens for each in tasks)
    shortest = max(each.shortest_text for each in tasks)
    if end and end < shortest:
        raise InputError(
            f"these tasks need an --end of {shortest:,} or more; raise it, or name fewer with --kind", "end"
        )
    length = end or max(shortest, DEFAULT_TOKENS)
    encoded = {source: first_tokens(tokenizer, text, source, count * length) for source, text in texts.items()}
    length = end or max(shortest, min(length, added + min(map(len, encoded.values()))))
    exams, needed, unused = [], length - added, iter(tasks)
    for source, tokens in encoded.items():
        if len(tokens) < needed:
            remedy = "give a longer text, or " + ("lower --end" if end else "name fewer tasks with --kind")
            raise InputError(f"{source} has {len(tokens):,} tokens, fewer than {needed:,}; {remedy}", "text")
        step = min(length, (len(tokens) - needed) // max(1, count - 1))
        for start in (number * step for number in range(count)):
            planted = PlantedText(tokenizer, next(unused), tokenizer.decode(tokens[start : start + length]), length)
            exams.append(Exam(source, planted, [question_for(tokenizer, *each) for each in planted.lookups]))
    if not all(exam.questions for exam in exams):
        raise InputError("the text is blank where a passage was to be quoted; give another text", "text")
    return length, exams
