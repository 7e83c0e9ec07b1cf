"""Turns messages into tokens. A turn's new messages are rendered alone, so the cost does not grow with the history."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from kvkeep.chat.messages import Call, Message, Role
from kvkeep.chat.rendering.encoder import ESCAPE, Encoder
from kvkeep.chat.rendering.marker import CLOSE, MARK, NO_SYSTEM_MESSAGE, OPEN, Marker
from kvkeep.chat.rendering.template import Template
from kvkeep.chat.rendering.tool_style import ToolStyle, find_tool_style
from kvkeep.chat.transcript import Place
from kvkeep.errors import InputError
from kvkeep.models.load import Model
from kvkeep.policies.base import DEFAULT_FIRST

# To render messages that continue a stream, the template gets a short dummy history in place of the real one.
# The key is the role of the stream's last message.
QUESTION, REPLY = Message("user", "a"), Message("assistant", "b")
CALLING = Message("assistant", "", calls=(Call("c", "{}"),))
STAND_INS: dict[Role, list[Message]] = {
    "user": [QUESTION],
    "assistant": [QUESTION, REPLY],
    "system": [QUESTION, REPLY, Message("system", "c")],
    "tool": [QUESTION, CALLING, Message("tool", "d")],
}
Edges = list[tuple[int, int]]  # the [start, end) of each message's content in a text


@dataclass(frozen=True)
class Rendered:
    """The tokens of some messages, and each message's place in them. Positions count from the first of these tokens."""

    tokens: Sequence[int]
    places: list[Place]
    reply: Place  # its header is the generation prompt. It has content only if the request has started it.
    first: int  # what `first: auto` means, if these tokens open a stream

    def shifted(self, by: int) -> "Rendered":
        """Return a copy whose positions are `by` tokens later."""
        places = [place.shifted(by) for place in self.places] if by else self.places
        return Rendered(self.tokens, places, self.reply.shifted(by), self.first)


