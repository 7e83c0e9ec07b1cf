"""The session file, which `Session.save` writes and the export route sends. It holds the log, and no K/V."""

import json
import re
from collections.abc import Callable
from typing import Any

from pydantic import ValidationError

from kvkeep.checksum import is_intact, sealed
from kvkeep.errors import InputError
from kvkeep.session.fields import describe_fault
from kvkeep.session.saving.checks import check_receipts, check_settings, check_state
from kvkeep.session.saving.records import decode_state, encode_record, encode_summary
from kvkeep.session.state import Change, State
from kvkeep.session.toolkit import Toolkit

FORMAT = 2


def encode_file(toolkit: Toolkit, state: State) -> bytes:
    """Return a session file's bytes: a line with the format, a line with the summary, one record, and a CRC-32."""
    summary = encode_summary(toolkit, state).encode()
    data = b"\n".join([b"kvkeep session %d" % FORMAT, summary, encode_record(state, Change())])
    return sealed(data)


def decode_file(toolkit: Toolkit, data: bytes, parse_json: Callable[[bytes], Any] = json.loads) -> State:
    """Read and check a session file. It may come from anyone, so nothing in it is trusted.

    `parse_json` sees each piece of JSON first. A server gives one that has limits.
    """
    if not (opening := re.match(rb"kvkeep session ([0-9]{1,9})\s", data)):
        raise InputError("this is not a kvkeep session file; give one that `save` or the export route wrote", "file")
    if int(opening[1]) > FORMAT:
        raise InputError(f"this session file has format {int(opening[1])}, from a later kvkeep; upgrade kvkeep", "file")
    if not is_intact(data):
        remedy = "copy it again, as binary data (with curl, --data-binary)"
        raise InputError(f"this session file is damaged or incomplete: its checksum is wrong; {remedy}", "file")
    summary, _, record = data[opening.end() : -4].partition(b"\n")
    try:
        parse_json(summary)
        check_receipts(parse_json(record.partition(b"\n")[0]), parse_json)
        state = decode_state(toolkit, summary, [record])
        check_state(state, toolkit.model.shape)
        check_settings(state, toolkit.policies)
    except (ValueError, RecursionError) as error:
        reason = describe_fault(error.errors())[0] if isinstance(error, ValidationError) else error
        raise InputError(f"this session file is not valid ({reason}); export the session again", "file") from error
    return state
