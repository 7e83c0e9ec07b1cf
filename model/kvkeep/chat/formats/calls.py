"""The format of tool calls: the text that a model writes around each call's name and arguments."""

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
    """The text that a model writes around the names and arguments of its tool calls.

    A reply's calls are: opening, NAME, middle, ARGUMENTS, any number of (between, NAME, middle, ARGUMENTS), closing.
    Each of those fields lists the spellings that a model may use, the usual one first.
    """

    openings: tuple[str, ...]
    middles: tuple[str, ...]
    betweens: tuple[str, ...]  # empty if a reply can have only one call
    closings: tuple[str, ...]
    notation: Notation = field(default_factory=Json)
    is_loose: bool = False  # these texts are JSON too, which may be indented or have no spaces

    @property
    def marks(self) -> str:
        """All the format's fixed text in one string, which can be searched for the names of special tokens."""
        return " ".join([*self.openings, *self.middles, *self.betweens, *self.closings, self.notation.marks])

    @property
    def tags(self) -> list[str]:
        """The tags that begin this format's openings, such as `<tool_call>`. Writing such a tag starts a call."""
        return list(dict.fromkeys(tag[0] for opening in self.openings if (tag := LEADING_TAG.match(opening))))

    def write(self, calls: Sequence[tuple[str, Any]]) -> str:
        """Return the text of these (name, arguments) calls, in the format's usual spelling."""
        opening, closing = self.openings[0], self.closings[0]
        between = self.betweens[0] if self.betweens else f"{closing}\n{opening}"
        written = (name + self.middles[0] + self.notation.write(arguments) for name, arguments in calls)
        return opening + between.join(written) + closing

    def steps(self, text: str, gap: str = ANY_GAP) -> list[str]:
        """Split one of the format's texts into regular expressions, one for each character.

        A loose format drops the text's spaces, and allows a `gap` of whitespace around JSON punctuation instead.
        """
        if not self.is_loose:
            return list(map(escaped, text))
        steps, previous = [], "a"
        for character in text.replace(" ", ""):
            steps += [gap] * (character in JSON_PUNCTUATION or previous in JSON_PUNCTUATION) + [escaped(character)]
            previous = character
        return steps

    def untagged_start(self, names: Sequence[str]) -> str:
        """Return a regular expression for the start of a call to one of these tools that has no leading tag.

        It reaches to where the arguments begin, since only there can such a call be told from plain text. It is "" if
        every opening has a tag, or there are no tools.
        """

        def any_of(texts: Iterable[str]) -> str:
            return "(?:" + "|".join("".join(self.steps(text)).removeprefix(ANY_GAP) for text in texts) + ")"

        openings = [opening for opening in self.openings if not LEADING_TAG.match(opening)]
        if not openings or not names:
            return ""
        return f"{any_of(openings)}(?:{'|'.join(map(escaped, names))}){any_of(self.middles)}"
