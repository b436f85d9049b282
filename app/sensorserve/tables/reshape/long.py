"""Recognises a long export, which has one row for each tag and time, and splits it by tag."""

import re
from dataclasses import dataclass, replace
from itertools import repeat

import numpy as np
import polars as pl

from sensorserve.common.units import column_key, is_unit, names_and_units, same_unit
from sensorserve.tables.columns.discrete import with_discrete_fields
from sensorserve.tables.columns.parse import FieldParser, as_labels
from sensorserve.tables.columns.quality_codes import NO_QUALITY, as_codes, has_any_code, is_quality
from sensorserve.tables.columns.roles import NotAnInput, is_remark, is_timestamp, why_not_an_input
from sensorserve.tables.columns.time_columns import find_timeline
from sensorserve.tables.columns.time_text import refuse_unread_time
from sensorserve.tables.errors import TableError
from sensorserve.tables.formats.cells import MISSING
from sensorserve.tables.options import ReadOptions
from sensorserve.tables.table import (
    MAX_COLUMNS,
    Field,
    Table,
    TagSeries,
    numbered_frame,
    rows_by_label,
)
from sensorserve.tables.time.names import is_named_time
from sensorserve.tables.time.restarts import logging_order
from sensorserve.tables.time.timeline import Timeline

# These match a name as `_key` returns it: in lower case, without spaces or punctuation.
_SURE_TAG = re.compile(
    r"(?:pi)?tag(?:name|id|index|path|no)?|entityid|(?:item|node|point)(?:id|name)"
    r"|(?:var|value|measure)(?:id|name)"
)
_LIKELY_TAG = re.compile(
    r"(?:sensor|variable|parameter|channel|point|metric|signal|series|test|analyte|analysis"
    r"|component|property|topic|field|key|element|datapoint|messpunkt|messstelle)(?:id|name)?|name"
)
_VALUES = "value", "val", "v", "wert", "numericvalue", "reading", "result", "state", "measurement"
_PREFIXED_VALUE = re.compile(
    r"(?:var|tag|real|data|process|measured?|sensor|item|(?:ip)?trend)value(?:double)?|messwert"
)
_RUNTIME_EVENT = r"^\$RT_\w+\$$"  # What WinCC logs among its tags as it starts and stops.
_UNIT = re.compile(r"(?:eng(?:ineering)?)?units?(?:ofmeasure(?:ment)?)?|uom|einheit")
_ASSET = re.compile(r"(?:asset|unit|site|station|machine|plant|line|device|host)(?:id|no|name)?|id")
_TYPED_VALUE = re.compile(r"(?:int|float|double|bool|string|date)value")  # As Ignition has them.
_VALUE_DETAIL = re.compile(
    r"(?:min|max)(?:imum)?|avg|average|mean|std(?:dev)?|count|low|high|.*(?:limit|value|spec).*"
    r"|milli.*|ms|msec|ns"
)
_MAX_DETECTED_WIDTH, _SAMPLE_ROWS, _MAX_LABELS = 40, 2000, 20


@dataclass(frozen=True)
class LongColumns:
    """The names of a long export's columns, by their role."""

    tags: list[str]
    value: str
    numeric: set[str]
    quality: set[str]
    labels: list[str]  # Columns that might distinguish two series of one tag.
    units: str | None


def merge_typed_values(table: Table, options: ReadOptions) -> Table:
    """Merges the columns of an export that has one for each type of value."""
    typed = [field for field in table.fields if _TYPED_VALUE.fullmatch(_key(field))]
    tagged = options.tag_columns or any(map(is_surely_tag, table.fields))
    if len(typed) < 2 or not tagged or options.value_column or table.get("value"):
        return table
    text = (field.values.cast(pl.String) for field in typed)
    known = (pl.when(~cells.str.contains(f"(?i)^{MISSING}$")).then(cells) for cells in text)
    values = pl.select(pl.coalesce(known)).to_series()
    merged = Field(name="value", header="value", kind="text", values=values)
    names = {field.name for field in typed}
    return replace(table, fields=[*(f for f in table.fields if f.name not in names), merged])


def without_events(table: Table, lines: pl.Series) -> tuple[Table, pl.Series]:
    """Returns the table and its lines without an HMI's own events, such as $RT_OFF$."""
    for field in table.fields:
        if field.kind == "text" and is_surely_tag(field):
            is_event = field.values.str.contains(_RUNTIME_EVENT).fill_null(False)
            if is_event.any() and not is_event.all():
                table.notes.append(f"Skipped {is_event.sum():,} rows of the HMI's own events.")
                return table.take(np.flatnonzero(~is_event)), lines.filter(~is_event)
    return table, lines


def is_named_tag(field: Field) -> bool:
    """Returns whether the column is named like a tag column, and holds text or integers."""
    return _has_tag_name(field) and (field.kind == "text" or is_integer(field))


