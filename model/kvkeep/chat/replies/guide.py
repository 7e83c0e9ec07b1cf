"""Keeps a reply within its grammar, using llguidance."""

import re
import threading
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import tokenizers
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from tokenizers import decoders

from kvkeep.backends.base import Floats
from kvkeep.chat.replies.channels import ChannelGrammarWriter
from kvkeep.chat.replies.grammar import GrammarWriter, arguments_rules
from kvkeep.chat.replies.rules import ReplyForm, Tool
from kvkeep.chat.schemas.json_rules import JsonRules
from kvkeep.chat.schemas.lark import Tags
from kvkeep.errors import InputError
from kvkeep.models.load import Model

LIMITS = LLParserLimits(verbose_errors=False)
LONGEST_CALL_START = 512  # bytes


class Guide:
    """One reply's place in its grammar. It is the engine's `Constraint`."""

    def __init__(self, matcher: LLMatcher, tokenizer: LLTokenizer, form: ReplyForm) -> None:
        self._matcher, self._tokenizer, self._param = matcher.deep_copy(), tokenizer, _param(form)
        self.is_free_text = form.rules.schema is None and form.rules.calling != "required"
        self.must_end = form.rules.schema is not None
        self._call_start, self._recent = _call_start(form), b""

    def restrict(self, logits: Floats) -> Floats:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if self._matcher.is_error():
            problem = f"{self._param} could not be followed any further ({_reason(self._matcher)})"
            raise InputError(f"{problem}; simplify the schema", self._param)
        allowed = np.unpackbits(bits, count=len(logits), bitorder="little").view(bool)
        return np.where(allowed, logits, np.float32(-np.inf))

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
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

    def compile(self, form: ReplyForm) -> Callable[[], Guide] | None:
        """Return a function that makes a new guide, or None if the reply is free. Raises if a schema cannot be used."""
        if form.rules.schema is None and form.rules.calling is None:
            return None
        self.prepare()
        if (tokenizer := self._tokenizer) is None:
            problem = f"this model's replies cannot be constrained ({self._fault})"
            raise InputError(f"{problem}; leave out {_param(form)}", _param(form))
        try:
            return self._compile(tokenizer, form)
        except InputError:
            if form.rules.calling != "auto":
                raise
        tools = tuple(_usable(tokenizer, tool, form, self._tags) for tool in form.rules.tools)
        return self._compile(tokenizer, replace(form, rules=replace(form.rules, tools=tools)))

    def _compile(self, tokenizer: LLTokenizer, form: ReplyForm) -> Callable[[], Guide]:
        writer = ChannelGrammarWriter if form.has_channels else GrammarWriter
        matcher = _matcher(tokenizer, writer(form, self._tags, self._has_space_prefix).write())
        if matcher.is_error():
            raise _fault(tokenizer, form, self._tags, matcher)
        return partial(Guide, matcher, tokenizer, form)

    def prepare(self) -> None:
        """Index the vocabulary. That holds the GIL for up to a second, so a server does it before its first turn."""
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


def _matcher(tokenizer: LLTokenizer, grammar: str) -> LLMatcher:
    matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=LIMITS)
    matcher.compute_bitmask()  # some faults show only now
    return matcher


def _usable(tokenizer: LLTokenizer, tool: Tool, form: ReplyForm, tags: Tags) -> Tool:
    """An optional tool whose schema cannot be compiled even leniently takes any object, unless it is strict."""
    try:
        is_faulty = _matcher(tokenizer, arguments_rules("start", tool, form, tags)).is_error()
    except InputError:
        is_faulty = True
    return tool._replace(parameters={"additionalProperties": True}) if is_faulty and not tool.is_strict else tool


def _fault(tokenizer: LLTokenizer, form: ReplyForm, tags: Tags, whole: LLMatcher) -> InputError:
    """Try each schema alone, to name the one that is at fault."""
    rules = form.rules
    schemas = (
        [("response_format", "the schema", JsonRules("start", rules.schema).write())]
        if rules.schema is not None
        else []
    )
    for tool in rules.tools:
        schemas.append(("tools", f"the parameters of {tool.name}", arguments_rules("start", tool, form, tags)))
    for param, name, schema in schemas:
        if (matcher := _matcher(tokenizer, schema)).is_error():
            return InputError(f"{param}: {name} cannot be honoured ({_reason(matcher)}); change that part", param)
    return InputError(f"{_param(form)} cannot be honoured ({_reason(whole)}); simplify it", _param(form))


def _param(form: ReplyForm) -> str:
    return "tools" if form.rules.tools or form.rules.schema is None else "response_format"


def _reason(matcher: LLMatcher) -> str:
    """llguidance's message, without its quotation of the grammar and its advice on options that users cannot set."""
    message = re.split(r"\n +\d+ \| |\. Enable '", matcher.get_error())[0]
    return " ".join(message.rpartition("JSON schema: ")[2].split())[:300]
