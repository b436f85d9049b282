"""Connects to SQLite or PostgreSQL. Every call blocks, and may raise StoreError.

Notices when SQLite's files are deleted or replaced. It would go on writing to them.
"""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import sqlalchemy as sql

from sensorserve.errors import SensorserveError
from sensorserve.feedback.storage import tables as schema
from sensorserve.feedback.storage.location import StoreError, database_lost
from sensorserve.feedback.storage.migrations import migrate, stored_version
from sensorserve.feedback.storage.tables import (
    WAIT_SECONDS,
)

log = logging.getLogger(__name__)

_Identity = tuple[int, int] | None  # A file's device and inode, or None if it is absent.


class Database:
    def __init__(self, url: str, *, existed: bool = False, migrates: bool = True) -> None:
        """A command that only reads must not migrate: an older service may still be running."""
        self._engine, self._migrates = make_engine(url), migrates
        self._files = SqliteFiles(self._engine, existed) if self._engine.name == "sqlite" else None
        self._migrated: int | None = None  # The generation whose schema is known to be current.

    @property
    def generation(self) -> int:
        """How often it has moved to another file, whose revisions mean other things."""
        return self._files.generation if self._files else 0

    def prepare(self) -> None:
        """Creates or migrates the tables now. Any other call would, before its own work."""
        with self.connect():
            pass

    def close(self) -> None:
        self._engine.dispose()

    def try_writing(self) -> None:
        with self.change():
            pass

    @contextmanager
    def connect(self) -> Iterator[sql.Connection]:
        try:
            if self._files:
                self._files.before_use()
            if self._migrated != self.generation:
                migrate(self._engine) if self._migrates else self._require_current()
                self._migrated = self.generation
            with self._engine.begin() as connection:
                yield connection
            if self._files:
                self._files.after_use()
        except sql.exc.SQLAlchemyError as error:
            self._migrated = None
            # Only the driver's own words: SQLAlchemy's would quote the statement and its values.
            cause = str(getattr(error, "orig", type(error).__name__)).partition("\n")[0]
            raise StoreError(f"The database failed: {cause}") from error

    @contextmanager
    def change(self) -> Iterator[tuple[sql.Connection, int]]:
        """Gives a transaction and its new revision, by which the other workers learn of it."""
        with self.connect() as connection:
            schema.limit_waits(connection)
            connection.execute(schema.state.update().values(revision=schema.state.c.revision + 1))
            yield connection, schema.read_revision(connection)

    def _require_current(self) -> None:
        with self._engine.begin() as connection:
            if stored_version(connection) < schema.SCHEMA_VERSION:
                raise StoreError("No service of this release has used the database yet.")
            schema.read_revision(connection)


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


def make_engine(url: str) -> sql.Engine:
    """Checks the URL and returns its engine, which does not connect yet."""
    try:
        parsed = sql.make_url(url)
    except (sql.exc.ArgumentError, ValueError):
        raise SensorserveError("--database is not a valid URL.") from None
    if parsed.drivername == "sqlite":
        engine = sql.create_engine(parsed, connect_args={"timeout": WAIT_SECONDS})
        sql.event.listen(engine, "connect", _configure_sqlite)
        return engine
    if parsed.drivername not in ("postgres", "postgresql", "postgresql+psycopg"):
        raise SensorserveError("--database must be a path, a sqlite:/// or a postgresql:// URL.")
    waits = {"connect_timeout": str(WAIT_SECONDS), "tcp_user_timeout": str(WAIT_SECONDS * 2000)}
    parsed = parsed.set(drivername="postgresql+psycopg", query={**waits, **parsed.query})
    try:
        return sql.create_engine(parsed, pool_pre_ping=True)
    except ImportError:
        raise SensorserveError("PostgreSQL needs the extra: pip install '.[postgres]'") from None


def _configure_sqlite(connection: Any, _: object) -> None:
    connection.execute("PRAGMA journal_mode = WAL")
    connection.execute("PRAGMA synchronous = FULL")
    # One asset's rows lie on some 1,500 pages, and the next asset's on the same ones.
    connection.execute("PRAGMA cache_size = -16384")
