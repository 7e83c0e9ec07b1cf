"""The text that a model writes around its calls' names and arguments."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from kvkeep.chat.formats.notation import Json, Notation
from kvkeep.chat.schemas.lark import escaped

LEADING_TAG = re.compile(r"<[^<>]+>|\[[A-Z_]+\]")
ANY_GAP = r"[ \t\n]*"
JSON_PUNCTUATION = "{}[]:,"


@dataclass(frozen=True)
class CallFormat:
    """A reply's calls are: opening, NAME, middle, ARGUMENTS, any number of (between, NAME, middle, ARGUMENTS), closing.

    Each field lists the spellings that a model may use. The first is the usual one.
    """

    openings: tuple[str, ...]
    middles: tuple[str, ...]
    betweens: tuple[str, ...]  # empty if a reply can have only one call
    closings: tuple[str, ...]
    notation: Notation = field(default_factory=Json)
    is_loose: bool = False  # these texts are JSON too, which may be indented or have no spaces

    @property
    def marks(self) -> str:
        """A text that contains the name of each special token in the format."""
        return " ".join([*self.openings, *self.middles, *self.betweens, *self.closings, self.notation.marks])

    @property
    def tags(self) -> list[str]:
        """The tags with which openings begin. Once a model has written one, it has begun a call."""
        return list(dict.fromkeys(tag[0] for opening in self.openings if (tag := LEADING_TAG.match(opening))))

    def write(self, calls: Sequence[tuple[str, Any]]) -> str:
        """Write calls, each a name and its arguments, in the usual way."""
        opening, closing = self.openings[0], self.closings[0]
        between = self.betweens[0] if self.betweens else f"{closing}\n{opening}"
        written = (name + self.middles[0] + self.notation.write(arguments) for name, arguments in calls)
        return opening + between.join(written) + closing

    def steps(self, text: str, gap: str = ANY_GAP) -> list[str]:
        """Return a regular expression for each character of one of the format's texts, and for each gap in it."""
        if not self.is_loose:
            return list(map(escaped, text))
        steps, previous = [], "a"
        for character in text.replace(" ", ""):
            steps += [gap] * (character in JSON_PUNCTUATION or previous in JSON_PUNCTUATION) + [escaped(character)]
            previous = character
        return steps

    def untagged_start(self, names: Sequence[str]) -> str:
        """Return a regular expression for the start of a call of these tools that has no tag, or "" if none can.

        Such a call can be told from other text only where its arguments begin.
        """

        def any_of(texts: Iterable[str]) -> str:
            return "(?:" + "|".join("".join(self.steps(text)).removeprefix(ANY_GAP) for text in texts) + ")"

        openings = [opening for opening in self.openings if not LEADING_TAG.match(opening)]
        if not openings or not names:
            return ""
        return f"{any_of(openings)}(?:{'|'.join(map(escaped, names))}){any_of(self.middles)}"
