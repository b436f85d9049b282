"""Reads a pandas or Polars frame as `sensorserve predict` reads a file, and answers with a frame.

pandas is never imported here: a caller that passes its frames has imported it already.
"""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from sensorserve.client import assets
from sensorserve.client.assets import Ids
from sensorserve.client.batch import Batch, Warnings
from sensorserve.client.errors import InvalidRequestError, SeveralAssetsError
from sensorserve.client.frame_columns import (
    as_polars,
    column_at,
    find_positions,
    frame_headers,
    frame_readings,
    index_levels,
)
from sensorserve.client.frame_times import (
    concat_times,
    dates_in_seconds,
    find_runs,
    holds_times,
    read_timeline,
    unclear_count,
)
from sensorserve.client.source import Source
from sensorserve.common.arrays import Float64Array, Indices
from sensorserve.common.asset_names import is_asset_name
from sensorserve.common.units import names_and_units
from sensorserve.inference.result import (
    QUALITIES,
    InferenceResult,
    flag_texts,
    number_columns,
    with_unique_names,
)
from sensorserve.model.card import Column, ModelCard
from sensorserve.tables.columns.roles import is_remark
from sensorserve.tables.errors import TableError
from sensorserve.tables.time.counters import find_counter
from sensorserve.tables.time.names import CLOCK_IN_NAME, is_counter_name, is_sure_counter_name
from sensorserve.tables.time.timeline import Timeline

_SAMPLE_ROWS = 200  # Enough to recognise a column of timestamps.
_TEXT_TYPES = pl.String, pl.Categorical, pl.Enum


