"""Keeps a reply within its grammar, using llguidance."""

import re
import threading
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import tokenizers
from llguidance import LLMatcher, LLTokenizer
from tokenizers import decoders

from kvkeep.backends.base import Floats
from kvkeep.chat.replies.channels import ChannelGrammarWriter
from kvkeep.chat.replies.grammar import GrammarWriter, arguments_rules, with_answer
from kvkeep.chat.replies.matcher import Matcher, compiled
from kvkeep.chat.replies.rules import ReplyForm, Tool
from kvkeep.chat.schemas.lark import Tags
from kvkeep.chat.schemas.patterns import without_unusable_patterns
from kvkeep.errors import InputError
from kvkeep.models.load import Model

LONGEST_CALL_START = 512  # bytes


class Guide:
    """Keeps one reply within its grammar. It is the engine's `Constraint`."""

    def __init__(self, matcher: Matcher, tokenizer: LLTokenizer, form: ReplyForm) -> None:
        self._matcher, self._tokenizer, self._param = matcher, tokenizer, _param(form)
        self.is_free_text = form.rules.schema is None and form.rules.calling != "required"
        self.must_end = form.rules.answer is not None
        self._call_start, self._recent = _call_start(form), b""

    def restrict(self, logits: Floats) -> Floats:
        try:
            allowed = self._matcher.allowed(logits)
        except TimeoutError:
            raise self._dead_end("it is too ambiguous") from None
        if allowed is None:
            raise self._dead_end(_reason(self._matcher.inner) or "no token fits")
        return np.where(allowed, logits, np.float32(-np.inf))

    def _dead_end(self, reason: str) -> InputError:
        return InputError(f"{self._param} could not be followed any further ({reason}); simplify it", self._param)

    def advance(self, token: int) -> None:
        self._matcher.advance(token)
        if self.is_free_text:
            self._recent = self._recent[-LONGEST_CALL_START:] + self._tokenizer.decode_bytes([token])
            self.is_free_text = not self._call_start.search(self._recent)


class Guides:
    """Compiles grammars for one model. It is thread-safe, and llguidance releases the GIL while it compiles."""

    def __init__(self, model: Model) -> None:
        self._model, self._lock = model, threading.Lock()
        self._tokenizer: LLTokenizer | None = None
        self._fault = ""  # why there can be none
        self._tags, self._has_space_prefix = Tags(), False
        self._fallback: list[int] = []  # see `Matcher`

    def compile(self, form: ReplyForm) -> Callable[[], Guide] | None:
        """Return a function that makes a new guide, or None if the reply is free. Raises if a schema cannot be used."""
        if form.rules.answer is None and form.rules.calling is None:
            return None
        self.prepare()
        if (tokenizer := self._tokenizer) is None:
            problem = f"this model's replies cannot be constrained ({self._fault})"
            raise InputError(f"{problem}; leave out {_param(form)}", _param(form))
        try:
            return self._compile(tokenizer, form)
        except InputError:
            if all(tool.is_strict for tool in form.rules.tools):
                raise
        tools = tuple(_usable(tokenizer, tool, form, self._tags) for tool in form.rules.tools)
        return self._compile(tokenizer, replace(form, rules=replace(form.rules, tools=tools)))

    def _compile(self, tokenizer: LLTokenizer, form: ReplyForm) -> Callable[[], Guide]:
        writer = ChannelGrammarWriter if form.has_channels else GrammarWriter
        grammar = writer(form, self._tags, self._has_space_prefix).write()
        if (start := compiled(tokenizer, grammar)).is_error():
            raise _fault(tokenizer, form, self._tags, start)
        return lambda: Guide(Matcher(start, tokenizer, grammar, self._fallback), tokenizer, form)

    def prepare(self) -> None:
        """Build llguidance's index of the vocabulary, if that has not been done.

        This holds the GIL for up to a second, so a server does it before its first turn.
        """
        with self._lock:
            if self._tokenizer is not None or self._fault:
                return
            own, ends = self._model.tokenizer, sorted(self._model.end_tokens)
            if not ends:
                self._fault = "it has no end token"
                return
            try:
                tokenizer = LLTokenizer(_as_json(own.inner), eos_token=ends)
            except ValueError as error:
                self._fault = str(error)[:200]
                return
            added = own.inner.get_added_tokens_decoder()
            ids = {
                added[id].content: id for id in added if id < tokenizer.vocab_size and tokenizer.is_special_token(id)
            }
            self._tags = Tags(ids, {name: id for name, id in ids.items() if not added[id].special})
            self._has_space_prefix = tokenizer.decode_bytes(own.encode("a")).startswith(b" ")
            singles = (id for id in range(tokenizer.vocab_size) if len(tokenizer.decode_bytes([id])) == 1)
            self._fallback = [id for id in (*singles, *ids.values(), *ends) if id < own.size]
            self._tokenizer = tokenizer


def _as_json(tokenizer: tokenizers.Tokenizer) -> str:
    """Serialise a tokenizer for llguidance, which knows SentencePiece's decoder only as a sequence of steps."""
    if isinstance(decoder := tokenizer.decoder, decoders.Metaspace):
        tokenizer = tokenizers.Tokenizer.from_str(tokenizer.to_str())
        tokenizer.decoder = decoders.Sequence([decoders.Replace(decoder.replacement, " "), decoders.ByteFallback()])
    return str(tokenizer.to_str())


def _call_start(form: ReplyForm) -> re.Pattern[bytes]:
    """Return a pattern for the texts that turn free text into a call."""
    untagged = form.calls.untagged_start([tool.name for tool in form.rules.tools])
    return re.compile("|".join([*map(re.escape, form.calls.tags), untagged or "(?!)"]).encode())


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
            return InputError(f"{name} cannot be honoured ({_reason(matcher)}); change that part", param)
    return InputError(f"{_param(form)} cannot be honoured ({_reason(whole)}); simplify it", _param(form))


def _param(form: ReplyForm) -> str:
    return form.rules.answer.param if form.rules.answer and not form.rules.tools else "tools"


def _reason(matcher: LLMatcher) -> str:
    """Return llguidance's error message, without its quote of the grammar and its advice on internal options."""
    message = re.split(r"\n +\d+ \| |\. Enable '", matcher.get_error())[0]
    return " ".join(message.rpartition("JSON schema: ")[2].split())[:300]
