"""Has the model read each text under each policy, asks the questions, and marks the replies."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from kvkeep.engine.log import Recall
from kvkeep.evaluation.compare.asker import Asker
from kvkeep.evaluation.compare.lookups.plan import Exam, LookupPlan
from kvkeep.evaluation.compare.lookups.scoring import mark
from kvkeep.policies.base import Policy
from kvkeep.session.live import LiveSession
from kvkeep.spans import total


@dataclass(frozen=True)
class Answer:
    sequence: int
    kind: str
    question: str
    begun: str  # the start of the reply, which the model was given
    expected: tuple[str, ...]
    reply: str
    score: float
    tokens_quoted: int | None  # of a quotation: the tokens before the first slip
    recalled: list[str]  # the text of each recall in the turn


@dataclass
class Answered:
    """One policy's answers to all the questions, in the plan's order."""

    policy: Policy
    resolved: Policy
    length: int  # of the texts that it was given
    answers: list[Answer]
    peak_entries: int = 0
    tokens_read: int = 0  # the most of one text and its template's tokens that were not skimmed


def answer_reference(asker: Asker, plan: LookupPlan, advance: Callable[[int], None]) -> Answered | None:
    if not plan.reference:
        return None
    return _answer(asker, plan, [plan.reference], plan.reference_length, advance)[0]


def answer(
    asker: Asker, plan: LookupPlan, policies: Sequence[Policy], advance: Callable[[int], None]
) -> list[Answered]:
    return _answer(asker, plan, policies, plan.length, advance)


def _answer(
    asker: Asker, plan: LookupPlan, policies: Sequence[Policy], length: int, advance: Callable[[int], None]
) -> list[Answered]:
    """Only one session is held at a time. Neighbouring policies that differ only in `recall` share its reading."""
    found = [Answered(policy, asker.resolve(policy), length, []) for policy in policies]
    for number, exam in enumerate(plan.exams):
        text, session = exam.planted.text(length), LiveSession()
        for own in found:
            if not (session.state.cache and session.state.cache.policy.evicts_like(own.resolved)):
                session.unload()
                session = asker.read(text, own.policy, plan.skim)
            own.tokens_read = max(own.tokens_read, session.state.read_position - total(session.state.log.skims()))
            own.peak_entries = max(own.peak_entries, own.resolved.limit or own.tokens_read)
            own.answers += _ask(asker, session, exam, number, own.policy, advance)
    return found


def _ask(
    asker: Asker, session: LiveSession, exam: Exam, number: int, policy: Policy, advance: Callable[[int], None]
) -> list[Answer]:
    answers, tokenizer = [], asker.model.tokenizer
    for (kind, lookup), reply in zip(exam.lookups, asker.ask(session, exam.questions, policy, advance), strict=True):
        recalled = [tokenizer.decode(event.tokens) for event in reply.events if isinstance(event, Recall)]
        marked = mark(tokenizer, kind, lookup, reply.text)
        answers.append(
            Answer(number, kind, lookup.question, lookup.begun, lookup.expected, reply.text, *marked, recalled)
        )
    return answers
