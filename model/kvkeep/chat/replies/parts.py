"""The parts of a reply, as they are generated. `message_of` joins them into a whole message."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from kvkeep.chat.messages import Call, Message


@dataclass(frozen=True)
class Text:
    """The next piece of the reply's answer."""

    text: str


@dataclass(frozen=True)
class Reasoning:
    """The next piece of the model's reasoning."""

    text: str


@dataclass(frozen=True)
class CallStarted:
    """The start of a tool call. `index` counts the reply's calls."""

    index: int
    id: str
    name: str


@dataclass(frozen=True)
class Arguments:
    """The next piece of a tool call's arguments, which are JSON."""

    index: int
    text: str


Part = Text | Reasoning | CallStarted | Arguments


def message_of(parts: Iterable[object]) -> Message:
    """Join the parts into a message. Anything that is not a part is skipped."""
    parts, arguments = list(parts), dict[int, list[str]]()
    for part in parts:
        if isinstance(part, Arguments):
            arguments.setdefault(part.index, []).append(part.text)
    started = [part for part in parts if isinstance(part, CallStarted)]
    calls = tuple(Call(each.name, "".join(arguments.get(each.index, ())), each.id) for each in started)
    text, reasoning = ("".join(part.text for part in parts if isinstance(part, kind)) for kind in (Text, Reasoning))
    return Message("assistant", text, calls=calls, reasoning=reasoning)


def parts_of(message: Message) -> Iterator[Part]:
    """Split a message into parts. This is the inverse of `message_of`."""
    if message.reasoning:
        yield Reasoning(message.reasoning)
    if message.content:
        yield Text(message.content)
    for index, call in enumerate(message.calls):
        yield from (CallStarted(index, call.id, call.name), Arguments(index, call.arguments))
