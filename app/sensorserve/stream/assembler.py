"""Assembles each asset's row from its tags, and keeps the consecutive rows before it."""

import math
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

import numpy as np

from sensorserve.common.arrays import Float64Array
from sensorserve.common.conditions import Condition
from sensorserve.common.missing import mark_missing
from sensorserve.common.runs import row_places, row_strides
from sensorserve.feedback.prediction_record import Record
from sensorserve.inference.windows import Fleet
from sensorserve.model.card import Column, ModelCard
from sensorserve.stream.plant import Plant
from sensorserve.stream.tags import Tags
from sensorserve.tables.select.where import rows_meeting
from sensorserve.tables.table import number_table

STOPPED = "The unit is stopped."  # A record's reason.

_Readings = dict[str, float | str]  # By input, with text for a category and NaN for a missing one.
_Earlier = Mapping[str, float | str | None]  # In a record, a missing one is None or absent.
_BLANK: _Earlier = {}


@dataclass(frozen=True)
class Row:
    """One asset's readings at one tick."""

    readings: _Readings
    history: Sequence[_Earlier]
    running: bool | None  # None if `running_when` cannot tell.
    refusal: str | None = None  # Why an input could not hold its value, which is now missing.


def as_fleet(rows: Sequence[Row], card: ModelCard) -> Fleet:
    """Returns a series for each row. A value that this version cannot hold is a missing one."""
    history = _as_array([earlier for row in rows for earlier in row.history], card)
    readings = _as_array([row.readings for row in rows], card)
    for array in (history, readings) if card.exact_inputs else ():
        array[card.misfits(array)] = np.nan
    return Fleet(history, readings, np.array([(len(row.history), 1) for row in rows]))


def _as_array(rows: Sequence[_Earlier], card: ModelCard) -> Float64Array:
    array = np.empty((len(rows), len(card.inputs)))
    for i, column in enumerate(card.inputs):
        values = [row.get(column.name) for row in rows]
        if column.labels:
            array[:, i] = [*map(column.index_of, values)]
        else:  # An earlier version may have had a category of this name.
            array[:, i] = np.array([None if isinstance(v, str) else v for v in values], float)
    return array


class Assembler:
    """Builds the rows of every asset. A history spans no stop, and no gap but in an average."""

    def __init__(self, plant: Plant, tags: Tags) -> None:
        self.rows_back = 0  # How many rows a history keeps.
        self.card: ModelCard | None = None  # The live version's, once it is known.
        self._assets, self._tags = plant.assets, tags
        self._history = {name: deque[_Earlier]() for name in plant.assets}
        self._history_end = math.nan  # The time of the last row of every history.
        self._running: dict[str, bool | None] = dict.fromkeys(plant.assets, True)
        assets_by_condition = defaultdict(list)
        for name, asset in plant.assets.items():
            if asset.running_when:
                assets_by_condition[asset.running_when].append(name)
                self._running[name] = None
        self._conditions = [(Condition(text), names) for text, names in assets_by_condition.items()]

    def rows(self, fresh_since: float) -> dict[str, Row]:
        """Returns each asset's row of latest readings. Those before `fresh_since` are missing."""
        self._update_running(fresh_since)
        columns = {column.name: column for column in self.card.inputs} if self.card else {}
        value = self._tags.value
        readings = {
            name: {k: value(tag, fresh_since, columns.get(k)) for k, tag in asset.inputs.items()}
            for name, asset in self._assets.items()
        }
        refusals = self._blank_misfits(readings)
        return {
            name: Row(inputs, [*self._history[name]], self._running[name], refusals.get(name))
            for name, inputs in readings.items()
        }

    def advance(self, tick: float, period: float, fresh_since: float) -> dict[str, Row]:
        """Returns `rows` at a multiple of the period, and adds them to the histories."""
        missed = np.rint((tick - self._history_end) / period) - 1  # As when the process is held up.
        if not 0 <= missed <= self._averaged_rows // 2:
            self.clear_histories()
        elif missed:
            for history in filter(None, self._history.values()):
                history.extend([_BLANK] * int(missed))
        self._history_end, rows = tick, self.rows(fresh_since)
        for name, row in rows.items():
            if row.running:
                (history := self._history[name]).append(row.readings)
                while len(history) > self.rows_back:
                    history.popleft()
        return rows

    def restore(self, name: str, records: Sequence[Record], tick: float, period: float) -> None:
        """Reloads the consecutive rows that end at `tick` from an asset's records, oldest first."""
        asset = self._assets[name]
        records = [record for record in records if not (record.running and _is_sign_off(record))]
        # A record says `running` also when `running_when` could not tell. Only an answer proves it.
        seconds = [
            record.time.timestamp()
            if record.running and (record.version or not asset.running_when)
            else math.nan
            for record in records
        ]
        strides = row_strides(np.array([*seconds, tick + period]), period, self._averaged_rows)
        first, places = np.flatnonzero(strides == 0)[-1], row_places(strides).tolist()
        rows = {place: record.features for place, record in zip(places, records, strict=False)}
        kept = range(max(places[first], places[-1] - self.rows_back), places[-1])
        self._history_end, self._history[name] = tick, deque(rows.get(i, _BLANK) for i in kept)

    def clear_histories(self) -> None:
        """Empties every history."""
        for history in self._history.values():
            history.clear()

    @property
    def _averaged_rows(self) -> int:
        return self.card.averaged_rows if self.card else 1

    def _blank_misfits(self, readings: dict[str, _Readings]) -> dict[str, str]:
        """Makes each value missing that its input cannot hold, and returns the reasons by asset."""
        if not (self.card and self.card.exact_inputs):
            return {}
        names, values, refusals = [*readings], _as_array([*readings.values()], self.card), {}
        for row, i in np.argwhere(self.card.misfits(values)).tolist():
            name, column = names[row], self.card.inputs[i]
            readings[name][column.name], refusals[name] = math.nan, column.refusal(values[row, i])
            tag = self._assets[name].inputs[column.name]
            self._tags.warn_once(tag, f"counts as bad: {column.name} cannot hold its value")
        return refusals

    def _update_running(self, fresh_since: float) -> None:
        card = self.card
        sentinels = (
            {column.name: card.sentinels_of(column) for column in card.inputs} if card else {}
        )
        shared = card.missing_values if card else []
        for condition, names in self._conditions:
            columns = {}
            for key in condition.columns:
                number = Column(name=key, mean=0, scale=1)
                tags = (self._assets[name].readings[key] for name in names)
                values = np.array([self._tags.value(tag, fresh_since, number) for tag in tags])
                columns[key] = mark_missing(values, sentinels.get(key, shared)).tolist()
            table = number_table(columns)
            for name, holds in zip(names, rows_meeting(condition, table), strict=True):
                # Without its tag, a running unit runs on. A stopped one might have started.
                self._running[name] = (self._running[name] or None) if holds is None else holds
                if not self._running[name]:
                    self._history[name].clear()


def _is_sign_off(record: Record) -> bool:
    """Returns whether a stream wrote it as it was stopped: with no answer, between two ticks."""
    nearest_tick = round(record.time.timestamp() / record.period) * record.period
    return record.version is None and record.time != datetime.fromtimestamp(nearest_tick, UTC)
