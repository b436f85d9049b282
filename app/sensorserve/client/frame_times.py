"""Puts a frame's rows in time order, asset by asset, and finds their runs."""

from dataclasses import replace

import numpy as np
import polars as pl

from sensorserve.client.errors import InvalidRequestError
from sensorserve.common.arrays import Float64Array, Indices
from sensorserve.common.units import names_and_units
from sensorserve.model.card import ModelCard
from sensorserve.tables.columns.roles import is_time_or_asset
from sensorserve.tables.columns.time_columns import find_timeline
from sensorserve.tables.errors import TableError
from sensorserve.tables.options import ReadOptions
from sensorserve.tables.read import table_of_frame
from sensorserve.tables.reshape.concat import combine
from sensorserve.tables.table import Field, Table
from sensorserve.tables.time.counters import find_counter
from sensorserve.tables.time.names import is_sure_counter_name
from sensorserve.tables.time.timeline import Timeline, possible_times
from sensorserve.tables.time.timestamps import to_datetimes


def holds_times(name: str, sample: pl.Series) -> bool:
    """Returns whether a column says when its rows were taken, going by some of one asset's."""
    if sample.dtype.is_temporal():
        return True
    table = table_of_frame(pl.DataFrame({name: sample}), timeline=False)
    return any(map(is_time_or_asset, table.fields))


def read_timeline(
    times: pl.DataFrame,
    assets: pl.Series | None = None,
    named: tuple[str, ...] = (),
    zone: str | None = None,
) -> Timeline | None:
    """Returns the rows' times or counts, as a file's are found, or from the `named` columns.

    `zone` is for times that have none.
    """
    if not times.width:
        return None
    zone = None if times.select(pl.selectors.duration()).width else zone
    times = times.with_columns(pl.selectors.duration() + pl.datetime(2000, 1, 1))
    if assets is not None and times.width > 1:  # A date of commissioning is the last resort.
        is_fixed = times.select((pl.all() == pl.all().first().over(assets)).all())
        times = times[sorted(times.columns, key=lambda name: bool(is_fixed[name].item()))]
    lines = pl.int_range(1, len(times) + 1, eager=True)
    # For a model, counts are times.
    options = ReadOptions(time_columns=named, model_columns=("",), time_zone=zone)
    return find_timeline(table_of_frame(times, timeline=False), lines, options, assets)


def find_runs(
    times: pl.DataFrame,
    codes: Indices,
    card: ModelCard,
    *,
    is_fleet: bool,
    named: tuple[str, ...] = (),
) -> tuple[Indices, Indices] | None:
    """Returns the rows by asset and in time order, and their strides. None is for no times."""
    if not times.width:
        return None
    # A time of day, or a numeric clock, can be read only from one asset's rows after another's.
    by_asset = codes.argsort(kind="stable")
    times, codes = times[by_asset] if is_fleet else times, codes[by_asset]
    assets = pl.Series(codes).cast(pl.String)
    try:
        if (
            timeline := read_timeline(times, assets if is_fleet else None, named, card.time_zone)
        ) is None:
            return None
        if timeline.kind == "elapsed":
            in_order = _unshuffled(timeline, codes)
            timeline, by_asset = timeline.take(in_order), by_asset[in_order]
        field = Field(name="", header="", kind="text", values=assets)
        fields = [replace(field, role="asset") if is_fleet else field]
        history = combine([Table("The frame", fields, [], timeline)])
        history, strides = history.with_strides(card.period, card.averaged_rows)
    except TableError as error:
        whose = "each asset's rows" if is_fleet else "one asset's rows, or `asset_column`"
        raise InvalidRequestError(
            f"{error} Give {whose}, at the model's period, with their times in one column of "
            f"datetimes.{' The model takes their means itself.' * bool(card.average)}"
        ) from None
    return by_asset[history.order], strides


