"""Has a model read a text once, and then asks it questions, each in a fork of that conversation."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import dropwhile
from typing import cast

from kvkeep.conversation.conversation import Conversation
from kvkeep.conversation.messages import Message
from kvkeep.conversation.recall.meaning import Embedder
from kvkeep.conversation.requests import Generate
from kvkeep.conversation.skimming import default_skim
from kvkeep.conversation.toolkit import Toolkit
from kvkeep.engine.engine import Engine
from kvkeep.engine.log import Recall
from kvkeep.engine.turn import Turn
from kvkeep.errors import InputError
from kvkeep.models.load import Model
from kvkeep.policies.base import Policy
from kvkeep.policies.registry import Registry

REPLY_TOKENS = 32
FORKS_BYTES = 1 << 29  # questions are answered in batches, of as many forks as fit in this much memory


class Asker:
    """Asks a model questions about a text: as a chat if the model has a chat template, and otherwise as plain text."""

    def __init__(self, model: Model, embedder: Embedder | None = None) -> None:
        self._model, self._toolkit = model, Toolkit(model, Registry(), "full", embedder=embedder)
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

    def read_chat(self, system: str, messages: Sequence[Message], policy: Policy, newest: int) -> Conversation:
        """A policy that evicts skims the chat. One that does not gets only the messages in its `newest` tokens."""
        opening, conversation = Message("system", system), Conversation(self._toolkit)
        if policy.limit is None:
            rendered = self._toolkit.render([opening, *messages], None)
            too_old = len(rendered.tokens) - newest + rendered.first
            messages = [
                each for each, place in zip(messages, rendered.places[1:], strict=True) if place.start >= too_old
            ]
            messages = list(dropwhile(lambda message: message.role != "user", messages))
        skim = default_skim(policy, ())
        request = Generate(messages=[opening, *messages], policies=[policy], skim=skim, continue_final_message=False)
        self._run([conversation], [replace(request, may_recall=False)])
        return conversation

    def recall_for(self, conversation: Conversation, question: str, policy: Policy) -> Recall | None:
        """What a turn would recall. The model does not run."""
        if not policy.recall_tokens:
            return None
        planned = conversation.plan(self._request(question, policy))
        conversation.abandon(planned)
        return cast(Turn, planned.turn).request.recall

    def ask(self, conversation: Conversation, questions: Sequence[str], policy: Policy) -> list[Turn]:
        """Answer each question greedily, in its own fork. The returned turns' sessions have had their K/V freed."""
        turns: list[Turn] = []
        for question in questions[:1]:
            self.recall_for(conversation, question, policy)  # makes the index, which the forks then share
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
