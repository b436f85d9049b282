"""Refuses a wide table whose rows may be several series, or whose time may be in another column."""

import re

import numpy as np
import polars as pl

from sensorserve.common.asset_names import is_asset_name
from sensorserve.tables.columns.quality_codes import is_quality
from sensorserve.tables.columns.roles import is_remark, is_timestamp, why_not_an_input
from sensorserve.tables.errors import TableError
from sensorserve.tables.options import ReadOptions
from sensorserve.tables.reshape.long import is_integer, is_named_tag, is_surely_tag
from sensorserve.tables.table import Field, Table
from sensorserve.tables.time import names
from sensorserve.tables.time.numeric import is_monotonic, parse_numeric_dates
from sensorserve.tables.time.timestamps import DAY, Seconds, parse_timestamps

_SHIFT = re.compile(r"(?i)crew|team|period|schicht|turno|[ée]quipe")


def refuse_several_series(table: Table, options: ReadOptions, *, is_lab: bool) -> None:
    """Raises TableError if a label divides the rows into series that run at the same time.

    A model that scores each row alone may be given several assets; cli/fleets.py guards the rest.
    The lab join itself checks samples that share a time, since they may be replicates.
    """
    if table.timeline is None or table.timeline.fault or options.one_asset:
        return
    labels = [*filter(_may_name_series, table.fields)]
    if is_lab:
        labels = [*filter(is_named_tag, labels)]
    elif options.model_columns and options.every is None:
        labels = [field for field in labels if is_surely_tag(field) and field.kind == "text"]
    labels = [f for f in labels if 1 < f.values.drop_nulls().n_unique() <= table.rows / 2]
    rows = pl.DataFrame({"time": table.timeline.first_guess}, nan_to_null=True)
    rows = rows.with_columns(asset=0 if table.assets is None else table.assets)
    labels = [field for field in labels if _divides(field, rows)]
    if not labels or any(table.get(name) is f for name in options.where_columns for f in labels):
        return
    name = max(labels, key=is_named_tag).name
    readings = [f.name for f in table.fields if not (why_not_an_input(f) or _may_name_series(f))]
    values = [*filter(re.compile("(?i)value|avg|average|mean").search, readings)] or readings
    tag_flags = f"--tag-column {name!r}" + "".join(f" --value-column {v!r}" for v in values[:1])
    if options.asset_column:
        one, asset = " ".join(f"--ignore {field.name!r}" for field in labels), ""
    else:
        one, asset = "--one-asset", f"--asset-column {name!r} if it names the asset, "
    raise TableError(
        f"{table.source} has several series at once, under different {name!r}.",
        hint=f"Give {asset}{tag_flags} if it names what was measured, or {one} if all the rows "
        "are one series.",
    )


def _may_name_series(field: Field) -> bool:
    """Returns whether it holds labels, or whole numbers under the name of a tag or an asset."""
    if field.role or field.discrete or is_remark(field) or is_quality(field):
        return False
    if field.kind == "text":  # Beside a date, "Day" and "Night" follow each other.
        return not (names.may_name_time(field.name) or _SHIFT.fullmatch(field.name))
    return is_named_tag(field) or (is_asset_name(field.name) and is_integer(field))


def _divides(label: Field, rows: pl.DataFrame) -> bool:
    """Returns whether the label's values share their times or, if they are tags, take turns."""
    rows = rows.with_columns(label=label.values).drop_nulls()
    times, labelled_times = rows.n_unique(["asset", "time"]), rows.n_unique()
    is_told_apart = labelled_times >= 0.9 * len(rows)
    has_clock = (rows["time"] % DAY != 0).any()  # Any label may change within a bare date.
    if labelled_times >= 1.5 * times > 0 and (is_told_apart or has_clock):
        return True
    if not is_named_tag(label) or rows.is_empty():
        return False
    changed = pl.col("label") != pl.col("label").shift().over("asset")
    changes = rows.sort("asset", "time", maintain_order=True).select(changed.sum()).item()
    if changes < rows.n_unique(["asset", "label"]):  # One follows another, as campaigns do.
        return False
    if label.kind != "text" and not is_surely_tag(label):  # A "Signal" may be a reading.
        return bool(changes >= 0.9 * (len(rows) - 1))
    return bool(2 * changes >= len(rows) - int(rows["label"].unique_counts().to_numpy().max()))


