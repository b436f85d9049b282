"""Keeps observations and controls. Every call blocks, and may raise StoreError."""

import json
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from functools import cache
from typing import Any

import msgspec
import sqlalchemy as sql

from sensorserve.feedback.observation import (
    EPOCH,
    MICROSECOND,
    NO_CONTROLS,
    ConflictError,
    Controls,
    Observation,
    Position,
    Selection,
    Source,
    Withdrawal,
    microseconds,
)
from sensorserve.feedback.storage import tables as schema
from sensorserve.feedback.storage.database import Database
from sensorserve.feedback.storage.tables import assets, observations, values, withdrawals

_row = observations.c
_decode_source = msgspec.json.Decoder(Source).decode
_decode_observation = msgspec.json.Decoder(Observation).decode


class Store(Database):
    def add(self, model: str, new: Observation, max_assets: int) -> Observation | None:
        """Stores the observation, or returns the one that already has its id."""
        with self.change() as (connection, revision):
            if known := _select(connection, model, _row.id == new.id):
                connection.rollback()
                return known[0][1]
            if new.is_from_record:
                _refuse_if_withdrawn(connection, model, new)
            _require_room(connection, model, new.asset, max_assets)
            row = {
                "number": revision,
                "model": model,
                "id": new.id,
                "asset": new.asset,
                "microseconds": microseconds(new.time),
                "features": json.dumps(new.features),
                "units": json.dumps(new.units),
                "history": new.history,
                "received": microseconds(datetime.now(UTC)),
                "source": new.source and _json(new.source),
            }
            connection.execute(observations.insert(), row)
            measured = [
                {"number": revision, "output": k, "value": v} for k, v in new.measured.items()
            ]
            connection.execute(values.insert(), measured)
            _count(connection, model, new.asset, revision, 1)
        return None

    def withdraw(self, model: str, key: str, reason: str | None = None) -> Observation | None:
        """Moves it among the withdrawn, which frees its id."""
        with self.change() as (connection, revision):
            for (when, number), found in _select(connection, model, _row.id == key):
                for table in (values, observations):
                    connection.execute(table.delete().where(table.c.number == number))
                found.withdrawn = Withdrawal(datetime.now(UTC), reason)
                row = {"number": revision, "model": model, "id": key, "asset": found.asset}
                row |= {"microseconds": when, "observation": _json(found)}
                connection.execute(withdrawals.insert(), row)
                _count(connection, model, found.asset, revision, -1)
                return found
            connection.rollback()
        return None

    def controls(self, model: str, asset: str) -> Controls:
        with self.connect() as connection:
            return _controls(connection, model, asset)

    def control(
        self, model: str, asset: str, change: Callable[[Controls, int], Controls], max_assets: int
    ) -> Controls:
        """Stores what `change` makes of the asset's controls and the new revision."""
        with self.change() as (connection, revision):
            _require_room(connection, model, asset, max_assets)
            new = change(_controls(connection, model, asset), revision)
            _count(connection, model, asset, revision, 0)
            update = assets.update().where(assets.c.model == model, assets.c.asset == asset)
            connection.execute(update.values(controls=None if new == NO_CONTROLS else _json(new)))
        return new

    def changes(self, since: int) -> tuple[int, list[tuple[str, str]]]:
        """Returns the revision, and each model and asset that has changed after `since`."""
        with self.connect() as connection:
            if (revision := schema.read_revision(connection)) == since:
                return revision, []
            query = sql.select(assets.c.model, assets.c.asset).where(assets.c.revision > since)
            return revision, [(model, asset) for model, asset in connection.execute(query)]

    def latest(
        self, model: str, asset: str, outputs: Sequence[str], limit: int, until: int | None = None
    ) -> dict[str, list[Observation]]:
        """Returns, for each output, the asset's newest observations that measured it.

        With `until`, they are the newest of those that were stored by that revision.
        """
        own = [_row.asset == asset, *([] if until is None else [_row.number <= until])]
        with self.connect() as connection:

            def newest(*tests: Any) -> list[Observation]:
                found = _select(connection, model, *own, *tests, limit=limit)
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
        if selection.withdrawn:
            return self._withdrawn(selection, after, limit, oldest_first)
        tests = schema.within(observations, selection)
        if after is not None:
            position = sql.tuple_(_row.microseconds, _row.number)
            tests.append(position > after if oldest_first else position < after)
        with self.connect() as connection:
            model = selection.model
            return _select(connection, model, *tests, limit=limit, oldest_first=oldest_first)

    def _withdrawn(
        self, selection: Selection, after: Position | None, limit: int, oldest_first: bool
    ) -> list[tuple[Position, Observation]]:
        row, tests = withdrawals.c, schema.within(withdrawals, selection)
        if after is not None:
            position = sql.tuple_(row.microseconds, row.number)
            tests.append(position > after if oldest_first else position < after)
        order = (c.asc() if oldest_first else c.desc() for c in (row.microseconds, row.number))
        query = sql.select(row.microseconds, row.number, row.observation)
        query = query.where(row.model == selection.model, *tests).limit(limit)
        with self.connect() as connection:
            found = connection.execute(query.order_by(*order))
            return [((when, number), _decode_observation(text)) for when, number, text in found]


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()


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
    for (
        number,
        key,
        asset,
        when,
        features,
        units,
        history,
        received,
        source,
        output,
        value,
    ) in pairs:
        if (observation := found.get((when, number))) is None:
            observation = Observation(
                *(key, asset, EPOCH + when * MICROSECOND, decode(features), {}, units_of(units)),
                *(history, source and _decode_source(source), number),
                received and EPOCH + received * MICROSECOND,
            )
            found[when, number] = observation
        observation.measured[output] = value
    return [(position, found[position]) for position in sorted(found, reverse=not oldest_first)]


def _controls(connection: sql.Connection, model: str, asset: str) -> Controls:
    query = sql.select(assets.c.controls).where(assets.c.model == model, assets.c.asset == asset)
    text = connection.scalar(query)
    return msgspec.json.decode(text, type=Controls) if text else NO_CONTROLS


def _refuse_if_withdrawn(connection: sql.Connection, model: str, new: Observation) -> None:
    """A broker may deliver a lab value again, long after an operator has withdrawn it."""
    row = withdrawals.c
    same = row.model == model, row.microseconds == microseconds(new.time), row.id == new.id
    earlier = map(_decode_observation, connection.scalars(sql.select(row.observation).where(*same)))
    if any((each.asset, each.measured) == (new.asset, new.measured) for each in earlier):
        raise ConflictError("This very value was withdrawn. To restore it, give it another id.")


def _require_room(connection: sql.Connection, model: str, asset: str, max_assets: int) -> None:
    in_use = assets.c.model == model, (assets.c.observations > 0) | assets.c.controls.is_not(None)
    count = sql.select(sql.func.count()).where(*in_use)
    is_full = connection.execute(count).scalar_one() >= max_assets
    if is_full and not connection.scalar(count.where(assets.c.asset == asset)):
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
