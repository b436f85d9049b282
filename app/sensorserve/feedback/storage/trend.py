"""Summarises one asset's prediction log in buckets of time. It blocks, and may raise StoreError.

The database joins a thousand records into one text, which one call decodes. That needs no JSON
functions in SQL, and never holds the GIL or a transaction for more than a few milliseconds.
"""

import time
from bisect import bisect
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import datetime
from operator import attrgetter, sub
from typing import Any

import msgspec
import sqlalchemy as sql

from sensorserve.common.runs import is_gap
from sensorserve.feedback.observation import Selection, from_microseconds, microseconds
from sensorserve.feedback.prediction_record import Values
from sensorserve.feedback.storage.database import Database, where
from sensorserve.feedback.storage.tables import predictions
from sensorserve.feedback.trend import MAX_BUCKETS, MAX_SECONDS, Bucket, OutputRange, Trend
from sensorserve.inference.result import QUALITIES, Quality

_CHUNK = 1000


class _Served(msgspec.Struct, gc=False):
    """The fields of a `Record` that a trend needs. The decoder skips the others."""

    time: datetime
    period: float
    predictions: Values
    quality: Quality
    lower: dict[str, float | None] = {}
    upper: dict[str, float | None] = {}
    running: bool = True


_decode_lines = msgspec.json.Decoder(_Served).decode_lines


def read_trend(database: Database, selection: Selection, seconds: float, limit: int) -> Trend:
    """Returns buckets of so many seconds, the newest first, from up to `limit` records."""
    width, deadline = max(1, round(seconds * 1e6)), time.monotonic() + MAX_SECONDS
    buckets = list[Bucket]()
    for records, earlier in _chunks(database, selection, limit):
        for start, members in _by_bucket(records, width):
            if buckets:
                buckets[-1].gap |= _has_gap(members[0], buckets[-1].first)
            if not buckets or buckets[-1].start != start:
                if len(buckets) == MAX_BUCKETS:
                    return Trend(buckets, next=buckets[-1].start)
                newest = members[0]
                buckets.append(Bucket(start, newest.time, newest.time, newest.period))
            _add(buckets[-1], members)
        buckets[-1].gap |= earlier is not None and _has_gap(earlier, buckets[-1].first)
        if earlier is None or (selection.start and earlier.time < selection.start):
            return Trend(buckets, next=None)
        if time.monotonic() > deadline:
            break
    if len(buckets) > 1 and earlier and earlier.time >= buckets[-1].start:
        buckets.pop()  # The next page has the whole of it.
    return Trend(buckets, next=buckets[-1].first if buckets else None)


def _chunks(
    database: Database, selection: Selection, limit: int
) -> Iterator[tuple[list[_Served], _Served | None]]:
    """Yields records, the newest first, and the one before them, even if it is not selected."""
    while limit:
        count = min(limit, _CHUNK)
        records = _newest(database, selection, count + 1)
        if not records:
            return
        earlier = records[count:] or _newest(
            database, replace(selection, start=None, end=records[-1].time), 1
        )
        del records[count:]
        yield records, earlier[0] if earlier else None
        selection, limit = replace(selection, end=records[-1].time), limit - len(records)


def _newest(database: Database, selection: Selection, count: int) -> list[_Served]:
    query = sql.select(predictions.c.record).where(*where(predictions, selection))
    newest = query.order_by(predictions.c.microseconds.desc()).limit(count).subquery()
    with database.connect() as connection:
        lines = connection.scalar(sql.select(sql.func.aggregate_strings(newest.c.record, "\n")))
    return sorted(_decode_lines(lines or ""), key=attrgetter("time"), reverse=True)


def _by_bucket(records: list[_Served], width: int) -> Iterator[tuple[datetime, list[_Served]]]:
    """Splits records, which come newest first, at the multiples of `width` microseconds."""
    while records:
        start = from_microseconds(microseconds(records[0].time) // width * width)
        count = bisect(records, False, key=lambda record: record.time < start)
        yield start, records[:count]
        records = records[count:]


def _has_gap(record: _Served, following: datetime) -> bool:
    return bool(is_gap((following - record.time).total_seconds(), record.period))


def _add(bucket: Bucket, records: Sequence[_Served]) -> None:
    """Adds records that are older than those it has. They come newest first."""
    qualities = [record.quality for record in records if record.running]
    bucket.first = records[-1].time
    bucket.records += len(records)
    bucket.stopped += len(records) - len(qualities)
    bucket.quality = next(
        (q for q in QUALITIES[::-1] if q == bucket.quality or q in qualities), None
    )
    times, periods = [r.time for r in records], [r.period for r in records[1:]]
    steps = set(zip(map(sub, times, times[1:]), periods, strict=True))  # Most are the same.
    bucket.gap |= any(is_gap(step.total_seconds(), period) for step, period in steps)
    for name in sorted(set[str]().union(*(record.predictions for record in records))):
        values = {record.predictions.get(name) for record in records} - {None}
        if not values:
            continue
        known = bucket.outputs.setdefault(name, OutputRange())
        labels = {value for value in values if type(value) is str}
        known.labels = sorted(labels.union(known.labels))
        numbers = _numbers([*values - labels, known.lowest, known.highest])
        known.lowest, known.highest = min(numbers, default=None), max(numbers, default=None)
        lowers = _numbers([known.lower, *[record.lower.get(name) for record in records]])
        uppers = _numbers([known.upper, *[record.upper.get(name) for record in records]])
        known.lower, known.upper = min(lowers, default=None), max(uppers, default=None)


def _numbers(values: Sequence[Any]) -> list[float]:
    return [value for value in values if value is not None]