def is_surely_tag(field: Field) -> bool:
    """Returns whether the column's name can only mean a tag, unlike "Point" or "Name"."""
    return bool(_SURE_TAG.fullmatch(_key(field)))


def find_long(table: Table, parser: FieldParser, lines: pl.Series) -> LongColumns | None:
    """Returns the columns of a long export, or None for another layout. It takes unparsed text."""
    options = parser.options
    explicit = bool(options.tag_columns or options.value_column)
    if not explicit and len(table.fields) > _MAX_DETECTED_WIDTH:
        return None
    rows = np.random.default_rng(0).choice(table.rows, min(table.rows, _SAMPLE_ROWS), False)
    sample = replace(table, fields=parser.parse(table.take(np.sort(rows)).fields, repeat(lines)))
    named_times = [sample.get(name) for name in options.time_columns]
    fields = [f for f in sample.fields if f.role is None and f.kind != "empty"]
    others = [f for f in fields if not (_holds_time(f) or any(f is t for t in named_times))]
    value = sample.find(options.value_column) if options.value_column else _find_value(others)
    others = [field for field in others if field is not value]
    tags = [sample.find(name) for name in options.tag_columns]
    quality = {field.name for field in table.fields if is_quality(field)}
    quality = quality or {f.name for f in others if has_any_code(f, options.good_quality)}
    described = [field for field in others if field.name not in quality]
    if not tags and (tag := _find_tag(described, value, table, explicit=explicit)):
        tags = [tag]
    if explicit and not (tags and value):
        role = "value" if tags else "tag"
        message = f"{table.source}: it is not clear which column holds the {role}."
        raise TableError(message, hint=f"Give --{role}-column.")
    if not (tags and value and (explicit or len(others) + 1 < len(fields))):
        return None
    if not explicit and _is_wide_for_the_model(table, tags[0].name, options):
        return None
    numeric = {field.name for field in sample.fields if field.kind == "number"}
    names = [tag.name for tag in tags]
    labels = [f.name for f in _labels(described) if f.header and f.name not in names]
    units = next((field.name for field in fields if _holds_units(field)), None)
    return LongColumns(names, value.name, numeric, quality, labels, units)


def _is_wide_for_the_model(table: Table, tag: str, options: ReadOptions) -> bool:
    """Returns whether the table has a model's discrete column, and no tag that the model takes."""
    discrete = {
        f.name for n in (*options.categories, *options.whole_numbers) if (f := table.get(n))
    }
    if not discrete or tag in discrete:
        return bool(discrete)
    tags = as_labels(table.find(tag).values).drop_nulls().unique().head(MAX_COLUMNS)
    return set(map(column_key, options.model_columns)).isdisjoint(map(column_key, tags))


def _key(field: Field) -> str:
    return re.sub(r"[\W_]", "", field.name.lower())


def _has_tag_name(field: Field) -> bool:
    return is_surely_tag(field) or bool(_LIKELY_TAG.fullmatch(_key(field)))


def _holds_time(field: Field) -> bool:
    is_part = why_not_an_input(field) is NotAnInput.TIME_PART
    return is_part or is_timestamp(field) or is_named_time(field.name)


def _measurements(fields: list[Field]) -> list[Field]:
    numbers = [f for f in fields if f.kind == "number" and not (is_quality(f) or _has_tag_name(f))]
    identifiers = NotAnInput.ROW_COUNTER, NotAnInput.LABEL
    return [field for field in numbers if why_not_an_input(field) not in identifiers]


def _find_value(fields: list[Field]) -> Field | None:
    named = {_key(field): field for field in fields}
    numbers = _measurements(fields)
    if numbers and not numbers[0].header:  # With no header, a quality code may follow the value.
        numbers = [numbers[0], *(f for f in numbers[1:] if not f.values.is_in([0.0, 192.0]).all())]
    keys = *(key for key in _VALUES if key in named), *filter(_PREFIXED_VALUE.fullmatch, named)
    matches = (named[key] for key in keys if named[key].kind == "number" or not numbers)
    return next(matches, numbers[0] if len(numbers) == 1 else None)


