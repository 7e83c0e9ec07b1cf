"""Writes a reply's grammar, and makes sure that llguidance can compile it.

This module imports neither torch nor numpy, so that a server can run it in a small process of its own.
"""

import re
from dataclasses import dataclass, replace

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from kvkeep.chat.replies.channel_grammar import ChannelGrammarWriter
from kvkeep.chat.replies.grammar import GrammarWriter, arguments_rules, with_answer
from kvkeep.chat.replies.rules import ReplyForm, Tool
from kvkeep.chat.schemas.json_rules import MOST_OPTIONAL
from kvkeep.chat.schemas.lark import Tags
from kvkeep.chat.schemas.patterns import without_unusable_patterns
from kvkeep.errors import InputError

ITEMS_IN_ROW = 16 * MOST_OPTIONAL  # an optional property takes four, and several objects may be open at once
# The other limits bound the search of the whole vocabulary for one token, which holds up every running turn.
LIMITS = LLParserLimits(max_items_in_row=ITEMS_IN_ROW, verbose_errors=False)


@dataclass(frozen=True)
class TokenFacts:
    """All that a grammar's text depends on in a model's vocabulary."""

    size: int
    end_tokens: tuple[int, ...]
    tags: Tags
    has_space_prefix: bool


def compiled(tokenizer: LLTokenizer, grammar: str) -> LLMatcher:
    matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=LIMITS)
    if not matcher.is_error():
        matcher.compute_bitmask()  # some faults show only now
    return matcher


def usable_grammar(tokenizer: LLTokenizer, form: ReplyForm, facts: TokenFacts) -> str:
    """Return the reply's grammar, in which tools that are not strict are loosened if need be. Raises if it has none."""

    def checked(form: ReplyForm) -> str:
        writer = ChannelGrammarWriter if form.has_channels else GrammarWriter
        grammar = writer(form, facts.tags, facts.has_space_prefix).write()
        if (start := compiled(tokenizer, grammar)).is_error():
            raise _fault(tokenizer, form, facts.tags, start)
        return grammar

    try:
        return checked(form)
    except InputError:
        if all(tool.is_strict for tool in form.rules.tools):
            raise
    tools = tuple(_usable(tokenizer, tool, form, facts.tags) for tool in form.rules.tools)
    return checked(replace(form, rules=replace(form.rules, tools=tools)))


def _usable(tokenizer: LLTokenizer, tool: Tool, form: ReplyForm, tags: Tags) -> Tool:
    """Return the tool, with a looser schema if it is not strict and its own does not compile.

    The looser schema skips what cannot be enforced. If that does not compile either, it allows any object.
    """

    def compiles(each: Tool) -> bool:
        try:
            return not compiled(tokenizer, arguments_rules("start", each, form, tags)).is_error()
        except InputError:
            return False

    if tool.is_strict or compiles(tool):
        return tool
    looser = tool._replace(parameters=without_unusable_patterns(tool.parameters), is_loosened=True)
    return looser if compiles(looser) else looser._replace(parameters={"additionalProperties": True})


def _fault(tokenizer: LLTokenizer, form: ReplyForm, tags: Tags, whole: LLMatcher) -> InputError:
    """Return the error for a grammar that failed to compile, naming the answer's format or the tool at fault."""
    answer = form.rules.answer
    parts = [(answer.param, answer.param, with_answer("start: answer", answer))] if answer else []
    for tool in form.rules.tools:
        parts.append(("tools", f"tools: the parameters of {tool.name}", arguments_rules("start", tool, form, tags)))
    for param, name, grammar in parts:
        if (matcher := compiled(tokenizer, grammar)).is_error():
            return InputError(f"{name} cannot be honoured ({reason_of(matcher)}); change that part", param)
    return InputError(f"{param_of(form)} cannot be honoured ({reason_of(whole)}); simplify it", param_of(form))


def param_of(form: ReplyForm) -> str:
    """Return the request's field that an error about the whole grammar should name."""
    return form.rules.answer.param if form.rules.answer and not form.rules.tools else "tools"


def reason_of(matcher: LLMatcher) -> str:
    """Return llguidance's error message, without its quote of the grammar and its advice on internal options."""
    message = re.split(r"\n +\d+ \| |\. Enable '", matcher.get_error())[0]
    return " ".join(message.rpartition("JSON schema: ")[2].split())[:300]
