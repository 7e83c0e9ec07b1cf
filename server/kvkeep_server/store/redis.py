"""A store in Redis or Valkey, which replicas on many machines share.

A session is one hash: its head, a field for each turn, and its snapshot. Two sorted sets index the sessions by name
and by age. Writes are scripts, so that the check and the change are one step.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from kvkeep_server.store.base import FORMAT, ConflictError, Head, Key, StoreError, check_format

PREFIX = "kvkeep:"
NAMES, AGES = f"{PREFIX}names", f"{PREFIX}ages"
HEAD = ("life", "revision", "summary")
# KEYS: the session, NAMES, AGES. ARGV: its name, and then each script's own.
APPEND = """#!lua
local life, revision = unpack(redis.call('HMGET', KEYS[1], 'life', 'revision'))
if life == ARGV[2] and revision == ARGV[3] and redis.call('HGET', KEYS[1], 'turn:' .. revision) == ARGV[5] then
  return 1  -- a repeat of this very write, whose answer was lost
end
if (life or ARGV[2]) ~= ARGV[2] or tonumber(revision or 0) + 1 ~= tonumber(ARGV[3]) then return 0 end
redis.call('HSET', KEYS[1], 'life', ARGV[2], 'revision', ARGV[3], 'summary', ARGV[4], 'turn:' .. ARGV[3], ARGV[5])
redis.call('ZADD', KEYS[2], 0, ARGV[1])
local now = redis.call('TIME')
redis.call('ZADD', KEYS[3], now[1] + now[2] / 1e6, ARGV[1])
return 1
"""
SAVE_SNAPSHOT = """#!lua
local life, revision = unpack(redis.call('HMGET', KEYS[1], 'life', 'revision'))
if life == ARGV[2] and revision == ARGV[3] then redis.call('HSET', KEYS[1], 'snapshot', ARGV[4]) end
"""
DELETE_IF_OLDER = """#!lua flags=allow-oom
if ARGV[2] and tonumber(redis.call('ZSCORE', KEYS[3], ARGV[1]) or 0) > tonumber(ARGV[2]) then return 0 end
redis.call('ZREM', KEYS[2], ARGV[1])
redis.call('ZREM', KEYS[3], ARGV[1])
return redis.call('UNLINK', KEYS[1])
"""


def _name(key: Key) -> str:
    return f"{key.owner}/{key.session_id}"


def _hash(key: Key) -> str:
    return f"{PREFIX}session:{_name(key)}"


def _head(fields: list[Any]) -> Head | None:
    life, revision, summary = fields
    return Head(life.decode(), int(revision), summary.decode()) if life else None


class RedisStore:
    def __init__(self, url: str) -> None:
        # Messages leave out the URL, which may hold a password.
        try:
            self._client = redis.Redis.from_url(url, socket_timeout=10, retry=Retry(NoBackoff(), 1))
        except ValueError as error:
            raise StoreError(f"--store is not a usable Redis URL: {error}", "store") from error
        with self._connection() as client:
            client.set(f"{PREFIX}format", FORMAT, nx=True)
            check_format(int(client.get(f"{PREFIX}format")), "in Redis")
            if not client.info("persistence").get("aof_enabled"):
                logging.getLogger("kvkeep").warning("Redis runs without appendonly: if it dies, turns are lost")
            self._scripts = {
                source: client.register_script(source) for source in (APPEND, SAVE_SNAPSHOT, DELETE_IF_OLDER)
            }

    @contextmanager
    def _connection(self) -> Iterator[Any]:
        try:
            yield self._client
        except redis.RedisError as error:
            raise StoreError(f"the session store in Redis failed: {error}", "store") from error

    def _run(self, script: str, key: Key, *arguments: Any) -> bool:
        with self._connection():
            return bool(self._scripts[script]([_hash(key), NAMES, AGES], [_name(key), *arguments]))

    def head(self, key: Key) -> Head | None:
        with self._connection() as client:
            return _head(client.hmget(_hash(key), HEAD))

    def load(self, key: Key) -> tuple[Head, list[bytes]] | None:
        while head := self.head(key):
            with self._connection() as client:
                life, *turns = client.hmget(_hash(key), ["life", *(f"turn:{n + 1}" for n in range(head.revision))])
            if life == head.life.encode():
                return head, turns
        return None

    def append(self, key: Key, head: Head, turn: bytes) -> None:
        if not self._run(APPEND, key, head.life, head.revision, head.summary, turn):
            raise ConflictError

    def save_snapshot(self, key: Key, head: Head, snapshot: bytes) -> None:
        self._run(SAVE_SNAPSHOT, key, head.life, head.revision, snapshot)

    def load_snapshot(self, key: Key) -> bytes | None:
        with self._connection() as client:
            return client.hget(_hash(key), "snapshot")

    def delete(self, key: Key) -> bool:
        return self._run(DELETE_IF_OLDER, key)

    def page(self, owner: str, after: str, limit: int) -> list[tuple[str, Head]]:
        with self._connection() as client:
            # "0" is the character after "/".
            keys = self._keys(client.zrangebylex(NAMES, f"({owner}/{after}", f"({owner}0", 0, limit))
            pipeline = client.pipeline()
            for key in keys:
                pipeline.hmget(_hash(key), HEAD)
            heads = map(_head, pipeline.execute())
        return [(key.session_id, head) for key, head in zip(keys, heads, strict=True) if head]

    def count(self) -> int:
        with self._connection() as client:
            return client.zcard(NAMES)

    def expire(self, idle_seconds: float, spared: set[Key]) -> list[Key]:
        with self._connection() as client:
            seconds, microseconds = client.time()
            cutoff = seconds + microseconds / 1e6 - idle_seconds
            keys = self._keys(client.zrangebyscore(AGES, "-inf", cutoff, 0, 16 + len(spared)))
        return [key for key in keys if key not in spared and self._run(DELETE_IF_OLDER, key, cutoff)]

    def close(self) -> None:
        self._client.close()

    def _keys(self, names: list[bytes]) -> list[Key]:
        return [Key(*name.decode().split("/", 1)) for name in names]