def dates_in_seconds(times: pl.DataFrame, zone: str | None) -> Float64Array | None:
    """Returns each row's date and time in seconds since 1970, or None if the rows have no dates.

    It refuses times that have no zone, unless `zone` gives one.
    """
    timeline = read_timeline(times.select(~pl.selectors.duration()), zone=zone)
    if timeline is None or timeline.kind != "dates":
        return None
    if timeline.fault or len(interpretations := possible_times([timeline])) > 1:
        cause = f" {timeline.fault}" if timeline.fault else ""
        raise InvalidRequestError(
            f"The rows' times are unclear.{cause} Give them as datetimes with a zone."
        )
    if not timeline.zoned:
        raise InvalidRequestError(
            "The rows' times have no zone, and the plant's is not known. Give them as datetimes "
            "with a zone, or start the service with SENSORSERVE_TIME_ZONE."
        )
    return interpretations[0][0]


def concat_times(earlier: pl.DataFrame, later: pl.DataFrame, zone: str | None) -> pl.DataFrame:
    """Puts the times of the history before those of the rows, whatever their columns' names."""
    if _forms(earlier) != _forms(later):
        raise InvalidRequestError(
            f"The times of `history`, in {earlier.columns}, and of `rows`, in {later.columns}, "
            "are of different types or units. Give each one column of datetimes."
        )
    earlier = earlier.rename(dict(zip(earlier.columns, later.columns, strict=True)))
    if earlier.dtypes != later.dtypes:
        earlier, later = _in_utc(earlier, zone), _in_utc(later, zone)
    return pl.concat([earlier, later], how="vertical_relaxed")


def _in_utc(times: pl.DataFrame, zone: str | None) -> pl.DataFrame:
    for column in times.select(pl.selectors.datetime(time_zone=None)) if zone else ():
        if (seconds := dates_in_seconds(column.to_frame(), zone)) is not None:
            times = times.with_columns(to_datetimes(seconds).alias(column.name))
    return times.with_columns(pl.selectors.datetime().dt.convert_time_zone("UTC"))


def _unshuffled(timeline: Timeline, codes: Indices) -> Indices:
    """Sorts the rows of each asset whose clock covers no time twice, and so has not restarted."""
    clock = timeline.first_guess
    order, same_asset = np.lexsort((clock, codes)), np.diff(codes) == 0
    steps = np.abs(np.diff(clock))[same_asset]
    closest = 0.5 if timeline.is_counter else steps[steps > 0].min(initial=np.inf) / 2
    is_unclear = same_asset & ~(np.diff(clock[order]) >= closest)
    return np.where(np.isin(codes, codes[1:][is_unclear]), np.arange(len(codes)), order)


def _forms(times: pl.DataFrame) -> list[tuple[bool, str | None]]:
    """Returns whether each column has a type of time, and the unit of a numeric one."""
    return [
        (dtype.is_temporal(), unit if dtype.is_numeric() else None)
        for dtype, (_, unit) in zip(times.dtypes, names_and_units(times.columns), strict=True)
    ]


def unclear_count(counters: list[pl.Series], codes: Indices | None) -> str | None:
    """Says why the counts cannot order rows that have no times. `codes` numbers their assets."""
    assets = pl.Series(np.zeros(len(counters[0]), int) if codes is None else codes)
    clock = find_counter(counters, assets)
    for counts in counters if clock is None else [clock]:
        count = pl.first().cast(pl.Float64).fill_nan(None)
        steps = counts.to_frame().select(count.diff().over(assets)).to_series().drop_nulls()
        is_repeated = 0 < (steps != 0).sum() <= len(steps) / 2
        if is_repeated and codes is not None and is_sure_counter_name(counts.name):
            return f"{counts.name!r} repeats within an asset, so two assets may share an id"
        falls = (steps < 0).sum() > (steps > 0).sum()
        if falls and clock is not None and counts.name.lower() == "cycles":
            return f"{counts.name!r} counts down, so it may be the cycles that are left"
    return None
