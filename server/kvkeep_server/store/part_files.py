"""The parts of a SQLite store's sessions, as files in a folder beside the database.

They are large and are only a cache. As files they never hold the database's write lock, and need no fsync.
"""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path

from kvkeep_server.store.base import StoreError

BLOCK = 4096


class PartFiles:
    """Keeps sessions' parts as files, in one folder for each session, named after its `Version.life`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def lives(self) -> set[str]:
        return set(os.listdir(self.folder)) if self.folder.is_dir() else set()

    def sizes(self) -> dict[str, int]:
        """Return the bytes in each session's folder, by `Version.life`. Files are rounded up to whole disk blocks."""
        sizes = {}
        for life in self.lives():
            with contextlib.suppress(OSError):  # it is being deleted
                sizes[life] = BLOCK
                for file in list(os.scandir(self.folder / life)):
                    with contextlib.suppress(FileNotFoundError):
                        sizes[life] += -(-file.stat().st_size // BLOCK) * BLOCK
        return sizes

    def save(self, life: str, name: str, data: bytes) -> None:
        with _as_store_error():
            self.folder.mkdir(0o700, exist_ok=True)
            (folder := self.folder / life).mkdir(0o700, exist_ok=True)
            # A draft that a crash leaves behind has the part's prefix, so `keep` removes it.
            descriptor, draft = tempfile.mkstemp(prefix=f"{name}.", dir=folder)
            try:
                with open(descriptor, "wb") as file:
                    file.write(data)
                os.replace(draft, folder / name)
            except OSError:
                Path(draft).unlink(missing_ok=True)
                raise

    def load(self, life: str, name: str) -> bytes | None:
        with _as_store_error(), contextlib.suppress(FileNotFoundError):
            return (self.folder / life / name).read_bytes()
        return None

    def keep(self, life: str, prefix: str, names: Collection[str]) -> bool:
        with _as_store_error():
            found = {path.name: path for path in (self.folder / life).glob(f"{prefix}*")}
            for name in found.keys() - names:
                found[name].unlink(missing_ok=True)
        return found.keys() >= set(names)

    def delete(self, life: str) -> None:
        shutil.rmtree(self.folder / life, ignore_errors=True)


@contextlib.contextmanager
def _as_store_error() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StoreError(f"the session store's files failed: {error}") from error
