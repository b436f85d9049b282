"""Expires records of the prediction log.

Each is summed into a stretch, and is then deleted unless it matches a lab value. Deciding that
only now means that it does not matter when or how the lab value arrived.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime
from typing import Any

import msgspec
import sqlalchemy as sql

from sensorserve.feedback.observation import Selection, from_microseconds, microseconds
from sensorserve.feedback.prediction_record import Record
from sensorserve.feedback.storage.database import insert, to_json
from sensorserve.feedback.storage.tables import (
    KEPT,
    delays,
    observations,
    predictions,
    stretches,
    withdrawals,
)
from sensorserve.feedback.stretches import Stretch, decode_summary, extend

_LOCK_KEY = 7365277
_LONGEST_WAIT = 60 * 10**6  # With two periods, it bounds how long a record can be current.
_row, _stretch = predictions.c, stretches.c
_decode = msgspec.json.Decoder(Record).decode

_Rows = Sequence[sql.Row[Any]]  # Of one model's expired records, sorted by asset and time.


def note_delay(connection: sql.Connection, model: str, seconds: float) -> None:
    """From now on, keeps the records that were current so long before a lab value's time."""
    if seconds:
        row = {"model": model, "delay": round(seconds * 1e6)}
        connection.execute(insert(connection, delays).on_conflict_do_nothing(), row)


def expire(connection: sql.Connection, before: datetime, limit: int) -> None:
    """Expires up to `limit` of the records that were stored before this time."""
    is_postgresql = connection.dialect.name == "postgresql"
    if is_postgresql and not connection.scalar(sql.func.pg_try_advisory_xact_lock(_LOCK_KEY)):
        return  # Another writer is doing it.
    key = _row.model, _row.asset, _row.microseconds
    oldest = sql.select(*key, _row.period, _row.record).where(_row.stored < microseconds(before))
    old = oldest.order_by(_row.stored, _row.microseconds).limit(limit).subquery().c
    later = _row.model == old.model, _row.asset == old.asset, _row.microseconds > old.microseconds
    following = sql.select(_row.microseconds).where(*later).order_by(_row.microseconds).limit(1)
    by_model = defaultdict[str, list[Any]](list)
    for row in connection.execute(sql.select(*old, following.scalar_subquery().label("following"))):
        by_model[row.model].append(row)
    for model, rows in by_model.items():
        rows.sort(key=lambda row: (row.asset, row.microseconds))
        _add_stretches(connection, model, rows)
        _delete_unmatched(connection, model, rows)


def read_stretches(connection: sql.Connection, period: Selection) -> list[Stretch]:
    """Returns one asset's stretches of expired records that reach into the period."""
    assert period.start is not None
    assert period.end is not None
    query = stretches.select().where(_stretch.model == period.model, _stretch.asset == period.asset)
    query = query.where(_stretch.start < microseconds(period.end))
    rows = connection.execute(query)  # A test of `finish` in SQL might read every asset's.
    return [_to_stretch(row) for row in rows if row.finish > microseconds(period.start)]


def _to_stretch(row: sql.Row[Any]) -> Stretch:
    totals = msgspec.json.decode(row.totals)
    return Stretch(row.start, row.finish, row.version, totals, expired=True)


def _add_stretches(connection: sql.Connection, model: str, rows: _Rows) -> None:
    """Sums the records into stretches, continuing those that end where an asset's begin."""
    starts = {row.asset: row.microseconds for row in reversed(rows)}
    adjoining = _stretch.finish.between(min(starts.values()), max(starts.values()))
    by_asset = defaultdict[str, list[Stretch]](list)
    for row in connection.execute(stretches.select().where(_stretch.model == model, adjoining)):
        if starts.get(row.asset) == row.finish:
            by_asset[row.asset] = [_to_stretch(row)]
    for row in rows:
        record, time = decode_summary(row.record), row.microseconds
        extend(by_asset[row.asset], time, record.finish(time, row.following), record)
    new = insert(connection, stretches)
    upsert = new.on_conflict_do_update(
        index_elements=[*stretches.primary_key],
        set_={name: new.excluded[name] for name in ("finish", "version", "totals")},
        where=new.excluded.finish
        > _stretch.finish,  # A record may be sent again, and expire again.
    )
    columns = [
        {"model": model, "asset": asset, "start": stretch.start, "finish": stretch.finish}
        | {"version": stretch.version, "totals": to_json(stretch.totals)}
        for asset, summed in by_asset.items()
        for stretch in summed
    ]
    connection.execute(upsert, columns)


def _delete_unmatched(connection: sql.Connection, model: str, rows: _Rows) -> None:
    """Deletes the records, but marks as kept those that were current for a lab value's sample."""
    sampled, kept, deleted = _sample_times(connection, model, rows), [], []
    for row in rows:
        key = {"of_asset": row.asset, "at": row.microseconds}
        times = sampled.get(row.asset, [])
        first = bisect_left(times, row.microseconds)
        if (
            first < len(times)
            and (row.following is None or times[first] < row.following)
            and _decode(row.record).is_current_at(from_microseconds(times[first]))
        ):
            kept.append(key | {"stored": KEPT, "replaced": row.following})
        else:
            deleted.append(key)
    this_asset = _row.model == model, _row.asset == sql.bindparam("of_asset")
    this_record = *this_asset, _row.microseconds == sql.bindparam("at")
    if kept:
        connection.execute(predictions.update().where(*this_record), kept)
    if deleted:
        connection.execute(predictions.delete().where(*this_record), deleted)


def _sample_times(connection: sql.Connection, model: str, rows: _Rows) -> dict[str, list[int]]:
    """Returns by asset the sorted times near these records that a lab value may refer to.

    Withdrawn values count, since they may be restored.
    """
    start = min(row.microseconds for row in rows)
    end = max(row.microseconds + round(2e6 * row.period) for row in rows) + _LONGEST_WAIT
    known = connection.scalars(sql.select(delays.c.delay).where(delays.c.model == model)).all()
    times = defaultdict[str, list[int]](list)
    for delay in (0, *known):
        for sample in (observations.c, withdrawals.c):
            near = sample.model == model, sample.microseconds.between(start + delay, end + delay)
            query = sql.select(sample.asset, sample.microseconds).where(*near)
            for asset, time in connection.execute(query):
                times[asset].append(time - delay)
    return {asset: sorted(unsorted) for asset, unsorted in times.items()}
