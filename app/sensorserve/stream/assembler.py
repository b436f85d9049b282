"""Assembles each asset's row from its tags, and keeps the consecutive rows before it."""

import math
from collections import defaultdict, deque
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

import numpy as np

from sensorserve.common.arrays import Float64Array
from sensorserve.common.conditions import Condition
from sensorserve.common.missing import mark_missing
from sensorserve.common.runs import last_run_length
from sensorserve.feedback.prediction_record import Record
from sensorserve.stream.plant import Plant
from sensorserve.stream.tags import Tags
from sensorserve.tables.select.where import rows_meeting
from sensorserve.tables.table import number_table

_Readings = dict[str, float]  # By input, with NaN for a missing one.
_Earlier = Mapping[str, float | None]  # From the prediction log, a missing one is None or absent.


@dataclass(frozen=True)
class Row:
    """One asset's readings at one tick."""

    readings: _Readings
    history: Sequence[_Earlier]
    running: bool | None  # None if `running_when` cannot tell.

    def arrays(self, inputs: Sequence[str]) -> tuple[Float64Array, Float64Array]:
        """Returns the history and the row as arrays, with these columns."""
        rows = np.array([[*map(r.get, inputs)] for r in (*self.history, self.readings)], float)
        return rows[:-1], rows[-1:]


class Assembler:
    """Builds the rows of every asset. A history never spans a gap in time or a stop of the unit."""

    def __init__(self, plant: Plant, tags: Tags) -> None:
        self.rows_back = 0  # How many rows a history keeps.
        self.missing_values: Collection[float] = ()  # The model's codes for a missing reading.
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
        readings = {
            name: {key: self._tags.value(tag, fresh_since) for key, tag in asset.readings.items()}
            for name, asset in self._assets.items()
        }
        self._update_running(readings)
        rows = {}
        for name, asset in self._assets.items():
            inputs = {key: readings[name][key] for key in asset.inputs}
            rows[name] = Row(inputs, [*self._history[name]], self._running[name])
        return rows

    def advance(self, tick: float, period: float, fresh_since: float) -> dict[str, Row]:
        """Returns `rows` at a multiple of the period, and adds them to the histories."""
        if last_run_length(np.array([self._history_end, tick]), period) == 1:
            self.clear_histories()  # The process was held up, or the clock was set.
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
        count = last_run_length(np.array([*seconds, tick + period]), period) - 1
        self._history_end = tick
        kept = records[len(records) - min(count, self.rows_back) :]
        self._history[name] = deque(record.features for record in kept)

    def clear_histories(self) -> None:
        """Empties every history."""
        for history in self._history.values():
            history.clear()

    def _update_running(self, readings: dict[str, _Readings]) -> None:
        for condition, names in self._conditions:
            columns = {
                k: np.array([readings[name][k] for name in names]) for k in condition.columns
            }
            table = number_table(
                {k: mark_missing(v, [*self.missing_values]).tolist() for k, v in columns.items()}
            )
            for name, holds in zip(names, rows_meeting(condition, table), strict=True):
                # Without its tag, a running unit runs on. A stopped one might have started.
                self._running[name] = (self._running[name] or None) if holds is None else holds
                if not self._running[name]:
                    self._history[name].clear()


def _is_sign_off(record: Record) -> bool:
    """Returns whether a stream wrote it as it was stopped: with no answer, between two ticks."""
    nearest_tick = round(record.time.timestamp() / record.period) * record.period
    return record.version is None and record.time != datetime.fromtimestamp(nearest_tick, UTC)
