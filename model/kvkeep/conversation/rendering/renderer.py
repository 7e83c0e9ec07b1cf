"""Turns messages into tokens. A turn's new messages are rendered alone, so the cost does not grow with the history."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass

from kvkeep.conversation.messages import Message, Role
from kvkeep.conversation.rendering.encoder import Encoder
from kvkeep.conversation.rendering.template import Template
from kvkeep.conversation.transcript import Place
from kvkeep.errors import InputError
from kvkeep.models.load import Model
from kvkeep.policies.base import DEFAULT_FIRST

# Each message's content is wrapped in two numbered marks, which show where the template put it. The marks are lone
# surrogates, which are refused in input.
OPEN, CLOSE, END = "\ud801", "\ud802", "\ud803"
MARK = re.compile(f"([{OPEN}{CLOSE}])([0-9]+){END}")

# To render messages that continue a stream, the template gets a short dummy history in place of the real one.
# The key is the role of the stream's last message.
QUESTION, REPLY = Message("user", "a"), Message("assistant", "b")
STAND_INS: dict[Role, list[Message]] = {
    "user": [QUESTION],
    "assistant": [QUESTION, REPLY],
    "system": [QUESTION, REPLY, Message("system", "c")],
}


@dataclass(frozen=True)
class Rendered:
    """The tokens of some messages, and each message's place in them. Positions count from the first of these tokens."""

    tokens: Sequence[int]
    places: list[Place]
    reply: Place  # its header is the generation prompt. It has content only if the request has started it.
    first: int  # what `first: auto` means, if these tokens open a stream

    def shifted(self, by: int) -> "Rendered":
        """The same tokens, with positions that count from `by` tokens before them."""
        places = [place.shifted(by) for place in self.places] if by else self.places
        return Rendered(self.tokens, places, self.reply.shifted(by), self.first)


