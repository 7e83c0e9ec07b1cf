"""Which chat a history is linked to, and how firmly. There is no server and no model."""

import pytest

from kvkeep.chat.history import History
from kvkeep.chat.messages import Message
from kvkeep.chat.transcript import Place, Transcript
from kvkeep.session.live import LiveSession
from kvkeep.session.state import State
from kvkeep_server.residents.resident import Resident
from kvkeep_server.sessions.matching import find_lender, find_link, find_named, recent_digests


def messages(text):
    """A letter is a user's message and its reply. $ and % are system messages, ? has no reply yet, and L is long."""
    found = []
    for letter in text:
        found.append(Message("system" if letter in "$%" else "user", letter * (300 if letter == "L" else 1)))
        found += [] if letter in "$%?" else [Message("assistant", f"to {letter}")]
    return found


def chat(text, is_common=False, name=None):
    """A chat that has had these exchanges, one request each."""
    resident, parent = Resident(name=name), None
    for end in range(2, len(text) + 1):
        own = messages(text[:end])
        resident.session = LiveSession(State(transcript=Transcript().extended(own, [Place(0, 0, 0)] * len(own))))
        parent = resident.tree.add(text[:end], text[:end], resident.session.state, parent, is_common=is_common)
    return resident


LINKS = {
    # name: the chat and the history; then the exchange that it is linked to, and whether that is proved
    "a first message": (chat("$a"), "$?", None),
    "nothing in common": (chat("$ab"), "$cd?", None),
    "one short exchange may be anyone's": (chat("$a"), "$a?", ("$a", False)),
    "one long exchange is its user's": (chat("$L"), "$L?", ("$L", True)),
    "unless another had it too": (chat("$L", is_common=True), "$L?", ("$L", False)),
    "two exchanges": (chat("$ab"), "$ab?", ("$ab", True)),
    "another system message": (chat("$ab"), "%ab?", ("$ab", True)),
    "a branch from the middle": (chat("$abcd"), "$abc?", ("$abc", True)),
    "a stranger who began alike": (chat("$abcd"), "$a?", None),
    "trimmed to three exchanges": (chat("$abcde"), "$cde?", ("$abcde", True)),
    "trimmed to two": (chat("$abcde"), "$de?", None),
    "an early edit": (chat("$abcde"), "$xbcde?", ("$abcde", True)),
}


@pytest.mark.parametrize(("held", "sent", "expected"), LINKS.values(), ids=LINKS)
def test_a_link(held, sent, expected):
    history = History.of(messages(sent))
    link = find_link([chat("$yz"), held], history, recent_digests(history))
    assert (link and (link.parent.id, link.is_proved)) == expected
    assert not link or link.chat is held


@pytest.mark.parametrize(
    ("name", "sent", "is_found"), [("mine", "$bc?", True), ("mine", "$x?", False), ("other", "$abc?", False)]
)
def test_a_name_finds_its_chat_unless_the_request_is_a_side_one(name, sent, is_found):
    assert bool(find_named([chat("$abc", name="mine")], History.of(messages(sent)), name)) == is_found


@pytest.mark.parametrize(("sent", "lender"), [("$abx?", "$abc"), ("$ax?", "$axy"), ("%abc?", "$abc"), ("%?", None)])
def test_the_most_alike_chat_lends(sent, lender):
    chats = {text: chat(text) for text in ("$axy", "$abc")}
    assert find_lender(list(chats.values()), History.of(messages(sent)), lambda _: True) is chats.get(lender)
