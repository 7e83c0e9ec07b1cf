"""Turns messages into tokens. A turn's new messages are rendered alone, so the cost does not grow with the history."""

import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product, takewhile
from typing import Any

from kvkeep.chat.messages import Message
from kvkeep.chat.rendering.encoder import ESCAPE, Encoder
from kvkeep.chat.rendering.marker import BLANK, CALL, CLOSE, MARK, NO_SYSTEM_MESSAGE, OPEN, Marker
from kvkeep.chat.rendering.reasoning import ReasoningPlace
from kvkeep.chat.rendering.roles import ShownRoles, alternating
from kvkeep.chat.rendering.template import Fields, Template
from kvkeep.chat.rendering.tool_style import ToolStyle, completed, find_tool_style
from kvkeep.chat.transcript import Place
from kvkeep.errors import InputError, LimitError
from kvkeep.models.load import Model
from kvkeep.policies.base import DEFAULT_FIRST

QUESTION, REPLY = Message("user", "a"), Message("assistant", "b")
EARLIER_MESSAGES = 130  # `render` needs no more than so many: a reply, and a result for each of its calls
MUCH_ADDED_CHARACTERS = 1 << 18
# Llama 3 was trained with this token left after a call. Any other end token gives way to the template's own.
LASTING_END = "<|eom_id|>"
Edges = list[tuple[int, int]]  # the [start, end) of each message's content in a text


