"""Chat messages, as /generate and /v1/chat/completions both take them."""

from collections.abc import Sequence
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from kvkeep.conversation.recall.recaller import Recaller
from kvkeep.conversation.rendering.renderer import Message, Rendered, Renderer
from kvkeep.engine.session import Session
from kvkeep.errors import InputError
from kvkeep.models.load import Model
from kvkeep.policies.base import Policy
from kvkeep.policies.registry import Spec
from kvkeep.text.vocabulary import Vocabulary
from kvkeep_server import limits
from kvkeep_server.api.reading import Caller

MOST_MESSAGES = 32_768
ROLES: dict[str, Literal["system", "user", "assistant"]] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
}
NOT_TEXT = ("tool_calls", "function_call", "audio")


class MessageBody(BaseModel):
    # Clients send a reply back with all the fields that it came with.
    model_config = ConfigDict(extra="allow", strict=True)

    role: str = Field(description="system, developer, user or assistant.", examples=["user"])
    content: str | list[dict[str, Any]] | None = Field(None, description="Text, or parts of type `text`.")


Messages = Annotated[list[MessageBody], Field(fail_fast=True)]


def read_messages(bodies: Sequence[MessageBody]) -> list[Message]:
    if not bodies:
        raise InputError("messages is empty; send at least one message", "messages")
    limits.check_limit("messages", len(bodies), MOST_MESSAGES, "messages", "use a session, and send only new ones")
    return [_read_message(body, f"messages[{index}]") for index, body in enumerate(bodies)]


def _read_message(body: MessageBody, name: str) -> Message:
    if body.role not in ROLES:
        raise InputError(f"{name} has the role {body.role!r:.80}; use one of {', '.join(ROLES)}", "messages")
    if body.model_extra and (field := next(filter(body.model_extra.get, NOT_TEXT), None)):
        raise InputError(f"{name} has {field}, and kvkeep reads only text; leave it out", "messages")
    if body.content is None:
        raise InputError(f"{name} has no content; give it some text", "messages")
    if isinstance(body.content, str):
        return Message(ROLES[body.role], body.content)
    for part in body.content:
        if part.get("type") != "text":
            problem = f"{name} has a part of type {part.get('type')!r:.80}, and kvkeep reads only text"
            raise InputError(f"{problem}; send parts of type 'text'", "messages")
        if not isinstance(part.get("text"), str):
            raise InputError(f"{name} has a part without its text; give it a string named text", "messages")
    return Message(ROLES[body.role], "\n".join(part["text"] for part in body.content))


class Prompter:
    """What makes a turn's prompt of messages and recalled text. Its work is slow, so keep it off the event loop."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self.vocabulary = Vocabulary(model.tokenizer)
        self.recaller = Recaller(self.vocabulary)

    @staticmethod
    def of(caller: Caller) -> "Prompter":
        return caller.request.app.state.prompter

    @cached_property
    def _renderer(self) -> Renderer:
        """Made on first use, so that a model with no template, or a broken one, still serves plain prompts."""
        return Renderer(self._model)

    def render(self, messages: Sequence[Message], after: int | None) -> Rendered:
        remedy = "leave out the oldest, or send them over several turns"
        limits.check_text("messages", [message.content for message in messages], self._model.tokenizer, remedy)
        rendered = self._renderer.render(messages, after)
        limits.check_limit("messages", len(rendered.tokens), limits.PROMPT_TOKENS, "new tokens", remedy)
        return rendered


def opening_policy(caller: Caller, spec: Spec | None, messages: Sequence[Message], rendered: Rendered) -> Policy:
    """The policy of a chat's first turn, in which `first: auto` means the system message."""
    given = messages[0].role == "system"
    size = ("the" if given else "the template's own") + f" system message has {rendered.first} tokens"
    try:
        policy = caller.policy(spec, Session(), rendered.first)
    except InputError as error:
        caller.policy(spec, Session())  # a fault that is the policy's own is reported as such
        raise InputError(f"{size}, too many to pin ({error}); or send a shorter one", "messages") from error
    if given and policy.limit is not None and rendered.first > policy.limit:
        problem = f"{size}, more than the budget of {policy.limit} under {policy}"
        raise InputError(f"{problem}; shorten it, raise the budget, or pin it with sink:first=auto", "messages")
    return policy
