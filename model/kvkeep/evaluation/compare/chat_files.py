"""Reads a file of real chats, with questions about them and the turns that hold each answer."""

from collections.abc import Sequence
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from kvkeep.chat.messages import Message
from kvkeep.errors import InputError

FORM = (
    '{"conversations": [{"id", "turns": [{"id", "speaker", "text"}], '
    '"questions": [{"question", "answer", "evidence"}]}]}'
)
Text = Annotated[str, Field(min_length=1)]


class Part(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True, str_strip_whitespace=True)


class ChatTurn(Part):
    id: str
    speaker: Text
    text: Text


class ChatQuestion(Part):
    question: Text
    answer: str
    evidence: list[str] = Field([], description="The ids of the turns that answer it. None: it needs no recall.")


class Chat(Part):
    id: str
    turns: list[ChatTurn] = Field(min_length=1)
    questions: list[ChatQuestion] = Field(min_length=1)

    def messages(self) -> list[Message]:
        """Speakers called user and assistant have those roles. Otherwise the first to speak is the user."""
        speakers = [turn.speaker.casefold() for turn in self.turns]
        user = "user" if "user" in speakers else speakers[0]
        return [
            Message(
                "user" if own == user else "assistant", turn.text, "" if own in ("user", "assistant") else turn.speaker
            )
            for turn, own in zip(self.turns, speakers, strict=True)
        ]

    def as_text(self) -> str:
        """Return the chat as someone would paste it: a line for each turn, after its speaker's name."""
        return "\n".join(" ".join(f"{turn.speaker}: {turn.text}".split()) for turn in self.turns)


class ChatFile(Part):
    conversations: list[Chat] = Field(min_length=1)


def read_chats(text: str, source: str, wanted: Sequence[str]) -> list[Chat]:
    """Read a file of chats. `wanted` are the ids of those to keep. Without any, all are kept."""
    try:
        chats = ChatFile.model_validate_json(text).conversations
    except ValidationError as error:
        fault = error.errors()[0]
        where = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in fault["loc"]).lstrip(".")
        raise InputError(f"{source}: {where or 'the file'}: {fault['msg']}; it must be {FORM}", "text") from None
    if unknown := set(wanted) - {chat.id for chat in chats}:
        raise InputError(
            f"{source} has no chat {min(unknown)!r}; it has {', '.join(each.id for each in chats[:20])}", "chat"
        )
    for chat in chats:
        ids = {turn.id for turn in chat.turns}
        if len(ids) < len(chat.turns):
            raise InputError(f"{source}: two turns of {chat.id} have the same id; give each its own", "text")
        if missing := {id for each in chat.questions for id in each.evidence} - ids:
            raise InputError(f"{source}: {chat.id} has no turn {min(missing)!r}; correct that evidence", "text")
    return [chat for chat in chats if not wanted or chat.id in wanted]
