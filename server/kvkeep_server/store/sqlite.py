"""The default store: one SQLite file, which several servers on a machine may share."""

import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kvkeep_server.store.base import FORMAT, ConflictError, Head, Key, StoreError, check_format

APPLICATION_ID = int.from_bytes(b"kvkp")
SCHEMA = (
    """CREATE TABLE sessions (
        owner TEXT NOT NULL, id TEXT NOT NULL, life TEXT NOT NULL UNIQUE, revision INTEGER NOT NULL,
        summary TEXT NOT NULL, updated REAL NOT NULL, PRIMARY KEY (owner, id))""",
    "CREATE INDEX sessions_by_age ON sessions (updated)",
    """CREATE TABLE turns (
        life TEXT NOT NULL REFERENCES sessions (life) ON DELETE CASCADE, revision INTEGER NOT NULL,
        turn BLOB NOT NULL, PRIMARY KEY (life, revision))""",
    """CREATE TABLE snapshots (
        life TEXT PRIMARY KEY REFERENCES sessions (life) ON DELETE CASCADE, snapshot BLOB NOT NULL)""",
    f"PRAGMA application_id = {APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT}",
)
THE_SESSION = "owner = ? AND id = ?"


class SqliteStore:
    def __init__(self, location: str) -> None:
        path = Path(location).expanduser()
        try:
            if location != ":memory:":
                path.parent.mkdir(parents=True, exist_ok=True)
                if not path.exists():
                    path.touch(0o600)
            self.db = sqlite3.connect(path, timeout=10, isolation_level=None, check_same_thread=False)
            self._open(location)
        except (OSError, sqlite3.Error) as error:
            raise StoreError(f"cannot open the store {location}: {error}; choose another --store", "store") from error

    def _open(self, location: str) -> None:
        db = self.db
        db.execute("BEGIN IMMEDIATE")
        with db:
            if not db.execute("SELECT 1 FROM sqlite_master").fetchone():
                for statement in SCHEMA:
                    db.execute(statement)
            if db.execute("PRAGMA application_id").fetchone()[0] != APPLICATION_ID:
                raise sqlite3.DatabaseError("it is another program's database")
            check_format(db.execute("PRAGMA user_version").fetchone()[0], location)
        # This one statement does not wait for another server that is opening the same new file.
        for tries_left in reversed(range(100)):
            try:
                db.execute("PRAGMA journal_mode = WAL")
                break
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or not tries_left:
                    raise
                time.sleep(0.05)
        for setting in ("synchronous = FULL", "foreign_keys = ON", "journal_size_limit = 67108864"):
            db.execute(f"PRAGMA {setting}")

    @contextmanager
    def _transaction(self, write: bool = False) -> Iterator[sqlite3.Connection]:
        try:
            self.db.execute("BEGIN IMMEDIATE" if write else "BEGIN")
            with self.db:
                yield self.db
        except sqlite3.Error as error:
            raise StoreError(f"the session store could not be {'written' if write else 'read'}: {error}") from error

    def _head(self, key: Key) -> Head | None:
        row = self.db.execute(f"SELECT life, revision, summary FROM sessions WHERE {THE_SESSION}", key).fetchone()
        return Head(*row) if row else None

    def head(self, key: Key) -> Head | None:
        with self._transaction():
            return self._head(key)

    def load(self, key: Key) -> tuple[Head, list[bytes]] | None:
        with self._transaction() as db:
            if (head := self._head(key)) is None:
                return None
            rows = db.execute("SELECT turn FROM turns WHERE life = ? ORDER BY revision", (head.life,))
            return head, [turn for (turn,) in rows]

    def append(self, key: Key, head: Head, turn: bytes) -> None:
        with self._transaction(write=True) as db:
            if head.revision == 1:
                statement = "INSERT OR IGNORE INTO sessions VALUES (:owner, :session_id, :life, 1, :summary, :now)"
            else:
                statement = """UPDATE sessions SET revision = :revision, summary = :summary, updated = :now
                    WHERE life = :life AND revision = :revision - 1"""
            if not db.execute(statement, key._asdict() | vars(head) | {"now": time.time()}).rowcount:
                raise ConflictError
            db.execute("INSERT INTO turns VALUES (?, ?, ?)", (head.life, head.revision, turn))

    def save_snapshot(self, key: Key, head: Head, snapshot: bytes) -> None:
        with self._transaction(write=True) as db:
            if self._head(key) == head:
                db.execute("INSERT OR REPLACE INTO snapshots VALUES (?, ?)", (head.life, snapshot))

    def load_snapshot(self, key: Key) -> bytes | None:
        with self._transaction() as db:
            row = db.execute(f"SELECT snapshot FROM snapshots JOIN sessions USING (life) WHERE {THE_SESSION}", key)
            return next((snapshot for (snapshot,) in row), None)

    def delete(self, key: Key) -> bool:
        with self._transaction(write=True) as db:
            return db.execute(f"DELETE FROM sessions WHERE {THE_SESSION}", key).rowcount > 0

    def page(self, owner: str, after: str, limit: int) -> list[tuple[str, Head]]:
        with self._transaction() as db:
            query = "SELECT id, life, revision, summary FROM sessions WHERE owner = ? AND id > ? ORDER BY id LIMIT ?"
            return [(row[0], Head(*row[1:])) for row in db.execute(query, (owner, after, limit))]

    def count(self) -> int:
        with self._transaction() as db:
            return db.execute("SELECT count(*) FROM sessions").fetchone()[0]

    def expire(self, idle_seconds: float, spared: set[Key]) -> list[Key]:
        with self._transaction(write=True) as db:
            query = "SELECT owner, id FROM sessions WHERE updated < ? LIMIT ?"
            rows = db.execute(query, (time.time() - idle_seconds, 16 + len(spared)))
            keys = [Key(*row) for row in rows if row not in spared]
            db.executemany(f"DELETE FROM sessions WHERE {THE_SESSION}", keys)
            return keys

    def close(self) -> None:
        self.db.close()
