"""Recognises an export in which each tag has a time column of its own, and splits it."""

import re
from collections import Counter
from dataclasses import dataclass, replace
from itertools import groupby

import polars as pl

from sensorserve.tables.errors import TableError
from sensorserve.tables.fields import as_labels
from sensorserve.tables.find_timeline import find_timeline
from sensorserve.tables.numeric_times import dates_in, is_named_time
from sensorserve.tables.options import ReadOptions
from sensorserve.tables.quality import is_quality
from sensorserve.tables.series import Series, series_of
from sensorserve.tables.survey import is_timestamp, why_not_an_input
from sensorserve.tables.table import VALUE_WORD, Field, Table
from sensorserve.tables.units import split_header

_TIME_WORD = re.compile(r"(?i)(?:^|[\W_])(?:(?:date|time|stamp|datum|zeit)[\W_]*)+(?:$|\d+$)")


@dataclass(frozen=True)
class _Block:
    """Adjacent columns that tell the time, and those that follow them."""

    times: list[Field]
    values: list[Field]

    def is_named_as_one(self) -> bool:
        """As in "Flow Time, Flow Value", or with a name over only one of the two."""
        time, value = self.times[0], self.values[0]
        own, other = (set(re.findall(r"[^\W_]+", f.name.lower())) for f in (time, value))
        return bool(own & other) or not (time.header and value.header) or not _tag_in(value)


def split_time_per_tag(table: Table, lines: pl.Series, options: ReadOptions) -> list[Series] | None:
    """Returns None if one time serves the whole row."""
    blocks = _blocks(table, options)
    if len(blocks) < 2 or all(_same_times(block, blocks[0]) for block in blocks):
        return None
    headers = {re.sub(r"[\W_]*\d+$", "", block.times[0].header) for block in blocks}
    lengths = {block.times[0].values.count() for block in blocks}
    ragged = len(lengths) > 1 and all(map(_fills_the_top, blocks))
    named = len(headers) == 1 or all(block.is_named_as_one() for block in blocks)
    if not (options.time_columns or named or ragged):
        first, second = (block.times[0].name for block in blocks[:2])
        table.warnings.append(
            f"{first!r} is taken as the time of the whole row. If the columns after {second!r} "
            "belong to that time, give each time column to --time-column."
        )
        return None
    found, assets = [], [field for field in table.fields if field.role == "asset"]
    for block in blocks:
        quality = tuple(
            replace(f, values=as_labels(f.values)) for f in block.values[1:] if is_quality(f)
        )
        values = [f for f in block.values if f.name not in {each.name for each in quality}]
        values = [_named(field, block) for field in values]
        own = replace(options, time_columns=tuple(field.name for field in block.times))
        timeline = find_timeline(replace(table, fields=block.times), lines, own, table.assets)
        assert timeline
        found += series_of(replace(table, fields=assets + values), timeline, quality)
    names = Counter((each.field.name, each.asset) for each in found)
    if repeated := [name for (name, _), count in names.items() if count > 1]:
        raise TableError(f"{table.source} has several series called {repeated[0]!r}. Rename them.")
    table.notes.append(f"It has {len(blocks):,} time columns, each for the values after it.")
    return found


def _blocks(table: Table, options: ReadOptions) -> list[_Block]:
    named = [table.find(name).name for name in options.time_columns]

    def tells_time(field: Field) -> bool:
        if named:
            return field.name in named
        if field.kind != "number":
            return field.kind == "time" and field.role is None
        return field.role is None and is_timestamp(field) and _is_numeric_clock(field)

    fields = [field for field in table.fields if field.role != "asset"]
    runs = [list(run) for _, run in groupby(fields, tells_time)]
    if runs and not tells_time(runs[0][0]):  # Such as a row counter. A reading would have no time.
        runs = runs[1:] if all(map(why_not_an_input, runs[0])) else []
    if len(runs) % 2:
        return []
    return [_Block(*pair) for pair in zip(runs[::2], runs[1::2], strict=True)]


def _is_numeric_clock(field: Field) -> bool:
    """Unlike "Run time", it has dates, or no name but Time."""
    return is_named_time(re.sub(r"[\W_]*\d+$", "", field.name)) or bool(dates_in(field.values))


def _same_times(one: _Block, other: _Block) -> bool:
    pairs = zip(one.times, other.times, strict=False)
    return all(a.values.equals(b.values) for a, b in pairs)


def _fills_the_top(block: _Block) -> bool:
    """Returns whether its times have no hole, and no value lies below them."""
    count = block.times[0].values.count()
    below = (field.values.slice(count).count() for field in (*block.times, *block.values))
    return not any(below)


def _tag_in(field: Field) -> str:
    """Returns its name without the words Time and Value, which may leave nothing."""
    header = field.name if field.header in ("", field.name) else split_header(field.header)[0]
    name = _TIME_WORD.sub("", VALUE_WORD.sub("", re.sub(r"(?i)(?<=value)[\W_]*\d+$", "", header)))
    return name.strip() if field.header else ""


def _named(field: Field, block: _Block) -> Field:
    of_time = _tag_in(block.times[0]) if field is block.values[0] else ""
    name = _tag_in(field) or of_time or field.name
    unit = field.unit or (None if field.header else block.times[0].unit)
    return replace(field, name=name, header=field.header or name, unit=unit)
