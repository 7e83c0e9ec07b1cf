"""The parser for Harmony, the format of gpt-oss. A reply there is a series of messages.

Each message has a header that names its channel. Thoughts are in `analysis`, and the answer is in `final`. A call, and
any text that announces it, is in `commentary`. `<|end|>` ends only a message, and the next begins with `<|start|>`.
"""

import re
from collections.abc import Iterator

from kvkeep.chat.replies.channel_grammar import CHANNEL, MESSAGE, START
from kvkeep.chat.replies.parser import ReplyParser
from kvkeep.chat.replies.parts import Part, Reasoning, Text
from kvkeep.chat.replies.rules import ReplyForm


class ChannelParser(ReplyParser):
    """Parses a reply message by message."""

    def __init__(self, form: ReplyForm) -> None:
        super().__init__(form)
        self._kinds_begun = set[type]()
        begun = form.thought.pending.rpartition(f"{START}assistant")[2] if form.thought else ""
        if form.thinking == "possible" and MESSAGE not in begun:  # an earlier turn may have ended within the header
            self._pending = self._with_symbols(begun)

    def _at_start(self) -> Iterator[Part]:
        """Read a message's header."""
        header, mark, rest = self._pending.partition(self._with_symbols(MESSAGE))
        own = header.removeprefix(self._with_symbols(START) + "assistant").lstrip()
        starts = map(self._with_symbols, (START, CHANNEL, "to="))
        if not any(start.startswith(own[: len(start)]) for start in starts):  # the model has written no header
            self._pending, self._state = own + mark + rest, self._in_content
        elif mark:
            self._pending = rest
            calls = [found for each in self._first_call if (found := re.search(each.whole, header + mark))]
            is_thought = self._with_symbols(f"{CHANNEL}analysis") in header
            yield self._begin_call(calls[0]["tool"]) if calls else self._begin_message(is_thought)

    def _begin_message(self, is_thought: bool) -> Part:
        """Switch to reading a thought or an answer, and return the first part for it.

        That part is a blank line if an earlier message was of the same kind, and is otherwise empty.
        """
        kind = Reasoning if is_thought else Text
        self._state = self._in_reasoning if is_thought else self._in_content
        part = kind("\n\n" if kind in self._kinds_begun else "")
        self._kinds_begun.add(kind)
        return part

    def _in_reasoning(self) -> Iterator[Part]:
        text, found = self._up_to([self._thought_end])
        yield Reasoning(text)
        if found:
            self._state = self._at_start

    def _in_content(self) -> Iterator[Part]:
        # A call begins in content only if it is in kvkeep's own format, for a template that has no tools.
        text, found = self._up_to([*self._first_call, self._thought_end])
        yield Text(text)
        if found and found.lastgroup:
            yield self._begin_call(found["tool"])
        elif found:
            self._state = self._at_start
