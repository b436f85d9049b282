"""Stores the prediction log. Every call blocks, and may raise StoreError."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from itertools import chain, pairwise
from typing import Any

import msgspec
import sqlalchemy as sql

from sensorserve.feedback.observation import (
    ConflictError,
    Selection,
    from_microseconds,
    microseconds,
)
from sensorserve.feedback.prediction_record import Record
from sensorserve.feedback.storage.database import (
    Database,
    insert,
    limit_waits,
    read_revision,
    to_json,
    where,
)
from sensorserve.feedback.storage.retention import expire, read_stretches
from sensorserve.feedback.storage.tables import KEPT, predictions, streams, stretches
from sensorserve.feedback.stretches import Stretch, decode_summary, extend, without_overlaps

_MAX_AVERAGED = 2**18  # Three days of one record a second.
_EXTRA_DELETED = 1000  # Each write deletes up to this many more than it adds, so a backlog shrinks.
_row = predictions.c
_decode = msgspec.json.Decoder(Record).decode

_Position = tuple[int, str]  # A record's microseconds and asset, by which they are sorted.


class PredictionStore:
    """The database's prediction log. Lists of records come newest first."""

    def __init__(self, database: Database) -> None:
        self._connect = database.connect

    def add(self, model: str, records: Sequence[Record], max_assets: int, days: float) -> int:
        """Stores the records, expires some that are over `days` old, and returns how many were new.

        A second record for the same asset and time is ignored.
        """
        now = datetime.now(UTC)
        rows = [
            {
                "model": model,
                "asset": record.asset,
                "microseconds": microseconds(record.time),
                "stored": microseconds(now),
                "period": record.period,
                "running": record.running,
                "quality": record.quality,
                "record": to_json(record),
            }
            for record in sorted(records, key=lambda r: (r.asset, r.time))  # To avoid deadlocks.
        ]
        with self._connect() as connection:
            limit_waits(connection)
            read_revision(connection)  # It refuses a newer schema.
            _register_assets(connection, model, {record.asset for record in records}, max_assets)
            if_new = insert(connection, predictions).on_conflict_do_nothing()
            added: int = connection.execute(
                if_new.execution_options(preserve_rowcount=True), rows
            ).rowcount
            expire(connection, now - timedelta(days), added + _EXTRA_DELETED)
        return added

    def assets(self, model: str) -> list[str]:
        """Returns the model's assets that are or were in the log, sorted by name."""
        expired = sql.select(stretches.c.asset).where(stretches.c.model == model).distinct()
        with self._connect() as connection:
            return sorted({*_assets(connection, model), *connection.scalars(expired)})

    def page(self, selection: Selection, after: _Position | None, limit: int) -> list[Record]:
        """Returns up to `limit` records that follow the position `after`."""
        query = _newest_first_before(selection).limit(limit)
        if after is not None:
            query = query.where(sql.tuple_(_row.microseconds, _row.asset) < after)
        return self._read(query.params(end=_end(selection, after and after[0] + 1)))

    def latest(self, selection: Selection) -> list[Record]:
        """Returns each asset's newest record, sorted by asset."""
        newest = _newest_first(selection).where(_row.asset == streams.c.asset).limit(1)
        query = sql.select(newest.scalar_subquery()).select_from(streams)
        return self._read(query.where(streams.c.model == selection.model).order_by(streams.c.asset))

    def thinned(
        self, selection: Selection, after: _Position | None, seconds: float, limit: int
    ) -> list[Record]:
        """Returns the last record in each span of so many seconds, without reading the others."""
        step, records = round(seconds * 1e6), list[Record]()
        query = _newest_first_before(selection).limit(1)
        end = _end(selection, after and after[0] // step * step)
        with self._connect() as connection:
            while len(records) < limit and (text := connection.scalar(query, {"end": end})):
                records.append(_decode(text))
                end = microseconds(records[-1].time) // step * step
        return records

    def during(self, model: str, asset: str, end: datetime, seconds: float) -> list[Record]:
        """Returns the records of the `seconds` up to `end`, or none if none was current then."""
        query = _newest_first(Selection(model, asset)).where(_row.microseconds <= microseconds(end))
        with self._connect() as connection:
            last = connection.execute(query.add_columns(_row.replaced).limit(1)).first()
        if last is None or (last.replaced is not None and last.replaced <= microseconds(end)):
            return []
        current = [record] if (record := _decode(last.record)).is_current_at(end) else []
        if not (current and seconds):
            return current
        since = _row.microseconds > microseconds(end - timedelta(seconds=seconds))
        return self._read(query.where(since).limit(_MAX_AVERAGED)) or current

    def first_time(self, model: str, asset: str) -> datetime | None:
        """Returns the time of the asset's oldest record, even if that has expired."""
        queries = (
            sql.select(sql.func.min(time)).where(table.c.model == model, table.c.asset == asset)
            for table, time in ((predictions, _row.microseconds), (stretches, stretches.c.start))
        )
        with self._connect() as connection:
            times = [time for time in map(connection.scalar, queries) if time is not None]
        return from_microseconds(min(times)) if times else None

    def stretches(self, period: Selection) -> list[Stretch]:
        """Returns what was published for one asset, oldest first, cut to the period.

        The expired ones are read last, so a record that expires meanwhile is not missed.
        """
        assert period.start is not None
        assert period.end is not None
        start, end = microseconds(period.start), microseconds(period.end)
        earlier = sql.select(sql.func.max(_row.microseconds))
        earlier = earlier.where(*where(predictions, replace(period, start=None, end=period.start)))
        query = sql.select(_row.microseconds, _row.record).order_by(_row.microseconds)
        query = query.where(*where(predictions, replace(period, start=None)), _row.stored < KEPT)
        found = list[Stretch]()
        with self._connect() as connection:
            first = connection.scalar(earlier)
            query = query.where(_row.microseconds >= (start if first is None else first))
            rows = connection.execute(query.execution_options(yield_per=5000))
            for (time, text), (following, _) in pairwise(chain(rows, [(end, "")])):
                record = decode_summary(text)
                if (finish := record.finish(time, following)) > start:
                    extend(found, max(time, start), finish, record)
            found += read_stretches(connection, period)
        return without_overlaps(found, start, end)

    def _read(self, query: sql.Select[Any]) -> list[Record]:
        with self._connect() as connection:
            return [_decode(text) for text in connection.scalars(query) if text]


def _newest_first(selection: Selection) -> sql.Select[Any]:
    query = sql.select(_row.record).where(*where(predictions, selection))
    return query.order_by(_row.microseconds.desc(), _row.asset.desc())


def _newest_first_before(selection: Selection) -> sql.Select[Any]:
    """Its one upper bound is the parameter `end`. Of two, SQLite may seek by the looser."""
    query = _newest_first(replace(selection, end=None))
    return query.where(_row.microseconds < sql.bindparam("end", type_=sql.BigInteger))


def _end(selection: Selection, bound: int | None) -> int:
    end = microseconds(selection.end) if selection.end else 2**62
    return end if bound is None else min(end, bound)


def _assets(connection: sql.Connection, model: str) -> list[str]:
    return sorted(connection.scalars(sql.select(streams.c.asset).where(streams.c.model == model)))


def _register_assets(connection: sql.Connection, model: str, assets: set[str], limit: int) -> None:
    """Adds the new ones. At the limit, it first forgets those whose records have all expired."""
    known = _assets(connection, model)
    if not (new := sorted(assets.difference(known))):
        return
    if (excess := len(known) + len(new) - limit) > 0:
        logged = sql.exists().where(_row.model == model, _row.asset == streams.c.asset)
        logged = logged.where(_row.stored < KEPT)
        ended = connection.execute(streams.delete().where(streams.c.model == model, ~logged))
        if ended.rowcount < excess:
            raise ConflictError(
                f"{model} is at its limit of {limit:,} recorded assets. Check the assets' names, "
                "or raise SENSORSERVE_MAX_ASSETS."
            )
    rows = [{"model": model, "asset": asset} for asset in new]
    connection.execute(insert(connection, streams).on_conflict_do_nothing(), rows)
