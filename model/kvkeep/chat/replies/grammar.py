"""Writes the grammar of a reply, in llguidance's dialect of Lark."""

import json
from collections.abc import Iterable

from kvkeep.chat.replies.rules import AnswerFormat, ReplyForm, Tool
from kvkeep.chat.schemas.json_rules import JsonRules
from kvkeep.chat.schemas.lark import ANY, GAP, Tags, lacking, quoted, regex
from kvkeep.chat.schemas.patterns import check_optional_parts, check_patterns
from kvkeep.chat.schemas.strings import UnenforceableError
from kvkeep.errors import InputError

MOST_CALLS = 16  # in one reply. A small model may repeat a call without end.


def arguments_rules(name: str, tool: Tool, form: ReplyForm, tags: Tags) -> str:
    """Return the grammar rule `name` for a call's arguments, which may come in any order.

    Tools from other programs often have schema keywords that cannot be enforced. Those are skipped, unless the tool is
    strict, or a call is required and the tool has not been loosened after failing to compile.
    """
    is_lenient = tool.is_loosened or (form.rules.calling != "required" and not tool.is_strict)
    try:
        check_patterns(tool.parameters)
        return form.calls.notation.rules(name, tool.arguments_schema, is_lenient, tags)
    except (UnenforceableError, RecursionError) as error:
        raise _unusable(f"tools: the parameters of {tool.name}", "tools", error) from None


def _unusable(name: str, param: str, error: Exception) -> InputError:
    reason = "it is nested too deeply" if isinstance(error, RecursionError) else error
    return InputError(f"{name} cannot be honoured ({reason}); change that part", param)


def with_answer(rules: str, answer: AnswerFormat) -> str:
    """Return the grammar `rules` together with a definition of the rule `answer`, which they use."""
    try:
        if answer.schema is not None:
            check_patterns(answer.schema)
            return f"{rules}\n{JsonRules('answer', answer.schema).write()}"
        for line in (answer.grammar or "").split("\n"):
            check_optional_parts(line)
    except (UnenforceableError, RecursionError) as error:
        raise _unusable(answer.param, answer.param, error) from None
    # A request's own grammar stands apart, so that its names and options do not mix with the reply's.
    own = {"name": "own", "lark_grammar": answer.grammar}
    return json.dumps({"grammars": [{"lark_grammar": f"{rules}\nanswer: @own"}, own]})


class GrammarWriter:
    """Writes the grammar of a reply that is an optional thought, and then an answer or calls."""

    def __init__(self, form: ReplyForm, tags: Tags, has_space_prefix: bool) -> None:
        """Set `has_space_prefix` if the tokenizer begins every text with a space, so that the model may do so too."""
        self._form, self._tags, self._has_space_prefix = form, tags, has_space_prefix
        rules = form.rules
        self._may_call, self._may_answer = rules.calling in ("auto", "required"), rules.calling != "required"

    def write(self) -> str:
        rules, answer = "\n".join([*self._start(), *(self._calls() if self._may_call else [])]), self._form.rules.answer
        return with_answer(rules, answer) if answer and self._may_answer else rules

    def _start(self) -> list[str]:
        """Return the rule `start` and the rules that it uses, other than `answer` and those from `_calls`."""
        form, tags = self._form, self._tags
        is_free = not form.rules.is_constrained
        bodies = " | ".join(["answer"] * self._may_answer + ["opening calls"] * self._may_call)
        # The parser drops a space before JSON. To a request's own grammar it would be part of the text.
        may_space = self._has_space_prefix and (form.rules.schema is not None or not self._may_answer)
        lines = self._free_text() if is_free else [f"""body: {'" "? ' * may_space}({bodies})"""]
        if not form.thought or form.thinking == "off":
            return ["start: body", *lines]
        opening, closing = tags.literal(form.thought.opening), form.thought.closing
        # Unless it begins with a token of its own, llguidance cannot tell a thought from any other free text.
        if is_free and form.thinking == "possible" and not opening.startswith("<["):
            return ["start: body", *lines]
        if closing in tags.ids:
            lines += [f"thought: {tags.text('THOUGHT', [closing])} {tags.literal(closing)}"]
            lines += [f"THOUGHT: {lacking(quoted(closing))}"]
        else:
            lines += [f"thought[lazy]: {ANY} {quoted(closing)}"]
        thought = "thought SPACE?" if form.thinking == "open" else f"({opening} thought SPACE?)?"
        return [f"start: {thought} body", "SPACE: /[ \\n]{1,2}/", *lines]

    def _calls(self) -> list[str]:
        """Return the rules for tool calls: `opening` for the text before the first name, `calls` for the rest."""
        form, rules, format = self._form, self._form.rules, self._form.calls
        options = (f"{quoted(tool.name)} middle arguments_{at}" for at, tool in enumerate(rules.tools))
        has_more = rules.is_parallel and format.betweens
        more = f"({self._any_of(format.betweens)} call){{0,{MOST_CALLS - 1}}}" if has_more else ""
        return [
            f"opening: {self._any_of(format.openings)}",
            "calls: call ending",
            f"call: {' | '.join(options)}",
            f"middle: {self._any_of(format.middles)}",
            f"ending: {more} {self._any_of(format.closings)}",
            *(arguments_rules(f"arguments_{at}", tool, form, self._tags) for at, tool in enumerate(rules.tools)),
        ]

    def _free_text(self) -> list[str]:
        """Return the rule `body` for free text, in which the start of a tool call must be followed by valid calls."""
        format, tags = self._form.calls, self._tags
        barred = format.tags if self._form.rules.calling else []
        text, plain = tags.text("TEXT", barred), tags.any_plain(barred)
        options, lines = [text], [f"TEXT: {lacking(' | '.join(map(quoted, barred))) if barred else ANY}"]

        def add_text_up_to(terminal: str, rest: str) -> None:
            name = f"up_to_{len(options)}"
            lines.append(f"{name}[lazy]: {ANY} {terminal}")
            options.append((f"(TEXT? {plain})* " if plain else "") + f"{name} {rest}")

        for tag in format.tags if self._may_call else ():
            rest = self._any_of(each.removeprefix(tag) for each in format.openings if each.startswith(tag)) + " calls"
            if tag in tags.ids:
                options.append(f"{text} {tags.literal(tag)} {rest}")
            else:
                add_text_up_to(quoted(tag), rest)
        for at, tool in enumerate(self._form.rules.tools if self._may_call else ()):
            if untagged := format.untagged_start([tool.name]):
                add_text_up_to(regex(untagged), f"arguments_{at} ending")
        return [*lines, f"body: {' | '.join(options)}"]

    def _any_of(self, texts: Iterable[str]) -> str:
        """Return the grammar for any one of these texts of the call's format."""
        steps = self._form.calls.steps
        options = (self._tags.literal(text, lambda part: regex("".join(steps(part, GAP)))) for text in texts)
        return f"({' | '.join(options)})"
