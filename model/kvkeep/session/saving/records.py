"""A session is saved as a summary, and a list of records that each add to the ones before."""

import functools
import json
import uuid
from collections.abc import Callable, Iterable
from dataclasses import replace
from types import SimpleNamespace
from typing import Annotated, Any

import numpy as np
from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from kvkeep.cache.sizing import occupied_bytes
from kvkeep.chat.messages import Message, Setup
from kvkeep.chat.transcript import Place, Transcript
from kvkeep.engine.cache_state import CacheState
from kvkeep.engine.log import Event, Log, LogSize, RoleStart, TurnEnd
from kvkeep.errors import InputError, MissingPolicyError, OtherModelError
from kvkeep.policies.base import Policy
from kvkeep.session.results import LastTurn
from kvkeep.session.saving.upgrades import upgraded_event, upgraded_header, upgraded_state
from kvkeep.session.state import Change, State
from kvkeep.session.toolkit import Toolkit
from kvkeep.spans import Position, Span

# A field that this release does not know could change what the session means, so it is not skipped.
STRICT = ConfigDict(extra="forbid", allow_inf_nan=False)
# pydantic holds the GIL until it calls Python. This lets other threads run between the items of a long list.
PAUSE = AfterValidator(lambda item: item)


class Header(BaseModel):
    """A record's line of JSON, which has everything but its tokens."""

    model_config = STRICT

    id: str  # random, so that a store can tell a repeated write from a new one
    # What the record keeps of the earlier ones: their tokens, events, roles, turn ends and messages. Absent: all.
    keeps: tuple[Position, Position, Position, Position, Position] | None = None
    events: list[Annotated[Event, Field(discriminator="kind")]] = Field(fail_fast=True)
    roles: list[Annotated[RoleStart, PAUSE]] = Field([], fail_fast=True)
    turn_ends: list[TurnEnd] = Field([], fail_fast=True)
    messages: list[Annotated[tuple[Message, Place], PAUSE]] = Field([], fail_fast=True)
    setup: Setup | None = None  # only if it has changed


class Summary(BaseModel):
    """The figures that describe a session without its records."""

    model_config = STRICT

    model: str
    reads: str  # see `Toolkit.reads`
    first: Position | None
    state: CacheState | None
    last_turn: LastTurn | None
    trimmed: Span = (0, 0)
    spec: str | None = None


def encode_summary(toolkit: Toolkit, state: State) -> str:
    trimmed = state.trimmed.start, state.trimmed.stop
    return Summary.model_construct(
        model=toolkit.model.name,
        reads=toolkit.reads,
        first=state.first,
        state=state.cache,
        last_turn=state.last_turn,
        trimmed=trimmed,
        spec=state.spec,
    ).model_dump_json()


def read_summary(summary_json: str | bytes) -> Summary:
    """Parse a summary without loading its policy, which may be unknown here. Only the policy's `spec()` works."""
    return Summary.model_validate_json(summary_json, context=lambda spec: SimpleNamespace(spec=lambda: spec))


def encode_record(state: State, change: Change) -> bytes:
    """Encode a turn's record: the part of `state` after the unchanged start that `change` marks.

    A record is a line of JSON, followed by the tokens as little-endian uint32.
    """
    log, start, transcript = state.log, change.size, state.transcript
    header = Header.model_construct(
        id=uuid.uuid4().hex,
        keeps=(*start, change.messages),
        events=log.events[start.events :],
        roles=log.roles[start.roles :],
        turn_ends=log.turn_ends[start.turn_ends :],
        messages=list(zip(transcript.messages[change.messages :], transcript.places[change.messages :], strict=True)),
        setup=None if start.tokens else state.setup,
    )
    return header.model_dump_json().encode() + b"\n" + np.array(log.tokens[start.tokens :], "<u4").tobytes()


def decode_state(toolkit: Toolkit, summary_json: str | bytes, records: Iterable[bytes]) -> State:
    """Rebuild a session's state from its summary and records. Raises ValueError if any of them is malformed."""
    owner = read_summary(summary_json)
    if owner.reads != toolkit.reads:
        problem = f"this session belongs to the model {owner.model!r:.200}, whose tokens or context differ"
        raise OtherModelError(f"{problem}; use that model, or another session", "session_id")
    parse_policy = _policy_parser(toolkit)
    summary = Summary.model_validate_json(summary_json, context=parse_policy)
    log, placed, setup = Log(), list[tuple[Message, Place]](), Setup()
    for record in records:
        line, _, tokens = record.partition(b"\n")
        header = Header.model_validate(upgraded_header(line), context=parse_policy)
        if header.keeps:
            log.truncate(LogSize(*header.keeps[:-1]))
            del placed[header.keeps[-1] :]
        log.tokens.frombytes(np.frombuffer(tokens, "<u4").astype(np.uint32).tobytes())
        log.events += [upgraded_event(event, toolkit.model.shape) for event in header.events]
        log.roles += header.roles
        log.turn_ends += header.turn_ends
        placed += header.messages
        setup = header.setup or setup
    transcript = Transcript().extended([message for message, _ in placed], [place for _, place in placed])
    if cache := summary.state:  # the precision may have changed since
        size = occupied_bytes(toolkit.model.backend, cache.entries, cache.entries + cache.evicted)
        cache = replace(cache, bytes=size)
    trimmed = range(*summary.trimmed)
    state = State(log, transcript, setup, summary.first, cache, summary.last_turn, trimmed, summary.spec)
    return state if "spec" in summary.model_fields_set else upgraded_state(state, toolkit.model.shape.context)


def _policy_parser(toolkit: Toolkit) -> Callable[[Any], Policy]:
    @functools.cache
    def parse(spec: str) -> Policy:
        try:
            return toolkit.policies.parse(spec)
        except InputError as error:
            problem = f"this session used a policy that cannot be loaded ({error})"
            raise MissingPolicyError(f"{problem}; load its plug-in, as with --plugin", "session_id") from error

    return lambda spec: parse(json.dumps(spec))
