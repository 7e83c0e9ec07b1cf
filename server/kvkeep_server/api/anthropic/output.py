"""Formats a reply's events as Anthropic's message: whole, or as a stream of events."""

import secrets
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from kvkeep.chat.messages import Call
from kvkeep.session.events import Arguments, CallStarted, Done, Generated, Reasoning, Started, Text, Whole
from kvkeep_server.turns.job import Job

Json = dict[str, Any]
SIGNATURE = "unsigned"  # clients send a thought back only if it has one


@dataclass
class MessageWriter:
    job: Job
    model: str
    stops: Sequence[str]
    shows_thoughts: bool
    id: str = field(default_factory=lambda: f"msg_{secrets.token_hex(12)}")
    _blocks: int = 0  # that the stream has begun
    _open: str | None = None  # the type of the last of them

    def whole(self, reply: Whole) -> Json:
        made, content = reply.message, list[Json]()
        if made.reasoning:
            content.append(
                {"type": "thinking", "thinking": made.reasoning * self.shows_thoughts, "signature": SIGNATURE}
            )
        if made.content or not (made.calls or made.reasoning):
            content.append({"type": "text", "text": made.content})
        content += [
            {"type": "tool_use", "id": call.id, "name": call.name, "input": _input(call)} for call in made.calls
        ]
        ending = self._ending(reply.done, reply.generated) | self._own_fields(reply.done)
        return self._opening(reply.started) | {"content": content, "usage": _usage(reply.done)} | ending

    async def stream(self) -> AsyncIterator[Json]:
        generated = []
        async for _, event in self.job.stream():
            match event:
                case Started():
                    yield {"type": "message_start", "message": self._opening(event)}
                case Generated():
                    generated.append(event)
                case Done():
                    for each in (*([] if self._blocks else self._begin(type="text", text="")), *self._end_block()):
                        yield each
                    ending = {"delta": self._ending(event, generated), "usage": _usage(event)}
                    yield {"type": "message_delta"} | ending | self._own_fields(event)
                    yield {"type": "message_stop"}
                case _:
                    for each in self._part(event):
                        yield each

    def _part(self, part: Text | Reasoning | CallStarted | Arguments) -> Iterator[Json]:
        match part:
            case Text(text):
                yield from () if self._open == "text" else self._begin(type="text", text="")
                yield self._delta(type="text_delta", text=text)
            case Reasoning(text):
                yield from () if self._open == "thinking" else self._begin(type="thinking", thinking="", signature="")
                if self.shows_thoughts:
                    yield self._delta(type="thinking_delta", thinking=text)
            case CallStarted(_, id, name):
                yield from self._begin(type="tool_use", id=id, name=name, input={})
            case Arguments(_, text):
                yield self._delta(type="input_json_delta", partial_json=text)

    def _begin(self, **block: Any) -> Iterator[Json]:
        yield from self._end_block()
        self._blocks, self._open = self._blocks + 1, block["type"]
        yield {"type": "content_block_start", "index": self._blocks - 1, "content_block": block}

    def _delta(self, **delta: Any) -> Json:
        return {"type": "content_block_delta", "index": self._blocks - 1, "delta": delta}

    def _end_block(self) -> Iterator[Json]:
        if self._open == "thinking":
            yield self._delta(type="signature_delta", signature=SIGNATURE)
        if self._open:
            yield {"type": "content_block_stop", "index": self._blocks - 1}

    def _opening(self, started: Started) -> Json:
        heading = {"id": self.id, "type": "message", "role": "assistant", "model": self.model}
        return heading | {"content": [], "stop_reason": None, "stop_sequence": None, "usage": _usage(started)}

    def _ending(self, done: Done, generated: Sequence[Generated]) -> Json:
        if generated and generated[-1].token.ending == "stop string":
            return {"stop_reason": "stop_sequence", "stop_sequence": self._stop_found(generated)}
        reason = "max_tokens" if done.finish_reason == "length" else "tool_use" if done.has_calls else "end_turn"
        return {"stop_reason": reason, "stop_sequence": None}

    def _stop_found(self, generated: Sequence[Generated]) -> str | None:
        """Return the first stop string that ends in the last token. None if that is a special token, without text."""
        text = "".join(each.token.own_text for each in generated)
        last = len(text) - len(generated[-1].token.own_text)
        starts = {stop: at for stop in self.stops if (at := text.find(stop, max(0, last + 1 - len(stop)))) >= 0}
        return min(starts, key=starts.__getitem__, default=None)

    def _own_fields(self, done: Done) -> Json:
        cache = done.cache.model_dump() | {"kept_messages": done.kept_messages}
        return {"cache": cache, "session_id": self.job.session_id}


def _usage(event: Started | Done) -> Json:
    """Return the event's `usage` in Anthropic's form, where `input_tokens` leaves out the cached tokens."""
    prompt, made = event.prompt, event.completion_tokens if isinstance(event, Done) else 0
    cached = {"cache_read_input_tokens": prompt.cached, "cache_creation_input_tokens": 0}
    return {"input_tokens": prompt.total - prompt.cached, "output_tokens": made} | cached


def _input(call: Call) -> Json:
    """Return a call's arguments as an object, or `{}` if the reply was cut short within them."""
    arguments = call.parsed_arguments()
    return arguments if isinstance(arguments, dict) else {}
