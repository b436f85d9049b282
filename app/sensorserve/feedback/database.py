"""Connects to SQLite or PostgreSQL. Every call blocks, and may raise StoreError."""

from collections.abc import Iterator
from contextlib import contextmanager

import sqlalchemy as sql

from sensorserve.feedback import schema
from sensorserve.feedback.migrations import migrate, stored_version
from sensorserve.feedback.observation import StoreError
from sensorserve.feedback.sqlite_files import SqliteFiles


class Database:
    def __init__(self, url: str, *, existed: bool = False, migrates: bool = True) -> None:
        """A command that only reads must not migrate: an older service may still be running."""
        self._engine, self._migrates = schema.make_engine(url), migrates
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
