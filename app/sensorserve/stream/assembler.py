"""Assembles each asset's rows from its tags, and keeps their history."""

import math
from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from sensorserve.common.arrays import Float64Array
from sensorserve.common.conditions import Condition
from sensorserve.common.missing import mark_missing
from sensorserve.stream.plant import Plant
from sensorserve.stream.tags import Tags
from sensorserve.tables.select.where import rows_meeting
from sensorserve.tables.table import number_table

Values = dict[str, float]


@dataclass(frozen=True)
class Row:
    """One asset at one time."""

    readings: Values  # By input, with NaN for a missing one.
    history: Sequence[Values]
    running: bool | None  # None if `running_when` cannot tell.

    def arrays(self, inputs: Sequence[str]) -> tuple[Float64Array, Float64Array]:
        rows = np.array(
            [[each[name] for name in inputs] for each in (*self.history, self.readings)]
        )
        return rows[:-1], rows[-1:]


class Assembler:
    def __init__(self, plant: Plant, tags: Tags) -> None:
        self._assets, self._tags, self.rows_back = plant.assets, tags, 0
        self.sentinels: Collection[float] = ()  # The model's readings that mean none.
        self._history = {name: deque[Values]() for name in plant.assets}
        self._running = {k: None if a.running_when else True for k, a in plant.assets.items()}
        by_text: dict[str, list[str]] = {}
        for name, asset in plant.assets.items():
            if asset.running_when:
                by_text.setdefault(asset.running_when, []).append(name)
        self._conditions = [(Condition(text), names) for text, names in by_text.items()]

    def rows(self, fresh_since: float) -> dict[str, Row]:
        found = {
            name: {key: self._tags.value(at, fresh_since) for key, at in asset.readings.items()}
            for name, asset in self._assets.items()
        }
        for condition, names in self._conditions:
            columns = {key: np.array([found[n][key] for n in names]) for key in condition.columns}
            table = number_table(
                {k: mark_missing(v, [*self.sentinels]).tolist() for k, v in columns.items()}
            )
            for name, holds in zip(names, rows_meeting(condition, table), strict=True):
                # Without its tag a running unit runs on, but a stopped one might start unseen.
                self._running[name] = (self._running[name] or None) if holds is None else holds
        for name in (name for name, running in self._running.items() if not running):
            self._history[name].clear()
        return {
            name: Row(
                {key: found[name][key] for key in asset.inputs},
                [*self._history[name]],
                self._running[name],
            )
            for name, asset in self._assets.items()
        }

    def remember(self, rows: dict[str, Row]) -> None:
        for name, row in rows.items():
            if row.running:
                (history := self._history[name]).append(row.readings)
                while len(history) > self.rows_back:
                    history.popleft()

    def restore(self, asset: str, rows: Sequence[dict[str, float | None]]) -> None:
        """Takes the rows that lead up to the next one from the record, oldest first."""
        inputs = self._assets[asset].inputs
        self._history[asset] = deque(
            {key: math.nan if (value := row.get(key)) is None else value for key in inputs}
            for row in rows
        )

    def forget(self) -> None:
        """Call it after a gap in time, which no window may reach across."""
        for history in self._history.values():
            history.clear()
