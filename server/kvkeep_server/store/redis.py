"""A store in Redis or Valkey, which replicas on many machines share.

A session is three hashes: one with its version and its records, one with its parts, and one with a chat's exchanges.
"""

import logging
import math
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from kvkeep_server.store import redis_scripts as scripts
from kvkeep_server.store.base import (
    FORMAT,
    Commit,
    ConflictError,
    ExchangeRow,
    Key,
    StoreError,
    Usage,
    Version,
    check_format,
)

VERSION = ("life", "revision", "summary", "chat_key", "created", "updated")
REWRITE_SECONDS = 300  # rewriting Redis's append-only file is heavy, so it is asked for no more often than this
logger = logging.getLogger("kvkeep")


class RedisStore:
    def __init__(self, url: str, may_lose_turns: bool = False) -> None:
        # Messages leave out the URL, which may hold a password.
        try:
            self._client = redis.Redis.from_url(url, socket_timeout=10, retry=Retry(NoBackoff(), 1))
        except ValueError as error:
            raise StoreError(f"--store is not a usable Redis URL: {error}", "store") from error
        self._has_deleted, self._rewritten_at = False, -math.inf
        with self._connection() as client:
            self._has_append_only_file = bool(client.info("persistence").get("aof_enabled"))
            if not may_lose_turns and (wanted := self._settings_to_change()):
                problem = f"this Redis could lose acknowledged turns; run it with {' and '.join(wanted)}"
                raise StoreError(f"{problem}, or accept that with --allow-lossy-store", "store")
            self._migrate()

    def _settings_to_change(self) -> list[str]:
        """Return the settings that this Redis needs in order not to lose acknowledged writes.

        A hosted Redis may refuse CONFIG, and is then judged by INFO alone.
        """
        client: Any = self._client
        memory, config = client.info("memory"), {}
        with suppress(redis.ResponseError):
            config = client.config_get("*appendfsync*")
        is_unsafe = {
            "appendonly yes": not self._has_append_only_file,
            "appendfsync always": config.get("appendfsync", "always") != "always",
            "no-appendfsync-on-rewrite no": config.get("no-appendfsync-on-rewrite") == "yes",
            "maxmemory-policy noeviction": memory.get("maxmemory") and "allkeys" in memory.get("maxmemory_policy", ""),
        }
        return [setting for setting, is_wanted in is_unsafe.items() if is_wanted]

    def _migrate(self) -> None:
        """Upgrade the store's keys to the present format.

        The MIGRATING key stays until every session is converted, so the next start finishes an interrupted upgrade.
        """
        client: Any = self._client
        client.set(scripts.FORMAT, FORMAT, nx=True)
        check_format(found := int(client.get(scripts.FORMAT)), "in Redis")
        if found < FORMAT:  # format 3 only adds keys to format 2
            client.mset({scripts.FORMAT: FORMAT} | ({scripts.MIGRATING: 1} if found == 1 else {}))
        if client.exists(scripts.MIGRATING):
            for name, _ in client.zscan_iter(scripts.NAMES):
                self._run(scripts.FROM_FORMAT_1, _key(name))
            client.delete(scripts.MIGRATING)

    @contextmanager
    def _connection(self) -> Iterator[Any]:
        try:
            yield self._client
        except redis.RedisError as error:
            raise StoreError(f"the session store in Redis failed: {error}", "store") from error

    def _run(self, script: str, key: Key, *arguments: Any) -> bool:
        with self._connection() as client:
            return bool(client.register_script(script)(scripts.script_keys(key), [*key, *arguments]))

    def version(self, key: Key) -> Version | None:
        with self._connection() as client:
            return _version(client.hmget(scripts.session_hash(key), VERSION))

    def load(self, key: Key) -> tuple[Version, list[bytes], list[ExchangeRow]] | None:
        while version := self.version(key):
            fields = ["life", "revision", *(f"turn:{number + 1}" for number in range(version.revision))]
            with self._connection() as client:
                both = client.pipeline().hmget(scripts.session_hash(key), fields).hgetall(scripts.exchanges_hash(key))
                (life, revision, *records), exchanges = both.execute()
            if (life, revision) == (version.life.encode(), b"%d" % version.revision):
                named = ((*field.decode().split(), data) for field, data in exchanges.items())
                return version, records, [ExchangeRow(id, digest, data) for digest, id, data in named]
        return None

    def append(self, key: Key, commit: Commit) -> None:
        version, replacing = commit.version, commit.replacing
        fields = version.life, version.revision, version.summary, version.chat_key or "", version.created, commit.record
        old = (replacing.life, replacing.revision) if replacing else ("", 0)
        if not self._run(scripts.APPEND, key, *fields, *old, int(commit.drops_exchanges), *chain(*commit.exchanges)):
            raise ConflictError
        self._has_deleted |= replacing is not None or commit.drops_exchanges

    def save_part(self, key: Key, life: str, name: str, data: bytes) -> None:
        self._run(scripts.SAVE_PART, key, life, name, data)

    def load_part(self, key: Key, life: str, name: str) -> bytes | None:
        with self._connection() as client:
            return client.hget(scripts.parts_hash(key), name)

    def keep_parts(self, key: Key, life: str, prefix: str, names: Collection[str]) -> bool:
        with self._connection() as client:
            found = {name.decode() for name in client.hkeys(scripts.parts_hash(key))}
            if others := [name for name in found.difference(names) if name.startswith(prefix)]:
                client.hdel(scripts.parts_hash(key), *others)
        return found >= set(names)

    def drop_parts(self, key: Key, life: str) -> None:
        with self._connection() as client:
            client.unlink(scripts.parts_hash(key))

    def usage(self) -> Usage:
        with self._connection() as client:
            keys, pipeline = list(map(_key, client.zrange(scripts.AGES, 0, -1))), client.pipeline(transaction=False)
            for key in keys:
                pipeline.memory_usage(scripts.session_hash(key), samples=0)
                pipeline.memory_usage(scripts.exchanges_hash(key), samples=0)
                pipeline.memory_usage(scripts.parts_hash(key), samples=0)
                pipeline.hget(scripts.session_hash(key), "life")
            answers = pipeline.execute()
        found = zip(keys, answers[3::4], answers[2::4], strict=True)
        parts = [(key, life.decode(), size) for key, life, size in found if life and size]
        return Usage(sum(filter(None, answers[::4] + answers[1::4])), parts)

    def free_bytes(self) -> int:
        with self._connection() as client:
            memory = client.info("memory")
        # Rewriting its append-only file can take as much memory again.
        return max(0, (memory.get("maxmemory") or memory.get("total_system_memory", 0) // 2) - memory["used_memory"])

    def delete(self, key: Key) -> bool:
        return self._delete(key)

    def _delete(self, key: Key, *cutoff: float) -> bool:
        deleted = self._run(scripts.DELETE_IF_OLDER, key, *cutoff)
        self._has_deleted |= deleted
        return deleted

    def page(self, owner: str, after: str, limit: int, chats: bool = False) -> list[tuple[str, Version]]:
        with self._connection() as client:
            # "0" is the character after "/".
            names = client.zrangebylex(
                scripts.CHAT_NAMES if chats else scripts.NAMES, f"({owner}/{after}", f"({owner}0", 0, limit
            )
            keys, pipeline = list(map(_key, names)), client.pipeline()
            for key in keys:
                pipeline.hmget(scripts.session_hash(key), VERSION)
            versions = map(_version, pipeline.execute())
        return [(key.session_id, version) for key, version in zip(keys, versions, strict=True) if version]

    def find_chats(self, owner: str, prefixes: Sequence[str], limit: int) -> list[Key]:
        with self._connection() as client:
            pipeline = client.pipeline(transaction=False)
            for prefix in prefixes:
                pipeline.zrangebylex(scripts.CHAT_KEYS, f"[{owner}/{prefix}", f"({owner}/{prefix}~", 0, limit)
            members = chain(*pipeline.execute())
        return list(dict.fromkeys(Key(owner, member.decode().rpartition(" ")[2]) for member in members))[:limit]

    def count(self) -> int:
        with self._connection() as client:
            return client.zcard(scripts.AGES)

    def expire(self, idle_seconds: float, spared: set[Key], chats_only: bool = False, most: int = 16) -> list[Key]:
        with self._connection() as client:
            seconds, microseconds = client.time()
            cutoff = seconds + microseconds / 1e6 - idle_seconds
            names = client.zrangebyscore(
                scripts.CHAT_AGES if chats_only else scripts.AGES, "-inf", cutoff, 0, most + len(spared)
            )
        oldest = [key for key in map(_key, names) if key not in spared][:most]
        return [key for key in oldest if self._delete(key, cutoff)]

    def erase_deleted(self) -> None:
        if self._has_deleted and time.monotonic() - self._rewritten_at > REWRITE_SECONDS:
            self._rewrite()

    def close(self) -> None:
        if self._has_deleted:
            self._rewrite()
        self._client.close()

    def _rewrite(self) -> None:
        """Ask Redis to rewrite its append-only file, which holds deleted sessions until then."""
        self._rewritten_at = time.monotonic()
        try:
            if self._has_append_only_file:
                self._client.bgrewriteaof()
            self._has_deleted = False
        except redis.RedisError as error:
            logger.warning("deleted sessions stay in Redis's append-only file, which it did not rewrite: %s", error)


def _key(member: bytes) -> Key:
    return Key(*member.decode().split("/", 1))


def _version(fields: list[Any]) -> Version | None:
    life, revision, summary, chat_key, created, updated = fields
    if not life:
        return None
    times = float(created or 0), float(updated or 0)
    return Version(life.decode(), int(revision), summary.decode(), chat_key and chat_key.decode(), *times)
