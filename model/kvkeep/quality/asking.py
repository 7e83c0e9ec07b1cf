"""Has a model read a text once, and then asks it questions, each in a fork of that conversation."""

from collections.abc import Sequence
from typing import cast

from kvkeep.conversation.conversation import Conversation
from kvkeep.conversation.messages import Message
from kvkeep.conversation.requests import Generate
from kvkeep.conversation.toolkit import Toolkit
from kvkeep.engine.engine import Engine
from kvkeep.engine.turn import Turn
from kvkeep.errors import InputError
from kvkeep.models.load import Model
from kvkeep.policies.base import Policy
from kvkeep.policies.registry import Registry

REPLY_TOKENS = 32
FORKS_BYTES = 1 << 29  # questions are answered in batches, of as many forks as fit in this much memory


class Asker:
    """Asks a model questions about a text: as a chat if the model has a chat template, and otherwise as plain text."""

    def __init__(self, model: Model) -> None:
        self._model, self._toolkit = model, Toolkit(model, Registry(), "full")
        try:
            self._is_chat = bool(self._toolkit.render([Message("user", "a")], None))
        except InputError:
            self._is_chat = False

    def prompt(self, text: str) -> list[int]:
        if not self._is_chat:
            return self._model.tokenizer.encode(text, opening=True, param="text")
        messages = [Message("user", text), Message("assistant", "Thank you. What is your question?")]
        rendered = self._toolkit.render(messages, None)
        return list(rendered.tokens[: rendered.places[-1].end])

    def read(self, prompt: Sequence[int], policy: Policy) -> Conversation:
        conversation = Conversation(self._toolkit)
        self._run([conversation], [Generate(prompt, policies=[policy], may_recall=False)])
        return conversation

    def ask(self, conversation: Conversation, questions: Sequence[str], policy: Policy) -> list[Turn]:
        """Answer each question greedily, in its own fork. The returned turns' sessions have had their K/V freed."""
        turns: list[Turn] = []
        size = max(1, FORKS_BYTES // (3 * conversation.session.allocated_bytes))
        for first in range(0, len(questions), size):
            requests = [self._request(question, policy) for question in questions[first : first + size]]
            turns += self._run([conversation.fork() for _ in requests], requests)
            for turn in turns[first:]:
                turn.session.unload()
        return turns

    def _request(self, question: str, policy: Policy) -> Generate:
        if self._is_chat:
            return Generate(messages=[Message("user", question)], policies=[policy], max_tokens=REPLY_TOKENS)
        return Generate(f"\n\nQuestion: {question}\nAnswer:", policies=[policy], max_tokens=REPLY_TOKENS, stop=["\n"])

    def _run(self, conversations: Sequence[Conversation], requests: Sequence[Generate]) -> list[Turn]:
        plans = list(map(Conversation.plan, conversations, requests))
        turns = [cast(Turn, planned.turn) for planned in plans]
        Engine(self._model).run(turns)
        for conversation, planned in zip(conversations, plans, strict=True):
            conversation.finish(planned)
        return turns
