"""Turns a turn's logits into tokens and text, until something ends the reply."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

from kvkeep.backends.base import Floats
from kvkeep.engine.request import TurnRequest
from kvkeep.engine.sampling import Sampler, likeliest, log_normaliser
from kvkeep.errors import ModelError
from kvkeep.models.load import Model
from kvkeep.text.stream import LOOK_BACK, Detokenizer, StopFilter


class Written(NamedTuple):
    """See `Token`."""

    id: int
    text: str
    own_text: str
    logprob: float | None
    top: tuple[tuple[int, float], ...]
    ending: Literal["stop", "length"] | None


class Writer:
    def __init__(self, model: Model, request: TurnRequest, stream: Sequence[int], limit: int | None) -> None:
        """The reply follows `stream`, of which the cache holds `limit` tokens at most."""
        self._model, self._request, self._start, self._count = model, request, len(stream), 0
        self._sampler, self._stops = Sampler(request.sampling, stream, limit), StopFilter(request.stop)
        # A request whose stop string is the thought's own end wants to stop there.
        thought = request.thought
        stops_at_its_end = thought and any(thought.closing in stop for stop in request.stop)
        self._thought = thought if thought and thought.state != "off" and not stops_at_its_end else None
        self._detokenizer = Detokenizer(model.tokenizer.decode, stream[-LOOK_BACK:])
        self._constraint = request.new_constraint() if request.new_constraint else None
        special = model.tokenizer.special.items() if request.stop else ()
        self._special_stops = {token: name for token, name in special if any(name in stop for stop in request.stop)}

    @property
    def met_stop_string(self) -> bool:
        return self._stops.stopped

    def write(self, logits: Floats) -> Written:
        request, choices = self._request, logits[: self._model.tokenizer.size]
        constraint = self._constraint
        token = self._sampler.sample(constraint.restrict(choices) if constraint else choices, self._start + self._count)
        if not math.isfinite(logits[token]):
            raise ModelError("the model's logits are not finite; its weights may be damaged")
        self._count += 1
        is_end_token = token in self._model.end_tokens
        ends = is_end_token and (not request.ignore_eos or (constraint is not None and constraint.must_end))
        own_text = "" if ends else self._detokenizer.add(token)
        if constraint and not is_end_token:
            constraint.advance(token)
        if constraint and not constraint.is_free_text:
            text, self._stops = self._stops.held + own_text, StopFilter(())
        elif self._is_thinking(own_text or self._model.tokenizer.special.get(token, "")):
            text, self._stops = self._stops.held + own_text, StopFilter(request.stop)
        else:
            text = "" if ends else self._stops.add(own_text, self._special_stops.get(token, ""))
        ending: Literal["stop", "length"] | None = "length" if self._count == request.max_tokens else None
        ending = "stop" if ends or self._stops.stopped else ending
        text += self._stops.held if ending else ""
        if not request.logprobs:
            return Written(token, text, own_text, None, (), ending)
        normaliser = log_normaliser(logits)
        rivals = likeliest(choices, request.top_logprobs) if request.top_logprobs else ()
        top = tuple((each, float(logits[each]) - normaliser) for each in rivals)
        return Written(token, text, own_text, float(logits[token]) - normaliser, top, ending)

    def _is_thinking(self, text: str) -> bool:
        """Follow the reply's next text. True if that is part of a thought, or of the space around one."""
        if not self._thought:
            return False
        before, self._thought = self._thought, self._thought.after(text)
        if before.state != "open" and self._thought.state == "off" and text.strip():
            self._thought = None
        return self._thought is not None
