"""`kvkeep compare CHATS.json --task recall`: how much evidence comes back, and how good the answers are.

`ChatComparison` also defines the layout of the JSON output.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, stdev

from matplotlib.figure import Figure

from kvkeep.engine.log import Recall
from kvkeep.evaluation.compare.asker import REPLY_TOKENS, Asker, Question
from kvkeep.evaluation.compare.candidates import candidates, check_budgets
from kvkeep.evaluation.compare.chat_files import Chat
from kvkeep.evaluation.report import format_table
from kvkeep.models.load import Model
from kvkeep.policies.base import Policy
from kvkeep.policies.positional import Full, Sink
from kvkeep.recall.meaning import Embedder
from kvkeep.session.live import LiveSession
from kvkeep.session.reply_plan import ReplyPlan
from kvkeep.spans import Span, without

NEWEST_TOKENS = 4096  # what `full` reads, as a client that trims its history would send
QUESTION_TOKENS = 96  # left free in the context, for a question and its frame
DEFAULT_BUDGET = 256
RECALL_SHARE = 0.4  # the share of the window given to recall, when a spec does not set `recall`
SYSTEM = "Answer questions about this chat in a few words."
INTRODUCTION = "Here it is."  # of a pasted chat. A message's first line is pinned, and so is never recalled.


@dataclass(frozen=True)
class ChatAnswer:
    chat: str
    question: str
    expected: str
    evidence_recalled: float | None  # the share of its evidence turns that were recalled whole. None if it has none.
    evidence_recalled_pasted: float | None  # the same, if the chat is pasted as plain text before the question
    tokens_recalled: int
    reply: str | None  # None unless it was one of those that the model was asked
    f1: float | None


@dataclass(frozen=True)
class ChatResult:
    policy: str
    answers: list[ChatAnswer]

    def mean(self, name: str) -> float | None:
        values = [value for answer in self.answers if (value := getattr(answer, name)) is not None]
        return fmean(values) if values else None


@dataclass(frozen=True)
class ChatComparison:
    model: str
    text: str
    recall_by: str
    results: list[ChatResult]


def plan_chats(model: Model, policies: Sequence[Policy], budgets: Sequence[int]) -> list[Policy]:
    """List `full`, and then each policy that evicts, at each budget, without recall and with it."""
    context, evicting = model.shape.context, [policy for policy in policies if not isinstance(policy, Full)]
    check_budgets(evicting := evicting or [Sink()], budgets)
    sized = candidates(evicting, budgets or [min(DEFAULT_BUDGET, context // 2)], context, bool(model.shares))
    tried = {str(each): each for policy in sized for each in _with_and_without_recall(policy, context)}
    return [Full(), *tried.values()]


def _with_and_without_recall(policy: Policy, context: int) -> list[Policy]:
    stated = "recall" in policy.model_fields_set
    most = policy.recall_tokens if stated else int(RECALL_SHARE * policy.recall_window)
    return [policy.model_copy(update={"recall": each}).resolve(context) for each in (0, most)]


def run_chats(
    model: Model,
    embedder: Embedder | None,
    source: str,
    chats: Sequence[Chat],
    policies: Sequence[Policy],
    most_answers: int,
    advance: Callable[[int], None],
) -> ChatComparison:
    """Recall is looked up for every question. The model answers `most_answers` of them, spread evenly."""
    asker, answers = Asker(model, embedder), {str(policy): list[ChatAnswer]() for policy in policies}
    every = [(number, at) for number, chat in enumerate(chats) for at in range(len(chat.questions))]
    chosen = {every[index * len(every) // most_answers] for index in range(most_answers)}
    newest = min(NEWEST_TOKENS, model.shape.context - QUESTION_TOKENS - REPLY_TOKENS)
    for number, chat in enumerate(chats):
        asked = [at for at in range(len(chat.questions)) if (number, at) in chosen]
        for policy in policies:
            if asked or policy.recall_tokens:
                session = asker.read_chat(SYSTEM, chat.messages(), policy, newest)
                answers[str(policy)] += _ask(asker, session, chat, asked, policy)
            advance(1)
    results = [ChatResult(policy, own) for policy, own in answers.items() if own]
    return ChatComparison(model.name, source, "meaning" if embedder else "words", results)


def _ask(asker: Asker, session: LiveSession, chat: Chat, asked: list[int], policy: Policy) -> list[ChatAnswer]:
    recalls = [asker.recall_for(session, each.question, policy) for each in chat.questions]
    answered = asker.ask(session, [Question(chat.questions[at].question) for at in asked], policy)
    replies, found = dict(zip(asked, (each.text for each in answered), strict=True)), []
    places = dict(zip((turn.id for turn in chat.turns), session.state.transcript.places[1:], strict=False))
    spans = {id: (place.content_start, place.end) for id, place in places.items()}
    pasted = _evidence_when_pasted(asker, chat, policy)
    for at, (question, recall, when_pasted) in enumerate(zip(chat.questions, recalls, pasted, strict=True)):
        reply, tokens = replies.get(at), len(recall.tokens) if recall else 0
        f1 = None if reply is None else token_f1(reply, question.answer)
        evidence = _share_recalled(question.evidence, spans, recall)
        found.append(ChatAnswer(chat.id, question.question, question.answer, evidence, when_pasted, tokens, reply, f1))
    return found


def _evidence_when_pasted(asker: Asker, chat: Chat, policy: Policy) -> Iterator[float | None]:
    """Yield each question's share of evidence recalled, if one message has the chat as text and then the question."""
    session, text, spans = LiveSession(), chat.as_text(), dict[str, Span]()
    for question in chat.questions:
        if not question.evidence or not policy.recall_tokens:
            yield 0.0 if question.evidence else None
            continue
        plan = asker.plan_first_turn(session, SYSTEM, f"{INTRODUCTION}\n\n{text}\n\n{question.question}", policy)
        spans = spans or dict(zip((turn.id for turn in chat.turns), _lines_of_last_message(plan)[1:], strict=False))
        yield _share_recalled(question.evidence, spans, plan.turn.recall)


