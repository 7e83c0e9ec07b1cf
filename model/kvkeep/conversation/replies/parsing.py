"""Takes a reply apart as it is generated: its reasoning, its content and its calls."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

from kvkeep.conversation.messages import Call, Message
from kvkeep.conversation.replies.rules import ReplyForm
from kvkeep.engine.turn import Token


class Piece(NamedTuple):
    """A `call` piece begins a call, and its text is the tool's name. `arguments` belong to the last call."""

    kind: Literal["reasoning", "content", "call", "arguments"]
    text: str


class ReplyParser:
    """Gives the same message however the text is divided among tokens. Text that may begin a tag is held back."""

    def __init__(self, form: ReplyForm) -> None:
        self._form, self._pending, self._is_over = form, "", False
        self._pieces: list[Piece] = []
        self.calls = self.reasoning_tokens = 0
        self._opening, self._closing = form.thought[:2] if form.thought else ("", "")
        # The whitespace that follows a tag is dropped, but not that within a thought which the request has started.
        self._drops_space = form.thinking == "open" and not (form.thought and form.thought.pending)
        # Each state takes what it can from `_pending`. The parser goes on for as long as that changes the state.
        states = {"off": self._in_content, "possible": self._at_start, "open": self._in_reasoning}
        self._state: Callable[[], Iterator[Piece]] = states[form.thinking]
        self._depth, self._in_string, self._is_escaped = 0, False, False  # within a call's arguments
        # The text before each tool's arguments, in a reply's first call and in the later ones.
        names, calls = [tool.name for tool in form.rules.tools], form.calls
        self._first_heads = {calls.opening + name + calls.middle: name for name in names}
        self._later_heads = {(calls.between or "") + name + calls.middle: name for name in names}

    @classmethod
    def of(cls, form: ReplyForm, tokens: Iterable[Token]) -> "ReplyParser":
        """A parser that has read a whole reply."""
        parser = cls(form)
        for token in tokens:
            parser.add(token)
        parser.end()
        return parser

    def add(self, token: Token) -> list[Piece]:
        was_reasoning = self._state == self._in_reasoning
        pieces = self._take(token.text + self._special_text(token.id))
        self.reasoning_tokens += was_reasoning or self._state == self._in_reasoning
        return pieces

    def _special_text(self, token: int) -> str:
        """The name of a special token that marks a thought or a call. A thought's marks mean nothing in the answer."""
        name = self._form.special.get(token, "")
        is_stray = name in (self._opening, self._closing) and self._state not in (self._at_start, self._in_reasoning)
        return "" if is_stray else name

    def end(self) -> list[Piece]:
        """Release the text that was held back."""
        self._is_over = True
        return self._take("")

    def call_id(self, index: int) -> str:
        return f"call_{self._form.id}{index:02d}"

    def message(self) -> Message:
        texts, calls = {"reasoning": list[str](), "content": []}, list[list[str]]()
        for kind, text in self._pieces:
            if kind == "call":
                calls.append([])
            texts.get(kind, calls[-1] if calls else []).append(text)
        made = tuple(Call(name, "".join(parts), self.call_id(at)) for at, (name, *parts) in enumerate(calls))
        return Message("assistant", "".join(texts["content"]), calls=made, reasoning="".join(texts["reasoning"]))

    def _take(self, text: str) -> list[Piece]:
        self._pending += text
        pieces, state = list[Piece](), None
        while state != self._state:
            state = self._state
            if self._drops_space:
                self._pending = self._pending.lstrip()
                self._drops_space = not self._pending
            pieces += (piece for piece in state() if piece.text)
        self._pieces += pieces
        return pieces

    def _at_start(self) -> Iterator[Piece]:
        text = self._pending.lstrip()
        if text.startswith(self._opening):
            self._pending, self._state, self._drops_space = text[len(self._opening) :], self._in_reasoning, True
        elif self._is_over or not self._opening.startswith(text):
            self._state = self._in_content
        yield from ()

    def _in_reasoning(self) -> Iterator[Piece]:
        text, tag = self._up_to([self._closing])
        yield Piece("reasoning", text)
        if tag:
            self._state, self._drops_space = self._in_content, True

    def _in_content(self) -> Iterator[Piece]:
        text, head = self._up_to(list(self._first_heads))
        yield Piece("content", text)
        if head:
            yield self._begin_call(self._first_heads[head])

    def _in_arguments(self) -> Iterator[Piece]:
        """They end at the brace that closes their object."""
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
        yield Piece("arguments", self._pending[:end])
        self._pending = self._pending[end:]

    def _after_call(self) -> Iterator[Piece]:
        if head := self._up_to(list(self._later_heads))[1]:
            yield self._begin_call(self._later_heads[head])

    def _begin_call(self, name: str) -> Piece:
        self._state, self.calls = self._in_arguments, self.calls + 1
        return Piece("call", name)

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
