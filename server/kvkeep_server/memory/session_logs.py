"""Bounds the memory that idle sessions take beside their K/V: their tokens, messages and exchanges."""

from collections import OrderedDict

from kvkeep_server.residents.resident import Resident

CACHE_SHARE, LEAST_BYTES, MOST_BYTES = 1 / 8, 32 << 20, 256 << 20  # the bound follows --cache-memory, within these


class SessionLogs:
    """Counts the `log_bytes` of the sessions that are in memory, and chooses those that must leave it."""

    def __init__(self, cache_memory: int) -> None:
        self.capacity = min(MOST_BYTES, max(LEAST_BYTES, int(cache_memory * CACHE_SHARE)))
        self.nbytes = 0
        self._sizes = OrderedDict[Resident, int]()  # least recently used first

    def count(self, resident: Resident) -> None:
        size = resident.log_bytes
        self.nbytes += size - self._sizes.get(resident, 0)
        self._sizes[resident] = size

    def touch(self, resident: Resident) -> None:
        if resident in self._sizes:
            self._sizes.move_to_end(resident)

    def forget(self, resident: Resident) -> None:
        self.nbytes -= self._sizes.pop(resident, 0)

    def excess(self) -> list[Resident]:
        """Return the idle sessions that must leave memory, for the rest to fit.

        The one that was used last does not count, so that a session of any size can go on. Of the others, any that
        takes half of the capacity goes first, so that it does not displace them all, and then the oldest.
        """
        if self.nbytes <= self.capacity:
            return []
        *others, _ = self._sizes
        over, leaving = sum(map(self._sizes.__getitem__, others)) - self.capacity, []
        for resident in sorted(others, key=lambda each: self._sizes[each] < self.capacity // 2):
            if over > 0 and not resident.busy:
                leaving.append(resident)
                over -= self._sizes[resident]
        return leaving
