"""What a stream keeps on disk, so that a restart loses nothing."""

import sqlite3
from collections.abc import Mapping


class Spool:
    """A SQLite file. Without a path it is in memory, as for `--check`."""

    def __init__(self, path: str | None) -> None:
        self._db = sqlite3.connect(path or ":memory:")
        self._db.execute(
            "CREATE TABLE IF NOT EXISTS states (kind TEXT, key TEXT, state BLOB, "
            "PRIMARY KEY (kind, key))"
        )

    def remember(self, kind: str, states: Mapping[str, bytes]) -> None:
        """Stores the latest state of some tags, by their addresses."""
        rows = ((kind, key, state) for key, state in states.items())
        with self._db:
            self._db.executemany("REPLACE INTO states VALUES (?, ?, ?)", rows)

    def recall(self, kind: str) -> dict[str, bytes]:
        """Returns every state of this kind."""
        return dict(self._db.execute("SELECT key, state FROM states WHERE kind = ?", (kind,)))

    def close(self) -> None:
        """Closes the file."""
        self._db.close()
