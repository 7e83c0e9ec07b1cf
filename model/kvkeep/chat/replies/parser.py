"""Splits a reply into its reasoning, its content and its tool calls, as it is generated."""

import re
import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from kvkeep.chat.formats.notation import ArgumentReader
from kvkeep.chat.replies.parts import Arguments, CallStarted, Part, Reasoning, Text
from kvkeep.chat.replies.rules import ReplyForm

FIRST_SYMBOL = 0xD800  # a lone surrogate, which decoded text never has


class Mark(NamedTuple):
    """A delimiter, such as `</think>`, as two regular expressions: for all of it, and for a prefix that ends a text."""

    whole: str
    start: str

    @classmethod
    def of(cls, spellings: Iterable[Sequence[str]]) -> "Mark":
        """Make a mark from its alternative spellings.

        Each spelling is a list of regular expressions, one a character.
        """
        pairs = [("".join(steps), "".join(rf"(?:{step}|\Z)" for step in steps)) for steps in spellings]
        return cls(*(f"(?:{'|'.join(pair[index] for pair in pairs) or '(?!)'})" for index in (0, 1)))


class ReplyParser:
    """Parses a reply token by token. Text that may begin a mark is held back, so token boundaries do not matter.

    Internally, each special token of the form is replaced by one placeholder character. So ordinary text that spells
    such a token's name is never mistaken for the token.
    """

    def __init__(self, form: ReplyForm) -> None:
        self._form, self._pending, self._is_over = form, "", False
        self._calls = self.reasoning_tokens = 0
        self._symbols = {name: chr(FIRST_SYMBOL + index) for index, name in enumerate(form.special.values())}
        self._names = {ord(symbol): name for name, symbol in self._symbols.items()}
        self._opening, self._closing = map(self._with_symbols, form.thought[:2] if form.thought else ("", ""))
        self._thought_start, self._thought_end = (
            Mark.of([list(map(re.escape, each))]) for each in (self._opening, self._closing)
        )
        # The whitespace that follows a tag is dropped, but not that within a thought which the request has started.
        self._drops_space = form.thinking == "open" and not (form.thought and form.thought.pending)
        self._drops_space |= form.thinking != "open" and form.rules.schema is not None
        # Each state takes what it can from `_pending`. The parser repeats for as long as that changes the state.
        states = {"off": self._in_content, "possible": self._at_start, "open": self._in_reasoning}
        self._state: Callable[[], Iterator[Part]] = states[form.thinking]
        self._reader: ArgumentReader | None = None  # of the newest call's arguments
        self._tools = {tool.name: tool for tool in form.rules.tools}
        self._first_call, self._next_call = map(self._call_marks, (form.calls.openings, form.calls.betweens))

    def add(self, token: int, text: str) -> list[Part]:
        was_reasoning = self._state == self._in_reasoning
        parts = self._take(text + self._symbols.get(self._form.special.get(token, ""), ""))
        self.reasoning_tokens += was_reasoning or self._state == self._in_reasoning
        return parts

    def end(self) -> list[Part]:
        """End the reply, and return the parts for the text that was held back.

        That text is dropped if it is an unfinished mark that begins with a special token.
        """
        self._is_over = True
        if self._pending.lstrip().startswith(tuple(self._symbols.values())):
            self._pending = ""
        return self._take("")

    def _with_symbols(self, text: str) -> str:
        for name, symbol in self._symbols.items():
            text = text.replace(name, symbol)
        return text

    def _call_marks(self, openings: Sequence[str]) -> list[Mark]:
        """Return the mark that matches a call up to its arguments, in a list that is empty if no call is possible.

        The mark's group `tool` captures the tool's name.
        """
        if not self._tools or not openings:
            return []
        format, names = self._form.calls, "|".join(map(re.escape, self._tools))
        opening, middle = (
            Mark.of(format.steps(self._with_symbols(text)) for text in texts) for texts in (openings, format.middles)
        )
        return [Mark(f"{opening.whole}(?P<tool>{names}){middle.whole}", rf"{opening.start}[\w.:/-]*{middle.start}")]

    def _take(self, text: str) -> list[Part]:
        self._pending += text
        parts, state = list[Part](), None
        while state != self._state:
            state = self._state
            if self._drops_space:
                self._pending = self._pending.lstrip()
                self._drops_space = not self._pending
            parts += (part for part in state() if isinstance(part, CallStarted) or part.text)
        return parts

    def _at_start(self) -> Iterator[Part]:
        text = self._pending.lstrip()
        if text.startswith(self._opening):
            self._pending, self._state, self._drops_space = text[len(self._opening) :], self._in_reasoning, True
        elif self._is_over or not self._opening.startswith(text):
            self._state = self._in_content
        yield from ()

    def _in_reasoning(self) -> Iterator[Part]:
        text, found = self._up_to([self._thought_end])
        yield Reasoning(text)
        if found:
            self._state, self._drops_space = self._in_content, True

    def _in_content(self) -> Iterator[Part]:
        may_think = bool(self._form.thought and self._form.thought.may_recur and self._form.rules.answer is None)
        text, found = self._up_to(self._first_call + [self._thought_start] * may_think)
        yield Text(text)
        if found and found.lastgroup:
            yield self._begin_call(found["tool"])
        elif found:
            self._state, self._drops_space = self._in_reasoning, True

    def _in_arguments(self) -> Iterator[Part]:
        assert self._reader
        text, rest = self._reader.take(self._pending.translate(self._names))
        self._pending = self._with_symbols(rest or "")
        if rest is not None:
            self._state = self._after_call
        yield Arguments(self._calls - 1, text)

    def _after_call(self) -> Iterator[Part]:
        if found := self._up_to(self._next_call)[1]:
            yield self._begin_call(found["tool"])

    def _begin_call(self, name: str) -> Part:
        self._state, self._calls = self._in_arguments, self._calls + 1
        self._reader = self._form.calls.notation.reader(self._tools[name].arguments_schema)
        return CallStarted(self._calls - 1, f"call_{secrets.token_hex(11)}", name)

    def _up_to(self, marks: Sequence[Mark]) -> tuple[str, re.Match[str] | None]:
        """Consume pending text through the first of the marks. Returns the text before that mark, and its match.

        Whitespace before a mark is dropped. If no mark has arrived, the match is None, and any ending that could start
        a mark is held back, along with the whitespace before it.
        """
        pending, safe = self._pending, len(self._pending)
        found = re.search("|".join(mark.whole for mark in marks), pending) if marks else None
        if marks and not found and not self._is_over:
            start = re.search("|".join(rf"{mark.start}\Z" for mark in marks), pending)
            safe = len(pending[: start.start() if start else safe].rstrip())
        text = pending[: found.start()].rstrip() if found else pending[:safe]
        self._pending = pending[found.end() if found else safe :]
        return text.translate(dict.fromkeys(self._names)), found
