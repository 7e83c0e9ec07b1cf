"""Renders a turn's new messages alone, as the continuation of a stream, so that its cost is flat in the history."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from kvkeep.conversation.rendering.encoder import Encoder
from kvkeep.conversation.rendering.template import Template
from kvkeep.errors import InputError
from kvkeep.models.load import Model
from kvkeep.policies.base import DEFAULT_FIRST

# Each content goes through the template between marks, which show where it went. They are lone surrogates, which no
# accepted text has.
OPEN, CLOSE, END = "\ud801", "\ud802", "\ud803"
MARK = re.compile(f"([{OPEN}{CLOSE}])([0-9]+){END}")


class Message(NamedTuple):
    role: Literal["system", "user", "assistant"]
    content: str


# Stands for whatever the stream holds already.
EARLIER = (Message("user", "a"), Message("assistant", "b"))


class Place(NamedTuple):
    """Where a message lies among the tokens."""

    start: int  # of its header
    content: range
    clean: bool  # no token straddles its content's end, so that a stream can be cut there


@dataclass(frozen=True)
class Rendered:
    tokens: list[int]
    places: list[Place]
    reply_start: int  # of the generation prompt
    first: int  # at a stream's start, what `first: auto` means


class Renderer:
    def __init__(self, model: Model) -> None:
        self._template, self._tokenizer = Template(model.folder), model.tokenizer
        self._encoder, self._end_tokens = Encoder(model.tokenizer), model.end_tokens
        spaced = [{"role": role, "content": f"{content} \t"} for role, content in (*EARLIER, EARLIER[0])]
        self._keeps_space = "b \t" in self._template.render(spaced)  # at the end of a reply
        text, edges = self._render([*EARLIER, EARLIER[0]])
        closer = self._encoder.special.search(text, edges[1][1], edges[2][0])
        # The token that ends a message, and the space after it.
        self._closer = re.compile(re.escape(closer[0]) + r"\s*" if closer else r"\n+")

    def render(self, messages: Sequence[Message], after: int | None = None) -> Rendered:
        """The messages and the generation prompt. `after` is the last token of the stream that they continue.

        Such a stream is taken to end in a reply, which is closed first if the model did not close it.
        """
        for index, message in enumerate(messages):
            try:
                self._tokenizer.check(message.content, f"messages[{index}]")
            except InputError as error:
                raise InputError(str(error), "messages") from None
        text, edges = self._render_opening(messages) if after is None else self._render([*EARLIER, *messages])
        cuts = [0]
        if after is not None:
            cuts, edges = [edges[1][1]], edges[2:]
        for start, stop in [*edges, (len(text), len(text))]:
            closers = [found.end() for found in self._closer.finditer(text, cuts[-1], start)]
            opens = len(cuts) == 1 and after is None
            cuts += [closers[-1] if closers else cuts[-1] if opens else start, start, stop]
        # Each message is now three parts: what closes the one before, its header, and its content.
        tokens, at, clean = self._encoder.encode([text[a:b] for a, b in zip(cuts, [*cuts[1:], None], strict=True)])
        closed = 0
        if after in self._end_tokens and after in tokens[: at[1]]:
            closed = tokens.index(after) + 1
        at = [position - closed for position in at]
        places = [Place(at[i], range(at[i + 1], at[i + 2]), clean[i + 2]) for i in range(1, len(at), 3)]
        roles = [*(message.role for message in messages), "assistant"]
        spoken = next(index for index, role in enumerate(roles) if role != "system")
        return Rendered(tokens[closed:], places[:-1], places[-1].start, max(DEFAULT_FIRST, places[spoken].start))

    def _render_opening(self, messages: Sequence[Message]) -> tuple[str, list[tuple[int, int]]]:
        """Some templates move the system message to the last question. Here it stays in the first, to be pinned."""
        text, edges = self._render(messages)
        reply = next((index for index, message in enumerate(messages) if message.role == "assistant"), 0)
        if reply < 2 or messages[0].role != "system" or not messages[0].content.strip() or edges[0][0] < edges[0][1]:
            return text, edges
        (text, edges), (rest, later) = self._render(messages[:reply]), self._render([EARLIER[0], *messages[reply:]])
        cut = len(os.path.commonprefix([self._render(EARLIER[:1])[0], rest[: later[1][0]]]))  # noqa: RUF071
        shift = len(text) - cut
        return text + rest[cut:], edges + [(start + shift, stop + shift) for start, stop in later[1:]]

    def _render(self, messages: Sequence[Message]) -> tuple[str, list[tuple[int, int]]]:
        """The text, and the [start, end) of each content in it."""
        marked = [
            {
                "role": role,
                "content": _mark(self._encoder.escape(content), index, role == "assistant" and self._keeps_space),
            }
            for index, (role, content) in enumerate(messages)
        ]
        first, *rest = MARK.split(self._template.render(marked))
        found: dict[tuple[str, int], int] = {}
        length = len(first)
        for kind, number, part in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
            found.setdefault((kind, int(number)), length)
            length += len(part)
        # A template may drop a content or its start, or move the system message to the end.
        edges, limit = [], length
        for index in reversed(range(len(messages))):
            stop = min(limit, found.get((CLOSE, index), limit))
            limit = min(stop, found.get((OPEN, index), stop))
            edges.append((limit, stop))
        return "".join([first, *rest[2::3]]), edges[::-1]


def _mark(content: str, index: int, to_the_end: bool) -> str:
    """The marks go inside any space at the ends, which the template may want to trim.

    A stream is cut at a reply's closing mark, so that one goes `to_the_end` if the template leaves the space.
    """
    start = len(content) - len(content.lstrip())
    stop = len(content) if to_the_end else max(start, len(content.rstrip()))
    return f"{content[:start]}{OPEN}{index}{END}{content[start:stop]}{CLOSE}{index}{END}{content[stop:]}"
