"""`kvkeep compare --task recall`: plants facts in a user's text, and counts the right answers under each policy.

`RecallComparison` also defines the layout of the JSON output.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from kvkeep.errors import InputError
from kvkeep.evaluation.compare.asker import REPLY_TOKENS, Asker
from kvkeep.evaluation.compare.candidates import candidates, check_budgets
from kvkeep.evaluation.compare.facts import Fact, invent, plant, says
from kvkeep.evaluation.report import Setup
from kvkeep.evaluation.sequences import first_tokens
from kvkeep.models.load import Model
from kvkeep.policies.base import Policy
from kvkeep.policies.positional import Full, Sink
from kvkeep.recall.meaning import Embedder
from kvkeep.session.live import LiveSession

FACTS, CORRECTED = 20, 10
DEFAULT_TOKENS, FEWEST_TOKENS, MOST_TOKENS = 4096, 512, 1 << 18
DEFAULT_BUDGET = 256
RECALL_SHARE = 0.4  # the share of the window given to recall, when a spec does not set `recall`
QUESTION_TOKENS = 96  # left free in the context, for a question and its frame
PLANTED_SHARE = 0.9  # the text's end has no facts, so that a small window holds none


@dataclass(frozen=True)
class Question:
    kind: str  # direct, reworded or corrected
    text: str
    answer: str
    statement: str  # the planted sentence that contains the answer


@dataclass(frozen=True)
class RecallPlan:
    source: str
    seed: int
    prompt: list[int]
    questions: list[Question]
    policies: list[Policy]
    full_reach: int  # how many of the prompt's tokens the `full` policy has room to read

    @property
    def steps(self) -> int:
        return len(self.policies) * len(self.questions)


@dataclass(frozen=True)
class Answer:
    kind: str
    question: str
    expected: str
    reply: str
    right: bool  # the reply contains the expected value
    recalled: bool  # the recalled text contains the expected value


@dataclass(frozen=True)
class RecallResult:
    policy: str
    tokens_read: int
    answers: list[Answer]


@dataclass(frozen=True)
class RecallComparison:
    setup: Setup
    seed: int
    results: list[RecallResult]


def plan_recall(
    model: Model, text: str, source: str, policies: Sequence[Policy], budgets: Sequence[int], end: int | None, seed: int
) -> RecallPlan:
    """Build the prompt and the questions, and list each policy both with and without recall.

    Input that cannot be measured is refused here, before the model runs.
    """
    if not FEWEST_TOKENS <= (length := end or DEFAULT_TOKENS) <= MOST_TOKENS:
        raise InputError(f"--end must be from {FEWEST_TOKENS} to {MOST_TOKENS:,} for the recall task", "end")
    tokens = first_tokens(model.tokenizer, text, source, length)[:length]
    if len(tokens) < (end or FEWEST_TOKENS):
        remedy = "give a longer text" + (", or lower --end" if end else "")
        raise InputError(f"{source} has {len(tokens):,} tokens, fewer than {end or FEWEST_TOKENS:,}; {remedy}", "text")
    facts, text = invent(FACTS + CORRECTED, seed), model.tokenizer.decode(tokens)
    plain, changed = facts[:FACTS], facts[FACTS:]
    prompt = Asker(model).prompt(plant(text, list(_statements(plain, changed)), int(PLANTED_SHARE * len(text))))
    questions = [Question("direct", fact.question, fact.answer, fact.statement) for fact in plain]
    questions += [Question("reworded", fact.reworded, fact.answer, fact.statement) for fact in plain]
    questions += [Question("corrected", fact.question, fact.corrected, fact.correction) for fact in changed]
    reach = min(len(prompt), model.shape.context - QUESTION_TOKENS - REPLY_TOKENS)
    tried = [Full()] * (reach > 0) + sized_policies(model, policies, budgets)
    return RecallPlan(source, seed, prompt, questions, tried, reach)


def sized_policies(model: Model, policies: Sequence[Policy], budgets: Sequence[int]) -> list[Policy]:
    """List each policy that evicts, at each budget, without recall and with it."""
    context, evicting = model.shape.context, [policy for policy in policies if not isinstance(policy, Full)]
    check_budgets(evicting := evicting or [Sink()], budgets)
    sized = candidates(evicting, budgets or [min(DEFAULT_BUDGET, context // 2)], context, bool(model.shares))
    return list({str(each): each for policy in sized for each in _with_and_without_recall(policy, context)}.values())


def _statements(plain: Sequence[Fact], changed: Sequence[Fact]) -> Iterator[str]:
    """Yield the statements in the order in which they are planted.

    The plain facts are spread over the whole text. Each correction comes several statements after its fact.
    """
    others = [fact.statement for fact in changed], [fact.correction for fact in changed]
    half = len(changed) // 2
    between = [*others[0][:half], *others[1][:half], *others[0][half:], *others[1][half:]]
    for fact, other in zip(plain, between, strict=True):
        yield from (fact.statement, other)


def _with_and_without_recall(policy: Policy, context: int) -> list[Policy]:
    stated = "recall" in policy.model_fields_set
    most = policy.recall_tokens if stated else int(RECALL_SHARE * policy.recall_window)
    return [policy.model_copy(update={"recall": each}).resolve(context) for each in (0, most)]


def run_recall(
    model: Model, plan: RecallPlan, advance: Callable[[int], None], embedder: Embedder | None = None
) -> RecallComparison:
    """Ask the questions under each policy. `full` is asked only about facts in the part of the prompt that it reads."""
    asker, results = Asker(model, embedder), []
    # The latest session, keyed by its policy with recall off, so that both variants share one prefill.
    read: dict[str, LiveSession] = {}
    for policy in plan.policies:
        prompt = plan.prompt[: plan.full_reach] if policy.limit is None else plan.prompt
        if (name := str(policy.model_copy(update={"recall": 0}) if policy.recall_tokens else policy)) not in read:
            read.clear()
            read[name] = asker.read(prompt, policy)
        seen = model.tokenizer.decode(prompt)
        questions = [question for question in plan.questions if question.statement in seen]
        answers = []
        for question, turn in zip(
            questions, asker.ask(read[name], [each.text for each in questions], policy), strict=True
        ):
            recalled = model.tokenizer.decode(turn.plan.recall.tokens) if turn.plan.recall else ""
            verdicts = says(turn.text, question.answer), says(recalled, question.answer)
            answers.append(Answer(question.kind, question.text, question.answer, turn.text, *verdicts))
            advance(1)
        advance(len(plan.questions) - len(questions))
        results.append(RecallResult(str(policy), len(prompt), answers))
    return RecallComparison(Setup.of(model, plan.source, [plan.prompt]), plan.seed, results)
