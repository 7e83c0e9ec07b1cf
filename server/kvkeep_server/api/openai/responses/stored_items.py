"""The items of stored responses: a response's input as a list, and the earlier output that a request refers to."""

import asyncio
import contextlib
import json
import re
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

from kvkeep.chat.messages import Message
from kvkeep.errors import InputError, check_limit
from kvkeep_server import limits
from kvkeep_server.api.caller import Caller
from kvkeep_server.api.openai.responses import output
from kvkeep_server.api.openai.responses.body import without_instructions
from kvkeep_server.api.openai.responses.items import kind_of
from kvkeep_server.api.openai.tools import Toolset
from kvkeep_server.errors import ApiError
from kvkeep_server.residents.exchanges import StoredResponse
from kvkeep_server.store.base import Key

Json = dict[str, Any]
OUTPUT_ID = re.compile(r"[a-z]{2,3}_(?P<response>[0-9a-f_]{1,64})_(?P<index>[0-9]{1,4})")  # see `output.Items`
MOST_REFERRED = 32_768  # responses
MOST_REFERRED_BYTES = 2 * limits.BODY_BYTES


async def with_references_resolved(items: list[Json], caller: Caller) -> tuple[list[Json], int]:
    """Return the items with each `item_reference` replaced by the stored output item, and the size that this adds.

    Unknown references stay.
    """
    found = await caller.convert(_references, items)
    outputs: dict[str, list[Json]] = {parts["response"]: [] for parts in found.values()}
    check_limit("input", len(outputs), MOST_REFERRED, "references to responses", "use previous_response_id")
    for suffix in outputs:
        await asyncio.sleep(0)  # a chat that is in memory is found without any pause for other requests
        with contextlib.suppress(ApiError):
            reply = await caller.service.by_id.reply(Key(caller.owner, f"resp_{suffix}"))
            outputs[suffix] = output.items_of(suffix, reply, Toolset(()))

    def resolve() -> tuple[list[Json], int]:
        sizes = {suffix: [len(json.dumps(item)) for item in own] for suffix, own in outputs.items()}
        resolved, size = list(items), 0
        for at, parts in found.items():
            if (index := int(parts["index"])) < len(own := outputs[parts["response"]]):
                resolved[at], size = own[index], size + sizes[parts["response"]][index]
        check_limit("input", size, MOST_REFERRED_BYTES, "bytes in the items that it refers to", "refer to fewer")
        return resolved, size

    return await caller.convert(resolve)


def _references(items: list[Json]) -> dict[int, re.Match[str]]:
    return {
        at: parts
        for at, item in enumerate(items)
        if kind_of(item) == "item_reference" and (parts := OUTPUT_ID.fullmatch(str(item.get("id"))))
    }


def input_page(id: str, stored: StoredResponse, is_ascending: bool, after: str | None, limit: int) -> Json:
    """Return one page of a stored response's input items: its whole history, without the instructions."""
    messages = without_instructions(stored.messages[:-1], stored.receipt)
    items = list(_items(id.removeprefix("resp_"), messages, output.toolset_of(stored.receipt)))
    items = items if is_ascending else items[::-1]
    ids = [item["id"] for item in items]
    if after is not None and after not in ids:
        raise InputError(f"the response's input has no item {after!r:.80}; send a page's last_id", "after")
    start = 0 if after is None else ids.index(after) + 1
    page = items[start : start + limit]
    ends = {"first_id": page[0]["id"] if page else None, "last_id": page[-1]["id"] if page else None}
    return {"object": "list", "data": page, "has_more": start + limit < len(items)} | ends


def _items(suffix: str, messages: Sequence[Message], tools: Toolset) -> Iterator[Json]:
    unanswered = deque[Json]()  # a result has no id of its own, and answers the calls in their order
    for index, message in enumerate(messages):
        own = f"{suffix}_input{index}"
        if message.role == "assistant":
            items = output.items_of(own, message, tools)
            unanswered = deque(item for item in items if "call_id" in item)
            yield from items
        elif message.role == "tool":
            call = unanswered.popleft() if unanswered else {"type": "function_call", "call_id": ""}
            result = {"type": f"{call['type']}_output", "call_id": call["call_id"], "output": message.content}
            yield {"id": f"fco_{own}", "status": "completed"} | result
        else:
            content = [{"type": "input_text", "text": message.content}]
            yield {
                "id": f"msg_{own}",
                "type": "message",
                "status": "completed",
                "role": message.role,
                "content": content,
            }