class Renderer:
    """Renders messages with one model's template and tokenizer."""

    def __init__(self, model: Model, template: Template | None = None) -> None:
        self._template, self._tokenizer = template or Template(model.folder), model.tokenizer
        self._encoder, self._end_tokens = Encoder(model.tokenizer, self._template.source), model.end_tokens
        sample = [QUESTION, REPLY, QUESTION]
        spaced = [{"role": each.role, "content": f"{each.content} \t"} for each in sample]
        keeps_space = "b \t" in self._template.render(spaced)
        named = self._template.render([each | {"name": f"Speaker{index}"} for index, each in enumerate(spaced)])
        named_roles = {each.role for index, each in enumerate(sample) if f"Speaker{index}" in named}
        self._marker = Marker(self._encoder, ToolStyle(), named_roles, keeps_space)
        text, edges = self._render(sample, {})
        closer = self._encoder.special.search(text, edges[1][1], edges[2][0])
        # The token that ends a message, and the space after it.
        self._closer = re.compile(rf"(?<!{ESCAPE}){re.escape(closer[0])}\s*" if closer else r"\n+")
        self.tool_style = find_tool_style(self._template, self._closer) if closer else ToolStyle()
        self._marker = replace(self._marker, style=self.tool_style)

    def render(
        self,
        messages: Sequence[Message],
        after: int | None = None,
        after_role: Role = "assistant",
        is_started: bool = False,
        template_kwargs: Mapping[str, Any] | None = None,
        tools_json: str = "",
    ) -> Rendered:
        """Render the messages and the generation prompt. With `is_started`, the last message is the reply, left open.

        If they continue a stream, `after` is its last token, which ends the content of a message of `after_role`. The
        result then begins by closing that message, unless the model has closed it with an end token.
        """
        for index, message in enumerate(messages):
            self._check(message, f"messages[{index}]")
        kwargs = self._encoder.escape_value(dict(template_kwargs or {}))
        tools = self._encoder.escape_value(json.loads(tools_json)) if tools_json and after is None else []
        lacks_system = bool(tools) and messages[0].role != "system"
        messages = [NO_SYSTEM_MESSAGE, *messages] if lacks_system else messages
        if after is None:
            cuts, (text, edges) = [0], self._render_opening(messages, kwargs, tools)
        else:
            answers_call = after_role == "assistant" and any(each.role == "tool" for each in messages[:1])
            stand_in = [QUESTION, CALLING] if answers_call else STAND_INS[after_role]
            text, edges = self._render([*stand_in, *messages], kwargs)
            cuts, edges = [edges[len(stand_in) - 1][1]], edges[len(stand_in) :]
        if kwargs.get("enable_thinking") is False and not is_started:
            text += self._empty_thought(text[edges[-1][1] if edges else cuts[0] :])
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
        # Some templates put the tools into the first user message, before its content.
        first = places[spoken].content_start if tools else places[spoken].start
        return Rendered(tokens[closed:], places[lacks_system:-1], places[-1], max(DEFAULT_FIRST, first))

    def _empty_thought(self, header: str) -> str:
        """The text that keeps a model from thinking, if its template has no switch that did so in this header."""
        thought = self._template.thought
        if not thought or (state := thought.after_header(header).state) == "off":
            return ""
        space = "\n\n" * thought.closing.startswith("<")  # as the models that write such tags were trained
        return ("\n" * bool(space) if state == "open" else thought.opening + space) + thought.closing + space

    def _check(self, message: Message, where: str) -> None:
        calls = (
            call.name + call.id + json.dumps(call.parsed_arguments(), ensure_ascii=False) for call in message.calls
        )
        try:
            self._tokenizer.check("".join([message.content, message.name, *calls]), where)
        except InputError as error:
            raise InputError(str(error), "messages") from None

    def _render_opening(
        self, messages: Sequence[Message], kwargs: dict[str, Any], tools: list[Any]
    ) -> tuple[str, Edges]:
        """Render the start of a stream.

        Some templates move the system message, or the tools, to the last user message. This keeps them at the first
        user message instead, where they are pinned.
        """
        reply = next((index for index, message in enumerate(messages) if message.role == "assistant"), 0)
        has_system = reply >= 2 and messages[0].role == "system"
        if not (has_system and tools):
            text, edges = self._render(messages, kwargs, tools)
            if not has_system or not messages[0].content.strip() or edges[0][0] < edges[0][1]:
                return text, edges
        text, edges = self._render(messages[:reply], kwargs, tools)
        rest, later = self._render([QUESTION, *messages[reply:]], kwargs)
        opening = self._render([QUESTION], kwargs)[0]
        # The first part ends in the generation prompt, of which a past reply's header may have only the start.
        cut = len(os.path.commonprefix([opening, rest[: later[1][0]]]))  # noqa: RUF071
        text = text[: len(text) - len(opening) + cut]
        shift = len(text) - cut
        return text + rest[cut:], edges + [(start + shift, stop + shift) for start, stop in later[1:]]

    def _render(
        self, messages: Sequence[Message], kwargs: dict[str, Any], tools: list[Any] | None = None
    ) -> tuple[str, Edges]:
        """Return the text, and where each message's content is in it."""
        if tools and self.tool_style.has_tools:
            kwargs, tools = kwargs | {"tools": tools}, None
        first, *rest = MARK.split(self._template.render(self._marker.mark(messages, tools or []), kwargs))
        found: dict[tuple[str, int], int] = {}
        text, length = "".join([first, *rest[2::3]]), len(first)
        for kind, number, part in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
            found.setdefault((kind, int(number)), length)
            length += len(part)
        # Marks may be missing or out of order: a template may drop all or the start of a message's content, or move
        # the system message to the end.
        edges, limit = [], length
        for index in reversed(range(len(messages))):
            if messages[index].calls and (OPEN, index) in found and (CLOSE, index) not in found:
                closer = self._closer.search(text, found[OPEN, index], limit)
                limit = closer.start() if closer else limit
            elif messages[index] is NO_SYSTEM_MESSAGE:
                limit = 0
            stop = min(limit, found.get((CLOSE, index), limit))
            limit = min(stop, found.get((OPEN, index), stop))
            edges.append((limit, stop))
        return text, edges[::-1]
