"""Recognises a column that counts each asset's cycles or steps, and so can stand for its clock."""

from collections.abc import Iterable

import polars as pl

from sensorserve.tables.time.names import (
    CALENDAR_COUNTER,
    is_counter_name,
    is_named_time,
    is_sure_counter_name,
)


def find_counter(columns: Iterable[pl.Series], assets: pl.Series | None) -> pl.Series | None:
    """Returns the numeric column that best counts time, going by its name and its values.

    `assets` labels each row's asset. A bare `cycles` comes last, as it may be the cycles left.
    """
    named = [column for column in columns if is_counter_name(column.name)]
    named.sort(key=lambda c: (c.name.lower() == "cycles", not is_sure_counter_name(c.name)))
    return next((column for column in named if _counts_time(column, assets)), None)


def _counts_time(column: pl.Series, assets: pl.Series | None) -> bool:
    rows = column.cast(pl.Float64).fill_nan(None).to_frame("count")
    rows = rows.with_columns(asset=0 if assets is None else assets).drop_nulls("count")
    step = pl.col("count").diff().over("asset")
    steps = rows.select(step).to_series().drop_nulls()
    repeats = (steps == 0).sum()
    if 2 * repeats >= len(steps):  # It has several rows for each count.
        return False
    is_whole = (rows["count"] % 1 == 0).all()
    spacing = rows.unique().sort("count").select(step).to_series().drop_nulls()
    is_regular = 2 * ((spacing / spacing.quantile(0.5, "lower") - 1).abs() <= 0.1).sum() > len(
        spacing
    )
    ways = rows.group_by("asset").agg(
        up=(pl.col("count").diff() > 0).sum(), down=(pl.col("count").diff() < 0).sum()
    )
    most = ways.select(pl.max_horizontal("up", "down").sum()).item()
    has_direction = 3 * most >= 2 * (len(steps) - repeats)
    is_sequence = is_regular and 2 * len(spacing) > len(steps)
    if is_sure_counter_name(column.name):
        return is_sequence or (has_direction and (is_whole or is_named_time(column.name)))
    if 10 * repeats > len(steps) or not is_whole:  # A phase, or a sensor.
        return False
    if CALENDAR_COUNTER.fullmatch(column.name):  # A day of the month or the week comes round.
        return bool(most == len(steps) - repeats)
    return is_sequence or (is_regular and has_direction)
