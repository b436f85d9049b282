"""Stores lab values and controls. Every call blocks, and may raise StoreError."""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from functools import cache
from typing import Any

import msgspec
import sqlalchemy as sql

from sensorserve.feedback.journal import ControlsChanged, Restored
from sensorserve.feedback.observation import (
    NO_CONTROLS,
    ConflictError,
    Controls,
    Observation,
    Position,
    Selection,
    Source,
    Withdrawal,
    from_microseconds,
    microseconds,
)
from sensorserve.feedback.storage.database import Database, read_revision, to_json, where
from sensorserve.feedback.storage.journal import add_change
from sensorserve.feedback.storage.retention import note_delay
from sensorserve.feedback.storage.tables import assets, observations, values, withdrawals

_row = observations.c
_decode_source = msgspec.json.Decoder(Source).decode
_decode_observation = msgspec.json.Decoder(Observation).decode

Page = list[tuple[Position, Observation]]
ControlChange = Callable[[Controls, int], Controls]  # From the old controls and the new revision.


class ObservationStore(Database):
    """The database's lab values, withdrawals and controls."""

    def add(self, model: str, new: Observation, max_assets: int) -> Observation | None:
        """Stores the observation, or returns the one that already has its id."""
        with self.change() as (connection, revision):
            if known := _read(connection, _with_id(model, new.id)):
                connection.rollback()
                return known[0][1]
            if new.is_from_log:
                _refuse_if_withdrawn(connection, model, new)
            _require_room(connection, model, new.asset, max_assets)
            stored = replace(new, number=revision, received=datetime.now(UTC))
            _insert(connection, model, stored, revision)
        return None

    def withdraw(self, model: str, key: str, reason: str | None = None) -> Observation | None:
        """Moves the observation with this id to the withdrawals, which frees the id."""
        with self.change() as (connection, revision):
            for (_, number), observation in _read(connection, _with_id(model, key)):
                for table in (values, observations):
                    connection.execute(table.delete().where(table.c.number == number))
                observation.withdrawn = Withdrawal(datetime.now(UTC), reason)
                row = _key_columns(revision, model, observation)
                connection.execute(
                    withdrawals.insert(), row | {"observation": to_json(observation)}
                )
                _update_asset(connection, model, observation.asset, -1, revision=revision)
                return observation
            connection.rollback()
        return None

    def restore(
        self, model: str, key: str, withdrawn: datetime | None, max_assets: int
    ) -> Observation | None:
        """Puts back the observation that was withdrawn at that time, or else last, under this id.

        It keeps its number, so a frozen correction treats it as it did before.
        """
        row = withdrawals.c
        query = withdrawals.select().where(row.model == model, row.id == key)
        with self.change() as (connection, revision):
            for candidate in connection.execute(query.order_by(row.number.desc())).all():
                old = _decode_observation(candidate.observation)
                assert old.withdrawn is not None
                if withdrawn not in (None, old.withdrawn.time):
                    continue
                if _read(connection, _with_id(model, key)):
                    raise ConflictError("Another observation has this id now. Withdraw it first.")
                _require_room(connection, model, old.asset, max_assets)
                connection.execute(withdrawals.delete().where(row.number == candidate.number))
                _insert(connection, model, old, revision)
                restored = Restored(datetime.now(UTC), key, old.time, old.measured, old.withdrawn)
                add_change(connection, revision, model, old.asset, restored)
                return replace(old, withdrawn=None)
            connection.rollback()
        return None

    def controls(self, model: str, asset: str) -> Controls:
        """Returns what an operator has set for the asset."""
        with self.connect() as connection:
            return _controls(connection, model, asset)

    def control(self, model: str, asset: str, change: ControlChange, max_assets: int) -> Controls:
        """Changes the asset's controls in one transaction, and returns the new ones."""
        with self.change() as (connection, revision):
            _require_room(connection, model, asset, max_assets)
            old = _controls(connection, model, asset)
            if (new := change(old, revision)) != old:
                changed = ControlsChanged(datetime.now(UTC), old, new)
                add_change(connection, revision, model, asset, changed)
            text = None if new == NO_CONTROLS else to_json(new)
            _update_asset(connection, model, asset, 0, revision=revision, controls=text)
        return new

    def changes(self, since: int) -> tuple[int, list[tuple[str, str]]]:
        """Returns the revision, and each model and asset that has changed after `since`."""
        with self.connect() as connection:
            if (revision := read_revision(connection)) == since:
                return revision, []
            query = sql.select(assets.c.model, assets.c.asset).where(assets.c.revision > since)
            return revision, [(model, asset) for model, asset in connection.execute(query)]

    def latest(
        self, model: str, asset: str, outputs: Sequence[str], limit: int, until: int | None = None
    ) -> dict[str, list[Observation]]:
        """Returns each output's newest lab values, of those stored by the revision `until`.

        They lack their `history`, which may be large. `histories` reads it.
        """
        newest = _page_query(observations, Selection(model, asset), None, limit, oldest_first=False)
        light = (sql.null().label(c.name) if c is _row.history else c for c in _row)
        newest = newest.with_only_columns(*light)
        if until is not None:
            newest = newest.where(_row.number <= until)
        with self.connect() as connection:
            # Observations mostly measure every output, and then one query serves them all.
            shared, history = _read(connection, newest), {}
            for output in outputs:
                history[output] = [o for _, o in shared if output in o.measured]
                if len(history[output]) < len(shared) == limit:
                    measured = values.c.number == _row.number, values.c.output == output
                    query = newest.where(sql.exists().where(*measured))
                    history[output] = [o for _, o in _read(connection, query)]
        return history

    def histories(self, numbers: Sequence[int]) -> dict[int, str | None]:
        """Returns the `history` of the observations with these numbers."""
        query = sql.select(_row.number, _row.history).where(_row.number.in_(numbers))
        with self.connect() as connection:
            return {row.number: row.history for row in connection.execute(query)}

    def page(
        self, selection: Selection, after: Position | None, limit: int, *, oldest_first: bool
    ) -> Page:
        """Returns up to `limit` observations that follow the position `after`."""
        table = withdrawals if selection.withdrawn else observations
        query = _page_query(table, selection, after, limit, oldest_first)
        with self.connect() as connection:
            if not selection.withdrawn:
                return _read(connection, query, oldest_first)
            rows = connection.execute(query)
            return [((r.microseconds, r.number), _decode_observation(r.observation)) for r in rows]


