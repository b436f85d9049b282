"""Recognises a long export, which has one row for each tag and time, and names its columns.

Splits a long export by tag, and refuses a tag that is really several series.
"""

import re
from dataclasses import dataclass, replace
from itertools import repeat

import numpy as np
import polars as pl

from sensorserve.common.units import is_unit, names_and_units, same_unit
from sensorserve.tables.columns.parse import FieldParser, as_labels
from sensorserve.tables.columns.quality_codes import NO_QUALITY, as_codes, holds_any, is_quality
from sensorserve.tables.columns.roles import TIME_PART, is_remark, is_timestamp, why_not_an_input
from sensorserve.tables.errors import TableError
from sensorserve.tables.formats.cells import MISSING
from sensorserve.tables.options import ReadOptions
from sensorserve.tables.reshape.series import Series
from sensorserve.tables.table import MAX_COLUMNS, Field, Table, rows_by_label
from sensorserve.tables.time.detect import find_timeline
from sensorserve.tables.time.numeric import is_named_time
from sensorserve.tables.time.timeline import Timeline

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
_TYPED_VALUE = re.compile(r"(?:int|float|double|bool|string|date)value")  # As Ignition has them.
_ABOUT_VALUE = re.compile(
    r"(?:min|max)(?:imum)?|avg|average|mean|std(?:dev)?|count|low|high|.*(?:limit|value|spec).*"
)
_FRACTION = re.compile(r"milli.*|ms|msec")
_WIDEST_GUESS, _SAMPLE_ROWS, _FEW_LABELS = 40, 2000, 20


@dataclass(frozen=True)
class LongColumns:
    """The names of the columns that have a part to play."""

    tags: list[str]
    value: str
    numeric: set[str]
    quality: set[str]
    labels: list[str]  # These might tell two series of one tag apart.
    units: str | None


def with_one_value(table: Table, options: ReadOptions) -> Table:
    """Merges the columns of an export that keeps each type of value in its own."""
    typed = [field for field in table.fields if _TYPED_VALUE.fullmatch(_plain(field))]
    tagged = options.tag_columns or any(_SURE_TAG.fullmatch(_plain(f)) for f in table.fields)
    if len(typed) < 2 or not tagged or options.value_column or table.get("value"):
        return table
    text = (field.values.cast(pl.String) for field in typed)
    known = (pl.when(~each.str.contains(f"(?i)^{MISSING}$")).then(each) for each in text)
    values = pl.select(pl.coalesce(known)).to_series()
    merged = Field(name="value", header="value", unit=None, kind="text", values=values)
    names = {field.name for field in typed}
    return replace(table, fields=[*(f for f in table.fields if f.name not in names), merged])


def is_named_tag(field: Field) -> bool:
    named = any(each.fullmatch(_plain(field)) for each in (_SURE_TAG, _LIKELY_TAG))
    return named and (field.kind == "text" or _is_whole(field))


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
    quality = {field.name for field in table.fields if is_quality(field)}
    quality = quality or {f.name for f in others if holds_any(f, options.good_quality)}
    described = [field for field in others if field.name not in quality]
    if not tags and (tag := _tag_of(described, value, table, told=bool(told))):
        tags = [tag]
    if told and not (tags and value):
        flag = "--value-column" if tags else "--tag-column"
        raise TableError(
            f"{table.source}: say which of its columns is the {flag[2:-7]}, with {flag}."
        )
    if not (tags and value and (told or len(others) + 1 < len(fields))):
        return None
    numeric = {field.name for field in sample.fields if field.kind == "number"}
    names = [tag.name for tag in tags]
    labels = [f.name for f in _labels(described) if f.header and f.name not in names]
    units = next((field.name for field in fields if _holds_units(field)), None)
    return LongColumns(names, value.name, numeric, quality, labels, units)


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


def _tag_of(fields: list[Field], value: Field | None, whole: Table, *, told: bool) -> Field | None:
    """A column is the tag only if the table has no other measurement, which would be lost."""
    fields = sorted(fields, key=lambda field: field.kind != "text")
    labels = [field for field in fields if field.kind == "text" or _is_whole(field)]
    sure = [f for f in labels if _SURE_TAG.fullmatch(_plain(f)) or f.name == "_field"]
    if value is None or (sure and told):
        return next(iter(sure), None)
    others = [field for field in _measurements(fields) if field.header]
    plain_value = _plain(value) in _VALUES or not value.header or told
    if sure:
        others = [f for f in others if not (_is_label(f) or _ABOUT_VALUE.fullmatch(_plain(f)))]
        others = [field for field in others if not _FRACTION.fullmatch(_plain(field))]
        likely = sure if plain_value else [field for field in sure if _repeats(field, whole)]
    else:
        likely = [field for field in labels if _LIKELY_TAG.fullmatch(_plain(field))] or [
            f
            for f in _labels(fields)
            if f.kind == "text" and f.values.n_unique() > 1
            if not (_ASSET.fullmatch(_plain(f)) or is_remark(f))
        ]
        likely = [field for field in likely if plain_value and _repeats(field, whole)]
    for tag in likely[:1]:
        pairs = (pl.DataFrame([tag.values.alias("tag"), f.values]).n_unique() for f in others)
        if told or all(count == tag.values.n_unique() for count in pairs):
            return tag
    return None


def _repeats(field: Field, whole: Table) -> bool:
    """Unlike a tag, a sample's number is on only one row."""
    first = whole.find(field.name).values.head(50 * _SAMPLE_ROWS)
    return 4 * first.n_unique() <= 3 * len(first)


def _is_whole(field: Field) -> bool:
    return field.kind == "number" and bool((field.values == field.values.floor()).all())


def _is_label(field: Field) -> bool:
    if field.kind == "text":
        return True
    name = _plain(field)
    if not _is_whole(field) or _FRACTION.fullmatch(name) or _ABOUT_VALUE.fullmatch(name):
        return False
    named = _ASSET.fullmatch(name) or _LIKELY_TAG.fullmatch(name) or name.endswith("id")
    return bool(named) or field.values.n_unique() <= _FEW_LABELS


def _labels(fields: list[Field]) -> list[Field]:
    """Returns the columns that might tell two series of one tag apart."""
    return [
        field
        for field in fields
        if _is_label(field) and not _holds_units(field)
        if not is_remark(field) or "descr" in _plain(field)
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
