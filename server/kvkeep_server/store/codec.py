"""Format 1 of what a store holds. docs/store-format.md describes it; every later release must read it."""

import json
import uuid
import zlib
from array import array
from collections.abc import Iterable
from typing import Any

import numpy as np
import safetensors.torch
import torch

from kvkeep.cache.base import Contents
from kvkeep.engine.log import Event, Log, Recall, Switch
from kvkeep.engine.reader import Snapshot
from kvkeep.engine.session import CacheState
from kvkeep.policies.registry import Registry


def encode_turn(log: Log, first_token: int, first_event: int) -> bytes:
    """A line of JSON, and then the tokens as little-endian uint32. The id makes any two turns differ."""
    header = {"id": uuid.uuid4().hex, "events": [_encode_event(event) for event in log.events[first_event:]]}
    return json.dumps(header).encode() + b"\n" + np.array(log.tokens[first_token:], "<u4").tobytes()


def decode_log(turns: Iterable[bytes], policies: Registry) -> Log:
    log = Log()
    for turn in turns:
        header, _, tokens = turn.partition(b"\n")
        log.events += [_decode_event(event, policies) for event in json.loads(header)["events"]]
        log.tokens.frombytes(np.frombuffer(tokens, "<u4").astype(np.uint32).tobytes())
    return log


def _encode_event(event: Event) -> dict[str, Any]:
    if isinstance(event, Switch):
        return {"kind": "rebuild" if event.rebuild else "switch", "at": event.at, "policy": event.policy.spec()}
    return {"kind": "recall", "at": event.at, "spans": event.spans, "tokens": event.tokens.tolist()}


def _decode_event(event: dict[str, Any], policies: Registry) -> Event:
    if event["kind"] == "recall":
        return Recall(event["at"], tuple(map(tuple, event["spans"])), array("I", event["tokens"]))
    return Switch(event["at"], policies.parse(event["policy"]), event["kind"] == "rebuild")


def encode_state(state: CacheState) -> dict[str, Any]:
    return vars(state) | {"policy": state.policy.spec()}


def decode_state(fields: dict[str, Any], policies: Registry) -> CacheState:
    decoded: dict[str, Any] = {"policy": policies.parse(fields["policy"]), "kept": list(map(tuple, fields["kept"]))}
    return CacheState(**fields | decoded)


def encode_snapshot(snapshot: Snapshot, identity: str) -> bytes:
    """A safetensors file, and then the CRC-32 of it. `identity` names the model, its precision and the session."""
    contents, pinned = snapshot.contents, snapshot.pinned
    counts = snapshot.position, snapshot.applied, pinned.start, pinned.stop, contents.ticks_read, contents.place
    tensors = {name: getattr(contents, name) for name in ("rows", "ticks", "ordinals", "tallies")}
    tensors |= {"counts": torch.tensor(counts), "identity": torch.tensor(list(identity.encode()), dtype=torch.uint8)}
    tensors["hidden"] = torch.tensor(snapshot.hidden)
    data = safetensors.torch.save({name: tensor.cpu().contiguous() for name, tensor in tensors.items()})
    return data + zlib.crc32(data).to_bytes(4, "little")


def decode_snapshot(stored: bytes, identity: str) -> Snapshot:
    """Raises ValueError, saying why, for one that cannot be used."""
    data = stored[:-4]
    if not data or zlib.crc32(data).to_bytes(4, "little") != stored[-4:]:
        raise ValueError("it is damaged")
    tensors = safetensors.torch.load(data)
    if bytes(tensors["identity"].tolist()) != identity.encode():
        raise ValueError("it was made by another model, precision or session")
    position, applied, pin_start, pin_stop, ticks_read, place = tensors["counts"].tolist()
    contents = Contents(tensors["rows"], tensors["ticks"], tensors["ordinals"], tensors["tallies"], ticks_read, place)
    return Snapshot(position, applied, range(pin_start, pin_stop), tensors["hidden"].numpy().copy(), contents)
