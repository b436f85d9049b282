"""Keeps observations in SQLite or PostgreSQL. Every call blocks, and may raise StoreError."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from typing import Any

import msgspec
import sqlalchemy as sql

from sensorserve.feedback import schema
from sensorserve.feedback.observation import ConflictError, Observation, StoreError
from sensorserve.feedback.schema import assets, observations, state, values

_EPOCH, _MICROSECOND = datetime(1970, 1, 1, tzinfo=UTC), timedelta(microseconds=1)
_row = observations.c

Place = tuple[int, int]  # An observation's place in time order.


class Store:
    def __init__(self, url: str) -> None:
        self._engine = schema.make_engine(url)
        self._prepared = False

    def close(self) -> None:
        self._engine.dispose()

    def add(self, model: str, new: Observation, max_assets: int) -> Observation | None:
        """Returns the observation that already has its id, if one does, and then adds nothing."""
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
                "microseconds": (new.time - _EPOCH) // _MICROSECOND,
                "features": json.dumps(new.features),
                "units": json.dumps(new.units),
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
        """The revision, and each model and asset that has changed after `since`."""
        with self._connect() as connection:
            if (revision := schema.read_revision(connection)) == since:
                return revision, []
            query = sql.select(assets.c.model, assets.c.asset).where(assets.c.revision > since)
            return revision, [(model, asset) for model, asset in connection.execute(query)]

    def latest(self, model: str, asset: str, output: str, limit: int) -> list[Observation]:
        measures = sql.exists().where(values.c.number == _row.number, values.c.output == output)
        with self._connect() as connection:
            found = _select(connection, model, _row.asset == asset, measures, limit=limit)
        return [observation for _, observation in found]

    def page(
        self, model: str, asset: str | None, after: Place | None, limit: int, *, oldest_first: bool
    ) -> list[tuple[Place, Observation]]:
        tests = [] if asset is None else [_row.asset == asset]
        if after is not None:
            place = sql.tuple_(_row.microseconds, _row.number)
            tests.append(place > after if oldest_first else place < after)
        with self._connect() as connection:
            return _select(connection, model, *tests, limit=limit, oldest_first=oldest_first)

    @contextmanager
    def _connect(self) -> Iterator[sql.Connection]:
        try:
            if not self._prepared:
                schema.prepare(self._engine)
                self._prepared = True
            with self._engine.begin() as connection:
                yield connection
        except sql.exc.SQLAlchemyError as error:
            self._prepared = False
            # Only the driver's own words: SQLAlchemy's would quote the statement and its values.
            cause = str(getattr(error, "orig", type(error).__name__)).partition("\n")[0]
            raise StoreError(f"The database failed: {cause}") from error

    @contextmanager
    def _change(self) -> Iterator[tuple[sql.Connection, int]]:
        with self._connect() as connection:
            schema.limit_waits(connection)
            connection.execute(state.update().values(revision=state.c.revision + 1))
            yield connection, schema.read_revision(connection)


def _select(
    connection: sql.Connection, model: str, *tests: Any, limit: int = 1, oldest_first: bool = False
) -> list[tuple[Place, Observation]]:
    order = (c.asc() if oldest_first else c.desc() for c in (_row.microseconds, _row.number))
    rows = observations.select().where(_row.model == model, *tests).order_by(*order).limit(limit)
    chosen = rows.subquery()
    query = sql.select(chosen, values.c.output, values.c.value).join_from(chosen, values)
    found: dict[Place, Observation] = {}
    for number, _, key, asset, when, features, units, output, value in connection.execute(query):
        if (when, number) not in found:
            time, decode = _EPOCH + when * _MICROSECOND, msgspec.json.decode
            found[when, number] = Observation(key, asset, time, decode(features), {}, decode(units))
        found[when, number].measured[output] = value
    return sorted(found.items(), reverse=not oldest_first)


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
