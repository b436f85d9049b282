"""Assembles each asset's row from its tags, and keeps the consecutive rows before it."""

import math
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import compress

import numpy as np

from sensorserve.common.arrays import Float64Array
from sensorserve.common.conditions import Condition
from sensorserve.common.missing import mark_missing
from sensorserve.common.runs import row_places, row_strides
from sensorserve.feedback.prediction_record import Record
from sensorserve.inference.windows import Fleet
from sensorserve.model.card import Column, ModelCard
from sensorserve.model.running import RunningCondition
from sensorserve.stream.frozen import FrozenSensors
from sensorserve.stream.plant import Plant
from sensorserve.stream.tags.values import Tags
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
    usable: _Earlier  # Without those that are frozen, as in the history.
    history: Sequence[_Earlier]
    running: bool | None  # None if `running_when` cannot tell.
    frozen: list[str]  # The inputs that are frozen in some row of its window.
    held: list[str]  # Those that give the frozen check no new reading.
    is_silent: bool  # Whether its source is, so that the values that it holds may be out of date.
    refusal: str | None  # Why an input could not hold its value, which is now missing.


def as_fleet(rows: Sequence[Row], card: ModelCard) -> Fleet:
    """Returns a series for each row. A value that this version cannot hold is a missing one."""
    history = _as_array([earlier for row in rows for earlier in row.history], card)
    readings = _as_array([row.usable for row in rows], card)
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
        self.repeat_limits: Mapping[str, int] = {}  # By input, for the frozen check.
        self._assets, self._tags = plant.assets, tags
        self._frozen = {name: FrozenSensors() for name in plant.assets}
        self._counted = {name: dict[str, int]() for name in plant.assets}  # The readings' serials.
        self._history = {name: deque[_Earlier]() for name in plant.assets}
        self._history_end = math.nan  # The time of the last row of every history.
        self._running: dict[str, bool | None] = dict.fromkeys(plant.assets, True)
        assets_by_condition = defaultdict(list)
        for name, asset in plant.assets.items():
            if asset.running_when:
                assets_by_condition[asset.running_when].append(name)
                self._running[name] = None
        self._conditions = [(Condition(text), names) for text, names in assets_by_condition.items()]

    def rows(self, fresh_since: float, *, advances: bool = False) -> dict[str, Row]:
        """Returns each asset's row of latest readings. `fresh_since` is on the monotonic clock."""
        why_silent = self._tags.liveness.why_silent
        silences = {name: why_silent(name, fresh_since) for name in self._assets}
        self._update_running(fresh_since, silences)
        columns = {column.name: column for column in self.card.inputs} if self.card else {}
        value = self._tags.value
        readings = {
            name: {k: value(tag, fresh_since, columns.get(k)) for k, tag in asset.inputs.items()}
            for name, asset in self._assets.items()
        }
        refusals = self._blank_misfits(readings)
        for name in self._stopped_for_the_model(readings):  # Its zeros are no frozen sensors.
            self._frozen[name].clear()
        return {
            name: self._row(
                name, inputs, silences[name], refusals.get(name), fresh_since, advances=advances
            )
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
        self._history_end, rows = tick, self.rows(fresh_since, advances=True)
        for name, row in rows.items():
            if row.running:
                (history := self._history[name]).append(row.usable)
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
        self._clear(name)
        limits, rows = self._limits(name), dict[int, _Earlier]()
        for place, record in zip(places[first:], records[first:], strict=False):
            frozen = self._frozen[name].check(record.features, record.held, limits, advances=True)
            rows[place] = {**record.features, **dict.fromkeys(frozen.now)}
        kept = range(max(places[first], places[-1] - self.rows_back), places[-1])
        self._history_end, self._history[name] = tick, deque(rows.get(i, _BLANK) for i in kept)

    def clear_histories(self) -> None:
        """Empties every history."""
        for name in self._history:
            self._clear(name)

    def _clear(self, name: str) -> None:
        self._history[name].clear()
        self._frozen[name].clear()

    def _limits(self, name: str) -> Mapping[str, int]:
        """Returns the limits on repeats of an asset's inputs. A steady one has none."""
        if steady := self._assets[name].steady:
            return {key: limit for key, limit in self.repeat_limits.items() if key not in steady}
        return self.repeat_limits

    def _row(
        self,
        name: str,
        readings: _Readings,
        silence: str | None,
        refusal: str | None,
        fresh_since: float,
        *,
        advances: bool,
    ) -> Row:
        asset, tags, counted = self._assets[name], self._tags, self._counted[name]
        serials = {key: tags.serial(tag) for key, tag in asset.inputs.items()}
        held = [k for k, serial in serials.items() if serial == counted.get(k) or k in asset.steady]
        limits = self._limits(name) if self._running[name] else {}
        frozen = self._frozen[name].check(readings, held, limits, advances=advances)
        if advances:
            self._counted[name] = serials
        window = self.card.window if self.card else 1
        in_window = [key for key, rows in frozen.rows_ago.items() if rows < window]
        # With no value that holds, a silent source leaves only missing readings.
        if silence and not asset.alive and not any(map(tags.holds, asset.readings.values())):
            silence = None
        if silence and self._tags.has_listened(fresh_since):
            tags.warn_once(name, f"is uncertain while this lasts. {silence}")
        usable = readings | dict.fromkeys(frozen.now, math.nan) if frozen.now else readings
        history, held = [*self._history[name]], held if advances else [*readings]
        return Row(
            readings, usable, history, self._running[name], in_window, held, bool(silence), refusal
        )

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

    def _stopped_for_the_model(self, readings: dict[str, _Readings]) -> Iterable[str]:
        if not (self.card and self.repeat_limits and (condition := RunningCondition.of(self.card))):
            return ()
        values = self.card.mark_missing(_as_array([*readings.values()], self.card))
        return compress(readings, condition.test(values).fails)

    def _update_running(self, fresh_since: float, silences: Mapping[str, str | None]) -> None:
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
                values = np.array(
                    [self._tags.value(t, fresh_since, number, holds=True) for t in tags]
                )
                columns[key] = mark_missing(values, sentinels.get(key, shared)).tolist()
            table = number_table(columns)
            for name, holds in zip(names, rows_meeting(condition, table), strict=True):
                # Without word of it, a running unit runs on. A stopped one might have started.
                holds = None if silences[name] and not holds else holds
                self._running[name] = (self._running[name] or None) if holds is None else holds
                if not self._running[name]:
                    self._clear(name)


def _is_sign_off(record: Record) -> bool:
    """Returns whether a stream wrote it as it was stopped: with no answer, between two ticks."""
    nearest_tick = round(record.time.timestamp() / record.period) * record.period
    return record.version is None and record.time != datetime.fromtimestamp(nearest_tick, UTC)
