"""Keeps observations in SQLite or PostgreSQL. Every call blocks, and may raise StoreError."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from functools import cache
from typing import Any

import msgspec
import sqlalchemy as sql

from sensorserve.feedback import schema
from sensorserve.feedback.migrations import migrate
from sensorserve.feedback.observation import (
    ConflictError,
    Observation,
    Position,
    Selection,
    StoreError,
)
from sensorserve.feedback.schema import assets, observations, state, values
from sensorserve.feedback.sqlite_files import SqliteFiles

_EPOCH, _MICROSECOND = datetime(1970, 1, 1, tzinfo=UTC), timedelta(microseconds=1)
_row = observations.c


class Store:
    def __init__(self, url: str, *, existed: bool = False) -> None:
        self._engine = schema.make_engine(url)
        self._files = SqliteFiles(self._engine, existed) if self._engine.name == "sqlite" else None
        self._migrated: int | None = None  # The generation whose schema is known to be current.

    @property
    def generation(self) -> int:
        """How often the store has moved to another file, whose revisions mean other things."""
        return self._files.generation if self._files else 0

    def prepare(self) -> None:
        """Creates or migrates the tables now. Any other call would, before its own work."""
        with self._connect():
            pass

    def close(self) -> None:
        self._engine.dispose()

    def add(self, model: str, new: Observation, max_assets: int) -> Observation | None:
        """Stores the observation, or returns the one that already has its id."""
        with self._change() as (connection, revision):
            if known := _select(connection, model, _row.id == new.id):
                connection.rollback()
                return known[0][1]
            others = assets.c.model == model, assets.c.observations > 0, assets.c.asset != new.asset
            if (
                connection.execute(sql.select(sql.func.count()).where(*others)).scalar_one()
                >= max_assets
            ):
                _refuse_if_new(connection, model, new.asset, max_assets)
            row = {
                "number": revision,
                "model": model,
                "id": new.id,
                "asset": new.asset,
                "microseconds": _microseconds(new.time),
                "features": json.dumps(new.features),
                "units": json.dumps(new.units),
                "history": new.history,
            }
            connection.execute(observations.insert(), row)
            measured = [
                {"number": revision, "output": k, "value": v} for k, v in new.measured.items()
            ]
            connection.execute(values.insert(), measured)
            _count(connection, model, new.asset, revision, 1)
        return None

    def withdraw(self, model: str, key: str) -> Observation | None:
        with self._change() as (connection, revision):
            for (_, number), found in _select(connection, model, _row.id == key):
                for table in (values, observations):
                    connection.execute(table.delete().where(table.c.number == number))
                _count(connection, model, found.asset, revision, -1)
                return found
            connection.rollback()
        return None

    def try_writing(self) -> None:
        with self._change():
            pass

    def changes(self, since: int) -> tuple[int, list[tuple[str, str]]]:
        """Returns the revision, and each model and asset that has changed after `since`."""
        with self._connect() as connection:
            if (revision := schema.read_revision(connection)) == since:
                return revision, []
            query = sql.select(assets.c.model, assets.c.asset).where(assets.c.revision > since)
            return revision, [(model, asset) for model, asset in connection.execute(query)]

    def latest(
        self, model: str, asset: str, outputs: Sequence[str], limit: int
    ) -> dict[str, list[Observation]]:
        """Returns, for each output, the asset's newest observations that measured it."""
        with self._connect() as connection:

            def newest(*tests: Any) -> list[Observation]:
                found = _select(connection, model, _row.asset == asset, *tests, limit=limit)
                return [observation for _, observation in found]

            # Observations mostly measure every output, and then one query serves them all.
            shared, history = newest(), {}
            for output in outputs:
                history[output] = [each for each in shared if output in each.measured]
                if len(history[output]) < len(shared) == limit:
                    measured = values.c.number == _row.number, values.c.output == output
                    history[output] = newest(sql.exists().where(*measured))
        return history

    def page(
        self, selection: Selection, after: Position | None, limit: int, *, oldest_first: bool
    ) -> list[tuple[Position, Observation]]:
        tests = [] if selection.asset is None else [_row.asset == selection.asset]
        if selection.start is not None:
            tests.append(_row.microseconds >= _microseconds(selection.start))
        if selection.end is not None:
            tests.append(_row.microseconds < _microseconds(selection.end))
        if after is not None:
            position = sql.tuple_(_row.microseconds, _row.number)
            tests.append(position > after if oldest_first else position < after)
        with self._connect() as connection:
            model = selection.model
            return _select(connection, model, *tests, limit=limit, oldest_first=oldest_first)

    @contextmanager
    def _connect(self) -> Iterator[sql.Connection]:
        try:
            if self._files:
                self._files.before_use()
            if self._migrated != self.generation:
                migrate(self._engine)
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
    def _change(self) -> Iterator[tuple[sql.Connection, int]]:
        with self._connect() as connection:
            schema.limit_waits(connection)
            connection.execute(state.update().values(revision=state.c.revision + 1))
            yield connection, schema.read_revision(connection)


def _microseconds(time: datetime) -> int:
    return (time - _EPOCH) // _MICROSECOND


def _select(
    connection: sql.Connection, model: str, *tests: Any, limit: int = 1, oldest_first: bool = False
) -> list[tuple[Position, Observation]]:
    order = (c.asc() if oldest_first else c.desc() for c in (_row.microseconds, _row.number))
    rows = sql.select(*(column for column in _row if column is not _row.model))
    chosen = rows.where(_row.model == model, *tests).order_by(*order).limit(limit).subquery()
    query = sql.select(chosen, values.c.output, values.c.value).join_from(chosen, values)
    found: dict[Position, Observation] = {}
    decode, units_of = msgspec.json.decode, cache(msgspec.json.decode)  # Units seldom differ.
    pairs = connection.execute(query).all()  # One for each value that was measured.
    for number, key, asset, when, features, units, history, output, value in pairs:
        if (observation := found.get((when, number))) is None:
            time = _EPOCH + when * _MICROSECOND
            observation = Observation(
                key, asset, time, decode(features), {}, units_of(units), history
            )
            found[when, number] = observation
        observation.measured[output] = value
    return [(position, found[position]) for position in sorted(found, reverse=not oldest_first)]


def _refuse_if_new(connection: sql.Connection, model: str, asset: str, max_assets: int) -> None:
    if not _select(connection, model, _row.asset == asset):
        raise ConflictError(
            f"{model} is at its limit of {max_assets:,} assets. Check the asset's name, withdraw "
            "another's observations, or raise SENSORSERVE_MAX_ASSETS."
        )


def _count(connection: sql.Connection, model: str, asset: str, revision: int, change: int) -> None:
    update = assets.update().where(assets.c.model == model, assets.c.asset == asset)
    update = update.values(observations=assets.c.observations + change, revision=revision)
    if not connection.execute(update).rowcount:
        row = {"model": model, "asset": asset, "observations": change, "revision": revision}
        connection.execute(assets.insert(), row)
