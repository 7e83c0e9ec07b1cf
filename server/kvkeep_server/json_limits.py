"""Parses a client's JSON within the limits on its shape.

A parsed value takes up to 70 bytes, where its text may take 3, and Python's parser holds the GIL throughout. So the
values are counted before any is made.
"""

import json
from json.scanner import py_make_scanner  # type: ignore[attr-defined]
from typing import Any

import numpy as np

from kvkeep.errors import LimitError, check_limit
from kvkeep_server import limits

PIECE_BYTES = 1 << 20
# The fast parser gives up the GIL after each object. So it is used unless many values lie outside small objects.
MOST_AT_ONCE, VALUES_IN_MESSAGE = 300_000, 4
# How each byte outside strings changes the depth. A comma leaves it, and IGNORED stands for any other byte.
IGNORED = 2
STEPS = np.full(256, IGNORED, np.int8)
STEPS[list(b"[{")], STEPS[list(b"]}")], STEPS[ord(",")] = 1, -1, 0


def parse_json(data: bytes, param: str, most_values: int) -> Any:
    """Parse JSON in any encoding of Unicode. Raises LimitError past a limit, and ValueError if it is malformed."""
    if (encoding := json.detect_encoding(data)) != "utf-8":
        data = data.decode(encoding, "surrogatepass").encode(errors="surrogatepass")
    values = _count_values(data, param, most_values)

    def checked(fields: dict[str, Any]) -> dict[str, Any]:  # each call of it also lets other threads have the GIL
        if len(fields) > limits.OBJECT_KEYS:
            check_limit(param, len(fields), limits.OBJECT_KEYS, "keys in one object", "send fewer")
        return fields

    decoder: Any = json.JSONDecoder(object_hook=checked)
    if values > MOST_AT_ONCE and values - VALUES_IN_MESSAGE * data.count(b"{") > MOST_AT_ONCE:
        decoder.scan_once = py_make_scanner(decoder)  # it is slower, but in Python, and so shares the GIL
    return decoder.decode(data.decode(errors="surrogatepass"))


def _count_values(data: bytes, param: str, most_values: int) -> int:
    """Return the number of values in the JSON's lists and objects. Raises if they are too many, or nested too deep."""
    if b"\\" in data:  # without these escapes, every quote begins or ends a string
        data = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    is_in_string, depth, values = False, 0, 0
    for start in range(0, len(data), PIECE_BYTES):
        piece = np.frombuffer(data, np.uint8)[start : start + PIECE_BYTES]
        in_string = np.logical_xor.accumulate(piece == ord('"')) ^ is_in_string
        steps = STEPS[piece[~in_string]]
        steps = steps[steps != IGNORED]
        if depth + steps.cumsum().max(initial=0) > limits.NESTING:
            raise LimitError(f"the {param} is nested more than {limits.NESTING} deep; flatten it", param)
        is_in_string, depth = bool(in_string[-1]), depth + int(steps.sum())
        values += int((steps >= 0).sum())  # a value follows each opening bracket and each comma
        check_limit(param, values, most_values, "JSON values or more", "send it in parts")
    return values
