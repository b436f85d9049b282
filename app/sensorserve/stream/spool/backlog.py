"""The spool's two queues, of records and of lab values, and the limit on their size."""

import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from sensorserve.feedback.prediction_record import MAX_RECORDS, Record
from sensorserve.stream.spool.file import Spool

MAX_BYTES = 2**30
_RESERVED_BYTES = 64 * 2**20  # Of the disk. They stay free, unless the spool is tiny.
_TINY_BYTES = 8 * 2**20
_DROPPED_AT_ONCE, _LAB_VALUES_READ = 500, 100
_ZONE_SPREAD = 14 * 3600  # The furthest that a zone is from UTC.


class LabValue(NamedTuple):
    """One result for an output of an asset. The spool stores its fields in this order."""

    asset: str
    output: str
    value: float | str
    time: float  # Of its sample. With `local_time`, it is that time read as UTC.
    received: float
    may_be_repeat: bool = False  # It is this spool's first from the tag, so it may be stored.
    local_time: str | None = None  # As written, if its zone is not known yet.
    due: float = 0.0  # It waits until then, since it may yet prove to be a gateway's repeat.


class SpooledRecord(NamedTuple):
    """A record in its queue."""

    id: int
    asset: str
    json: bytes


class Backlog:
    """Reads and writes what waits for the service. Every call may raise SpoolError."""

    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        self._spared_to = 0  # The records that remain up to this id are needed by lab values.

    def add_records(self, records: Iterable[Record], needed_seconds: tuple[float, float]) -> int:
        """Adds records, and returns how many old ones it dropped to keep within the limit.

        A lab value needs its asset's records from between `needed_seconds` before its sample.
        """
        rows = [(r.asset, r.time.timestamp(), msgspec.json.encode(r)) for r in records]
        with self._spool.transaction() as db:
            db.executemany("INSERT INTO records (asset, time, record) VALUES (?, ?, ?)", rows)
            dropped, last = 0, self.last_record_id()
            for _ in range(2 * len(rows) // _DROPPED_AT_ONCE + 10):  # So that no tick is held up.
                if self._spared_to >= last or not self._is_over_limit():
                    break
                following = "SELECT min(id) FROM records WHERE id > ?"
                first = db.execute(following, (self._spared_to,)).fetchone()[0]
                self._spared_to = min(first + _DROPPED_AT_ONCE - 1, last)
                dropped += db.execute(
                    "DELETE FROM records WHERE id BETWEEN ? AND ? AND NOT EXISTS ("
                    "SELECT 1 FROM lab_values WHERE asset = records.asset "
                    "AND latest >= records.time + ? AND earliest <= records.time + ?)",
                    (first, self._spared_to, *needed_seconds),
                ).rowcount
        return dropped

    def last_record_id(self) -> int:
        """Returns the newest record's id, or 0."""
        with self._spool.transaction() as db:
            return db.execute("SELECT max(id) FROM records").fetchone()[0] or 0

    def oldest_records(self, max_bytes: int) -> list[SpooledRecord]:
        """Returns the oldest records, up to the one that passes `max_bytes`."""
        part, query = [], "SELECT id, asset, record FROM records ORDER BY id LIMIT ?"
        with self._spool.transaction() as db, closing(db.execute(query, (MAX_RECORDS,))) as rows:
            for record in map(SpooledRecord._make, rows):
                part.append(record)
                if (max_bytes := max_bytes - len(record.json)) <= 0:
                    break
        return part

    def remove_records(self, records: Iterable[SpooledRecord]) -> None:
        """Removes these records."""
        with self._spool.transaction() as db:
            db.executemany("DELETE FROM records WHERE id = ?", ((r.id,) for r in records))

    def add_lab_value(self, lab: LabValue) -> None:
        """Adds a lab value, whatever the spool's size."""
        spread = _ZONE_SPREAD if lab.local_time else 0
        row = lab.asset, lab.time - spread, lab.time + spread, _encode(lab)
        with self._spool.transaction(synced=True) as db:
            db.execute("INSERT OR IGNORE INTO lab_values VALUES (NULL, ?, ?, ?, ?)", row)

    def lab_values(self) -> Iterator[LabValue]:
        """Yields the lab values in the order of their arrival. They may be removed meanwhile."""
        query, last = "SELECT id, lab_value FROM lab_values WHERE id > ? ORDER BY id LIMIT ?", 0
        while True:
            with self._spool.transaction() as db:
                rows = db.execute(query, (last, _LAB_VALUES_READ)).fetchall()
            yield from (msgspec.json.decode(encoded, type=LabValue) for _, encoded in rows)
            if len(rows) < _LAB_VALUES_READ:
                return
            last = rows[-1][0]

    def remove_lab_values(self, labs: Sequence[LabValue]) -> None:
        """Removes those of these lab values that still wait."""
        with self._spool.transaction() as db:
            rows = ((_encode(lab),) for lab in labs)
            db.executemany("DELETE FROM lab_values WHERE lab_value = ?", rows)

    def counts(self) -> tuple[int, int]:
        """Returns how many records and lab values wait."""
        query = "SELECT (SELECT count(*) FROM records), (SELECT count(*) FROM lab_values)"
        with self._spool.transaction() as db:
            records, labs = db.execute(query).fetchone()
        return records, labs

    def _is_over_limit(self) -> bool:
        with self._spool.transaction() as db:
            pages, unused, page_bytes = (
                db.execute(f"PRAGMA {name}").fetchone()[0]
                for name in ("page_count", "freelist_count", "page_size")
            )
        limit, used = MAX_BYTES, (pages - unused) * page_bytes
        if self._spool.path and used > _TINY_BYTES:
            with suppress(OSError):
                path = Path(self._spool.path)
                room = path.stat().st_size + shutil.disk_usage(path).free - _RESERVED_BYTES
                limit = min(limit, room)
        return bool(used > limit)


def _encode(lab: LabValue) -> bytes:
    """Returns the same JSON before and after a trip through the spool: 1 becomes 1.0."""
    return msgspec.json.encode(msgspec.convert(tuple(lab), LabValue))