def _find_tag(
    fields: list[Field], value: Field | None, table: Table, *, explicit: bool
) -> Field | None:
    """Returns the tag column, unless the table has another measurement, which would be lost."""
    fields = sorted(fields, key=lambda field: field.kind != "text")
    labels = [field for field in fields if field.kind == "text" or is_integer(field)]
    sure = [f for f in labels if is_surely_tag(f) or f.name == "_field"]
    if value is None or (sure and explicit):
        return next(iter(sure), None)
    others = [field for field in _measurements(fields) if field.header]
    plain_value = _key(value) in _VALUES or not value.header or explicit
    if _PREFIXED_VALUE.fullmatch(_key(value)) and any(map(_has_tag_name, labels)):
        plain_value = True
    if sure:
        others = [f for f in others if not (_is_label(f) or _VALUE_DETAIL.fullmatch(_key(f)))]
        likely = sure if plain_value else [field for field in sure if _repeats(field, table)]
    else:
        ids = [field for field in labels if _key(field) == "id" and _key(value) == "value"]
        texts = [f for f in _labels(fields) if f.kind == "text" and f.values.n_unique() > 1]
        texts = [f for f in texts if not (_ASSET.fullmatch(_key(f)) or is_remark(f))]
        likely = [field for field in labels if _LIKELY_TAG.fullmatch(_key(field))] or texts
        likely = likely or [
            f for f in ids if f.kind == "number" and f.values.n_unique() ** 2 <= len(f.values)
        ]
        likely = [field for field in likely if plain_value and _repeats(field, table)]
    for tag in likely[:1]:
        pairs = (pl.DataFrame([tag.values.alias("tag"), f.values]).n_unique() for f in others)
        if explicit or all(count == tag.values.n_unique() for count in pairs):
            return tag
    return None


def _repeats(field: Field, table: Table) -> bool:
    """Returns whether the column's values repeat, as tags do and sample numbers do not."""
    first = table.find(field.name).values.head(50 * _SAMPLE_ROWS)
    return 4 * first.n_unique() <= 3 * len(first)


def is_integer(field: Field) -> bool:
    """Returns whether the column holds only whole numbers."""
    return field.kind == "number" and bool((field.values == field.values.floor()).all())


def _is_label(field: Field) -> bool:
    if field.kind == "text":
        return True
    name = _key(field)
    if not is_integer(field) or _VALUE_DETAIL.fullmatch(name):
        return False
    named = _ASSET.fullmatch(name) or _LIKELY_TAG.fullmatch(name) or name.endswith("id")
    return bool(named) or field.values.n_unique() <= _MAX_LABELS


def _labels(fields: list[Field]) -> list[Field]:
    """Returns the columns that might distinguish two series of one tag."""
    labels = [field for field in fields if _is_label(field) and not _holds_units(field)]
    return [field for field in labels if not is_remark(field) or "descr" in _key(field)]


def _holds_units(field: Field) -> bool:
    """Returns whether it holds engineering units. "Unit" may also mean a part of the plant."""
    if field.kind != "text" or field.role or not _UNIT.fullmatch(_key(field)):
        return False
    return _key(field) != "unit" or any(map(is_unit, field.values.drop_nulls().unique().head(50)))


def split_long(
    table: Table, columns: LongColumns, parser: FieldParser, lines: pl.Series
) -> list[TagSeries]:
    """Returns a series for each tag and asset, in the order of their names."""
    value = table.find(columns.value)
    parts = [as_labels(table.find(name).values) for name in columns.tags]
    tags = pl.select(pl.concat_str(parts, separator=".")).to_series() if parts[1:] else parts[0]
    keys = [tags] if table.assets is None else [tags, table.assets]
    if (count := tags.n_unique()) > MAX_COLUMNS:
        raise TableError(f"{table.source} has {count:,} tags; the limit is {MAX_COLUMNS:,}.")
    rest = [f for f in table.fields if f.name not in (*columns.tags, columns.value)]
    timeline = _timeline(replace(table, fields=rest), columns, parser, lines, keys)
    rest = [f for f in rest if f.name not in timeline.columns and f.role is None]
    for label in (field for field in rest if field.name in columns.labels):
        _refuse_overlapping_series(table.source, label, keys, timeline)
    quality = [f for f in rest if f.name in columns.quality or not (value.header or f.header)]
    quality = [as_codes(field) for field in quality if field.kind != "empty"]
    if parser.options.good_quality and not quality:
        table.notes.append(NO_QUALITY)
    units = table.find(columns.units) if columns.units else None
    if untagged := tags.null_count():
        table.notes.append(f"Skipped {untagged:,} rows with no tag.")
    groups = {key: rows for key, rows in rows_by_label(keys).items() if key[0] is not None}
    tag_names = list(dict.fromkeys(key[0] for key in groups))
    named = dict(zip(tag_names, names_and_units(tag_names), strict=True))
    fields = []
    for (tag, *_), rows in groups.items():
        (name, unit), header = named[tag], value.header if len(named) == 1 else tag
        field = replace(value.take(rows), name=name, header=header, unit=unit or value.unit)
        fields.append(_with_unit(table.source, field, units and units.take(rows)))
    fields = with_discrete_fields(fields, parser.options)
    fields = parser.parse(fields, (lines.gather(rows) for rows in groups.values()))
    table.notes.append(
        f"It has one row for each tag and time. The tag is {' and '.join(map(repr, columns.tags))}"
        f", and its value {value.name!r}."
    )
    return [
        TagSeries(
            field,
            timeline.take(rows),
            "".join(key[1:]),
            tuple(q.take(rows) for q in quality),
            table.lines and table.lines.take(rows),
        )
        for field, (key, rows) in zip(fields, groups.items(), strict=True)
    ]


