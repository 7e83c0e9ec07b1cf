"""Translates GBNF, the notation of llama.cpp's grammars, to llguidance's Lark.

llguidance's own translation changes the language. It makes terminals, and each of those takes all the text that it can,
so that `[a-z]+ "s"` never ends. Here a grammar is either one terminal, or has only terminals of one character.
"""

import graphlib
import re
from collections.abc import Iterator

NAME = r"[\w-]+"
TOKEN = re.compile(
    rf"""(?P<space>\s+|\#[^\n]*) | (?P<head>{NAME})\s*::= | (?P<name>{NAME})
    | "(?P<literal>(?:\\.|[^"\\])*)" | \[(?P<set>(?:\\.|[^\]\\])*)\] | (?P<any>\.)
    | (?P<operator>[()|*+?] | \{{\s*\d+\s*(?:,\s*\d*\s*)?\}}) | (?P<unknown>.+)""",
    re.VERBOSE | re.DOTALL,
)
CHARACTER = r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\.|."
ESCAPES = {r"\n": "\n", r"\r": "\r", r"\t": "\t"}
Token = tuple[str, str]  # the name of its group in TOKEN, and its text


def gbnf_as_lark(text: str) -> str:
    """Translate a GBNF grammar to Lark. Raises ValueError if it cannot be tokenised or a rule is undefined.

    Other faults, such as an unclosed bracket, are left for llguidance to find.
    """
    rules = _rules(text)
    uses = {name: {used for kind, used in body if kind == "name"} for name, body in rules.items()}
    if undefined := {"root"}.union(*uses.values()) - rules.keys():
        raise ValueError(f"it has no rule named {min(undefined):.80}")
    try:
        graphlib.TopologicalSorter(uses).prepare()
        prefix = "RULE"  # a name in capitals is a terminal, which is much faster and cannot be recursive
    except graphlib.CycleError:
        prefix = "rule"
    names = {name: f"{prefix}_{index}" for index, name in enumerate(rules)}
    lines = [f"{names[name]}: {' '.join(_translated(body, names))}" for name, body in rules.items()]
    return "\n".join([f"start: {names['root']}", *lines])


def _rules(text: str) -> dict[str, list[Token]]:
    rules: dict[str, list[Token]] = {}
    body = None
    for found in TOKEN.finditer(text):
        kind = str(found.lastgroup)
        if kind == "head":
            body = rules[found[kind]] = []
        elif kind == "unknown" or (kind != "space" and body is None):
            raise ValueError(f"it is neither GBNF nor Lark at {text[found.start() :][:40]!r}")
        elif kind != "space" and body is not None:
            body.append((kind, found[kind]))
    return rules


def _translated(body: list[Token], names: dict[str, str]) -> Iterator[str]:
    is_empty = True  # the alternative so far
    for kind, text in body:
        if kind == "operator":
            yield from ['""'] * (is_empty and text in "|)") + ["".join(text.split())]
        elif kind == "literal":
            characters = [f"/{_in_regex(each)}/" for each in re.findall(CHARACTER, text, re.DOTALL)]
            yield f"({' '.join(characters)})" if characters else '""'
        elif kind == "set":
            ranges = re.findall(f"({CHARACTER})(?:-({CHARACTER}))?", text.removeprefix("^"), re.DOTALL)
            members = "".join("-".join(map(_in_regex, filter(None, ends))) for ends in ranges)
            yield f"/[{'^' * text.startswith('^')}{members}]/"
        else:
            yield names[text] if kind == "name" else "/(?s:.)/"
        is_empty = kind == "operator" and text in "|("
    yield from ['""'] * is_empty


def _in_regex(character: str) -> str:
    """Convert one GBNF character, which may be an escape, to a regular expression's hexadecimal escape."""
    code = int(character[2:], 16) if len(character) > 2 else ord(ESCAPES.get(character, character[-1]))
    return f"\\x{{{code:x}}}"
