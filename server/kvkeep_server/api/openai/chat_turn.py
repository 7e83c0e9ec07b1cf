"""One turn of a chat whose client sends the whole history."""

import dataclasses
import functools
from collections.abc import Callable

from kvkeep.conversation.recall.question import find_question
from kvkeep.conversation.rendering.renderer import Message, Rendered
from kvkeep.engine.request import TurnRequest
from kvkeep.engine.session import Session
from kvkeep.errors import InputError
from kvkeep.policies.base import Policy
from kvkeep.policies.registry import Spec
from kvkeep_server.api.messages import Prompter, opening_policy
from kvkeep_server.api.openai.chats import Chats
from kvkeep_server.api.openai.history import History, digests
from kvkeep_server.api.reading import Caller

# Is given the prompt, the policy and the entries that the context has room for after it.
MakeRequest = Callable[[list[int], Policy, int], TurnRequest]


class ChatTurn:
    """Making one starts its job."""

    _rendered: Rendered

    def __init__(self, caller: Caller, spec: Spec | None, messages: list[Message], make: MakeRequest) -> None:
        self._caller, self._spec, self._make = caller, spec, make
        self._chats: Chats = caller.request.app.state.chats
        self._claim = self._chats.find(caller.owner, digests(messages), functools.cache(self._policy_for))
        self._new = messages[len(self._claim.known) :]
        size = sum(len(message.content) for message in self._new)
        self.job = caller.service.start(self._claim.chat.record, self._prepare, size)
        self.job.task.add_done_callback(lambda _: self._end())

    @functools.cached_property
    def history(self) -> History:
        """Once the job has a reply."""
        turn = self.job.turn
        end = turn.start + len(turn.request.prompt) + len(turn.tokens)
        return self._claim.known.extended(self._new, self._rendered, turn.text, end)

    def _policy_for(self, first: int) -> Policy | None:
        try:
            return self._caller.policy(self._spec, Session(), first)
        except InputError:
            return None

    def _prepare(self, session: Session) -> TurnRequest:
        prompter, known, source = Prompter.of(self._caller), self._claim.known, self._claim.source
        earlier, model = source or session, self._caller.service.model
        self._rendered = rendered = prompter.render(self._new, earlier.log.tokens[known.end - 1] if known else None)
        if known:
            first = earlier.first or rendered.first
            policy = self._caller.policy(self._spec, Session(), first)
        else:
            first, policy = rendered.first, opening_policy(self._caller, self._spec, self._new, rendered)
        if source and source.first == first:
            session.branch_from(source, known.end, rendered.tokens[: self._last_user_start()], model.backend)
            if known:
                prompter.recaller.hand_over(source, session)
        skipped = len(session.log.tokens) - known.end
        room = model.shape.context - known.end - len(rendered.tokens)
        request = dataclasses.replace(
            self._make(rendered.tokens[skipped:], policy, room),
            first=first,
            checkpoint_at=known.end + self._last_user_start() or None,
        )
        question = find_question(prompter.vocabulary, self._new, rendered, policy)
        return prompter.recaller.add_recall(session, request, range(question.start - skipped, question.stop - skipped))

    def _last_user_start(self) -> int:
        places = zip(reversed(self._new), reversed(self._rendered.places), strict=True)
        return next((place.start for message, place in places if message.role == "user"), self._rendered.reply_start)

    def _end(self) -> None:
        job = self.job
        if job.error is None or (job.error.code == "aborted" and hasattr(job, "turn") and job.turn.tokens):
            self._chats.keep(self._claim.chat, self.history, job.turn.policy)
        else:
            self._chats.give_up(self._claim.chat)
