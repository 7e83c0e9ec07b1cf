"""Keeps a reply within its grammar, using llguidance."""

import re
import threading
from collections.abc import Callable
from functools import partial

import numpy as np
import tokenizers
from llguidance import LLTokenizer
from tokenizers import decoders

from kvkeep.backends.base import Floats
from kvkeep.chat.replies.compiler import TokenFacts, compiled, param_of, reason_of, usable_grammar
from kvkeep.chat.replies.matcher import Matcher
from kvkeep.chat.replies.rules import ReplyForm
from kvkeep.chat.schemas.lark import Tags
from kvkeep.errors import InputError
from kvkeep.models.load import Model

LONGEST_CALL_START = 512  # bytes


class Guide:
    """Keeps one reply within its grammar. It is the engine's `Constraint`."""

    def __init__(self, matcher: Matcher, tokenizer: LLTokenizer, form: ReplyForm) -> None:
        self._matcher, self._tokenizer, self._param = matcher, tokenizer, param_of(form)
        self.is_free_text = form.rules.schema is None and form.rules.calling != "required"
        self.must_end = form.rules.answer is not None
        self._call_start, self._recent = _call_start(form), b""

    def restrict(self, logits: Floats) -> Floats:
        try:
            allowed = self._matcher.allowed(logits)
        except TimeoutError:
            raise self._dead_end("it is too ambiguous") from None
        if allowed is None:
            raise self._dead_end(reason_of(self._matcher.inner) or "no token fits")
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
        self._facts = TokenFacts(0, (), Tags(), False)
        # Stands in for `usable_grammar`. A server sets it, to do that work under limits on time and memory.
        self.write_grammar: Callable[[ReplyForm, TokenFacts], str] | None = None
        self._fallback: list[int] = []  # see `Matcher`

    def compile(self, form: ReplyForm) -> Callable[[], Guide] | None:
        """Return a function that makes a new guide, or None if the reply is free. Raises if a schema cannot be used."""
        if form.rules.answer is None and form.rules.calling is None:
            return None
        self.prepare()
        if (tokenizer := self._tokenizer) is None:
            problem = f"this model's replies cannot be constrained ({self._fault})"
            raise InputError(f"{problem}; leave out {param_of(form)}", param_of(form))
        write = self.write_grammar or partial(usable_grammar, tokenizer)
        if (start := compiled(tokenizer, grammar := write(form, self._facts))).is_error():
            raise InputError(f"{param_of(form)} cannot be honoured ({reason_of(start)}); simplify it", param_of(form))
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
            tags = Tags(ids, {name: id for name, id in ids.items() if not added[id].special})
            has_space_prefix = tokenizer.decode_bytes(own.encode("a")).startswith(b" ")
            self._facts = TokenFacts(tokenizer.vocab_size, tuple(ends), tags, has_space_prefix)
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
