"""Keeps a store within `--store-size`, by dropping the parts of its oldest sessions. Logs are never dropped."""

import math
import sys
import threading
import time

from kvkeep_server.store.base import Key, Store, StoreError

# Shares of the limit. Past HIGH, parts are dropped down to LOW. The rest is for logs that are written meanwhile.
HIGH, LOW = 0.95, 0.85
RECORD_OVERHEAD, PART_OVERHEAD = 32 << 10, 8 << 10  # pages of the write-ahead log; a file's last block and its folder
DEFAULT_ROOM, LEAST_ROOM = 16 << 30, 256 << 20
REFRESH_SECONDS = 60  # other servers may write to the store too


class Quota:
    """Tracks a store's size, and drops the oldest sessions' parts to keep it under the limit. It is thread-safe.

    Measuring a store is slow. So each write is added to an estimate, which errs on the high side, and the store is
    measured only when the estimate nears the limit, or every REFRESH_SECONDS.
    """

    def __init__(self, store: Store, limit: int | None) -> None:
        """Track `store` against `limit` bytes. A limit of 0 means no limit, and None chooses the default."""
        self._store, self.limit, self._lock = store, _default_limit(store) if limit is None else limit, threading.Lock()
        self._measured_logs = self.parts = 0
        self._appended = self._appended_when_measured = 0  # only the thread that commits adds to the first
        self._measured_at, self._measuring_seconds = -math.inf, 0.0
        self.tidy()

    @property
    def logs(self) -> int:
        return self._measured_logs + self._appended - self._appended_when_measured

    @property
    def may_be_full(self) -> bool:
        return bool(self.limit) and self.logs >= HIGH * self.limit

    def is_full(self) -> bool:
        """Whether logs alone fill the store.

        While they do, measuring is throttled so that it takes at most a tenth of the time.
        """
        with self._lock:
            is_due = time.monotonic() - self._measured_at > 10 * self._measuring_seconds
            if self.may_be_full and (is_due or self._measured_logs < HIGH * self.limit):
                self._trim(0)
            return bool(self.limit) and self._measured_logs >= HIGH * self.limit

    @property
    def room(self) -> int:
        """The bytes of parts that would fit if all existing parts were dropped."""
        return int(LOW * self.limit) - self._measured_logs if self.limit else sys.maxsize

    def count_record(self, size: int) -> None:
        self._appended += (size + RECORD_OVERHEAD) * bool(self.limit)

    @property
    def is_over(self) -> bool:
        return bool(self.limit and self.parts) and self.logs + self.parts > HIGH * self.limit

    def tidy(self) -> None:
        with self._lock:
            if self.is_over or (self.limit and time.monotonic() - self._measured_at > REFRESH_SECONDS):
                self._trim(0)

    def save_part(self, key: Key, life: str, name: str, data: bytes) -> None:
        if not self.limit:
            return self._store.save_part(key, life, name, data)
        size = len(data) + PART_OVERHEAD
        with self._lock:
            if size <= self.room and self.logs + self.parts + size > HIGH * self.limit:
                self._trim(size, sparing=life)
            if self.logs + self.parts + size > HIGH * self.limit:
                raise StoreError("--store-size leaves no room for it")
            self.parts += size
            self._store.save_part(key, life, name, data)

    def _trim(self, wanted: int, sparing: str = "") -> None:
        began, appended = time.monotonic(), self._appended
        usage = self._store.usage()
        self._measured_logs, self._appended_when_measured = usage.logs, appended
        self.parts = sum(size for _, _, size in usage.parts)
        for key, life, size in usage.parts:
            if life != sparing and self.logs + self.parts + wanted > LOW * self.limit:
                self._store.drop_parts(key, life)
                self.parts -= size
        self._measured_at = time.monotonic()
        self._measuring_seconds = self._measured_at - began


def _default_limit(store: Store) -> int:
    """Return the default --store-size: the stored logs' size, plus half of the space that is left for the rest."""
    usage = store.usage()
    room = (store.free_bytes() + sum(size for _, _, size in usage.parts)) // 2
    return usage.logs + max(LEAST_ROOM, min(DEFAULT_ROOM, room))
