"""The file in which a stream keeps what a restart must not lose."""

import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from sensorserve.errors import SensorserveError

FORMAT = 1
_APPLICATION_ID = 0x53537370  # "SSsp", in the file's header.
_LOCK_WAIT_SECONDS = 1
_SCHEMA = f"""
BEGIN;
CREATE TABLE states (kind TEXT, key TEXT, state BLOB NOT NULL, PRIMARY KEY (kind, key));
CREATE TABLE records (
    id INTEGER PRIMARY KEY AUTOINCREMENT, asset TEXT NOT NULL, time REAL NOT NULL,
    record BLOB NOT NULL
);
CREATE TABLE lab_values (
    id INTEGER PRIMARY KEY AUTOINCREMENT, asset TEXT NOT NULL,
    earliest REAL NOT NULL, latest REAL NOT NULL, -- The bounds on its sample's time.
    lab_value BLOB NOT NULL UNIQUE
);
CREATE INDEX lab_values_by_time ON lab_values (asset, latest);
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {FORMAT};
COMMIT;
"""
ANOTHER_PATH = "set `spool` in the plant file to another path"


class SpoolError(SensorserveError):
    """The spool cannot be used."""


class Spool:
    """A SQLite file, locked while it is open. Without a path it is in memory, as for `--check`.

    Any call may raise SpoolError. The first one is kept in `failure`.
    """

    def __init__(self, path: str | None) -> None:
        self.path = path
        self.failure: SpoolError | None = None
        with self._explaining():
            self._db = sqlite3.connect(path or ":memory:", _LOCK_WAIT_SECONDS, isolation_level=None)
            try:
                self._prepare()
            except BaseException:
                self._db.close()
                raise

    def _prepare(self) -> None:
        self._db.executescript("PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE; COMMIT")
        if is_new(self._db, self.path):  # With auto_vacuum, the file shrinks as a backlog drains.
            self._db.executescript(f"PRAGMA auto_vacuum = FULL; VACUUM; {_SCHEMA}")
        self._db.executescript("PRAGMA journal_mode = WAL; PRAGMA journal_size_limit = 8388608")

    @contextmanager
    def transaction(self, *, synced: bool = False) -> Iterator[sqlite3.Connection]:
        """Commits the block whole or not at all. Inside another transaction, it is part of that.

        Any commit survives the process. A `synced` one survives a power cut too.
        """
        with self._explaining():
            if self._db.in_transaction:
                yield self._db
                return
            self._db.execute(f"PRAGMA synchronous = {'FULL' if synced else 'NORMAL'}")
            self._db.execute("BEGIN")
            with self._db:
                yield self._db

    def remember(self, kind: str, states: Mapping[str, bytes]) -> None:
        """Stores the latest state of some tags, by their addresses."""
        rows = ((kind, key, state) for key, state in states.items())
        with self.transaction() as db:
            db.executemany("REPLACE INTO states VALUES (?, ?, ?)", rows)

    def recall(self, kind: str) -> dict[str, bytes]:
        """Returns every state of this kind."""
        with self.transaction() as db:
            return dict(db.execute("SELECT key, state FROM states WHERE kind = ?", (kind,)))

    def close(self) -> None:
        """Closes the file, which unlocks it."""
        self._db.close()

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.DatabaseError as error:
            self.failure = self.failure or explain(error, self.path)
            raise self.failure from None


def is_new(db: sqlite3.Connection, path: str | None) -> bool:
    """Returns whether the file is empty. It raises SpoolError for one that this cannot read."""
    if not db.execute("SELECT count(*) FROM sqlite_master").fetchone()[0]:
        return True
    if db.execute("PRAGMA application_id").fetchone()[0] != _APPLICATION_ID:
        raise SpoolError(f"{path} is a database, but not a spool. Leave it, and {ANOTHER_PATH}.")
    if (found := db.execute("PRAGMA user_version").fetchone()[0]) > FORMAT:
        raise SpoolError(
            f"The spool {path} has format {found}, and this release reads up to {FORMAT}. "
            f"Upgrade sensorserve, or {ANOTHER_PATH}."
        )
    return False


def explain(error: sqlite3.DatabaseError, path: str | None) -> SpoolError:
    """Returns SQLite's error as a cause and a remedy."""
    match getattr(error, "sqlite_errorcode", 0) & 0xFF:
        case sqlite3.SQLITE_BUSY:
            text = f"is in use by another stream. Stop that one, or {ANOTHER_PATH}"
        case sqlite3.SQLITE_FULL:
            text = f"cannot be written: its disk is full. Free some space, or {ANOTHER_PATH}"
        case sqlite3.SQLITE_CORRUPT | sqlite3.SQLITE_NOTADB:
            text = (
                f"is damaged, or is not a spool ({error}). Move it and any -wal file beside it "
                "away, and the stream will start a new one"
            )
        case _:
            text = f"cannot be written ({error}). Check its disk and permissions, or {ANOTHER_PATH}"
    return SpoolError(f"The spool {path} {text}.")
