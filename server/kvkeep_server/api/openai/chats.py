"""The unnamed sessions of chats, which are found by their histories.

A request that only continues a chat takes its session. Any other gets a branch, and leaves the chat as it is: the
server cannot tell an edit from another user's chat that began alike.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from kvkeep.engine.session import Session
from kvkeep.policies.base import Policy
from kvkeep_server.api.openai.history import History
from kvkeep_server.sessions.memory import Memory
from kvkeep_server.sessions.record import Record

# --cache-memory bounds their K/V, and these their number and their logs. The least recently used go first.
MOST_CHATS, MOST_TOKENS = 1024, 1 << 24


@dataclass(eq=False)
class Chat:
    owner: str
    record: Record = field(default_factory=Record)
    history: History = field(default_factory=History)
    policy: Policy | None = None


@dataclass(frozen=True)
class Claim:
    chat: Chat  # whose record the turn is to run on
    known: History  # the first messages of the request, which need no rendering
    source: Session | None = None  # to branch from, if `chat` is new


class Chats:
    """For the event loop alone."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._chats: dict[Chat, None] = {}  # least recently used first

    def __len__(self) -> int:
        return len(self._chats)

    def find(self, owner: str, digests: bytes, policy_for: Callable[[int], Policy | None]) -> Claim:
        """`policy_for` resolves the request's policy for a meaning of `first: auto`. Start the turn at once."""
        best, best_rank = None, (0, False, False)
        for chat in reversed(self._chats):
            if chat.owner != owner or (shared := chat.history.shared(digests)) < max(1, best_rank[0]):
                continue
            session, history = chat.record.session, chat.history
            if session.first is None or policy_for(session.first) != chat.policy:
                continue
            continues = shared == len(history) and not chat.record.busy and len(session.log.tokens) == history.end
            checkpoint, parting = session.checkpoint, history.starts[shared] if shared < len(history) else history.end
            if (rank := (shared, continues, checkpoint is not None and checkpoint.position <= parting)) > best_rank:
                best, best_rank = chat, rank
        shared, continues, _ = best_rank
        if best and continues:
            return Claim(best, best.history)
        chat = Chat(owner)
        chat.record.on_drop = lambda: self._chats.pop(chat, None)
        return (
            Claim(chat, best.history.up_to_last_reply(shared), best.record.session) if best else Claim(chat, History())
        )

    def keep(self, chat: Chat, history: History, policy: Policy) -> None:
        """After a turn that left a reply, whole or not."""
        chat.history, chat.policy = history, policy
        if chat.record.on_drop is None:
            return
        self._chats.pop(chat, None)
        self._chats[chat], tokens = None, 0
        for rank, other in enumerate(reversed(list(self._chats)), 1):
            tokens += other.history.end
            if (rank > MOST_CHATS or tokens > MOST_TOKENS) and not other.record.busy:
                self._memory.drop(other.record)

    def give_up(self, chat: Chat) -> None:
        """After a turn that left none. A chat that had a history still has it."""
        if not chat.history:
            self._memory.drop(chat.record)
