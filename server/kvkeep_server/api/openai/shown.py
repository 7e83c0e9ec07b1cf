"""Matches a turn's tokens with the text that its client gets, so that logprobs describe that text and no other."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from kvkeep.engine.turn import Token, Turn


class Shown(NamedTuple):
    token: Token
    text: str  # its own text, or the part of that before a stop string

    @property
    def is_cut(self) -> bool:
        return self.text != self.token.own_text


class ShownTokens:
    """A token is given out once its text is. Those of a stop string never are."""

    def __init__(self, turn: Turn) -> None:
        self._turn = turn
        self._waiting = deque[Token]()
        self._released = 0  # characters that the client has, of the waiting tokens' text

    def add(self, tokens: Sequence[Token]) -> list[Shown]:
        self._waiting += tokens
        self._released += sum(len(token.text) for token in tokens)
        is_over = any(token.is_last for token in tokens)
        holds_none_back = not self._turn.request.stop or (is_over and not self._turn.met_stop_string)
        shown = []
        # A token with no text of its own, such as a part of a character, goes with the next one that has some.
        while self._waiting and (holds_none_back or self._released):
            if (
                not is_over
                and next((len(each.own_text) for each in self._waiting if each.own_text), 0) > self._released
            ):
                break
            token = self._waiting.popleft()
            shown.append(Shown(token, token.own_text[: self._released]))
            self._released -= len(shown[-1].text)
        return shown
