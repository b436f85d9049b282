"""Puts a frame's rows in time order, asset by asset, and finds their runs."""

from dataclasses import replace

import numpy as np
import polars as pl

from sensorserve.client.errors import InvalidRequestError
from sensorserve.common.arrays import Float64Array, Indices, Mask
from sensorserve.tables.columns.roles import is_time_or_asset
from sensorserve.tables.columns.time_columns import find_timeline
from sensorserve.tables.errors import TableError
from sensorserve.tables.options import ReadOptions
from sensorserve.tables.read import table_of_frame
from sensorserve.tables.reshape.concat import History, combine
from sensorserve.tables.table import Field, Table
from sensorserve.tables.time.names import is_counter_name
from sensorserve.tables.time.timeline import Timeline
from sensorserve.tables.time.timestamps import DATE_ORDERS


def holds_times(name: str, sample: pl.Series) -> bool:
    """Returns whether a column says when its rows were taken, going by some of one asset's."""
    if sample.dtype.is_temporal():
        return True
    table = table_of_frame(pl.DataFrame({name: sample}), timeline=False)
    return any(map(is_time_or_asset, table.fields))


def read_timeline(times: pl.DataFrame, assets: pl.Series | None = None) -> Timeline | None:
    """Returns the rows' times, if the columns hold any."""
    if not times.width:
        return None
    times = times.with_columns(pl.selectors.duration() + pl.datetime(2000, 1, 1))
    lines = pl.int_range(1, len(times) + 1, eager=True)
    return find_timeline(table_of_frame(times, timeline=False), lines, ReadOptions(), assets)


def find_runs(
    times: pl.DataFrame, codes: Indices, period: float | None, *, is_fleet: bool
) -> tuple[Indices, Mask] | None:
    """Returns the rows by asset and in time order, and which start a run. None is for no times."""
    if not times.width:
        return None
    # A time of day, or a numeric clock, can be read only from one asset's rows after another's.
    by_asset = codes.argsort(kind="stable")
    times, codes = times[by_asset] if is_fleet else times, codes[by_asset]
    assets = pl.Series(codes).cast(pl.String)
    try:
        timeline = read_timeline(times, assets if is_fleet else None)
        if (timeline := timeline or (_counter(times, codes) if is_fleet else None)) is None:
            return None
        field = Field(name="", header="", kind="text", values=assets)
        fields = [replace(field, role="asset") if is_fleet else field]
        table = Table("The frame", fields, [], timeline)
        if is_fleet and timeline.kind != "dates":
            whole = History(table, np.arange(len(codes)), np.ones(len(codes), bool))
            history = whole.take(_clock_order(timeline.first_guess, codes))
        else:
            history = combine([table])
        history, runs = history.in_runs(period)
    except TableError as error:
        whose = "each asset's rows" if is_fleet else "one asset's rows, or `asset_column`"
        raise InvalidRequestError(
            f"{error} Give {whose}, at the model's period, with their times in one column of "
            "datetimes."
        ) from None
    starts = np.zeros(len(codes), bool)
    starts[[run.start for run in runs]] = True
    return by_asset[history.order], starts


def concat_times(earlier: pl.DataFrame, later: pl.DataFrame) -> pl.DataFrame:
    """Puts the times of the history before those of the rows, whatever their columns' names."""
    if [t.is_temporal() for t in earlier.dtypes] != [t.is_temporal() for t in later.dtypes]:
        raise InvalidRequestError(
            f"The times of `history`, in {earlier.columns}, and of `rows`, in {later.columns}, "
            "are of different types. Give each one column of datetimes."
        )
    earlier = earlier.rename(dict(zip(earlier.columns, later.columns, strict=True)))
    if earlier.dtypes != later.dtypes:
        in_utc = pl.selectors.datetime().dt.convert_time_zone("UTC")
        earlier, later = earlier.with_columns(in_utc), later.with_columns(in_utc)
    return pl.concat([earlier, later], how="vertical_relaxed")


def _counter(times: pl.DataFrame, codes: Indices) -> Timeline | None:
    """Takes a counter for the clock, unless it has several rows for each count."""
    for column in times:
        if column.dtype.is_numeric() and is_counter_name(column.name):
            counts = column.cast(pl.Float64).to_numpy()
            steps = np.diff(counts)[np.diff(codes) == 0]
            if 2 * np.count_nonzero(steps == 0) < len(steps) and not np.isnan(counts).all():
                by_order = dict.fromkeys(DATE_ORDERS, counts)
                return Timeline(
                    source="The frame", columns=(column.name,), by_order=by_order, kind="elapsed"
                )
    return None


def _clock_order(clock: Float64Array, codes: Indices) -> Indices:
    """Sorts each asset's rows by a clock without dates. If that restarts, they keep their order."""
    order, same_asset = np.lexsort((clock, codes)), np.diff(codes) == 0
    is_repeat = same_asset & (np.diff(clock[order]) == 0)
    steps = np.diff(clock) * same_asset
    rising, falling = np.bincount(codes[1:], steps > 0), np.bincount(codes[1:], steps < 0)
    restarts = np.unique(codes[1:][is_repeat])
    restarts = restarts[rising[restarts] >= 2 * falling[restarts]]
    return np.where(np.isin(codes, restarts), np.arange(len(codes)), order)
