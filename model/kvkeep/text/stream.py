"""Streams tokens as text, without ever emitting a partial character or any part of a stop string."""

from collections.abc import Callable, Sequence
from itertools import compress

PARTIAL = "\ufffd"  # what the bytes of an unfinished character decode to
LOOK_BACK = 8


class Detokenizer:
    """An incremental decoder.

    Each token is decoded together with the few before it, because they affect its spacing and the meaning of its bytes.
    """

    def __init__(self, decode: Callable[[list[int]], str], before: Sequence[int]) -> None:
        self._decode = decode
        self._tokens: list[int] = []
        self._given = 0  # how many characters of those tokens' text need not be returned again
        # Start after the last whole character: some decoders garble a whole run of byte tokens if its end is missing.
        recent = list(before[-LOOK_BACK:])
        ends = range(len(recent), max(-1, len(recent) - 4), -1)
        end = next((end for end in ends if self._keep(recent[:end])), len(recent))
        self._keep(recent[:end])
        for token in recent[end:]:
            self.add(token)

    def add(self, token: int) -> str:
        """Take the next token, and return the text that it completes, which may be empty."""
        self._tokens.append(token)
        text = self._decode(self._tokens)
        # No character takes this many tokens, so the early bytes of such a run are invalid, and need not be held back.
        stuck = len(self._tokens) > 4 * LOOK_BACK
        whole = text[:-1] if stuck and text.endswith(PARTIAL) else text.rstrip(PARTIAL)
        new, self._given = whole[self._given :], max(self._given, len(whole))
        if whole == text:
            self._keep(self._tokens)
        elif stuck:
            self._tokens = self._tokens[-LOOK_BACK:]
            self._given = len(self._decode(self._tokens)) - 1
        return new

    def _keep(self, tokens: list[int]) -> bool:
        """Keep as context the shortest suffix of `tokens` that starts with a whole character.

        Returns whether it also ends with a whole character.
        """
        self._tokens, text = [], ""
        for length in range(1, min(len(tokens), LOOK_BACK) + 1):
            self._tokens = tokens[-length:]
            if (text := self._decode(self._tokens))[:1] not in ("", PARTIAL):
                break
        self._given = len(text.rstrip(PARTIAL))
        return self._given == len(text)


class StopFilter:
    """Cuts streamed text at the first stop string. It holds back only text that could be the start of one."""

    def __init__(self, stops: Sequence[str], shows_stop: bool = False) -> None:
        """With `shows_stop`, the cut comes after the stop string."""
        self._stops, self._shows_stop = stops, shows_stop
        self._pending = ""
        self._is_shown: list[bool] = []  # for each pending character
        self.stopped = False

    @property
    def held(self) -> str:
        return "".join(compress(self._pending, self._is_shown))

    def add(self, text: str, unshown: str = "") -> str:
        """Return the text that is safe to show. `unshown` follows `text` for matching, as a special token's name."""
        if not self._stops:
            return text
        pending, is_shown = self._pending + text + unshown, self._is_shown + [True] * len(text) + [False] * len(unshown)
        if found := [(at, len(stop)) for stop in self._stops if (at := pending.find(stop)) >= 0]:
            start, length = min(found)
            safe = start + length if self._shows_stop else start
            self._pending, self._is_shown, self.stopped = "", [], True
        else:
            starts = range(len(pending) + 1)
            safe = next(at for at in starts if any(stop.startswith(pending[at:]) for stop in self._stops))
            self._pending, self._is_shown = pending[safe:], is_shown[safe:]
        return "".join(compress(pending[:safe], is_shown))
