"""A conversation is saved as a summary, and a list of records that each add to the ones before.

This is format 3. An earlier format's record or summary is also a valid one, with some fields absent.
"""

import functools
import json
import uuid
from array import array
from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from kvkeep.conversation.messages import Call, Message, Role, Setup
from kvkeep.conversation.results import LastTurn
from kvkeep.conversation.state import Change, ConversationState
from kvkeep.conversation.toolkit import Toolkit
from kvkeep.conversation.transcript import Place, Transcript
from kvkeep.engine.log import Event, Log, LogSize, Recall, RoleStart, Skim, Switch, TurnEnd
from kvkeep.engine.session import CacheState
from kvkeep.errors import InputError, MissingPolicyError, OtherModelError
from kvkeep.models.shares import Share
from kvkeep.policies.base import Policy
from kvkeep.policies.positional import Sink

Count = Annotated[int, Field(ge=0, lt=1 << 32)]
Spans = Annotated[tuple[tuple[Count, Count], ...], Field(fail_fast=True)]
_MESSAGE_FIELDS = attrgetter(*Message._fields)


class Saved(BaseModel):
    # A field that this release does not know could change what the session means, so it is not skipped.
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class SavedSwitch(Saved):
    kind: Literal["switch", "rebuild"]
    at: Count
    policy: dict[str, Any]
    shares: Annotated[tuple[Share, ...], Field(fail_fast=True)] | None = None
    pins: Spans = ()
    question: Spans = ()
    lists_question: bool = False
    question_pin: tuple[Count, Count] | None = None  # format 2's question, which is one of its `pins` too


class SavedSkim(Saved):
    kind: Literal["skim"]
    at: Count
    end: Count


class SavedRecall(Saved):
    kind: Literal["recall"]
    at: Count
    spans: list[tuple[Count, Count]]
    tokens: list[Count]


SavedEvent = Annotated[SavedSwitch | SavedRecall | SavedSkim, Field(discriminator="kind")]


class SavedMessage(Saved):
    role: Role
    content: str
    name: str = ""
    pin: bool = False
    calls: tuple[Call, ...] = Field((), fail_fast=True)
    setup: Setup | None = None
    reasoning: str = ""
    receipt: Any = None  # format 2 kept a response's details here
    place: tuple[Count, Count, Count, bool]


class Header(Saved):
    id: str  # random, so that a store can tell a repeated write from a new one
    # What the record keeps of the earlier ones: their tokens, events, roles, turn ends and messages. Absent: all.
    keeps: tuple[Count, Count, Count, Count, Count] | None = None
    events: list[SavedEvent] = Field(fail_fast=True)
    roles: list[tuple[Count, Role]] = Field([], fail_fast=True)
    turn_ends: list[tuple[Count, Count, Count]] = Field([], fail_fast=True)
    messages: list[SavedMessage] = Field([], fail_fast=True)


class SavedCache(Saved):
    policy: dict[str, Any]
    position: Count
    entries: Count
    evicted: int = Field(ge=0)
    bytes: int = Field(ge=0)
    kept: list[tuple[Count, Count]] = Field(fail_fast=True)
    context_used: Count
    pins: Spans = ()
    question: Spans = ()


class Summary(Saved):
    """All that is needed to describe a session without reading its records."""

    model: str
    reads: str  # see `Toolkit.reads`
    first: Count | None
    state: SavedCache | None
    last_turn: LastTurn | None
    trimmed: tuple[Count, Count] = (0, 0)
    spec: str | None = None


def summarise(toolkit: Toolkit, state: ConversationState) -> Summary:
    cache = SavedCache(**vars(state.cache) | {"policy": state.cache.policy.spec()}) if state.cache else None
    return Summary(
        model=toolkit.model.name,
        reads=toolkit.reads,
        first=state.first,
        state=cache,
        last_turn=state.last_turn,
        trimmed=(state.trimmed.start, state.trimmed.stop),
        spec=state.spec,
    )


