"""Writes pieces of a grammar in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from llguidance import regex_to_lark

ANY = "/(?s:.*)/"
# The optional space between two parts of JSON. It is bounded, or a small model could write line breaks without end.
GAP = r"(?: |\n[ \t]{0,40})?"
MOST_PROPERTIES = 64  # llguidance remembers those that have been written in the bits of one integer


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def regex(pattern: str) -> str:
    return f"/{regex_to_lark(pattern, 'dw')}/"


def escaped(text: str) -> str:
    """Escape text for a regular expression, in a way that both Python and llguidance understand."""
    return re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", text)


def lacking(terminal: str) -> str:
    """Return a terminal for any text that contains no match of `terminal`."""
    return f"{ANY} & ~({ANY} ({terminal}) {ANY})"


def any_order(
    name: str,
    members: Sequence[str],
    required: int,
    comma: str,
    closing: str,
    keeps_order: bool = False,
    other: str = "",
) -> list[str]:
    """Return the rule `name` and its helpers, which match an object's members in any order and then `closing`.

    The first `required` members must appear, and with `keeps_order` in their order. `other` may appear any number of
    times. The rules' parameter has a bit for each member that has been written. Members past `MOST_PROPERTIES` have no
    bit, and so may be repeated.
    """
    options = []
    for bit, member in enumerate(members[:MOST_PROPERTIES]):
        is_in_turn = keeps_order and 0 < bit < required
        condition = f"and(bit_clear({bit}), bit_set({bit - 1}))" if is_in_turn else f"bit_clear({bit})"
        options.append(f"{member} {name}_more::set_bit({bit}) %if {condition}")
    options += [f"{member} {name}_more::_" for member in [*members[MOST_PROPERTIES:], other] if member]
    ending = closing + (f" %if is_ones([0:{min(required, MOST_PROPERTIES)}])" if required else "")
    return [
        f"{name}: {name}_first::0",
        f"{name}_first::_ : " + "\n  | ".join([ending, *options]),
        f"{name}_more::_ : " + "\n  | ".join([ending, *(f"{comma} {option}" for option in options)]),
    ]


@dataclass(frozen=True)
class Tags:
    """The tokens that llguidance can match only by id, such as `<tool_call>`."""

    ids: Mapping[str, int] = field(default_factory=dict)
    plain: Mapping[str, int] = field(default_factory=dict)  # those that are not special, and may be part of free text

    def literal(self, text: str, write: Callable[[str], str] = quoted) -> str:
        """Return the grammar that matches `text`, with each tag in it as a single token.

        `write` makes the grammar for the text between the tags.
        """
        names = sorted((name for name in self.ids if name in text), key=len, reverse=True)
        parts = filter(None, re.split(f"({'|'.join(map(re.escape, names)) or '(?!)'})", text))
        return " ".join(f"<[{self.ids[part]}]>" if part in names else write(part) for part in parts) or '""'

    def any_plain(self, barred: Sequence[str]) -> str:
        """Return the grammar for any plain tag that is not barred, or "" if there is none."""
        ids = ",".join(str(id) for name, id in self.plain.items() if name not in barred)
        return f"<[{ids}]>" if ids else ""

    def text(self, terminal: str, barred: Sequence[str]) -> str:
        """Return the grammar for free text: runs of `terminal`, with plain tags among them."""
        tags = self.any_plain(barred)
        return f"{terminal}? ({tags} {terminal}?)*" if tags else f"{terminal}?"