@dataclass(frozen=True)
class Rendered:
    """The tokens of some messages, and each message's place in them. Positions count from the first of these tokens."""

    tokens: Sequence[int]
    places: list[Place]
    reply: Place  # its header is the generation prompt. It has content only if the request has started it.
    first: int  # what `first: auto` means, if these tokens open a stream
    # The token that should replace the end token before these, where the template closes that message with another.
    closer: int | None = None

    def shifted(self, by: int) -> "Rendered":
        """Return a copy whose positions are `by` tokens later."""
        places = [place.shifted(by) for place in self.places] if by else self.places
        return replace(self, places=places, reply=self.reply.shifted(by))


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
        self.tool_style, shown_roles = ToolStyle(), ShownRoles.of(self._template)
        reasoning_place = ReasoningPlace.of(self._template)
        self._marker = Marker(self._encoder, self.tool_style, shown_roles, reasoning_place, named_roles, keeps_space)
        text, edges = self._render(sample, {})
        closers = []  # the tokens that end a message
        if closer := self._encoder.special.search(text, edges[1][1], edges[2][0]):
            self.tool_style = find_tool_style(self._template, self._tokenizer, closer[0], self._encoder.special)
            closers = [closer[0], self.tool_style.call_closer, self._system_closer(text)]
        self._marker = replace(self._marker, style=self.tool_style)
        names = "|".join(map(re.escape, filter(None, closers)))
        self._closer = re.compile(rf"(?<!{ESCAPE})(?:{names})\s*" if names else r"\n+")  # with the space after it
        self._call_closer = re.compile(f"(?<!{ESCAPE}){re.escape(self.tool_style.call_closer)}")
        self._closing_tokens = {*self._end_tokens, *map(self._tokenizer.inner.token_to_id, closers)} - {None}

    def _system_closer(self, plain_chat: str) -> str:
        """Return the token that closes only system messages, such as `[/SYSTEM_PROMPT]`, or "" if there is none."""
        text = self._template.probe([{"role": "system", "content": "some_rule"}, {"role": "user", "content": "a"}])
        found = self._encoder.special.match(text.partition("some_rule")[2])
        return found[0] if found and plain_chat.count(found[0]) < 2 else ""

    def render(
        self,
        messages: Sequence[Message],
        after: int | None = None,
        earlier: Sequence[Message] = (),
        is_started: bool = False,
        template_kwargs: Mapping[str, Any] | None = None,
        tools_json: str = "",
        check_text: Callable[[str], None] | None = None,
    ) -> Rendered:
        """Render the messages and the generation prompt. With `is_started`, the last message is the reply, left open.

        If they continue a stream, `after` is its last token, which ends the content of the last of the `earlier`
        messages. The result then begins by closing that message, unless the model has closed it with an end token.

        `check_text` may refuse the text before it is tokenised. It is called if the template has added much to it.
        """
        for index, message in enumerate(messages):
            self._check(message, f"messages[{index}]")
        kwargs = self._encoder.escape_value(dict(template_kwargs or {}))
        # A stream has its tools at the start. The later parts get an empty list, and a chat without tools gets None.
        tools = None if not tools_json else self._encoder.escape_value(json.loads(tools_json)) if after is None else []
        lacks_system = bool(tools) and messages[0].role != "system"
        messages = [NO_SYSTEM_MESSAGE, *messages] if lacks_system else messages
        if after is None:
            cuts, (text, edges) = [0], self._render_opening(messages, kwargs, tools)
        else:
            stand_in = _stand_in(earlier)
            text, edges = self._render([*stand_in, *messages], kwargs, tools)
            cuts, edges = [edges[len(stand_in) - 1][1]], edges[len(stand_in) :]
        if self.tool_style.puts_text_after_results and messages and messages[-1].role == "tool":
            text += self._missing_prompt(text[edges[-1][1] :], kwargs)
        if kwargs.get("enable_thinking") is False and not is_started:
            text += self._empty_thought(text[edges[-1][1] if edges else cuts[0] :])
        if check_text and len(text) - sum(len(message.content) for message in messages) > MUCH_ADDED_CHARACTERS:
            check_text(text.replace(ESCAPE, ""))
        # Cut the text into three parts for each message: what closes the one before, its header, and its content.
        # The generation prompt counts as one more message, with no content.
        text, edges = (text[: edges[-1][1]], edges) if is_started else (text, [*edges, (len(text), len(text))])
        for start, stop in edges:
            closers = [found.end() for found in self._closer.finditer(text, cuts[-1], start)]
            opens = len(cuts) == 1 and after is None
            cuts += [closers[-1] if closers else cuts[-1] if opens else start, start, stop]
        tokens, at, clean = self._encoder.encode([text[a:b] for a, b in zip(cuts, [*cuts[1:], None], strict=True)])
        closed, closer = self._closed_by(after, tokens[: at[1]])
        at = [position - closed for position in at]
        places = [Place(at[i], at[i + 1], at[i + 2] + (not clean[i + 2]), clean[i + 2]) for i in range(1, len(at), 3)]
        for index, message in enumerate(messages if self.tool_style.puts_text_after_results else ()):
            if message.calls and message.content.strip():  # a cut after its calls would lose its text
                places[index] = places[index]._replace(is_clean=False)
        roles = [*(message.role for message in messages), "assistant"]
        spoken = next(index for index, role in enumerate(roles) if role != "system")
        # Some templates put the tools into the first user message, before its content.
        first = places[spoken].content_start if tools else places[spoken].start
        return Rendered(tokens[closed:], places[lacks_system:-1], places[-1], max(DEFAULT_FIRST, first), closer)

    def _closed_by(self, after: int | None, closing: list[int]) -> tuple[int, int | None]:
        """Return how many of a message's `closing` tokens to skip, because the stream's last token `after` closed it.

        Also returns the template's own end token if that should replace `after`, and otherwise None.
        """
        if after in self._closing_tokens and after in closing:
            return closing.index(after) + 1, None
        own = next((token for token in closing if token in self._closing_tokens), None)
        if after not in self._end_tokens or own is None:
            return 0, None
        return closing.index(own) + 1, None if after == self._tokenizer.inner.token_to_id(LASTING_END) else own

    def _missing_prompt(self, ending: str, kwargs: dict[str, Any]) -> str:
        """Return the generation prompt if the template left it out after a tool result, and otherwise "".

        `ending` is the text after the result. Gemma 4's template leaves the prompt out when the calls came with text.
        """
        if self._closer.split(ending)[-1] or not ending:
            return ""
        text, edges = self._render([QUESTION], kwargs)
        return self._closer.split(text[edges[0][1] :])[-1]

    def _empty_thought(self, header: str) -> str:
        """Return an empty thought to append to a reply's `header`, which keeps the model from thinking.

        Returns "" if the model does not think, or if the template has already turned thinking off in this header.
        """
        format = self._template.thought_format
        if not format or (state := format.marks.after_header(header).state) == "off":
            return ""
        return format.empty.removeprefix(format.marks.opening).removeprefix("\n") if state == "open" else format.empty

    def _check(self, message: Message, where: str) -> None:
        calls = (
            call.name + call.id + json.dumps(call.parsed_arguments(), ensure_ascii=False) for call in message.calls
        )
        try:
            self._tokenizer.check("".join([message.content, message.name, message.reasoning, *calls]), where)
        except InputError as error:
            raise InputError(str(error), "messages") from None

    def _render_opening(
        self, messages: Sequence[Message], kwargs: dict[str, Any], tools: list[Any] | None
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
        later_tools: list[Any] | None = None if tools is None else []
        rest, later = self._render([QUESTION, *messages[reply:]], kwargs, later_tools)
        opening = self._render([QUESTION], kwargs, later_tools)[0]
        # The first part ends in the generation prompt, of which a past reply's header may have only the start.
        cut = len(os.path.commonprefix([opening, rest[: later[1][0]]]))  # noqa: RUF071
        text = text[: len(text) - len(opening) + cut]
        shift = len(text) - cut
        return text + rest[cut:], edges + [(start + shift, stop + shift) for start, stop in later[1:]]

    def _render(
        self, messages: Sequence[Message], kwargs: dict[str, Any], tools: list[Any] | None = None
    ) -> tuple[str, Edges]:
        """Render messages to text. Returns the text, and the character range of each message's content in it."""
        style = self.tool_style
        has_tools = style.has_tools and (
            tools is not None or any(each.calls or each.role == "tool" for each in messages)
        )
        if tools and style.has_tools and not style.takes_tools_in_message:
            kwargs, tools = kwargs | {"tools": tools}, None
        first, *rest = MARK.split(self._apply(self._marker.mark(messages, tools or []), kwargs, has_tools))
        found: dict[tuple[str, int], int] = {}
        text, length = "".join([first, *rest[2::3]]), len(first)
        for kind, number, part in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
            found.setdefault((kind, int(number)), length)
            length += len(part)
        # Marks may be missing or out of order: a template may drop all or the start of a message's content, or move
        # the system message to the end.
        edges, limit = [], length
        for index in reversed(range(len(messages))):
            if (CALL, index) in found:
                found[OPEN, index] = min(found[CALL, index], found.get((OPEN, index), limit))
                closer = self._call_closer.search(text, found[CALL, index], limit)
                limit = closer.start() if closer else limit
            elif messages[index] is NO_SYSTEM_MESSAGE:
                limit = 0
            stop = min(limit, found.get((CLOSE, index), limit))
            limit = min(stop, found.get((OPEN, index), stop))
            edges.append((limit, stop))
        return text, edges[::-1]

    def _apply(self, marked: Fields, kwargs: dict[str, Any], has_tools: bool) -> str:
        """Run the template.

        If it raises, retry with alternating roles, and with the tools' missing fields filled in.
        """
        try:
            return self._template.render(marked, kwargs, has_tools)
        except LimitError:
            raise
        except InputError:
            fuller = [kwargs | {"tools": completed(kwargs["tools"])}] if "tools" in kwargs else []
            turns = alternating(marked, BLANK)
            for messages, variables in [(turns, kwargs), *product([marked, turns], fuller)]:
                try:
                    return self._template.render(messages, variables, has_tools)
                except LimitError:
                    raise
                except InputError:
                    continue
            raise


def _stand_in(earlier: Sequence[Message]) -> list[Message]:
    """Return a short dummy history that ends in the same roles as `earlier`.

    New messages are rendered after the dummy, so the cost does not grow with the real history. The last reply's calls
    are the real ones, since some templates name a call's tool in its result.
    """
    results = len(list(takewhile(lambda each: each.role == "tool", reversed(earlier))))
    last = earlier[-results - 1] if len(earlier) > results else REPLY
    if last.calls or results:
        return [
            QUESTION,
            REPLY._replace(content="" if last.calls else "b", calls=last.calls),
            *[Message("tool", "d")] * results,
        ]
    return {"user": [QUESTION], "system": [QUESTION, REPLY, Message("system", "c")]}.get(last.role, [QUESTION, REPLY])