def _lines_of_last_message(plan: ReplyPlan) -> list[Span]:
    """Return the positions of each line that has text, without its line break."""
    content, lines, number = plan.state.transcript.places[-1].content, dict[int, Span](), 0
    pieces = plan.toolkit.vocabulary.pieces(plan.state.log.tokens[content.start : content.stop])
    for position, piece in zip(content, pieces, strict=True):
        for offset, part in enumerate(piece.split("\n")):
            if part.strip():
                lines[number + offset] = (lines.get(number + offset, (position,))[0], position + 1)
        number += piece.count("\n")
    return list(lines.values())


def _share_recalled(evidence: Sequence[str], spans: dict[str, Span], recall: Recall | None) -> float | None:
    """Return the share of the turns in `evidence` that were recalled whole, or None if there are none."""
    return fmean(bool(recall and not without([spans[id]], recall.spans)) for id in evidence) if evidence else None


def token_f1(reply: str, expected: str) -> float:
    """Score a reply as SQuAD does: by F1 over words in lower case, without punctuation and articles."""
    said, wanted = (
        Counter(word for word in re.sub(r"[^\w\s]", "", text.casefold()).split() if word not in ("a", "an", "the"))
        for text in (reply, expected)
    )
    return 2 * (said & wanted).total() / max(1, said.total() + wanted.total())


def chat_table(comparison: ChatComparison) -> str:
    def shown(value: float | None) -> str:
        return "" if value is None else f"{value:.3f}"

    def row(result: ChatResult) -> tuple[str, ...]:
        needless = [each.tokens_recalled > 0 for each in result.answers if each.evidence_recalled is None]
        fired = f"{sum(needless)} of {len(needless)}" if needless else ""
        scores = [each.f1 for each in result.answers if each.f1 is not None]
        error = f" \u00b1 {stdev(scores) / len(scores) ** 0.5:.3f}" if len(scores) > 1 else ""
        return (
            result.policy,
            shown(result.mean("evidence_recalled")),
            shown(result.mean("evidence_recalled_pasted")),
            fired,
            shown(result.mean("f1")) + error,
            str(len(scores)),
        )

    title = (
        f"{comparison.model} on {Path(comparison.text).name}, with recall by {comparison.recall_by}\n"
        f"full reads only the newest {NEWEST_TOKENS:,} tokens, or as many as fit. F1 has its standard error.\n"
    )
    headings = ["policy", "evidence\nrecalled", "if pasted\nas text", "needless\nrecalls", "answers' F1", "answers"]
    return format_table(title, headings, map(row, comparison.results))


def chat_plot(comparison: ChatComparison) -> Figure:
    results = comparison.results
    figure = Figure(figsize=(9, 1.5 + 0.6 * len(results)), layout="constrained")
    axes = figure.subplots()
    bars = {
        "evidence_recalled": "evidence recalled",
        "evidence_recalled_pasted": "if pasted as text",
        "f1": "answers' F1",
    }
    for shift, (name, label) in zip((-0.27, 0, 0.27), bars.items(), strict=True):
        lengths = [each.mean(name) or 0 for each in results]
        axes.barh([at + shift for at in range(len(results))], lengths, 0.25, label=label)
    axes.set_yticks(range(len(results)), [row.policy for row in results], parse_math=False)
    axes.set(xlim=(0, 1), xlabel="mean over the questions")
    axes.invert_yaxis()
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    return figure
