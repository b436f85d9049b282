"""Recognises a long export, which has one row for each tag and time, and splits it by tag."""

import re
from dataclasses import dataclass, replace
from itertools import repeat

import numpy as np
import polars as pl

from sensorserve.tables.errors import TableError
from sensorserve.tables.fields import FieldParser, as_labels
from sensorserve.tables.find_timeline import find_timeline
from sensorserve.tables.numeric_times import is_named_time
from sensorserve.tables.quality import is_quality
from sensorserve.tables.series import Series, rows_by_label
from sensorserve.tables.survey import TIME_PART, is_remark, is_timestamp, why_not_an_input
from sensorserve.tables.table import MAX_COLUMNS, Field, Table
from sensorserve.tables.timeline import Timeline
from sensorserve.tables.units import is_unit, names_and_units, same_unit

# These match a name in lower case, without its spaces and marks.
_SURE_TAG = re.compile(
    r"(?:pi)?tag(?:name|id|index|path|no)?|entityid|(?:item|node|point)(?:id|name)"
)
_LIKELY_TAG = re.compile(
    r"(?:sensor|variable|parameter|channel|point|metric|signal|series|test|analyte|analysis"
    r"|component|property|topic|field|key)(?:id|name)?|name"
)
_VALUES = "value", "val", "v", "wert", "numericvalue", "reading", "result", "state", "measurement"
_UNIT = re.compile(r"(?:eng(?:ineering)?)?units?(?:ofmeasure(?:ment)?)?|uom|einheit")
_ASSET = re.compile(r"(?:asset|unit|site|station|machine|plant|line|device|host)(?:id|no|name)?|id")
_WIDEST_GUESS, _SAMPLE_ROWS = 40, 2000


@dataclass(frozen=True)
class LongColumns:
    """The names of the columns that have a part to play."""

    tags: list[str]
    value: str
    numeric: set[str]


def find_long(table: Table, parser: FieldParser, lines: pl.Series) -> LongColumns | None:
    """Returns None for any other layout. The table's numbers are not parsed yet."""
    options = parser.options
    told = options.tag_columns or options.value_column
    if not told and len(table.fields) > _WIDEST_GUESS:
        return None
    rows = np.sort(
        np.random.default_rng(0).choice(table.rows, min(table.rows, _SAMPLE_ROWS), False)
    )
    sample = replace(table, fields=parser.parse(table.take(rows).fields, repeat(lines)))
    named_times = [sample.get(name) for name in options.time_columns]
    fields = [f for f in sample.fields if f.role is None and f.kind != "empty"]
    others = [f for f in fields if not (_tells_time(f) or any(f is t for t in named_times))]
    value = sample.find(options.value_column) if options.value_column else _value_of(others)
    others = [field for field in others if field is not value]
    tags = [sample.find(name) for name in options.tag_columns]
    if not tags and (tag := _tag_of(others, value)):
        tags = [tag]
    if told and not (tags and value):
        flag = "--value-column" if tags else "--tag-column"
        raise TableError(
            f"{table.source}: say which of its columns is the {flag[2:-7]}, with {flag}."
        )
    if not (tags and value and (told or len(others) + 1 < len(fields))):
        return None
    numeric = {field.name for field in sample.fields if field.kind == "number"}
    return LongColumns([tag.name for tag in tags], value.name, numeric)


def _plain(field: Field) -> str:
    return re.sub(r"[\W_]", "", field.name.lower())


def _tells_time(field: Field) -> bool:
    parts = why_not_an_input(field) == TIME_PART
    return parts or is_timestamp(field) or is_named_time(field.name)


def _measurements(fields: list[Field]) -> list[Field]:
    return [
        field
        for field in fields
        if field.kind == "number"
        and why_not_an_input(field) not in ("a row counter", "a label")
        and not is_quality(field)
        and not any(each.fullmatch(_plain(field)) for each in (_SURE_TAG, _LIKELY_TAG))
    ]


def _value_of(fields: list[Field]) -> Field | None:
    named = {_plain(field): field for field in fields}
    numbers = _measurements(fields)
    if numbers and not numbers[0].header:  # With no header, a quality code may follow the value.
        numbers = [numbers[0], *(f for f in numbers[1:] if not f.values.is_in([0.0, 192.0]).all())]
    found = (named[n] for n in _VALUES if n in named and (named[n].kind == "number" or not numbers))
    return next(found, numbers[0] if len(numbers) == 1 else None)


def _tag_of(fields: list[Field], value: Field | None) -> Field | None:
    """Unless its name is sure, a column is the tag only if the table has no other measurement."""
    fields = sorted(fields, key=lambda field: field.kind != "text")
    if sure := [f for f in fields if _SURE_TAG.fullmatch(_plain(f)) or f.name == "_field"]:
        return sure[0]
    if value is None:
        return None
    likely = [field for field in fields if _LIKELY_TAG.fullmatch(_plain(field))]
    if not likely and (_plain(value) in _VALUES or not value.header):
        likely = [f for f in _labels(fields) if f.kind == "text" and f.values.n_unique() > 1]
        likely = [f for f in likely if not _ASSET.fullmatch(_plain(f))]
    for tag in likely[:1]:
        varying = (
            pl.DataFrame([tag.values.alias("tag"), f.values]).n_unique() > tag.values.n_unique()
            for f in _measurements(fields)
            if f.header
        )
        if not any(varying):
            return tag
    return None


def _labels(fields: list[Field]) -> list[Field]:
    """Returns the columns that might tell two series of one tag apart."""
    return [
        field
        for field in fields
        if (field.kind == "text" or _ASSET.fullmatch(_plain(field)))
        and not (field.role or is_remark(field) or is_quality(field))
        and not _holds_units(field)
    ]


def _holds_units(field: Field) -> bool:
    """A column called Unit may also name a part of the plant."""
    if field.kind != "text" or field.role or not _UNIT.fullmatch(_plain(field)):
        return False
    return _plain(field) != "unit" or any(map(is_unit, field.values.drop_nulls().unique().head(50)))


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
    labels = [f for f in rest if f.header and (f.name not in columns.numeric or _is_asset(f))]
    for label in _labels(labels):
        _refuse_if_it_splits(table.source, label, keys, timeline)
    quality = [f for f in rest if is_quality(f) or not (value.header or f.header)]
    quality = [replace(f, values=as_labels(f.values)) for f in quality if f.kind != "empty"]
    units = next(filter(_holds_units, rest), None)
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


def _is_asset(field: Field) -> bool:
    return bool(_ASSET.fullmatch(_plain(field))) and _plain(field) != "id"


def _timeline(
    table: Table, columns: LongColumns, parser: FieldParser, lines: pl.Series, keys: list[pl.Series]
) -> Timeline:
    numeric = [f for f in table.fields if f.name in columns.numeric]
    numeric = [f for f in numeric if not is_quality(f)]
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
    spans = groups.agg(first=pl.min("time"), last=pl.max("time"))
    spans = spans.filter(pl.col("first") < pl.col("last"))
    overlaps = pl.col("first") < pl.col("last").cum_max().shift().over(names)
    for tag, *_ in spans.sort(*names, "first").filter(overlaps).head(1).iter_rows():
        raise TableError(
            f"{source} has several series of {tag!r} at once, under different {label.name!r}. "
            f"Give --asset-column {label.name!r} if those are assets, --tag-column for both "
            f"columns if they make different tags, or --ignore {label.name!r} if it is one series."
        )