def check_other_time_column(table: Table, options: ReadOptions) -> None:
    """Notes a time column that was passed over, or raises TableError if it may be the right one."""
    timeline = table.timeline
    if timeline is None or timeline.fault or options.time_columns:
        return
    at = next(i for i, field in enumerate(table.fields) if field.name == timeline.columns[0])
    chosen, used = table.fields[at], [table.find(name).values for name in timeline.columns]
    notes = []
    for i, field in enumerate(table.fields):
        if field.role or not is_timestamp(field) or field.kind != chosen.kind:
            continue
        if field.values.n_unique() < 2 or any(map(field.values.equals, used)):
            continue
        notes.append(f"The rows' time is in {chosen.name!r}, not {field.name!r}.")
        if timeline.kind != "dates" or _is_settled(chosen.name, field.name):
            continue
        if (seconds := _dates_in(field, options)) is None:
            continue
        flags = [f"--time-column {name!r}" for name in (chosen.name, field.name)]
        first = " ".join(f"--time-column {name!r}" for name in timeline.columns)
        has_own = any(not why_not_an_input(f) for f in table.fields[min(i, at) : max(i, at)])
        is_plain = names.is_named_time(chosen.name)
        if has_own and _drift_apart(timeline.first_guess, seconds):
            hint = f"Give {first} or {flags[1]}, or both if each has its own columns."
        elif not is_plain and _order_differs(timeline.first_guess, seconds):
            hint = f"Give {first} or {flags[1]}."
        else:
            continue
        message = f"{table.source}: the rows' time could be {chosen.name!r} or {field.name!r}."
        raise TableError(message, hint=hint)
    table.notes.extend(f"{note} Give --time-column to use another." for note in notes[:1])


def _is_settled(chosen: str, other: str) -> bool:
    """Returns whether the two names show which column says when the row was measured."""
    if names.is_sample_timestamp(chosen) or chosen == "_time" or names.is_admin_timestamp(other):
        return True
    return names.is_end_timestamp(other)


def _dates_in(field: Field, options: ReadOptions) -> Seconds | None:
    if field.kind == "number":
        return (parse_numeric_dates(field.values) or (None,))[0]
    parts = parse_timestamps(field.values, options.date_order, options.time_format)
    if not parts.days:
        return None
    days = min(parts.days.values(), key=lambda each: np.isnan(each).sum())
    return days if parts.clock is None else days + np.nan_to_num(parts.clock)


def _drift_apart(chosen: Seconds, other: Seconds) -> bool:
    """Returns whether the other times are many rows away, and not merely in another zone."""
    steps, lags = np.abs(np.diff(chosen)), (other - chosen)[~np.isnan(other - chosen)]
    if not (steps > 0).any() or not len(lags):
        return False
    if len(np.unique(lags)) <= 2 and not (lags % 900).any():
        return False
    is_far = np.abs(lags) > np.median(steps[steps > 0])
    return bool(is_far.mean() > 0.5) and len(np.unique(other)) > len(other) / 2


def _order_differs(chosen: Seconds, other: Seconds) -> bool:
    """Returns whether the other times are far finer, or in order where the chosen ones are not."""
    times, others = pl.Series(chosen, nan_to_null=True), pl.Series(other, nan_to_null=True)
    is_finer = others.n_unique() >= 2 * times.n_unique()
    return is_finer or (is_monotonic(others) and not is_monotonic(times))
