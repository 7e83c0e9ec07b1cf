"""Has a model read a text once, and then asks it questions, each in a copy of that session."""

from collections.abc import Sequence

from kvkeep.conversation.recall.question import find_question
from kvkeep.conversation.recall.recaller import Recaller
from kvkeep.conversation.rendering.renderer import Message, Renderer
from kvkeep.engine.engine import Engine
from kvkeep.engine.request import TurnRequest
from kvkeep.engine.session import Session
from kvkeep.engine.turn import Turn
from kvkeep.errors import InputError
from kvkeep.models.load import Model
from kvkeep.policies.base import Policy
from kvkeep.text.vocabulary import Vocabulary

REPLY_TOKENS = 32
COPIES_BYTES = 1 << 29  # questions are answered together, in as many copies as fit in this


class Asker:
    """In a chat if the model has a template, else in plain text."""

    def __init__(self, model: Model) -> None:
        self._model, self._vocabulary = model, Vocabulary(model.tokenizer)
        self._recaller = Recaller(self._vocabulary)
        try:
            self._renderer: Renderer | None = Renderer(model)
        except InputError:
            self._renderer = None

    def prompt(self, text: str) -> list[int]:
        if self._renderer is None:
            return self._model.tokenizer.encode(text, opening=True, param="text")
        rendered = self._renderer.render(
            [Message("user", text), Message("assistant", "Thank you. What is your question?")]
        )
        return rendered.tokens[: rendered.places[-1].content.stop]

    def read(self, prompt: Sequence[int], policy: Policy) -> Session:
        session = Session()
        Engine(self._model).run([Turn(self._model, session, TurnRequest(prompt, policy))])
        return session

    def ask(self, session: Session, questions: Sequence[str], policy: Policy) -> list[Turn]:
        """Greedily, under a resolved policy. The turns' sessions are unloaded."""
        turns: list[Turn] = []
        size = max(1, COPIES_BYTES // (2 * session.allocated_bytes))
        for first in range(0, len(questions), size):
            batch = [self._turn(session, question, policy) for question in questions[first : first + size]]
            Engine(self._model).run(batch)
            for turn in batch:
                turn.session.unload()
            turns += batch
        return turns

    def _turn(self, session: Session, question: str, policy: Policy) -> Turn:
        if self._renderer is None:
            tokens, part, stop = self._model.tokenizer.encode(f"\n\nQuestion: {question}\nAnswer:"), None, ["\n"]
        else:
            messages = [Message("user", question)]
            rendered = self._renderer.render(messages, session.log.tokens[-1])
            tokens, part, stop = rendered.tokens, find_question(self._vocabulary, messages, rendered, policy), []
        request = TurnRequest(tokens, policy, max_tokens=REPLY_TOKENS, stop=stop)
        return Turn(self._model, session.copy(), self._recaller.add_recall(session, request, part))
