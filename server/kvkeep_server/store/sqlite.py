"""The default store: one SQLite file and a folder beside it. Several servers on one machine may share them."""

import shutil
import sqlite3
import tempfile
import threading
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from kvkeep_server.store import sqlite_schema
from kvkeep_server.store.base import FORMAT, Commit, ConflictError, ExchangeRow, Key, StoreError, Usage, Version
from kvkeep_server.store.part_files import PartFiles

VERSION = "life, revision, summary, chat_key, created, updated"
THE_SESSION = "owner = ? AND id = ?"
SETTINGS = (
    "synchronous = FULL",
    "fullfsync = ON",
    "foreign_keys = ON",
    "secure_delete = ON",
    "journal_size_limit = 4194304",
)
BUSY_SECONDS = 10


class SqliteStore:
    def __init__(self, location: str) -> None:
        path, self._lock = Path(location).expanduser(), threading.Lock()
        self._path = path.resolve()
        self._has_deleted = True  # an earlier server may have been killed before it could erase
        try:
            if location == ":memory:":
                self._scratch = tempfile.TemporaryDirectory(prefix="kvkeep-")
                self._parts = PartFiles(Path(self._scratch.name))
            else:
                path.parent.mkdir(parents=True, exist_ok=True)
                if not path.exists():
                    path.touch(0o600)
                self._parts = PartFiles(Path(f"{path.resolve()}-parts"))
            self.db = sqlite3.connect(path, timeout=BUSY_SECONDS, isolation_level=None, check_same_thread=False)
            sqlite_schema.prepare(self.db, self._parts, location)
            for setting in SETTINGS:
                self.db.execute(f"PRAGMA {setting}")
            self.db.execute(f"PRAGMA user_version = {FORMAT}")  # a write, so that a read-only store fails now
            # A crash between deleting a session and deleting its files leaves the files behind.
            for life in self._parts.lives() - {life for (life,) in self.db.execute("SELECT life FROM sessions")}:
                self._parts.delete(life)
        except (OSError, sqlite3.Error) as error:
            raise StoreError(f"cannot open the store {location}: {error}; choose another --store", "store") from error

    @contextmanager
    def _transaction(self, write: bool = False) -> Iterator[sqlite3.Connection]:
        try:
            with self._lock:
                self.db.execute("BEGIN IMMEDIATE" if write else "BEGIN")
                with self.db:
                    yield self.db
        except sqlite3.Error as error:
            raise StoreError(f"the session store could not be {'written' if write else 'read'}: {error}") from error

    def _version(self, key: Key) -> Version | None:
        row = self.db.execute(f"SELECT {VERSION} FROM sessions WHERE {THE_SESSION}", key).fetchone()
        return Version(*row) if row else None

    def version(self, key: Key) -> Version | None:
        with self._transaction():
            return self._version(key)

    def load(self, key: Key) -> tuple[Version, list[bytes], list[ExchangeRow]] | None:
        with self._transaction() as db:
            if (version := self._version(key)) is None:
                return None
            rows = db.execute("SELECT turn FROM turns WHERE life = ? ORDER BY revision", (version.life,))
            exchanges = db.execute("SELECT id, digest, exchange FROM exchanges WHERE owner = ? AND chat = ?", key)
            return version, [record for (record,) in rows], list(map(ExchangeRow._make, exchanges))

    def append(self, key: Key, commit: Commit) -> None:
        version, replacing, now = commit.version, commit.replacing, time.time()
        fields = key._asdict() | vars(version) | {"updated": now, "created": version.created or now}
        fields |= {
            "old_life": (replacing or version).life,
            "old": replacing.revision if replacing else version.revision - 1,
        }
        with self._transaction(write=True) as db:
            if replacing:
                db.execute("DELETE FROM turns WHERE life = :old_life", fields)
            if fields["old"]:
                statement = """UPDATE sessions
                    SET life = :life, revision = :revision, summary = :summary, chat_key = :chat_key, updated = :updated
                    WHERE life = :old_life AND revision = :old"""
            else:
                statement = f"""INSERT OR IGNORE INTO sessions (owner, id, {VERSION})
                    VALUES (:owner, :session_id, :life, 1, :summary, :chat_key, :created, :updated)"""
            if not db.execute(statement, fields).rowcount:
                raise ConflictError
            db.execute("INSERT INTO turns VALUES (?, ?, ?)", (version.life, version.revision, commit.record))
            if commit.drops_exchanges:
                db.execute("DELETE FROM exchanges WHERE owner = ? AND chat = ?", key)
            rows = [(*key, *row) for row in commit.exchanges]
            db.executemany("INSERT OR REPLACE INTO exchanges VALUES (?, ?, ?, ?, ?)", rows)
        if replacing:
            self._forget(replacing.life)
        self._has_deleted |= commit.drops_exchanges

    def save_part(self, key: Key, life: str, name: str, data: bytes) -> None:
        try:
            self._parts.save(life, name, data)
        finally:
            # Checked afterwards, since the session may be deleted while the file is being written.
            if (version := self.version(key)) is None or version.life != life:
                self._parts.delete(life)

    def load_part(self, key: Key, life: str, name: str) -> bytes | None:
        return self._parts.load(life, name)

    def keep_parts(self, key: Key, life: str, prefix: str, names: Collection[str]) -> bool:
        return self._parts.keep(life, prefix, names)

    def drop_parts(self, key: Key, life: str) -> None:
        self._parts.delete(life)

    def usage(self) -> Usage:
        self._has_deleted = True
        self.erase_deleted()  # which empties the write-ahead log, unless a backup is reading it
        with self._transaction() as db:
            sessions = db.execute("SELECT owner, id, life FROM sessions ORDER BY updated").fetchall()
            logs = db.execute("SELECT page_count * page_size FROM pragma_page_count, pragma_page_size").fetchone()[0]
        with suppress(OSError):
            logs += sum(Path(f"{self._path}-{name}").stat().st_size for name in ("wal", "shm"))
        sizes = self._parts.sizes()
        return Usage(logs, [(Key(owner, id), life, sizes[life]) for owner, id, life in sessions if life in sizes])

    def free_bytes(self) -> int:
        return shutil.disk_usage(self._parts.folder.parent).free

    def delete(self, key: Key) -> bool:
        with self._transaction(write=True) as db:
            version = self._version(key)
            db.execute(f"DELETE FROM sessions WHERE {THE_SESSION}", key)
        if version:
            self._forget(version.life)
        return version is not None

    def page(self, owner: str, after: str, limit: int, chats: bool = False) -> list[tuple[str, Version]]:
        query = f"""SELECT id, {VERSION} FROM sessions
            WHERE owner = ? AND id > ? AND (chat_key IS NOT NULL) = ? ORDER BY id LIMIT ?"""
        with self._transaction() as db:
            return [(row[0], Version(*row[1:])) for row in db.execute(query, (owner, after, chats, limit))]

    def find_chats(self, owner: str, prefixes: Sequence[str], limit: int) -> list[Key]:
        query = """SELECT id FROM sessions WHERE owner = :owner AND chat_key >= :prefix AND chat_key < :prefix || '~'
            UNION SELECT chat FROM exchanges WHERE owner = :owner AND digest >= :prefix AND digest < :prefix || '~'
            LIMIT :limit"""
        with self._transaction() as db:
            found = [db.execute(query, {"owner": owner, "prefix": each, "limit": limit}) for each in prefixes]
            return list(dict.fromkeys(Key(owner, id) for rows in found for (id,) in rows))[:limit]

    def count(self) -> int:
        with self._transaction() as db:
            return db.execute("SELECT count(*) FROM sessions").fetchone()[0]

    def expire(self, idle_seconds: float, spared: set[Key], chats_only: bool = False, most: int = 16) -> list[Key]:
        kind = "AND chat_key IS NOT NULL" if chats_only else ""
        query = f"SELECT owner, id, life FROM sessions WHERE updated <= ? {kind} ORDER BY updated LIMIT ?"
        with self._transaction(write=True) as db:
            rows = db.execute(query, (time.time() - idle_seconds, most + len(spared)))
            oldest = [(Key(owner, id), life) for owner, id, life in rows if (owner, id) not in spared][:most]
            db.executemany(f"DELETE FROM sessions WHERE {THE_SESSION}", [key for key, _ in oldest])
        for _, life in oldest:
            self._forget(life)
        return [key for key, _ in oldest]

    def erase_deleted(self) -> None:
        """Empty the write-ahead log and shrink the database, if any session has been deleted.

        Deleting a session overwrites it in the database, but the write-ahead log keeps older copies until it is
        emptied.
        """
        if not self._has_deleted:
            return
        with self._lock:
            self._has_deleted = False
            try:
                self.db.execute("PRAGMA busy_timeout = 50")  # a backup may be reading; turns must not wait for it
                self.db.executescript("PRAGMA incremental_vacuum")
                self._has_deleted = bool(self.db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0])
            except sqlite3.Error:
                self._has_deleted = True
            finally:
                self.db.execute(f"PRAGMA busy_timeout = {1000 * BUSY_SECONDS}")

    def close(self) -> None:
        self.erase_deleted()
        with self._lock:
            self.db.close()

    def _forget(self, life: str) -> None:
        self._parts.delete(life)
        self._has_deleted = True
