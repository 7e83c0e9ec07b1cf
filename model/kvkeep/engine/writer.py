"""Turns a turn's logits into tokens and text, until something ends the reply."""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from kvkeep.backends.base import Floats
from kvkeep.engine.draw import likeliest
from kvkeep.engine.plan import Generation
from kvkeep.engine.sampling import Sampler, log_normaliser
from kvkeep.errors import ModelError
from kvkeep.models.load import Model
from kvkeep.text.stream import LOOK_BACK, Detokenizer, StopFilter


class Token(NamedTuple):
    """One generated token."""

    id: int
    text: str  # the text that is ready to show; it may be empty, or include text held back from earlier tokens
    own_text: str = ""  # what this token adds to the text, whether or not a stop string holds it back or cuts it off
    ending: Literal["end token", "stop string", "length"] | None = None  # why the reply ends with it, if it does
    logprob: float = 0.0  # if logprobs were asked for
    top: tuple[tuple[int, float], ...] = ()
    entries: int = 0  # in the cache when it was sampled
    evicted: int = 0  # by this turn so far
    time: float = 0.0


class Writer:
    """Samples one reply token by token, and applies its constraint and its stop strings."""

    def __init__(self, model: Model, generation: Generation, stream: Sequence[int], limit: int | None) -> None:
        """Set up a reply that follows `stream`. `limit` is the most entries that the policy keeps, or None."""
        self._model, self._generation, self._start, self._count = model, generation, len(stream), 0
        self._sampler, self._stops = Sampler(generation.sampling, stream, limit, model.tokenizer), self._stop_filter()
        self._stop_tokens = frozenset(generation.stop_token_ids)
        # A request whose stop string is the thought's own end wants to stop there.
        thought = generation.thought
        stops_at_its_end = thought and any(thought.closing in stop for stop in generation.stop)
        self._thought = thought if thought and thought.state != "off" and not stops_at_its_end else None
        self._detokenizer = Detokenizer(model.tokenizer.decode, stream[-LOOK_BACK:])
        self._constraint = generation.new_constraint() if generation.new_constraint else None
        special = model.tokenizer.special.items() if generation.stop else ()
        self._special_stops = {token: name for token, name in special if any(name in stop for stop in generation.stop)}

    def write(self, logits: Floats) -> Token:
        generation, choices = self._generation, logits[: self._model.tokenizer.size]
        constraint, is_too_short = self._constraint, self._count < generation.min_tokens
        too_early = [*self._model.end_tokens, *self._stop_tokens] if is_too_short else ()
        avoided = [*self._model.suppressed_tokens, *too_early]
        possible = constraint.restrict(choices) if constraint else choices
        token = self._sampler.sample(possible, self._start + self._count, avoided)
        if not math.isfinite(logits[token]):
            raise ModelError("the model's logits are not finite; its weights may be damaged")
        self._count += 1
        is_end_token = token in self._model.end_tokens
        ends = is_end_token and (not generation.ignore_eos or (constraint is not None and constraint.must_end))
        is_shown = not ends and (token not in self._stop_tokens or generation.include_stop_str_in_output)
        ends |= token in self._stop_tokens
        own_text = self._detokenizer.add(token) if is_shown else ""
        if constraint and not is_end_token:
            constraint.advance(token)
        if constraint and not constraint.is_free_text:
            text, self._stops = self._stops.held + own_text, StopFilter(())
        elif self._is_thinking(own_text or self._model.tokenizer.special.get(token, "")) or ends or is_too_short:
            text, self._stops = self._stops.held + own_text, self._stop_filter()
        else:
            text = self._stops.add(own_text, self._special_stops.get(token, ""))
        is_full = self._count == generation.max_tokens
        ending: Any = "end token" if ends else "stop string" if self._stops.stopped else "length" if is_full else None
        text += self._stops.held if ending else ""
        if not generation.logprobs:
            return Token(token, text, own_text, ending)
        normaliser = log_normaliser(logits)
        rivals = likeliest(choices, generation.top_logprobs) if generation.top_logprobs else ()
        top = tuple((each, float(logits[each]) - normaliser) for each in rivals)
        return Token(token, text, own_text, ending, float(logits[token]) - normaliser, top)

    def _stop_filter(self) -> StopFilter:
        return StopFilter(self._generation.stop, self._generation.include_stop_str_in_output)

    def _is_thinking(self, text: str) -> bool:
        """Advance the thought's state past the reply's next text, and return whether that text is reasoning.

        The whitespace around a thought counts as reasoning.
        """
        if not self._thought:
            return False
        before, self._thought = self._thought, self._thought.after(text)
        if before.state != "open" and self._thought.state == "off" and text.strip():
            self._thought = None
        return self._thought is not None
