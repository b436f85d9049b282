"""Stores the prediction log. Every call blocks, and may raise StoreError."""

from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import Any

import msgspec
import sqlalchemy as sql
from sqlalchemy.dialects import postgresql, sqlite

from sensorserve.common.runs import is_gap
from sensorserve.feedback.observation import ConflictError, Selection, microseconds
from sensorserve.feedback.prediction_record import Record
from sensorserve.feedback.storage.database import Database, limit_waits, read_revision, where
from sensorserve.feedback.storage.tables import predictions, streams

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
        """Stores the records, deletes some that are over `days` old, and returns how many were new.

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
                "record": msgspec.json.encode(record).decode(),
            }
            for record in sorted(records, key=lambda r: (r.asset, r.time))  # To avoid deadlocks.
        ]
        with self._connect() as connection:
            limit_waits(connection)
            read_revision(connection)  # It refuses a newer schema.
            _register_assets(connection, model, {record.asset for record in records}, max_assets)
            insert = _insert_if_new(connection, predictions).returning(_row.stored)
            added = len(connection.execute(insert, rows).all())
            key = _row.model, _row.asset, _row.microseconds
            expired = sql.select(*key).where(_row.stored < microseconds(now - timedelta(days)))
            expired = expired.limit(added + _EXTRA_DELETED)
            connection.execute(predictions.delete().where(sql.tuple_(*key).in_(expired)))
        return added

    def assets(self, model: str) -> list[str]:
        """Returns the model's assets that are in the log, sorted by name."""
        with self._connect() as connection:
            return _assets(connection, model)

    def page(self, selection: Selection, after: _Position | None, limit: int) -> list[Record]:
        """Returns up to `limit` records that follow the position `after`."""
        query = _newest_first(selection).limit(limit)
        if after is not None:
            position = sql.tuple_(_row.microseconds, _row.asset)
            query = query.where(_row.microseconds <= after[0], position < after)
        return self._read(query)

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
        query = _newest_first(selection).limit(1)
        query = query.where(_row.microseconds < sql.bindparam("end", type_=sql.BigInteger))
        end = after[0] // step * step if after else 2**62
        with self._connect() as connection:
            while len(records) < limit and (text := connection.scalar(query, {"end": end})):
                records.append(_decode(text))
                end = microseconds(records[-1].time) // step * step
        return records

    def during(self, model: str, asset: str, end: datetime, seconds: float) -> list[Record]:
        """Returns the records of the `seconds` up to `end`, or none if none was current then."""
        query = _newest_first(Selection(model, asset)).where(_row.microseconds <= microseconds(end))
        current = [record for record in self._read(query.limit(1)) if record.is_current_at(end)]
        if not (current and seconds):
            return current
        since = _row.microseconds > microseconds(end - timedelta(seconds=seconds))
        return self._read(query.where(since).limit(_MAX_AVERAGED)) or current

    def first_time(self, model: str, asset: str) -> datetime | None:
        """Returns the time of the asset's oldest record."""
        query = sql.select(_row.record).where(*where(predictions, Selection(model, asset)))
        oldest = self._read(query.order_by(_row.microseconds).limit(1))
        return oldest[0].time if oldest else None

    def seconds_by_state(self, selection: Selection) -> dict[str, float]:
        """Returns how long the unit was `stopped`, and how long each quality was served.

        A record lasts until the next one or the selection's end, or one period if a gap follows.
        """
        assert selection.end is not None
        following = sql.func.lead(_row.microseconds).over(order_by=_row.microseconds)
        step = (sql.func.coalesce(following, microseconds(selection.end)) - _row.microseconds) / 1e6
        state = sql.case((_row.running, _row.quality), else_="stopped")
        query = sql.select(state.label("state"), _row.period, step.label("step"))
        record = query.where(*where(predictions, selection)).subquery().c
        lasted = sql.case((is_gap(record.step, record.period), record.period), else_=record.step)
        totals = sql.select(record.state, sql.func.sum(lasted)).group_by(record.state)
        with self._connect() as connection:
            return {name: float(seconds) for name, seconds in connection.execute(totals)}

    def _read(self, query: sql.Select[Any]) -> list[Record]:
        with self._connect() as connection:
            return [_decode(text) for text in connection.scalars(query) if text]


def _newest_first(selection: Selection) -> sql.Select[Any]:
    query = sql.select(_row.record).where(*where(predictions, selection))
    return query.order_by(_row.microseconds.desc(), _row.asset.desc())


def _assets(connection: sql.Connection, model: str) -> list[str]:
    return sorted(connection.scalars(sql.select(streams.c.asset).where(streams.c.model == model)))


def _register_assets(connection: sql.Connection, model: str, assets: set[str], limit: int) -> None:
    """Adds the new ones. At the limit, it first forgets those whose records have all expired."""
    known = _assets(connection, model)
    if not (new := sorted(assets.difference(known))):
        return
    if (excess := len(known) + len(new) - limit) > 0:
        logged = sql.exists().where(_row.model == model, _row.asset == streams.c.asset)
        ended = connection.execute(streams.delete().where(streams.c.model == model, ~logged))
        if ended.rowcount < excess:
            raise ConflictError(
                f"{model} is at its limit of {limit:,} recorded assets. Check the assets' names, "
                "or raise SENSORSERVE_MAX_ASSETS."
            )
    rows = [{"model": model, "asset": asset} for asset in new]
    connection.execute(_insert_if_new(connection, streams), rows)


def _insert_if_new(connection: sql.Connection, table: sql.Table) -> Any:
    dialect: Any = sqlite if connection.dialect.name == "sqlite" else postgresql
    return dialect.insert(table).on_conflict_do_nothing()
