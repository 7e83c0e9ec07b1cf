"""Writes the grammar of a reply, in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Mapping, Sequence

from kvkeep.chat.replies.json_rules import JsonRules
from kvkeep.chat.replies.rules import ReplyForm, Tool

MOST_CALLS = 16  # in one reply. A small model may repeat a call without end.
LEADING_TAG = re.compile(r"<[^<>]+>|\[[A-Z_]+\]")
NO_PARAMETERS = {"type": "object", "additionalProperties": False}


def arguments_rules(name: str, tool: Tool, is_required: bool) -> str:
    """The rule `name` for a call's arguments, which may come in any order.

    Tools from other programs often have keywords that cannot be enforced. They are refused only if it matters.
    """
    is_empty = set(tool.parameters) <= {"type", "properties", "required", "title"} and not any(
        tool.parameters.get(key) for key in ("properties", "required")
    )
    schema = NO_PARAMETERS if is_empty else {**tool.parameters, "type": "object"}
    return JsonRules(name, schema, is_lenient=not is_required and not tool.is_strict, keeps_order=False).write()


def triggers(form: ReplyForm) -> list[str]:
    """The texts that turn free text into a call: the format's tag, or else each call's whole beginning."""
    tag = LEADING_TAG.match(form.calls.opening)
    return [tag[0]] if tag else [form.calls.opening + tool.name + form.calls.middle for tool in form.rules.tools]


class GrammarWriter:
    def __init__(self, form: ReplyForm, tags: Mapping[str, int], plain_tags: Mapping[str, int]) -> None:
        """llguidance can match the tokens in `tags` only by id. Those in `plain_tags` may also appear in free text."""
        self._form, self._tags = form, tags
        self._triggers = triggers(form) if form.rules.calling else []
        self._plain_tags = plain_tags
        in_format = [name for name in tags if name in "".join(filter(None, form.calls))]
        self._tag_in_format = re.compile("(" + ("|".join(map(re.escape, in_format)) or "(?!)") + ")")

    def write(self) -> str:
        rules = self._form.rules
        lines, bodies = ["ANY: /(?s:.*)/", "SPACE: /[ \\n]{1,2}/"], []
        if rules.schema is not None and rules.calling != "required":
            bodies.append("json")
            lines.append(JsonRules("json", rules.schema).write())
        if rules.calling in ("auto", "required"):
            bodies.append(f"{self._literal(self._form.calls.opening)} calls")
            lines += self._calls()
        if rules.schema is None and rules.calling != "required":
            bodies = ["free"]
            lines += self._free_text()
        lines.append(f"body: {' | '.join(bodies)}")
        first_mark, last_mark = self._form.thought[:2] if self._form.thought else ("", "")
        # Unless its tag is a token, llguidance cannot tell the start of a thought from that of any other free text.
        is_unclear = bodies == ["free"] and self._form.thinking == "possible" and first_mark not in self._tags
        if self._form.thinking == "off" or is_unclear:
            return "\n".join(["start: body", *lines])
        if last_mark in self._tags:
            lines += [f"thought: {self._text('THOUGHT', [last_mark])} <[{self._tags[last_mark]}]>"]
            lines += [f"THOUGHT: ANY & ~(ANY {_quoted(last_mark)} ANY)"]
        else:
            lines += [f"thought[lazy]: ANY {_quoted(last_mark)}"]
        opening = f"<[{self._tags[first_mark]}]>" if first_mark in self._tags else _quoted(first_mark)
        thought = "thought SPACE?" if self._form.thinking == "open" else f"({opening} thought SPACE?)?"
        return "\n".join([f"start: {thought} body", *lines])

    def _calls(self) -> list[str]:
        """The rules for what follows the first call's opening, and what follows its middle."""
        rules, format = self._form.rules, self._form.calls
        options = (f"{self._literal(tool.name + format.middle)} arguments_{at}" for at, tool in enumerate(rules.tools))
        has_more = rules.is_parallel and format.between is not None
        more = f"({self._literal(format.between or '')} call){{0,{MOST_CALLS - 1}}}" if has_more else ""
        is_required = rules.calling == "required"
        return [
            "calls: call ending",
            f"call: {' | '.join(options)}",
            f"ending: {more} {self._literal(format.closing)}",
            *(arguments_rules(f"arguments_{at}", tool, is_required) for at, tool in enumerate(rules.tools)),
        ]

    def _free_text(self) -> list[str]:
        """Write the rules for free text. If that comes to a trigger, calls must follow."""
        form, text = self._form, self._text("TEXT", self._triggers)
        options, spelled = [text], " | ".join(map(_quoted, self._triggers))
        lines = [f"TEXT: ANY & ~(ANY ({spelled}) ANY)" if spelled else "TEXT: ANY"]
        for at, trigger in enumerate(self._triggers if form.rules.calling == "auto" else ()):
            is_tag = form.calls.opening.startswith(trigger)
            rest = f"{self._literal(form.calls.opening[len(trigger) :])} calls" if is_tag else f"arguments_{at} ending"
            if trigger in self._tags:
                options.append(f"{text} <[{self._tags[trigger]}]> {rest}")
            else:
                lines.append(f"up_to_{at}[lazy]: ANY {_quoted(trigger)}")
                tags = self._any_tag(self._triggers)
                options.append((f"(TEXT? {tags})* " if tags else "") + f"up_to_{at} {rest}")
        return [*lines, f"free: {' | '.join(options)}"]

    def _text(self, terminal: str, barred: Sequence[str]) -> str:
        tags = self._any_tag(barred)
        return f"{terminal}? ({tags} {terminal}?)*" if tags else f"{terminal}?"

    def _any_tag(self, barred: Sequence[str]) -> str:
        ids = ",".join(str(id) for name, id in self._plain_tags.items() if name not in barred)
        return f"<[{ids}]>" if ids else ""

    def _literal(self, text: str) -> str:
        parts = filter(None, self._tag_in_format.split(text))
        return " ".join(f"<[{self._tags[part]}]>" if part in self._tags else _quoted(part) for part in parts) or '""'


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
