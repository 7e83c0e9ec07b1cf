"""Tracks a run's open sessions, and picks the one that gets the next turn."""

import itertools
import secrets
from collections import deque
from dataclasses import dataclass

from kvkeep_server.tools.load.plan import Plan


@dataclass
class Session:
    id: str
    policy: str
    turns: int = 0


class Sessions:
    def __init__(self, plan: Plan) -> None:
        # The ids do not come from the seed, so that two simultaneous runs never share a session.
        run = secrets.token_hex(6)
        self._ids = (f"load-{run}-{number}" for number in itertools.count())
        self._policies = itertools.cycle(plan.policies)
        self._wanted = plan.sessions
        self._idle: deque[Session] = deque()
        self._open = 0
        self.undeleted: set[str] = set()

    def take(self) -> Session:
        """Return the session that has been idle longest, or a new one if too few are open or all are busy."""
        if self._idle and self._open >= self._wanted:
            return self._idle.popleft()
        session = Session(next(self._ids), next(self._policies))
        self._open += 1
        self.undeleted.add(session.id)
        return session

    def put_back(self, session: Session) -> None:
        self._idle.append(session)

    def retire(self) -> None:
        self._open -= 1