class Renderer:
    def __init__(self, model: Model) -> None:
        self._template, self._tokenizer = Template(model.folder), model.tokenizer
        self._encoder, self._end_tokens = Encoder(model.tokenizer), model.end_tokens
        sample = [QUESTION, REPLY, QUESTION]
        spaced = [{"role": each.role, "content": f"{each.content} \t"} for each in sample]
        self._keeps_space = "b \t" in self._template.render(spaced)  # whether a reply keeps its trailing whitespace
        named = self._template.render([each | {"name": f"Speaker{index}"} for index, each in enumerate(spaced)])
        # Most templates ignore a message's name. For the other roles it is written before the content.
        self._named_roles = {each.role for index, each in enumerate(sample) if f"Speaker{index}" in named}
        text, edges = self._render(sample)
        closer = self._encoder.special.search(text, edges[1][1], edges[2][0])
        # The token that ends a message, and the space after it.
        self._closer = re.compile(re.escape(closer[0]) + r"\s*" if closer else r"\n+")

    def render(
        self,
        messages: Sequence[Message],
        after: int | None = None,
        after_role: Role = "assistant",
        is_started: bool = False,
    ) -> Rendered:
        """Render the messages and the generation prompt. With `is_started`, the last message is the reply, left open.

        If they continue a stream, `after` is its last token, which ends the content of a message of `after_role`. The
        result then begins by closing that message, unless the model has closed it with an end token.
        """
        for index, message in enumerate(messages):
            try:
                self._tokenizer.check(message.content + message.name, f"messages[{index}]")
            except InputError as error:
                raise InputError(str(error), "messages") from None
        if after is None:
            cuts, (text, edges) = [0], self._render_opening(messages)
        else:
            stand_in = STAND_INS[after_role]
            text, edges = self._render([*stand_in, *messages])
            cuts, edges = [edges[len(stand_in) - 1][1]], edges[len(stand_in) :]
        # Cut the text into three parts for each message: what closes the one before, its header, and its content.
        # The generation prompt counts as one more message, with no content.
        text, edges = (text[: edges[-1][1]], edges) if is_started else (text, [*edges, (len(text), len(text))])
        for start, stop in edges:
            closers = [found.end() for found in self._closer.finditer(text, cuts[-1], start)]
            opens = len(cuts) == 1 and after is None
            cuts += [closers[-1] if closers else cuts[-1] if opens else start, start, stop]
        tokens, at, clean = self._encoder.encode([text[a:b] for a, b in zip(cuts, [*cuts[1:], None], strict=True)])
        closed = 0  # how many of the leading tokens are already in the stream
        if after in self._end_tokens and after in tokens[: at[1]]:
            closed = tokens.index(after) + 1
        at = [position - closed for position in at]
        places = [Place(at[i], at[i + 1], at[i + 2] + (not clean[i + 2]), clean[i + 2]) for i in range(1, len(at), 3)]
        roles = [*(message.role for message in messages), "assistant"]
        spoken = next(index for index, role in enumerate(roles) if role != "system")
        return Rendered(tokens[closed:], places[:-1], places[-1], max(DEFAULT_FIRST, places[spoken].start))

    def _render_opening(self, messages: Sequence[Message]) -> tuple[str, list[tuple[int, int]]]:
        """Render the start of a stream.

        Some templates move the system message into the last user message. This keeps it in the first user message
        instead, where it is pinned.
        """
        text, edges = self._render(messages)
        reply = next((index for index, message in enumerate(messages) if message.role == "assistant"), 0)
        if reply < 2 or messages[0].role != "system" or not messages[0].content.strip() or edges[0][0] < edges[0][1]:
            return text, edges
        (text, edges), (rest, later) = self._render(messages[:reply]), self._render([QUESTION, *messages[reply:]])
        cut = len(os.path.commonprefix([self._render([QUESTION])[0], rest[: later[1][0]]]))  # noqa: RUF071
        shift = len(text) - cut
        return text + rest[cut:], edges + [(start + shift, stop + shift) for start, stop in later[1:]]

    def _render(self, messages: Sequence[Message]) -> tuple[str, list[tuple[int, int]]]:
        """Return the text, and the [start, end) of each message's content in it."""
        marked = [self._marked(message, index) for index, message in enumerate(messages)]
        first, *rest = MARK.split(self._template.render(marked))
        found: dict[tuple[str, int], int] = {}
        length = len(first)
        for kind, number, part in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
            found.setdefault((kind, int(number)), length)
            length += len(part)
        # Marks may be missing or out of order: a template may drop all or the start of a message's content, or move
        # the system message to the end.
        edges, limit = [], length
        for index in reversed(range(len(messages))):
            stop = min(limit, found.get((CLOSE, index), limit))
            limit = min(stop, found.get((OPEN, index), stop))
            edges.append((limit, stop))
        return "".join([first, *rest[2::3]]), edges[::-1]

    def _marked(self, message: Message, index: int) -> dict[str, str]:
        fields, content = {"role": str(message.role)}, message.content
        if message.name and message.role in self._named_roles:
            fields["name"] = self._encoder.escape(message.name)
        elif message.name:
            content = f"{message.name}: {content}" if content else f"{message.name}:"
        to_the_end = message.role == "assistant" and self._keeps_space
        return fields | {"content": _mark(self._encoder.escape(content), index, to_the_end)}


def _mark(content: str, index: int, to_the_end: bool) -> str:
    """Wrap a message's content in numbered marks, inside any outer whitespace so that the template can still trim it.

    With `to_the_end`, the closing mark goes after the trailing whitespace. A stream is cut at that mark, and must not
    lose the whitespace.
    """
    start = len(content) - len(content.lstrip())
    stop = len(content) if to_the_end else max(start, len(content.rstrip()))
    return f"{content[:start]}{OPEN}{index}{END}{content[start:stop]}{CLOSE}{index}{END}{content[stop:]}"
