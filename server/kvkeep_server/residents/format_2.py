"""Builds the tree of exchanges for a chat from a store of format 2, which did not save such a tree."""

import json
from collections.abc import Sequence
from typing import Any

from kvkeep.chat.history import reply_digest
from kvkeep.session.state import State
from kvkeep_server.residents.exchanges import Added, Copied, Exchange, Receipt, Tree


def tree_from_format_2(chat_id: str, state: State, records: Sequence[bytes]) -> Tree:
    """Build a format 2 chat's tree, with an exchange for each reply that the server generated.

    Every exchange has the chat's own id as its `session_id`.
    """
    saved: list[dict[str, Any]] = []
    for record in records:
        header = json.loads(record.partition(b"\n")[0])
        saved[header.get("keeps", [len(saved)])[-1] :] = header.get("messages", [])
    del saved[: len(saved) - len(state.transcript)]  # an empty system message, which only carried the setup
    messages, turn_ends = state.transcript.messages, {end.position for end in state.log.turn_ends}
    exchanges, done = list[Exchange](), 0
    for count, (fields, place) in enumerate(zip(saved, state.transcript.places, strict=True), 1):
        id, *receipt = fields.get("receipt") or [""]
        is_response = id.startswith(chat_id)  # a session that began as a copy has the other's receipts too
        if is_response or count == len(saved) or (fields["role"] == "assistant" and place.end in turn_ends):
            exchange = Exchange(
                id=id if is_response else f"{chat_id}_{count:012x}",
                session_id=chat_id,
                number=count,
                digest=reply_digest(messages[max(0, count - 2) : count]),
                pieces=(Copied(0, done), *map(Added, messages[done:count])),
                parent=exchanges[-1].id if exchanges else None,
                setup=None if exchanges else state.setup,
                is_proved=bool(exchanges),
                receipt=Receipt(*receipt) if is_response else None,
            )
            exchanges.append(exchange)
            done = count
    tree = Tree(exchanges)
    tree.unsaved = set(tree.exchanges)
    return tree
