"""Has a model read a text once, and then asks it questions, each in a branch of its own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import dropwhile
from typing import NamedTuple

from kvkeep.chat.messages import Message, Setup, opening_of
from kvkeep.engine.engine import Engine
from kvkeep.engine.log import Event, Recall
from kvkeep.engine.plan import Generation
from kvkeep.engine.snapshot import best_start
from kvkeep.engine.turn import Turn
from kvkeep.errors import InputError
from kvkeep.models.load import Model
from kvkeep.policies.base import PLAIN_TEXT, Policy
from kvkeep.policies.registry import Registry
from kvkeep.recall.meaning import Embedder
from kvkeep.session.live import LiveSession
from kvkeep.session.reply import ReplyStream
from kvkeep.session.reply_plan import ReplyPlan, plan_reply
from kvkeep.session.requests import Generate, NewMessages
from kvkeep.session.skims import default_skim
from kvkeep.session.toolkit import Toolkit

REPLY_TOKENS = 32
FRAME_TOKENS = 64  # a template's tokens around a text, the assistant's thanks, a question and its reply
FORKS_BYTES = 1 << 30  # questions are answered in batches, of as many forks as fit in this much memory
THANKS = Message("assistant", "Thank you. What is your question?")
NO_THINKING = {"enable_thinking": False}  # a thought would use up a reply's few tokens


@dataclass(frozen=True)
class Question:
    text: str
    begun: str = ""  # the start of the reply, which the model continues
    reply_tokens: int = REPLY_TOKENS
    stop: Sequence[str] = ()
    may_end: bool = True  # False forbids the end token
    is_settled: Callable[[str], bool] | None = None  # ends the reply once more text could not change its score


class Reply(NamedTuple):
    text: str
    events: list[Event]  # that the turn added to the log


class Asker:
    """Asks a model questions about a text: as a chat if the model has a chat template, and otherwise as plain text."""

    def __init__(self, model: Model, embedder: Embedder | None = None) -> None:
        self.model, self._toolkit = model, Toolkit(model, Registry(), "full", embedder=embedder)
        try:
            messages, kwargs = [Message("user", "a")], self._toolkit.template.used_kwargs(NO_THINKING)
            first = self._toolkit.renderer.render(messages, template_kwargs=kwargs).first
            self._is_chat, self._opening = True, opening_of(first, messages, Setup())
        except InputError:
            self._is_chat, self._opening = False, PLAIN_TEXT

    def resolve(self, policy: Policy) -> Policy:
        """Return the policy as `read` runs it, with the template's system message pinned."""
        return self._toolkit.choose_policy([policy], self._opening, bool(self.model.shares))

    def room_for_text(self, questions: Sequence[Question]) -> int:
        """Return the most tokens that a text may have, for any of these questions and its reply to fit the context."""
        encode = self.model.tokenizer.encode
        longest = max(len(encode(each.text + each.begun)) + each.reply_tokens for each in questions)
        return self.model.shape.context - self._opening.first - len(encode(THANKS.content)) - FRAME_TOKENS - longest

    def read(self, text: str, policy: Policy, skim: int | None = None) -> LiveSession:
        """Read a text as the user's first message. By default it is skimmed as the server skims a chat's history."""
        skim = default_skim(self.model.shape, self.resolve(policy), ()) if skim is None else skim
        given = NewMessages([Message("user", text), THANKS]) if self._is_chat else text
        skim = skim if self.resolve(policy).limit else 0
        return self._read(Generate(given, policies=[policy], skim=skim, keep_question=False))

    def read_chat(self, system: str, messages: Sequence[Message], policy: Policy, newest: int) -> LiveSession:
        """Read a chat. A policy that evicts skims it, and any other gets only the messages in its `newest` tokens."""
        opening = Message("system", system)
        if policy.limit is None:
            rendered = self._toolkit.renderer.render([opening, *messages])
            too_old = len(rendered.tokens) - newest + rendered.first
            messages = [
                each for each, place in zip(messages, rendered.places[1:], strict=True) if place.start >= too_old
            ]
            messages = list(dropwhile(lambda message: message.role != "user", messages))
        skim = default_skim(self.model.shape, policy, ())
        return self._read(Generate(NewMessages([opening, *messages]), policies=[policy], skim=skim))

    def recall_for(self, session: LiveSession, question: str, policy: Policy) -> Recall | None:
        """What a turn would recall. The model does not run."""
        request = self._request(Question(question), policy)
        return self._plan(session, request).turn.recall if policy.recall_tokens else None

    def plan_first_turn(self, session: LiveSession, system: str, message: str, policy: Policy) -> ReplyPlan:
        """Plan the reply to a chat's first message, with its recall. The session must be empty, but for its index."""
        messages = NewMessages([Message("system", system), Message("user", message)])
        return self._plan(session, Generate(messages, Generation(REPLY_TOKENS), [policy]))

    def ask(
        self,
        session: LiveSession,
        questions: Sequence[Question],
        policy: Policy,
        advance: Callable[[int], None] = lambda count: None,
    ) -> list[Reply]:
        """Answer each question greedily, in its own branch of the session. `advance` is told of those answered."""
        replies, size = dict[int, Reply](), max(1, FORKS_BYTES // session.nbytes)
        # Replies of about the same length share a batch.
        order = sorted(range(len(questions)), key=lambda at: questions[at].reply_tokens)
        for batch in (order[first : first + size] for first in range(0, len(order), size)):
            turns = [self._branch(session, questions[at], policy) for at in batch]
            Engine(self.model, speculate=True).run(turns)
            for at, turn in zip(batch, turns, strict=True):
                replies[at] = _reply(turn, questions[at], len(session.state.log.events))
                turn.release()
            advance(len(batch))
        return [replies[at] for at in range(len(questions))]

    def _branch(self, session: LiveSession, question: Question, policy: Policy) -> Turn:
        plan = self._plan(session, self._request(question, policy))
        turn = Turn(self.model, replace(plan.turn, checkpoint_at=None))
        turn.start = best_start(turn.log, turn.plan.latest_start, session.snapshots)
        if question.is_settled:
            turn.on_token = partial(_cancel_once_settled, turn, question.is_settled)
        return turn

    def _request(self, question: Question, policy: Policy) -> Generate:
        most = question.reply_tokens
        generation = Generation(most, stop=question.stop, min_tokens=0 if question.may_end else most)
        if self._is_chat:
            begun = [Message("assistant", question.begun)] if question.begun else []
            return Generate(NewMessages([Message("user", question.text), *begun]), generation, [policy])
        prompt = f"\n\nQuestion: {question.text}\nAnswer: {question.begun}".rstrip(" ")
        return Generate(prompt, generation if question.begun else replace(generation, stop=["\n"]), [policy])

    def _plan(self, session: LiveSession, request: Generate) -> ReplyPlan:
        request = replace(request, template_kwargs=NO_THINKING)
        plan = plan_reply(self._toolkit, session.state, request, session.snapshots).with_recall(session.index)
        session.index = plan.found.index if plan.found else session.index
        return plan

    def _read(self, request: Generate) -> LiveSession:
        request = replace(request, may_recall=False, continue_final_message=False)
        stream = ReplyStream(self._plan(session := LiveSession(), request), lambda _: None)
        session.lend_to(stream.turn)
        Engine(self.model).run([stream.turn])
        session.take_back(stream.turn, stream.state_after())
        return session


def _cancel_once_settled(turn: Turn, is_settled: Callable[[str], bool], _: object) -> None:
    turn.cancelled = turn.cancelled or is_settled(turn.text)


def _reply(turn: Turn, question: Question, earlier_events: int) -> Reply:
    """Return a turn's reply up to the token that settled it. How far the turn ran past that depends on its batch."""
    text, end = "", len(turn.plan.log.tokens)
    for token in turn.tokens:
        text, end = text + token.text, end + 1
        if question.is_settled and question.is_settled(text):
            break
    return Reply(text, [event for event in turn.log.events[earlier_events:] if event.at < end])