class FrameSource(Source):
    """A frame's rows. Its times and its assets may be in columns, or in a pandas index."""

    def __init__(
        self, frame: Any, card: ModelCard, argument: str, readings: Float64Array | None = None
    ) -> None:
        """Reads the frame. With `readings`, it stands for pandas rows, which an array answers."""
        self.frame, self._headers = frame, frame_headers(frame)
        self._gives_frame = readings is None
        if readings is None:
            readings = frame_readings(frame, self._headers, card, argument)
        super().__init__(frame, readings, card, argument)
        self._inputs, self._outputs = (
            {i: column for column in side for i in find_positions(self._headers, column.name)}
            for side in (card.inputs, card.outputs)
        )
        self._asset_column: Any = None

    @property
    def has_clock(self) -> bool:  # type: ignore[override]
        """Whether the frame has times."""
        return bool(self.times.width)

    def batch(self, rows_back: int) -> Batch:
        """Returns a batch with no runs yet, which answers with a frame."""
        return _FrameBatch(self.card, [], rows_back, with_flags=self._gives_frame, source=self)

    def names(self) -> list[Any]:
        """Returns the names of the columns, and then those of the index's levels."""
        return [*self.frame.columns, *self._levels]

    def values(self, name: Any) -> Any:
        """Returns a column, or else a level of the index."""
        if (columns := [*self.frame.columns]).count(name) > 1:
            raise InvalidRequestError(f"`{self.argument}` has more than one column {name!r}.")
        return column_at(self.frame, columns.index(name)) if name in columns else self._levels[name]

    def asset_ids(self, name: Any) -> Ids:
        """Returns each row's asset, and leaves that column out of the search for times."""
        self._asset_column = name
        return super().asset_ids(name)

    def refuse_several_assets(self, history: Source | None = None) -> None:
        """Also goes by how a column's values repeat, and by times that repeat or restart."""
        super().refuse_several_assets(history)
        if len(self.frame) < 3:
            return
        for name, ids, as_input in self.id_columns(any_name=True):
            if len(ids.texts) < 2 or ids.has_fractions:
                continue
            clock, is_timed = self._clock
            divides = clock is not None and assets.divides_clock(ids, clock)
            is_group = name in self._levels and len(self._levels) > 1 and not is_timed
            is_group = is_group and name == next(iter(self._levels)) and ids.is_stacked
            if divides or is_group or assets.has_fleet_layout(ids, as_input, is_timed=is_timed):
                raise assets.several_assets(self.argument, name, ids)
        if (counts := find_counter(self._counters.values(), None)) is not None:
            steps = counts.cast(pl.Float64).diff().drop_nulls()
            restarts = (steps < 0).any() and 2 * (steps > 0).sum() > len(steps)
            if restarts and counts.n_unique() < len(counts) and not self._clock[1]:
                raise SeveralAssetsError(self.argument, f"{counts.name!r} restarts")

    def unclear_order(self) -> str | None:
        """Says why the frame's counts cannot order its rows, unless it has times that do."""
        if not self._counters or not len(self.frame):
            return None
        cause = unclear_count([*self._counters.values()], self.ids.codes if self.ids else None)
        return None if cause is None or self._clock[1] else cause

    def has_own_times(self) -> bool:
        """Returns whether each row has a time that no other row has."""
        clock, is_timed = self._clock
        return is_timed and (clock is None or len(np.unique(clock)) == len(clock))

    def id_columns(self, *, any_name: bool) -> Iterator[tuple[Any, Ids, Column | None]]:
        """Yields each column and level of text or whole numbers that has no other known use."""
        fields, inputs = self._headers.fields, {column.name: column for column in self.card.inputs}
        columns = [
            (self.frame.columns[i], i, self._inputs.get(i))
            for i, field in enumerate(fields)
            if i not in self._outputs and not is_remark(field)
        ]
        levels = [(name, None, inputs.get(name)) for name in self._levels]
        for name, position, as_input in [*columns, *levels]:
            if not is_asset_name(text := str(name).strip()):
                is_sensor = as_input and not as_input.is_discrete
                if not any_name or is_sensor or assets.is_condition_name(text):
                    continue
                if position in self._time_columns or name in self._counters:
                    continue
            values = self._levels[name] if position is None else column_at(self.frame, position)
            if position is None and (name == self._time_level or _is_row_index(self.frame)):
                continue
            if _may_hold_ids(text, as_polars(_take(values, self._sample))):
                yield name, Ids.of_any(values), as_input

    def runs(self, codes: Indices) -> tuple[Indices, Indices]:
        """Returns the rows by asset and in time order, and their strides: 0 starts a run."""
        self._check_order()
        runs = find_runs(self.times, codes, self.card, is_fleet=self.ids is not None)
        return runs or super().runs(codes)

    def runs_after(
        self, history: Source, history_codes: Indices, codes: Indices
    ) -> tuple[Indices, Indices] | None:
        """Lets the times decide which rows of the history lead up to which of the frame."""
        if not (isinstance(history, FrameSource) and history.has_clock and self.has_clock):
            return None
        history._check_order()
        self._check_order()
        times, codes = self._times_after(history), np.append(history_codes, codes)
        find = partial(find_runs, times, codes, self.card, is_fleet=self.ids is not None)
        if runs := find():
            return runs
        # Where the two overlap, their clock may not look like one.
        for timeline in filter(None, (history._timeline, self._timeline)):
            if all(map(frame_headers(times).get, timeline.columns)):
                return find(named=timeline.columns)
        return None

    def _check_order(self) -> None:
        if cause := self.unclear_order():
            raise InvalidRequestError(
                f"In `{self.argument}`, {cause}. Give each asset an id of its own and its rows "
                "their times or, if they come oldest first, leave that column out."
            )

    def _times_after(self, history: "FrameSource") -> pl.DataFrame:
        """The history's times and then the frame's, from the same columns if they have them."""
        earlier, later = history.times, self.times
        shared = [name for name in later.columns if name in earlier.columns]
        dated = [{*times.select(~pl.selectors.numeric()).columns} for times in (earlier, later)]
        if history._stamps.width and self._stamps.width and (dated[0] != dated[1] or not shared):
            return concat_times(history._stamps, self._stamps, self.card.time_zone)
        return concat_times(earlier.select(shared), later.select(shared), self.card.time_zone)

    @cached_property
    def kept_columns(self) -> list[int]:
        """The positions of the columns that the answer repeats: the rows' assets and times."""
        return [
            i
            for i, name in enumerate(self.frame.columns)
            if i in self._time_columns
            or (self._asset_column is not None and name == self._asset_column)
            or (self.ids and name in self._counters and i not in self._inputs)
        ]

    @cached_property
    def times(self) -> pl.DataFrame:
        """The rows' times, and the numbers that may be a clock, such as a count of cycles."""
        stamps = self._stamps
        if self._time_level is not None:
            return stamps
        return pl.DataFrame({c.name: c for c in [*self._clock_numbers.values(), *stamps]})

    @cached_property
    def _stamps(self) -> pl.DataFrame:
        """The times in the index or else in the columns."""
        if (level := self._time_level) is not None:
            name = "index" if isinstance(level, int) else str(level)
            return pl.DataFrame({name: as_polars(self._levels[level])})
        fields, frame = self._headers.fields, self.frame
        return pl.DataFrame(
            {fields[i].header: as_polars(column_at(frame, i)) for i in self._time_columns}
        )

    @cached_property
    def _timeline(self) -> Timeline | None:
        """The times or the counts, read as one series."""
        try:
            return read_timeline(self.times)
        except TableError:  # `runs` reports it.
            return None

    @cached_property
    def _levels(self) -> dict[Any, Any]:
        outputs = {column.name for column in self.card.outputs} - {self._asset_column}
        outputs -= {column.name for column in self.card.inputs}
        return {name: v for name, v in index_levels(self.frame).items() if name not in outputs}

    @cached_property
    def _sample(self) -> Indices:
        """Some rows of one asset."""
        if self.ids is None or not len(self.frame):
            return np.arange(min(len(self.frame), _SAMPLE_ROWS))
        codes = self.ids.codes
        return np.flatnonzero(codes == np.bincount(codes + 1).argmax() - 1)[:_SAMPLE_ROWS]

    def _holds_times(self, name: Any, label: str, values: Any) -> bool:
        is_asset = self._asset_column is not None and name == self._asset_column
        return not is_asset and holds_times(label, as_polars(_take(values, self._sample)))

    @cached_property
    def _time_columns(self) -> list[int]:
        fields, modelled = self._headers.fields, self._inputs | self._outputs
        others = {field.name: i for i, field in enumerate(fields) if i not in modelled}
        return [
            i
            for name, i in others.items()
            if self._holds_times(self.frame.columns[i], name, column_at(self.frame, i))
        ]

    @cached_property
    def _time_level(self) -> Any:
        for name, level in self._levels.items():
            if self._holds_times(name, "index" if isinstance(name, int) else str(name), level):
                return name
        return None

    @cached_property
    def _clock_numbers(self) -> dict[Any, pl.Series]:
        """The columns and levels of numbers that are named as a clock or a counter is."""
        columns, headers = {}, [str(key).strip() for key in self.names()]
        bare = names_and_units(headers)
        for i, (key, header, (name, _)) in enumerate(zip(self.names(), headers, bare, strict=True)):
            is_named = is_counter_name(name) or (
                CLOCK_IN_NAME.search(name) and i not in self._inputs
            )
            if not is_named or key == self._asset_column or i in self._outputs:
                continue
            is_column = i < len(self.frame.columns)
            values = numbers = as_polars(
                column_at(self.frame, i) if is_column else self._levels[key]
            )
            if values.dtype in _TEXT_TYPES:
                numbers = values.cast(pl.String).str.strip_chars().cast(pl.Float64, strict=False)
            if numbers.dtype.is_numeric() and 2 * numbers.count() > values.count():
                columns[key] = numbers.alias(header)
        return columns

    @cached_property
    def _counters(self) -> dict[Any, pl.Series]:
        """The numbers that may count time, by header. Each is named without its unit."""
        numbers = self._clock_numbers
        bare = names_and_units([column.name for column in numbers.values()])
        return {
            key: column.alias(name)
            for (key, column), (name, _) in zip(numbers.items(), bare, strict=True)
            if is_counter_name(name)
        }

    @cached_property
    def _clock(self) -> tuple[Float64Array | None, bool]:
        """The times or the counts that may repeat for each asset, and whether they are times."""
        if self._stamps.dtypes == [pl.Datetime] and self._stamps.to_series().is_unique().all():
            return None, True
        if (timeline := self._timeline) and timeline.by_order:
            return timeline.first_guess, not timeline.is_counter
        numbered = (as_polars(level) for level in self._levels.values() if level.dtype.kind in "iu")
        named = sorted(self._counters.values(), key=lambda c: not is_sure_counter_name(c.name))
        counts = named[:1] or [*numbered][-1:]
        return counts[0].cast(pl.Float64).to_numpy() if counts else None, False


