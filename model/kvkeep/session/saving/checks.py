"""Checks that a session from a file can be replayed by the engine. A failed check raises ValueError with the reason."""

import json
from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import Any

import numpy as np
from pydantic_core import from_json

from kvkeep.backends.shape import Shape
from kvkeep.chat.replies.fields import (
    KWARGS_CHARACTERS,
    TOOLS_CHARACTERS,
    FormFields,
    FunctionTool,
    as_json,
    reply_rules,
)
from kvkeep.engine.log import Event, Log, Recall, Skim, Switch
from kvkeep.engine.plan import check_pins
from kvkeep.errors import InputError
from kvkeep.policies.base import LARGEST
from kvkeep.policies.registry import Registry
from kvkeep.session.state import State
from kvkeep.spans import common, total

SPEC_CHARACTERS = 1 << 17


def check_state(state: State, shape: Shape) -> None:
    log, cache, length = state.log, state.cache, len(state.log.tokens)
    _require(bool(length) == bool(log.events) == bool(cache) == (state.first is not None), "a part of it is missing")
    for tokens in (log.tokens, *(event.tokens for event in log.events if isinstance(event, Recall))):
        _require(np.max(tokens, initial=0) < shape.vocabulary, "it has a token id that the model does not have")
    _check_events(log, shape)
    _require_rising((role.at for role in log.roles), length, "roles")
    places = state.transcript.places
    _require_rising((at for place in places for at in (place.start, place.content_start)), length, "messages")
    _require_rising((place.end for place in places), length, "messages")
    _require(all(place.content_start <= place.end for place in places), "a message ends before it begins")
    trimmed = state.trimmed
    _require(not trimmed or trimmed.stop < len(places), "its trimmed messages are out of range")
    _require_rising((end.position for end in log.turn_ends), length, "turns")
    _require_rising((end.events for end in log.turn_ends), len(log.events), "turns")
    for end in log.turn_ends:
        _require(end.events > 0 and log.events[end.events - 1].at <= end.position - end.unread, "a turn ends too early")
        _require(getattr(log.events[end.events - 1], "end", -1) < end.position - end.unread, "a turn ends in a skim")
        following = log.events[end.events : end.events + 1]
        _require(all(event.at >= end.position - end.unread for event in following), "a turn ends too late")
    if cache:
        _require((cache.position, cache.policy) == (length, log.policy), "its summary disagrees with its log")
        _require(cache.entries <= (cache.policy.limit or shape.context), "it has more entries than its policy keeps")
        _require_rising((at for span in cache.kept for at in span), length, "kept spans")
        _require(all(end < state.read_position for _, end in log.skims()), "it ends in text that was skimmed")
        _require(all(event.at <= state.read_position for event in log.events), "it has an event that was never read")


def check_settings(state: State, policies: Registry) -> None:
    """Check the JSON within a session that its later turns use: its tools, its template's variables and its spec."""
    tools_json, kwargs_json = state.setup
    _require(len(tools_json) <= TOOLS_CHARACTERS and len(kwargs_json) <= KWARGS_CHARACTERS, "its tools are too long")
    tools, kwargs = json.loads(tools_json or "[]"), json.loads(kwargs_json or "{}")
    _require(type(tools) is list and all(map(FunctionTool.model_validate, tools)), "its tools are malformed")
    _require(type(kwargs) is dict, "its template's variables are malformed")
    _require(len(state.spec or "") <= SPEC_CHARACTERS, "its policy's spec is too long")
    try:
        from_json(as_json([tools, kwargs], "its setup", LARGEST))  # this parser refuses deep nesting
        reply_rules(FormFields(), tools_json)
        for spec in (state.spec or "").splitlines():
            policies.parse(spec)
    except InputError as error:
        raise ValueError(error) from error


def check_receipts(header: Any, parse_json: Callable[[bytes], Any]) -> None:
    """Check the receipts of responses, which a record of format 1 has. They are dropped, but a bad one is damage."""
    messages = header.get("messages") if isinstance(header, dict) else None
    for message in messages if isinstance(messages, list) else ():
        if isinstance(message, dict) and (receipt := message.get("receipt")) is not None:
            try:
                is_sound = isinstance(parse_json(receipt[1].encode()), dict)
            except (ValueError, LookupError, TypeError, AttributeError):
                is_sound = False
            _require(is_sound, "a response's receipt is not a JSON object")


def _check_events(log: Log, shape: Shape) -> None:
    if not log.events:
        return
    opening = log.events[0]
    begins_well = isinstance(opening, Switch) and opening.kind == "rebuild" and not opening.at
    _require(begins_well, "it does not begin with a policy")
    _check_order(log.events, len(log.tokens))
    for event in log.events:
        if isinstance(event, Recall):
            _require(0 < len(event.tokens) <= shape.context, "a recall is empty or larger than the context")
            _require(all(start <= end <= event.at for start, end in event.spans), "a recall lies outside the stream")
    switches = [event for event in log.events if isinstance(event, Switch)]
    skims = log.skims(0)
    for switch, end in zip(switches, [*(each.at for each in switches[1:]), len(log.tokens)], strict=True):
        policy, start = switch.policy, 0 if switch.kind == "rebuild" else switch.at
        length = end - start - total(common([(start, end)], skims) if end - start > shape.context else ())
        _require_rising((edge for pin in switch.pins for edge in pin), 1 << 32, "pins")
        _require_rising((edge for pin in switch.question for edge in pin), 1 << 32, "question's pins")
        try:
            _require(policy.resolve(shape.context).spec() == policy.spec(), f"the policy {policy} lacks a parameter")
            check_pins(shape, policy, switch.pins, switch.question)
        except InputError as error:
            raise ValueError(error) from error
        pins_too_many = shape.learned_positions and 2 * total(policy.pinned) >= shape.context
        runs_for_ever = policy.limit is not None and not pins_too_many
        _require(runs_for_ever or length <= shape.context, f"it has more tokens under {policy} than the context holds")


def _check_order(events: list[Event], length: int) -> None:
    """Check that the events are in an order that a reader can follow, and that a token follows each skim."""
    reached = asked_at = 0  # they differ after a rebuild, until the reader is back where that was asked for
    for event in events:
        earliest = reached if isinstance(event, Skim) else max(reached, asked_at)
        _require(earliest <= event.at <= length, "its events are out of order or range")
        if isinstance(event, Skim):
            _require(event.at < event.end < length, "a skim is empty or reaches the stream's end")
        asked_at = max(asked_at, event.at)
        reached = event.end if isinstance(event, Skim) else 0 if event.kind == "rebuild" else event.at


def _require_rising(numbers: Iterable[int], most: int, name: str) -> None:
    _require(all(one <= other for one, other in pairwise([*numbers, most])), f"its {name} are out of order or range")


def _require(condition: object, problem: str) -> None:
    if not condition:
        raise ValueError(problem)