def encode_record(state: ConversationState, change: Change) -> bytes:
    """Encode what `state` has beyond `change`, as a line of JSON followed by the tokens as little-endian uint32."""
    log, start, end = state.log, change.size, state.size
    messages = zip(
        state.transcript.messages[change.messages :], state.transcript.places[change.messages :], strict=True
    )
    header = {
        "id": uuid.uuid4().hex,
        "keeps": [*start, change.messages],
        "events": [_encode_event(event) for event in log.events[start.events : end.events]],
        "roles": log.roles[start.roles : end.roles],
        "turn_ends": log.turn_ends[start.turn_ends : end.turn_ends],
        "messages": [_encode_message(message, place) for message, place in messages],
    }
    return json.dumps(header).encode() + b"\n" + np.array(log.tokens[start.tokens : end.tokens], "<u4").tobytes()


def decode_state(toolkit: Toolkit, summary: Summary, records: Iterable[bytes]) -> ConversationState:
    """Raises ValueError for a record that is malformed."""
    if summary.reads != toolkit.reads:
        problem = f"this session belongs to the model {summary.model!r:.200}, whose tokens or context differ"
        raise OtherModelError(f"{problem}; use that model, or another session", "session_id")

    @functools.cache
    def parse(spec: str) -> Policy:
        try:
            return toolkit.policies.parse(spec)
        except InputError as error:
            problem = f"this session used a policy that cannot be loaded ({error})"
            raise MissingPolicyError(f"{problem}; load its plug-in, as with --plugin", "session_id") from error

    def policy_of(spec: dict[str, Any]) -> Policy:
        return parse(json.dumps(spec))

    log, messages, places = Log(), list[Message](), list[Place]()
    for record in records:
        line, _, tokens = record.partition(b"\n")
        header = Header.model_validate_json(line)
        if header.keeps:
            log.truncate(LogSize(*header.keeps[:-1]))
            del messages[header.keeps[-1] :], places[header.keeps[-1] :]
        log.tokens.frombytes(np.frombuffer(tokens, "<u4").astype(np.uint32).tobytes())
        log.events += [_decode_event(event, policy_of) for event in header.events]
        log.roles += map(RoleStart._make, header.roles)
        log.turn_ends += map(TurnEnd._make, header.turn_ends)
        messages += [Message(*_MESSAGE_FIELDS(each)) for each in header.messages]
        places += [Place(*each.place) for each in header.messages]
    cache = None
    if saved := summary.state:
        size = saved.entries * toolkit.model.backend.entry_bytes  # the precision may have changed since
        fields: dict[str, Any] = dict(saved) | {"policy": policy_of(saved.policy), "bytes": size}
        cache = CacheState(**fields)
    transcript = Transcript().extended(messages, places)
    spec = summary.spec
    earlier_default = Sink(first=summary.first or 0, window=min(1024, toolkit.model.shape.context // 2))
    if spec is None and cache and cache.policy == earlier_default:
        spec = ""
    trimmed = range(*summary.trimmed)
    return ConversationState(log, log.size, transcript, summary.first, cache, summary.last_turn, trimmed, spec)


def _encode_message(message: Message, place: Place) -> dict[str, Any]:
    saved = {"role": message.role, "content": message.content, "place": place}
    return saved | {name: value for name, value in zip(Message._fields[2:], message[2:], strict=True) if value}


def _encode_event(event: Event) -> dict[str, Any]:
    if isinstance(event, Switch):
        saved: dict[str, Any] = {
            "kind": "rebuild" if event.rebuild else "switch",
            "at": event.at,
            "policy": event.policy.spec(),
        }
        saved |= {"pins": event.pins} if event.pins else {}
        saved |= {"question": event.question, "lists_question": event.lists_question} if event.question else {}
        return saved if event.shares is None else saved | {"shares": event.shares}
    if isinstance(event, Skim):
        return {"kind": "skim", "at": event.at, "end": event.end}
    return {"kind": "recall", "at": event.at, "spans": event.spans, "tokens": event.tokens.tolist()}


def _decode_event(event: SavedEvent, policy_of: Callable[[dict[str, Any]], Policy]) -> Event:
    if isinstance(event, SavedSwitch):
        is_rebuild = event.kind == "rebuild"
        pins = tuple(pin for pin in event.pins if not event.question_pin or pin[0] != event.question_pin[0])
        question = event.question or tuple(pin for pin in event.pins if pin not in pins)
        return Switch(
            event.at,
            policy_of(event.policy),
            is_rebuild,
            event.shares,
            pins,
            question,
            event.lists_question or bool(event.question_pin),
        )
    if isinstance(event, SavedSkim):
        return Skim(event.at, event.end)
    return Recall(event.at, tuple(event.spans), array("I", event.tokens))