def with_one_value_per_tick(table: Table, series: list[TagSeries]) -> list[TagSeries]:
    """Thins the series whose times were cut to seconds or minutes, and notes that it did."""
    thinned = [*map(_one_value_per_tick, series)]
    if any(new is not old for new, old in zip(thinned, series, strict=True)):
        table.notes.append("Its times are cut short, so a tag's first value at each time is used.")
    return thinned


def _one_value_per_tick(tag: TagSeries) -> TagSeries:
    """Keeps the first value of each second or minute, if the export cut faster times to those.

    Two series that share a tag's name also have several values at a time. They differ in that
    each value is nearer to the one a tick before it than to its neighbour.
    """
    seconds = tag.timeline.first_guess
    rows = logging_order(seconds)
    steps = np.diff(seconds[rows])
    if tag.field.kind != "number" or len(steps) < 5 or not (steps >= 0).all() or not steps.any():
        return tag
    tick, repeats = np.median(steps[steps > 0]), steps == 0
    if tick not in (1, 60) or (seconds % tick).any() or repeats.sum() <= max(2, len(steps) / 20):
        return tag
    values, per_tick = tag.field.values.gather(rows), max(2, round(1 / (~repeats).mean()))
    by_row, by_tick = (values.diff(lag).abs().to_numpy() for lag in (1, per_tick))
    if np.nansum(by_row) > 1.5 * np.nansum(by_tick) or not np.nansum(by_row[1:][repeats]):
        return tag
    first = rows[np.r_[True, ~repeats]]
    quality = tuple(column.take(first) for column in tag.quality)
    lines = tag.lines and tag.lines.take(first)
    return TagSeries(tag.field.take(first), tag.timeline.take(first), tag.asset, quality, lines)


def _timeline(
    table: Table, columns: LongColumns, parser: FieldParser, lines: pl.Series, keys: list[pl.Series]
) -> Timeline:
    numeric = [f for f in table.fields if f.name in columns.numeric - columns.quality]
    parsed = {field.name: field for field in parser.parse(numeric, repeat(lines))}
    table = replace(table, fields=[parsed.get(field.name, field) for field in table.fields])
    series = numbered_frame(keys).to_struct()
    options = parser.options
    timeline = find_timeline(table, lines, options, series) if table.fields else None
    if timeline is None and (named := [name for name in parsed if is_named_time(name)]):
        # Elapsed time starts again with each tag, so it is not taken for a clock.
        timeline = find_timeline(table, lines, replace(options, time_columns=(named[0],)), series)
    refuse_unread_time(table, timeline, options, is_needed=True)
    if timeline is None or timeline.kind == "time of day":
        raise TableError(
            f"{table.source} has one row for each tag, but no dates to join them by.",
            hint=f"Give --time-column and --time-format or, if {columns.tags[0]!r} is no tag, "
            "--ignore it.",
        )
    return timeline


def _with_unit(source: str, field: Field, units: Field | None) -> Field:
    seen = units.values.drop_nulls().unique().sort().head(20).to_list() if units else []
    if clash := [unit for unit in seen if not same_unit(unit, seen[0])]:
        message = f"{source} has {field.name!r} in {seen[0]} and in {clash[0]}. Export it in one."
        return replace(field, fault=TableError(message))
    return replace(field, unit=seen[0]) if seen and seen[0] != "-" else field


def _refuse_overlapping_series(
    source: str, label: Field, keys: list[pl.Series], timeline: Timeline
) -> None:
    """Refuses a tag that is logged under two labels during the same time."""
    frame, times = numbered_frame(keys), pl.Series(timeline.first_guess, nan_to_null=True)
    names = frame.columns
    groups = (
        frame.with_columns(label=label.values, time=times).drop_nulls().group_by(*names, "label")
    )
    spans = groups.agg(first=pl.min("time"), last=pl.max("time"), rows=pl.len())
    if 2 * spans.filter(pl.col("first") == pl.col("last"))["rows"].sum() > spans["rows"].sum():
        return  # The label is a sample number.
    overlaps = pl.col("first") < pl.col("last").cum_max().shift().over(names)
    for tag, *_ in spans.sort(*names, "first").filter(overlaps).head(1).iter_rows():
        raise TableError(
            f"{source} has several series of {tag!r} at once, under different {label.name!r}.",
            hint=f"Give --asset-column {label.name!r} if those are assets, --tag-column for both "
            f"columns if they make different tags, or --ignore {label.name!r} if it is one series.",
        )