def _key_columns(number: int, model: str, observation: Observation) -> dict[str, object]:
    names = {"model": model, "id": observation.id, "asset": observation.asset}
    return {"number": number, "microseconds": microseconds(observation.time), **names}


def _insert(connection: sql.Connection, model: str, new: Observation, revision: int) -> None:
    labels = {k: value for k, value in new.measured.items() if isinstance(value, str)}
    row = _key_columns(new.number, model, new) | {
        "features": json.dumps([new.features, labels] if labels else new.features),
        "units": json.dumps(new.units),
        "history": new.history,
        "received": new.received and microseconds(new.received),
        "source": new.source and to_json(new.source),
    }
    connection.execute(observations.insert(), row)
    numbers = new.measured | dict.fromkeys(labels, 0)
    measured = [{"output": name, "value": value} for name, value in numbers.items()]
    connection.execute(values.insert().values(number=new.number), measured)
    _update_asset(connection, model, new.asset, 1, revision=revision)
    note_delay(connection, model, new.recipe[0])


def _with_id(model: str, key: str) -> sql.Select[Any]:
    return observations.select().where(_row.model == model, _row.id == key)


def _page_query(
    table: sql.Table, selection: Selection, after: Position | None, limit: int, oldest_first: bool
) -> sql.Select[Any]:
    order = table.c.microseconds, table.c.number
    query = table.select().where(*where(table, selection)).limit(limit)
    if after is not None:
        position = sql.tuple_(*order)
        query = query.where(position > after if oldest_first else position < after)
    return query.order_by(*(column.asc() if oldest_first else column.desc() for column in order))


def _read(connection: sql.Connection, query: sql.Select[Any], oldest_first: bool = False) -> Page:
    """Runs a query on the observations, joined with their measured values."""
    chosen, page = query.subquery(), dict[Position, Observation]()
    joined = sql.select(values.c.output, values.c.value, chosen).join_from(chosen, values)
    decode, decode_units = msgspec.json.decode, cache(msgspec.json.decode)  # Units seldom differ.
    for row in connection.execute(joined).all():  # One for each measured value.
        output, value, number, _, key, asset, time, features, units, history, received, source = row
        if (observation := page.get((time, number))) is None:
            stored = decode(features)
            readings, labels = stored if isinstance(stored, list) else (stored, {})
            page[time, number] = observation = Observation(
                *(key, asset, from_microseconds(time), readings, labels, decode_units(units)),
                *(history, source and _decode_source(source), number),
                received and from_microseconds(received),
            )
        observation.measured.setdefault(output, value)
    return sorted(page.items(), reverse=not oldest_first)


def _controls(connection: sql.Connection, model: str, asset: str) -> Controls:
    query = sql.select(assets.c.controls).where(assets.c.model == model, assets.c.asset == asset)
    text = connection.scalar(query)
    return msgspec.json.decode(text, type=Controls) if text else NO_CONTROLS


def _refuse_if_withdrawn(connection: sql.Connection, model: str, new: Observation) -> None:
    """A broker may deliver a lab value again, long after an operator has withdrawn it."""
    row = withdrawals.c
    same = row.model == model, row.microseconds == microseconds(new.time), row.id == new.id
    earlier = map(_decode_observation, connection.scalars(sql.select(row.observation).where(*same)))
    if any((old.asset, old.measured) == (new.asset, new.measured) for old in earlier):
        raise ConflictError("This lab value was withdrawn. Restore it, or give it another id.")


def _require_room(connection: sql.Connection, model: str, asset: str, max_assets: int) -> None:
    in_use = assets.c.model == model, (assets.c.observations > 0) | assets.c.controls.is_not(None)
    count = sql.select(sql.func.count()).where(*in_use)
    is_full = connection.execute(count).scalar_one() >= max_assets
    if is_full and not connection.scalar(count.where(assets.c.asset == asset)):
        raise ConflictError(
            f"{model} is at its limit of {max_assets:,} assets. Check the asset's name, withdraw "
            "another's observations, or raise SENSORSERVE_MAX_ASSETS."
        )


def _update_asset(
    connection: sql.Connection, model: str, asset: str, added: int, **columns: object
) -> None:
    """Adds to the asset's count of observations and sets these columns, making its row if new."""
    update = assets.update().where(assets.c.model == model, assets.c.asset == asset)
    update = update.values(observations=assets.c.observations + added, **columns)
    if not connection.execute(update).rowcount:
        row = {"model": model, "asset": asset, "observations": added, **columns}
        connection.execute(assets.insert(), row)
