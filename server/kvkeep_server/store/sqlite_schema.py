"""Creates a SQLite store, or brings an older one up to the present format.

Each step is atomic and is skipped once it has been done, so a start that is killed part way is finished by the next.
"""

import contextlib
import logging
import sqlite3
import time

from kvkeep_server.store.base import StoreError, check_format
from kvkeep_server.store.part_files import PartFiles

APPLICATION_ID = int.from_bytes(b"kvkp")
FORMAT_1 = (
    """CREATE TABLE sessions (
        owner TEXT NOT NULL, id TEXT NOT NULL, life TEXT NOT NULL UNIQUE, revision INTEGER NOT NULL,
        summary TEXT NOT NULL, updated REAL NOT NULL, PRIMARY KEY (owner, id))""",
    "CREATE INDEX sessions_by_age ON sessions (updated)",
    """CREATE TABLE turns (
        life TEXT NOT NULL REFERENCES sessions (life) ON DELETE CASCADE, revision INTEGER NOT NULL,
        turn BLOB NOT NULL, PRIMARY KEY (life, revision))""",
    f"PRAGMA application_id = {APPLICATION_ID}",
    "PRAGMA user_version = 1",
)
TO_FORMAT_2 = (
    "ALTER TABLE sessions ADD COLUMN created REAL NOT NULL DEFAULT 0",
    "ALTER TABLE sessions ADD COLUMN chat_key TEXT",
    "UPDATE sessions SET created = updated",
    "CREATE INDEX chats_by_key ON sessions (owner, chat_key) WHERE chat_key IS NOT NULL",
    "CREATE INDEX chats_by_age ON sessions (updated) WHERE chat_key IS NOT NULL",
    "PRAGMA user_version = 2",
)
TO_FORMAT_3 = (
    """CREATE TABLE exchanges (
        owner TEXT NOT NULL, chat TEXT NOT NULL, id TEXT NOT NULL, digest TEXT NOT NULL, exchange BLOB NOT NULL,
        PRIMARY KEY (owner, chat, id), FOREIGN KEY (owner, chat) REFERENCES sessions (owner, id) ON DELETE CASCADE)""",
    "CREATE INDEX exchanges_by_digest ON exchanges (owner, digest)",
    "PRAGMA user_version = 3",
)
INCREMENTAL = 2
logger = logging.getLogger("kvkeep")


def prepare(db: sqlite3.Connection, parts: PartFiles, location: str) -> None:
    _update_tables(db, location)
    _use_write_ahead_log(db)
    _move_snapshots_out(db, parts)
    if db.execute("PRAGMA auto_vacuum").fetchone()[0] != INCREMENTAL:
        # This lets the file shrink. If another server is using it or the disk is full, a later start tries again.
        with contextlib.suppress(sqlite3.OperationalError):
            db.execute(f"PRAGMA auto_vacuum = {INCREMENTAL}")
            db.execute("VACUUM")


def _update_tables(db: sqlite3.Connection, location: str) -> None:
    db.execute("BEGIN IMMEDIATE")
    with db:
        if not db.execute("SELECT 1 FROM sqlite_master").fetchone():
            for statement in FORMAT_1:
                db.execute(statement)
        if db.execute("PRAGMA application_id").fetchone()[0] != APPLICATION_ID:
            raise sqlite3.DatabaseError("it is another program's database")
        check_format(found := db.execute("PRAGMA user_version").fetchone()[0], location)
        for statements in (TO_FORMAT_2, TO_FORMAT_3)[found - 1 :]:
            for statement in statements:
                db.execute(statement)


def _use_write_ahead_log(db: sqlite3.Connection) -> None:
    # Unlike others, this statement does not wait for a second server that is opening the same file.
    for tries_left in reversed(range(100)):
        try:
            db.execute("PRAGMA journal_mode = WAL")
            return
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or not tries_left:
                raise
            time.sleep(0.05)


def _move_snapshots_out(db: sqlite3.Connection, parts: PartFiles) -> None:
    """Move snapshots out of the table in which format 1 kept them, and into part files."""
    db.execute("BEGIN")
    with db:
        if not db.execute("SELECT 1 FROM sqlite_master WHERE name = 'snapshots'").fetchone():
            return
        logger.info("moving the store's snapshots into files, which happens once")
        for life, snapshot in db.execute("SELECT life, snapshot FROM snapshots"):
            try:
                parts.save(life, "snapshot", snapshot)
            except StoreError as error:
                logger.warning("a snapshot could not be moved, so its session will replay its log: %s", error)
    db.execute("PRAGMA secure_delete = FAST")  # or dropping would write as many zeros as the table has bytes
    db.execute("DROP TABLE IF EXISTS snapshots")
