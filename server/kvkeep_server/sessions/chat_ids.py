"""The ids of /v1 chats and of their exchanges.

A chat's id is a prefix for its kind, 16 hex digits for its family, and 8 hex digits of its own. The chats of one family
are branches of a conversation that ran at the same time. An exchange's id is its chat's id, an underscore and 12 hex
digits.
"""

import re
import secrets

from kvkeep_server.store.base import Key

# Stored responses are kept apart from other chats, since their clients need not resend their history.
CHAT, RESPONSES = "chat-", "resp_"
ID = re.compile(rf"((?:{CHAT}|{RESPONSES})[0-9a-f]{{24}})(?:_[0-9a-f]{{12}})?")


def new_chat(owner: str, kind: str, relative: Key | None = None) -> Key:
    family = family_of(relative) if relative else kind + secrets.token_hex(8)
    return Key(owner, family + secrets.token_hex(4))


def family_of(chat: Key) -> str:
    return chat.session_id[:-8]


def new_exchange(chat: Key) -> str:
    return f"{chat.session_id}_{secrets.token_hex(6)}"


def chat_of(key: Key) -> Key | None:
    """Return the key of the chat that a chat id or exchange id belongs to, or None if the id is neither."""
    found = ID.fullmatch(key.session_id)
    return Key(key.owner, found[1]) if found else None
