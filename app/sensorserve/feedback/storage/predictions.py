"""Keeps the served predictions. Every call blocks, and may raise StoreError."""

from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import Any

import msgspec
import sqlalchemy as sql
from sqlalchemy.dialects import postgresql, sqlite

from sensorserve.feedback.observation import ConflictError, Selection, microseconds
from sensorserve.feedback.prediction_record import Record
from sensorserve.feedback.storage import tables as schema
from sensorserve.feedback.storage.database import Database
from sensorserve.feedback.storage.tables import predictions, streams

MAX_AVERAGED = 20_000
_EXTRA_DELETED = 1000  # With each write, beyond as many as it adds, so that a backlog shrinks.
_row = predictions.c
_decode = msgspec.json.Decoder(Record).decode

RecordPosition = tuple[int, str]  # Its microseconds and its asset.


class RecordStore:
    def __init__(self, database: Database) -> None:
        self._connect = database.connect

    def add(self, model: str, records: Sequence[Record], max_assets: int, days: float) -> int:
        """Returns how many were new: an asset's first for a time stands. It deletes old ones."""
        now = datetime.now(UTC)
        rows = [
            {
                "model": model,
                "asset": each.asset,
                "microseconds": microseconds(each.time),
                "stored": microseconds(now),
                "period": each.period,
                "running": each.running,
                "quality": each.quality,
                "record": msgspec.json.encode(each).decode(),
            }
            for each in sorted(records, key=lambda each: (each.asset, each.time))  # No deadlock.
        ]
        with self._connect() as connection:
            schema.limit_waits(connection)
            schema.read_revision(connection)  # It refuses a newer schema.
            known = set(_assets(connection, model))
            if fresh := sorted({each.asset for each in records} - known):
                if len(fresh) + len(known) > max_assets:
                    _forget_ended(connection, model, known, max_assets - len(fresh), max_assets)
                named = [{"model": model, "asset": asset} for asset in fresh]
                connection.execute(_insert_new(connection, streams), named)
            added = connection.execute(
                _insert_new(connection, predictions).returning(_row.stored), rows
            )
            count, key = len(added.all()), (_row.model, _row.asset, _row.microseconds)
            old = sql.select(*key).where(_row.stored < microseconds(now - timedelta(days)))
            old = old.limit(count + _EXTRA_DELETED)
            connection.execute(predictions.delete().where(sql.tuple_(*key).in_(old)))
        return count

    def assets(self, model: str) -> list[str]:
        with self._connect() as connection:
            return _assets(connection, model)

    def page(self, selection: Selection, after: RecordPosition | None, limit: int) -> list[Record]:
        """Returns them newest first."""
        tests = _tests(selection)
        if after is not None:
            tests += (
                _row.microseconds <= after[0],
                sql.tuple_(_row.microseconds, _row.asset) < after,
            )
        with self._connect() as connection:
            return _newest(connection, tests, limit)

    def latest(self, selection: Selection) -> list[Record]:
        """Returns each asset's newest."""
        own = sql.select(_row.record).where(*_tests(selection), _row.asset == streams.c.asset)
        newest = own.order_by(_row.microseconds.desc()).limit(1).scalar_subquery()
        query = sql.select(newest).select_from(streams).where(streams.c.model == selection.model)
        with self._connect() as connection:
            found = connection.scalars(query.order_by(streams.c.asset))
            return [_decode(each) for each in found if each]

    def thinned(
        self, selection: Selection, after: RecordPosition | None, seconds: float, limit: int
    ) -> list[Record]:
        """Returns the last of each so many seconds, newest first, and reads no others."""
        step, found = round(seconds * 1e6), list[Record]()
        query = sql.select(_row.record).where(*_tests(selection))
        query = query.where(_row.microseconds < sql.bindparam("end", type_=sql.BigInteger))
        query = query.order_by(_row.microseconds.desc()).limit(1)
        end = after[0] // step * step if after else 2**62
        with self._connect() as connection:
            while len(found) < limit and (text := connection.scalar(query, {"end": end})):
                found.append(_decode(text))
                end = microseconds(found[-1].time) // step * step
        return found

    def during(self, model: str, asset: str, end: datetime, seconds: float) -> list[Record]:
        """Returns the one that stood at `end`, and the others of those seconds, newest first."""
        tests = [*_tests(Selection(model, asset)), _row.microseconds <= microseconds(end)]
        with self._connect() as connection:
            found = [each for each in _newest(connection, tests, 1) if each.stands_at(end)]
            if not (found and seconds):
                return found
            since = _row.microseconds > microseconds(end - timedelta(seconds=seconds))
            return _newest(connection, [*tests, since], MAX_AVERAGED) or found

    def first_time(self, model: str, asset: str) -> datetime | None:
        query = sql.select(_row.record).where(*_tests(Selection(model, asset)))
        with self._connect() as connection:
            text = connection.scalar(query.order_by(_row.microseconds).limit(1))
        return _decode(text).time if text else None

    def seconds_by_state(self, selection: Selection) -> dict[str, float]:
        """Returns how long the records stood that are `stopped`, and those of each quality.

        Each stands for its period, or until the next one or the selection's end if that is sooner.
        """
        assert selection.end is not None
        following = sql.func.lead(_row.microseconds).over(order_by=_row.microseconds)
        gap = (sql.func.coalesce(following, microseconds(selection.end)) - _row.microseconds) / 1e6
        state = sql.case((_row.running, _row.quality), else_="stopped")
        rows = sql.select(state.label("state"), _row.period, gap.label("gap"))
        each = rows.where(*_tests(selection)).subquery().c
        # Clocks waver, so a record that comes a little late leaves no hole.
        stood = sql.case((each.gap < 1.5 * each.period, each.gap), else_=each.period)
        query = sql.select(each.state, sql.func.sum(stood)).group_by(each.state)
        with self._connect() as connection:
            return {name: float(seconds) for name, seconds in connection.execute(query)}


def _assets(connection: sql.Connection, model: str) -> list[str]:
    return sorted(connection.scalars(sql.select(streams.c.asset).where(streams.c.model == model)))


def _forget_ended(
    connection: sql.Connection, model: str, known: set[str], room: int, max_assets: int
) -> None:
    """Makes room by forgetting the assets whose records have all expired, or refuses."""
    recorded = sql.exists().where(_row.model == model, _row.asset == streams.c.asset)
    ended = connection.execute(streams.delete().where(streams.c.model == model, ~recorded))
    if len(known) - ended.rowcount > room:
        raise ConflictError(
            f"{model} is at its limit of {max_assets:,} recorded assets. Check the assets' names, "
            "or raise SENSORSERVE_MAX_ASSETS."
        )


def _insert_new(connection: sql.Connection, table: sql.Table) -> Any:
    dialect: Any = sqlite if connection.dialect.name == "sqlite" else postgresql
    return dialect.insert(table).on_conflict_do_nothing()


def _tests(selection: Selection) -> list[Any]:
    return [_row.model == selection.model, *schema.within(predictions, selection)]


def _newest(connection: sql.Connection, tests: Sequence[Any], limit: int) -> list[Record]:
    query = sql.select(_row.record).where(*tests)
    query = query.order_by(_row.microseconds.desc(), _row.asset.desc()).limit(limit)
    return [*map(_decode, connection.scalars(query))]
