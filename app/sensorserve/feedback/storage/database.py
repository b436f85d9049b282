"""Connects to SQLite or PostgreSQL. Every call blocks, and may raise StoreError."""

import logging
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
import sqlalchemy as sql
from sqlalchemy.dialects import postgresql, sqlite

from sensorserve.errors import SensorserveError
from sensorserve.feedback.observation import Selection, microseconds
from sensorserve.feedback.storage.location import StoreError, database_lost
from sensorserve.feedback.storage.migrations import migrate, stored_version
from sensorserve.feedback.storage.migrations.schema_4_view import show_as_current
from sensorserve.feedback.storage.tables import SCHEMA_VERSION, WAIT_SECONDS, state

log = logging.getLogger(__name__)

_Identity = tuple[int, int] | None  # A file's device and inode, or None if it is absent.


class Database:
    """A connection pool that checks the schema, and turns the driver's errors into StoreError.

    With `existed`, a missing SQLite file is an error and is not made anew. A command that only
    reads passes `migrates=False`, since an older service may still be using the database.
    """

    def __init__(self, url: str, *, existed: bool = False, migrates: bool = True) -> None:
        self._engine, self._migrates = make_engine(url), migrates
        self._files = _SqliteFiles(self._engine, existed) if self._engine.name == "sqlite" else None
        self._reads_schema_4 = False
        self._migrated: int | None = None  # The generation whose schema is known to be current.

    @property
    def generation(self) -> int:
        """How often the SQLite file was replaced. Revisions compare only within one file."""
        return self._files.generation if self._files else 0

    def prepare(self) -> None:
        """Creates or migrates the tables now, as any other call would before its own work."""
        with self.connect():
            pass

    def close(self) -> None:
        """Closes the pool's connections."""
        self._engine.dispose()

    def revision(self) -> int:
        """Returns the count of changes so far."""
        with self.connect() as connection:
            return read_revision(connection)

    def try_writing(self) -> None:
        """Makes an empty change, to find out whether writes work."""
        with self.change():
            pass

    @contextmanager
    def connect(self) -> Iterator[sql.Connection]:
        """Gives a connection in a transaction, which is committed as the block ends."""
        try:
            if self._files:
                self._files.before_use()
            if self._migrated != self.generation:
                self._bring_up_to_date()
                self._migrated = self.generation
            with self._engine.begin() as connection:
                if self._reads_schema_4:
                    show_as_current(connection)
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
            limit_waits(connection)
            connection.execute(state.update().values(revision=state.c.revision + 1))
            yield connection, read_revision(connection)

    def _bring_up_to_date(self) -> None:
        if self._migrates:
            migrate(self._engine)
            return
        with self._engine.begin() as connection:
            if (version := stored_version(connection)) < 4:  # They have no prediction log.
                raise StoreError("No service of this release has used the database yet.")
            self._reads_schema_4 = self._reads_schema_4 or version == 4
            if version != 4:
                read_revision(connection)


class _SqliteFiles:
    """Notices when the files are deleted or replaced. SQLite would go on writing to them."""

    def __init__(self, engine: sql.Engine, existed: bool) -> None:
        self._engine, self._existed, self._lock = engine, existed, threading.Lock()
        self.generation = 0  # How often the files have been reopened.
        self._path = Path(engine.url.database or "").resolve()
        self._open: tuple[_Identity, _Identity] | None = None  # The database, and its WAL.

    def before_use(self) -> None:
        """Moves to the files that are there now, or raises StoreError if they cannot be used."""
        with self._lock:
            database, wal = current = self._identities()
            if self._existed and database is None:
                raise database_lost(self._path)
            if self._open in (None, current):
                return
            # The WAL of the old database would corrupt the new one.
            stale = self._open and database != self._open[0] and wal == self._open[1]
            if database is None or (wal and stale):
                raise database_lost(self._path)
            log.warning("The files of %s were replaced, so it is opened again", self._path)
            self._engine.dispose()
            self._open = None
            self.generation += 1

    def after_use(self) -> None:
        """Raises StoreError unless the transaction went to the files that are there now."""
        with self._lock:
            current = self._identities()
            self._open = self._open or current
            if current != self._open or current[0] is None:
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
        raise SensorserveError("The database's URL is not valid.") from None
    if parsed.drivername == "sqlite":
        engine = sql.create_engine(parsed, connect_args={"timeout": WAIT_SECONDS})
        sql.event.listen(engine, "connect", _configure_sqlite)
        return engine
    if parsed.drivername not in ("postgres", "postgresql", "postgresql+psycopg"):
        raise SensorserveError("The database must be a path, or a sqlite:/// or postgresql:// URL.")
    waits = {"connect_timeout": str(WAIT_SECONDS), "tcp_user_timeout": str(WAIT_SECONDS * 2000)}
    parsed = parsed.set(drivername="postgresql+psycopg", query={**waits, **parsed.query})
    try:
        return sql.create_engine(parsed, pool_pre_ping=True)
    except ImportError:
        raise SensorserveError("PostgreSQL needs the extra: pip install '.[postgres]'") from None


def where(table: sql.Table, selection: Selection) -> list[Any]:
    """Returns the conditions that select a model's rows, by asset and period."""
    conditions = [table.c.model == selection.model]
    if selection.asset is not None:
        conditions.append(table.c.asset == selection.asset)
    if selection.start is not None:
        conditions.append(table.c.microseconds >= microseconds(selection.start))
    if selection.end is not None:
        conditions.append(table.c.microseconds < microseconds(selection.end))
    return conditions


def insert(connection: sql.Connection, table: sql.Table) -> Any:
    """Returns an INSERT that can be told what to do on a conflict."""
    dialect: Any = sqlite if connection.dialect.name == "sqlite" else postgresql
    return dialect.insert(table)


def to_json(value: object) -> str:
    """Returns the value as the text of a JSON column."""
    return msgspec.json.encode(value).decode()


def limit_waits(connection: sql.Connection) -> None:
    """Limits this transaction's waits, so that a stalled replica cannot hold up others' writes."""
    if connection.dialect.name == "postgresql":
        for limit in ("lock_timeout", "idle_in_transaction_session_timeout"):
            connection.exec_driver_sql(f"SET LOCAL {limit} = '{WAIT_SECONDS}s'")


def read_revision(connection: sql.Connection) -> int:
    """Returns the count of changes so far. It refuses a schema that this release cannot read."""
    version, revision = connection.execute(state.select()).one()
    if version != SCHEMA_VERSION:
        raise StoreError(
            f"The database has schema version {version}, and this release reads {SCHEMA_VERSION}. "
            "Upgrade sensorserve."
        )
    return int(revision)


def _configure_sqlite(connection: Any, _: object) -> None:
    try:
        connection.execute("PRAGMA journal_mode = WAL")
    except sqlite3.OperationalError:
        # The switch ignores the busy timeout if another connection is making it. BEGIN waits.
        connection.executescript("BEGIN IMMEDIATE; COMMIT; PRAGMA journal_mode = WAL")
    connection.execute("PRAGMA synchronous = FULL")
    # One asset's rows lie on some 1,500 pages, and the next asset's on the same ones.
    connection.execute("PRAGMA cache_size = -16384")
