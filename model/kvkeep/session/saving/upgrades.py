"""Reads what earlier releases saved: formats 1 and 2 of the store, and format 1 of the session file."""

from dataclasses import replace
from typing import Any

from pydantic_core import from_json

from kvkeep.backends.shape import Shape
from kvkeep.chat.messages import Message
from kvkeep.chat.transcript import Transcript
from kvkeep.engine.log import Event, Switch
from kvkeep.models.shares import growing_rows
from kvkeep.policies.positional import Sink
from kvkeep.session.state import State


def upgraded_header(line: bytes) -> Any:
    """Parse a record's line of JSON into the present format. Raises ValueError if it is malformed."""
    try:
        header = from_json(line)
        if "setup" in header:
            return header
        for event in header["events"]:
            if question := event.pop("question_pin", None):  # it was one of the pins too
                pins = event.get("pins", [])
                event["pins"] = [pin for pin in pins if pin[0] != question[0]]
                event["question"] = [pin for pin in pins if pin[0] == question[0]]
                event["lists_question"] = True
        messages = header.get("messages", [])
        if messages and not header.get("keeps", [0])[-1]:  # the first message carried the setup
            header["setup"] = messages[0].pop("setup", [])
        for message in messages:
            message.pop("receipt", None)  # the server's `tree_from_format_2` reads those
        return header | {"messages": [(message, message.pop("place")) for message in messages]}
    except (AttributeError, LookupError, TypeError) as error:
        raise ValueError("a record is malformed") from error


def upgraded_event(event: Event, shape: Shape) -> Event:
    """Leave the sliding layers out of a switch's shares, if it has shares for those too."""
    if not isinstance(event, Switch) or not event.shares or len(event.shares) != shape.depth * shape.kv_heads:
        return event
    rows = [event.shares[at : at + shape.kv_heads] for at in range(0, len(event.shares), shape.kv_heads)]
    return replace(event, shares=tuple(share for row in growing_rows(rows, shape) for share in row))


def upgraded_state(state: State, context: int) -> State:
    """Convert a state saved in an earlier format to the present one.

    This fills in the spec, and drops the empty system message that served only to carry the setup.
    """
    transcript, trimmed = state.transcript, state.trimmed
    if any(state.setup) and transcript.messages[:1] == [Message("system", "")]:
        transcript = Transcript().extended(transcript.messages[1:], transcript.places[1:])
        trimmed = range(trimmed.start - 1, trimmed.stop - 1) or range(0)
    earlier_default = Sink(first=state.first or 0, window=min(1024, context // 2))
    spec = "" if state.cache and state.cache.policy == earlier_default else None
    return replace(state, transcript=transcript, trimmed=trimmed, spec=spec)
