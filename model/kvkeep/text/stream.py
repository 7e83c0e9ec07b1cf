"""Tokens to text as they come: whole characters only, and nothing of a stop string."""

from collections.abc import Callable, Sequence

PARTIAL = "\ufffd"  # what the bytes of an unfinished character decode to
LOOK_BACK = 8


class Detokenizer:
    """Decodes each token after the few before it, since its spaces and its bytes' meaning depend on them."""

    def __init__(self, decode: Callable[[list[int]], str], before: Sequence[int]) -> None:
        self._decode = decode
        self._tokens: list[int] = []
        self._given = 0  # characters of their text
        # Start after the last whole character: some decoders spoil a whole run of bytes while its end is missing.
        recent = list(before[-LOOK_BACK:])
        ends = range(len(recent), max(-1, len(recent) - 4), -1)
        end = next((end for end in ends if self._keep(recent[:end])), len(recent))
        self._keep(recent[:end])
        for token in recent[end:]:
            self.add(token)

    def add(self, token: int) -> str:
        self._tokens.append(token)
        text = self._decode(self._tokens)
        # No character is this long, so the early bytes of such a run will never become one.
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
        """Keep the shortest ending that starts with a whole character. True if it ends with one too."""
        self._tokens, text = [], ""
        for length in range(1, min(len(tokens), LOOK_BACK) + 1):
            self._tokens = tokens[-length:]
            if (text := self._decode(self._tokens))[:1] not in ("", PARTIAL):
                break
        self._given = len(text.rstrip(PARTIAL))
        return self._given == len(text)


class StopFilter:
    """Holds back exactly the text that may yet turn out to start a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self.held = ""
        self.stopped = False

    def add(self, text: str) -> str:
        if not self._stops:
            return text
        text = self.held + text
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.held, self.stopped = "", True
            return text[: min(found)]
        safe = next(at for at in range(len(text) + 1) if any(stop.startswith(text[at:]) for stop in self._stops))
        self.held = text[safe:]
        return text[:safe]
