"""Splits a long export by tag, and refuses a tag that is really several series."""

from dataclasses import replace
from itertools import repeat

import polars as pl

from sensorserve.tables.errors import TableError
from sensorserve.tables.fields import FieldParser, as_labels
from sensorserve.tables.find_long import LongColumns
from sensorserve.tables.find_timeline import find_timeline
from sensorserve.tables.numeric_times import is_named_time
from sensorserve.tables.quality import NO_QUALITY, as_codes
from sensorserve.tables.series import Series, rows_by_label
from sensorserve.tables.table import MAX_COLUMNS, Field, Table
from sensorserve.tables.timeline import Timeline
from sensorserve.tables.units import names_and_units, same_unit


def split_long(
    table: Table, columns: LongColumns, parser: FieldParser, lines: pl.Series
) -> list[Series]:
    """Returns a series for each tag and asset, in the order of their names."""
    value, parts = (
        table.find(columns.value),
        [as_labels(table.find(n).values) for n in columns.tags],
    )
    tags = pl.select(pl.concat_str(parts, separator=".")).to_series() if parts[1:] else parts[0]
    keys = [tags] if table.assets is None else [tags, table.assets]
    if (count := tags.n_unique()) > MAX_COLUMNS:
        raise TableError(f"{table.source} has {count:,} tags; the limit is {MAX_COLUMNS:,}.")
    rest = [f for f in table.fields if f.name not in (*columns.tags, columns.value)]
    timeline = _timeline(replace(table, fields=rest), columns, parser, lines, keys)
    rest = [f for f in rest if f.name not in timeline.columns and f.role is None]
    for label in (field for field in rest if field.name in columns.labels):
        _refuse_if_it_splits(table.source, label, keys, timeline)
    quality = [f for f in rest if f.name in columns.quality or not (value.header or f.header)]
    quality = [as_codes(field) for field in quality if field.kind != "empty"]
    if parser.options.good_quality and not quality:
        table.warnings.append(NO_QUALITY)
    units = table.find(columns.units) if columns.units else None
    if untagged := tags.null_count():
        table.notes.append(f"Passed over {untagged:,} rows with no tag.")
    groups = {key: rows for key, rows in rows_by_label(keys).items() if key[0] is not None}
    written = list(dict.fromkeys(key[0] for key in groups))
    named = dict(zip(written, names_and_units(written), strict=True))
    fields = []
    for (tag, *_), rows in groups.items():
        (name, unit), header = named[tag], value.header if len(named) == 1 else tag
        field = replace(value.take(rows), name=name, header=header, unit=unit or value.unit)
        fields.append(_with_unit(table.source, field, units and units.take(rows)))
    fields = parser.parse(fields, (lines.gather(rows) for rows in groups.values()))
    table.notes.append(
        f"It has one row for each tag and time. The tag is {' and '.join(map(repr, columns.tags))}"
        f", and its value {value.name!r}."
    )
    return [
        Series(field, timeline.take(rows), "".join(key[1:]), tuple(q.take(rows) for q in quality))
        for field, (key, rows) in zip(fields, groups.items(), strict=True)
    ]


def _timeline(
    table: Table, columns: LongColumns, parser: FieldParser, lines: pl.Series, keys: list[pl.Series]
) -> Timeline:
    numeric = [f for f in table.fields if f.name in columns.numeric - columns.quality]
    parsed = {field.name: field for field in parser.parse(numeric, repeat(lines))}
    table = replace(table, fields=[parsed.get(field.name, field) for field in table.fields])
    series = pl.DataFrame({str(i): key for i, key in enumerate(keys)}).to_struct()
    options = parser.options
    timeline = find_timeline(table, lines, options, series) if table.fields else None
    if timeline is None and (named := [name for name in parsed if is_named_time(name)]):
        # Elapsed time starts again with each tag, so it is not taken for a clock.
        timeline = find_timeline(table, lines, replace(options, time_columns=(named[0],)), series)
    if timeline is None or timeline.kind == "time of day":
        raise TableError(
            f"{table.source} has one row for each tag, but no dates to join them by. Give "
            f"--time-column and --time-format or, if {columns.tags[0]!r} is no tag, --ignore it."
        )
    return timeline


def _with_unit(source: str, field: Field, units: Field | None) -> Field:
    found = units.values.drop_nulls().unique().sort().head(20).to_list() if units else []
    if clash := [unit for unit in found if not same_unit(unit, found[0])]:
        fault = f"{source} has {field.name!r} in {found[0]} and in {clash[0]}. Export it in one."
        return replace(field, fault=fault)
    return replace(field, unit=found[0]) if found and found[0] != "-" else field


def _refuse_if_it_splits(
    source: str, label: Field, keys: list[pl.Series], timeline: Timeline
) -> None:
    """Refuses a tag that is logged under two labels during the same time."""
    names = [str(i) for i in range(len(keys))]
    times = pl.Series(next(iter(timeline.by_order.values())), nan_to_null=True)
    frame = pl.DataFrame(dict(zip(names, keys, strict=True), label=label.values, time=times))
    groups = frame.drop_nulls().group_by(*names, "label")
    spans = groups.agg(first=pl.min("time"), last=pl.max("time"), rows=pl.len())
    if 2 * spans.filter(pl.col("first") == pl.col("last"))["rows"].sum() > spans["rows"].sum():
        return  # It numbers the samples.
    overlaps = pl.col("first") < pl.col("last").cum_max().shift().over(names)
    for tag, *_ in spans.sort(*names, "first").filter(overlaps).head(1).iter_rows():
        raise TableError(
            f"{source} has several series of {tag!r} at once, under different {label.name!r}. "
            f"Give --asset-column {label.name!r} if those are assets, --tag-column for both "
            f"columns if they make different tags, or --ignore {label.name!r} if it is one series."
        )
