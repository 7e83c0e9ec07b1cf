"""Has a model read a text once, and then asks it questions, each in a branch of its own."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import dropwhile

from kvkeep.chat.messages import Message
from kvkeep.engine.engine import Engine
from kvkeep.engine.log import Recall
from kvkeep.engine.plan import Generation
from kvkeep.engine.snapshot import best_start
from kvkeep.engine.turn import Turn
from kvkeep.errors import InputError
from kvkeep.models.load import Model
from kvkeep.policies.base import Policy
from kvkeep.policies.registry import Registry
from kvkeep.recall.meaning import Embedder
from kvkeep.session.live import LiveSession
from kvkeep.session.reply import ReplyStream
from kvkeep.session.reply_plan import ReplyPlan, plan_reply
from kvkeep.session.requests import Generate, NewMessages
from kvkeep.session.skims import default_skim
from kvkeep.session.toolkit import Toolkit

REPLY_TOKENS = 32
FORKS_BYTES = 1 << 29  # questions are answered in batches, of as many forks as fit in this much memory


class Asker:
    """Asks a model questions about a text: as a chat if the model has a chat template, and otherwise as plain text."""

    def __init__(self, model: Model, embedder: Embedder | None = None) -> None:
        self._model, self._toolkit = model, Toolkit(model, Registry(), "full", embedder=embedder)
        try:
            self._is_chat = bool(self._toolkit.renderer.render([Message("user", "a")]))
        except InputError:
            self._is_chat = False

    def prompt(self, text: str) -> list[int]:
        if not self._is_chat:
            return self._model.tokenizer.encode(text, opening=True, param="text")
        messages = [Message("user", text), Message("assistant", "Thank you. What is your question?")]
        rendered = self._toolkit.renderer.render(messages)
        return list(rendered.tokens[: rendered.places[-1].end])

    def read(self, prompt: Sequence[int], policy: Policy) -> LiveSession:
        return self._read(Generate(prompt, policies=[policy]))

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
        skim = default_skim(self._model.shape, policy, ())
        return self._read(
            Generate(NewMessages([opening, *messages]), policies=[policy], skim=skim, continue_final_message=False)
        )

    def recall_for(self, session: LiveSession, question: str, policy: Policy) -> Recall | None:
        """What a turn would recall. The model does not run."""
        return self._plan(session, self._request(question, policy)).turn.recall if policy.recall_tokens else None

    def ask(self, session: LiveSession, questions: Sequence[str], policy: Policy) -> list[Turn]:
        """Answer each question greedily, in its own branch of the session. The returned turns hold no K/V."""
        turns, size = list[Turn](), max(1, FORKS_BYTES // (3 * session.nbytes))
        for first in range(0, len(questions), size):
            plans = [
                self._plan(session, self._request(question, policy)) for question in questions[first : first + size]
            ]
            turns += (batch := [Turn(self._model, replace(plan.turn, checkpoint_at=None)) for plan in plans])
            for turn in batch:
                turn.start = best_start(turn.log, turn.plan.latest_start, session.snapshots)
            Engine(self._model).run(batch)
            for turn in batch:
                turn.release()
        return turns

    def _request(self, question: str, policy: Policy) -> Generate:
        if self._is_chat:
            return Generate(NewMessages([Message("user", question)]), Generation(REPLY_TOKENS), [policy])
        return Generate(f"\n\nQuestion: {question}\nAnswer:", Generation(REPLY_TOKENS, stop=["\n"]), [policy])

    def _plan(self, session: LiveSession, request: Generate) -> ReplyPlan:
        plan = plan_reply(self._toolkit, session.state, request, session.snapshots).with_recall(session.index)
        session.index = plan.found.index if plan.found else session.index
        return plan

    def _read(self, request: Generate) -> LiveSession:
        stream = ReplyStream(self._plan(session := LiveSession(), replace(request, may_recall=False)), lambda _: None)
        session.lend_to(stream.turn)
        Engine(self._model).run([stream.turn])
        session.take_back(stream.turn, stream.state_after())
        return session
