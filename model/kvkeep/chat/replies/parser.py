"""Takes a reply apart as it is generated: its reasoning, its content and its calls."""

import secrets
from collections.abc import Callable, Iterator, Sequence

from kvkeep.chat.replies.parts import Arguments, CallStarted, Part, Reasoning, Text
from kvkeep.chat.replies.rules import ReplyForm


class ReplyParser:
    """Parses a reply token by token. Text that may begin a tag is held back, so token boundaries do not matter."""

    def __init__(self, form: ReplyForm) -> None:
        self._form, self._pending, self._is_over = form, "", False
        self._calls = self.reasoning_tokens = 0
        self._opening, self._closing = form.thought[:2] if form.thought else ("", "")
        # The whitespace that follows a tag is dropped, but not that within a thought which the request has started.
        self._drops_space = form.thinking == "open" and not (form.thought and form.thought.pending)
        # Each state takes what it can from `_pending`. The parser goes on for as long as that changes the state.
        states = {"off": self._in_content, "possible": self._at_start, "open": self._in_reasoning}
        self._state: Callable[[], Iterator[Part]] = states[form.thinking]
        self._depth, self._in_string, self._is_escaped = 0, False, False  # within a call's arguments
        # The text before each tool's arguments, in a reply's first call and in the later ones.
        names, calls = [tool.name for tool in form.rules.tools], form.calls
        self._first_openings = {calls.opening + name + calls.middle: name for name in names}
        self._later_openings = {(calls.between or "") + name + calls.middle: name for name in names}

    def add(self, token: int, text: str) -> list[Part]:
        was_reasoning = self._state == self._in_reasoning
        parts = self._take(text + self._special_text(token))
        self.reasoning_tokens += was_reasoning or self._state == self._in_reasoning
        return parts

    def _special_text(self, token: int) -> str:
        """The name of a special token that marks a thought or a call. A thought's marks mean nothing in the answer."""
        name = self._form.special.get(token, "")
        is_stray = name in (self._opening, self._closing) and self._state not in (self._at_start, self._in_reasoning)
        return "" if is_stray else name

    def end(self) -> list[Part]:
        """Release the text that was held back."""
        self._is_over = True
        return self._take("")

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
        text, tag = self._up_to([self._closing])
        yield Reasoning(text)
        if tag:
            self._state, self._drops_space = self._in_content, True

    def _in_content(self) -> Iterator[Part]:
        text, opening = self._up_to(list(self._first_openings))
        yield Text(text)
        if opening:
            yield self._begin_call(self._first_openings[opening])

    def _in_arguments(self) -> Iterator[Part]:
        """Take a call's arguments, up to the brace that closes their object."""
        end = len(self._pending)
        for at, character in enumerate(self._pending):
            if self._in_string:
                self._in_string = self._is_escaped or character != '"'
                self._is_escaped = character == "\\" and not self._is_escaped
            else:
                self._in_string = character == '"'
                self._depth += (character == "{") - (character == "}")
            if not self._depth:
                end, self._state = at + 1, self._after_call
                break
        yield Arguments(self._calls - 1, self._pending[:end])
        self._pending = self._pending[end:]

    def _after_call(self) -> Iterator[Part]:
        if opening := self._up_to(list(self._later_openings))[1]:
            yield self._begin_call(self._later_openings[opening])

    def _begin_call(self, name: str) -> Part:
        self._state, self._calls = self._in_arguments, self._calls + 1
        return CallStarted(self._calls - 1, f"call_{secrets.token_hex(11)}", name)

    def _up_to(self, tags: Sequence[str]) -> tuple[str, str | None]:
        """Take the text before the first of the tags, and that tag. The whitespace before a tag is dropped.

        If no tag has come, take the text that cannot turn out to be the start of one, or the whitespace before one.
        """
        pending = self._pending
        if found := [(at, tag) for tag in tags if (at := pending.find(tag)) >= 0]:
            at, tag = min(found)
            self._pending = pending[at + len(tag) :]
            return pending[:at].rstrip(), tag
        safe = len(pending)
        if tags and not self._is_over:
            starts = (at for at in range(len(pending)) if any(tag.startswith(pending[at:]) for tag in tags))
            safe = len(pending[: next(starts, safe)].rstrip())
        self._pending = pending[safe:]
        return pending[:safe], None