@dataclass(kw_only=True)
class _FrameBatch(Batch):
    source: FrameSource

    def seconds(self) -> Float64Array | None:
        return dates_in_seconds(self.source.times, self.card.time_zone)

    def answer(self, model: str, result: InferenceResult, warnings: Warnings) -> Any:
        if not self.with_flags:
            return super().answer(model, result, warnings)
        frame, kept = self.source.frame, self.source.kept_columns
        outputs = number_columns(self.card, result)
        types = {column.name: column.type for column in self.card.outputs if column.is_discrete}
        # For each column of text: every row's index into its distinct texts, and those texts.
        labels: dict[str, tuple[NDArray[Any], Any]] = {
            "quality": (result.quality, QUALITIES),
            "flags": flag_texts(self.card, result),
        }
        if isinstance(frame, pl.DataFrame):
            columns = [(frame.columns[i], frame.to_series(i)) for i in kept]
            for name, values in outputs:
                dtype = {"category": pl.String, "integer": pl.Int64}.get(types.get(name, ""))
                columns.append((name, pl.Series(values=values, dtype=dtype, nan_to_null=True)))
            for name, (indices, texts) in labels.items():
                columns.append((name, pl.Series(texts, dtype=pl.String).gather(indices)))
            return pl.DataFrame(_named(columns, len(kept)))
        pandas = sys.modules["pandas"]
        arrays = [(frame.columns[i], frame.iloc[:, i].array) for i in kept]
        for name, values in outputs:
            if types.get(name) == "category":
                values = _pandas_text(values)[:-1]
            arrays.append(
                (name, pandas.array(values, "Int64") if types.get(name) == "integer" else values)
            )
        arrays += [(name, _pandas_text(texts).take(i)) for name, (i, texts) in labels.items()]
        return pandas.DataFrame(_named(arrays, len(kept)), index=frame.index)


def _named(columns: list[tuple[Any, Any]], kept: int) -> dict[Any, Any]:
    """Names an answer's columns. The first `kept` are the caller's, and give way to the others."""
    named = [*with_unique_names(columns[kept:] + columns[:kept]).items()]
    return dict(named[len(named) - kept :] + named[: len(named) - kept])


def _pandas_text(texts: Any) -> Any:
    """Returns pandas' own array of text, with a last "" that makes it so even if all are None."""
    return sys.modules["pandas"].Series([*texts, ""]).array


def _take(values: Any, rows: Indices) -> Any:
    return values.gather(rows) if isinstance(values, pl.Series) else values.take(rows)


def _is_row_index(frame: Any) -> bool:
    """Returns whether a pandas index only numbers the rows, as integers with no name do."""
    return frame.index.name is None and frame.index.dtype.kind in "iu"


def _may_hold_ids(name: str, sample: pl.Series) -> bool:
    if sample.dtype.is_float():
        repeats = is_asset_name(name) and 2 * sample.n_unique() <= len(sample)
        return repeats or bool((sample.fill_nan(None) % 1 == 0).all())
    return sample.dtype.is_integer() or sample.dtype in _TEXT_TYPES
