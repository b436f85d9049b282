"""Notices when SQLite's files are deleted or replaced. It would go on writing to them."""

import logging
import threading
from pathlib import Path

import sqlalchemy as sql

from sensorserve.feedback.observation import database_lost

log = logging.getLogger(__name__)

_Identity = tuple[int, int] | None  # A file's device and inode, or None if it is absent.


class SqliteFiles:
    def __init__(self, engine: sql.Engine, existed: bool) -> None:
        self._existed = existed  # If so, connecting must not make a new one in its place.
        self.generation = 0  # How often the files have been opened anew.
        self._engine, self._lock = engine, threading.Lock()
        self._path = Path(engine.url.database or "").resolve()
        self._open: tuple[_Identity, _Identity] | None = None  # The database, and its log.

    def before_use(self) -> None:
        """Moves to the files that are there now, or raises StoreError if they cannot be used."""
        with self._lock:
            database, journal = found = self._identities()
            if self._existed and database is None:
                raise database_lost(self._path)
            if self._open in (None, found):
                return
            # The log of the old database would corrupt the new one.
            stale = self._open and database != self._open[0] and journal == self._open[1]
            if database is None or (journal and stale):
                raise database_lost(self._path)
            log.warning("The files of %s were replaced, so it is opened again", self._path)
            self._engine.dispose()
            self._open = None
            self.generation += 1

    def after_use(self) -> None:
        """Raises StoreError unless the transaction went to the files that are there now."""
        with self._lock:
            found = self._identities()
            self._open = self._open or found
            if found != self._open or found[0] is None:
                raise database_lost(self._path)

    def _identities(self) -> tuple[_Identity, _Identity]:
        return _identity(self._path), _identity(Path(f"{self._path}-wal"))


def _identity(path: Path) -> _Identity:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino
