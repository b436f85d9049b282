"""Recognises an export in which each tag has a time column of its own, and splits it."""

import re
from collections import Counter
from dataclasses import dataclass, replace
from itertools import groupby, pairwise

import polars as pl

from sensorserve.common.units import VALUE_WORD, split_header
from sensorserve.tables.columns.quality_codes import as_codes, is_quality
from sensorserve.tables.columns.roles import is_timestamp, why_not_an_input
from sensorserve.tables.errors import TableError
from sensorserve.tables.options import ReadOptions
from sensorserve.tables.reshape.series import Series, series_of
from sensorserve.tables.table import Field, Table
from sensorserve.tables.time.detect import (
    find_timeline,
    is_paperwork,
    is_sampling,
    mentions_time,
    subject,
)
from sensorserve.tables.time.numeric import dates_in, is_named_time

_TIME_WORD = re.compile(r"(?i)(?:^|[\W_])(?:(?:date|time|stamp|datum|zeit)[\W_]*)+(?:$|\d+$)")


@dataclass(frozen=True)
class _Block:
    """Adjacent columns that tell the time, and those beside them that hold its values."""

    times: list[Field]
    values: list[Field]

    def is_named_as_one(self) -> bool:
        """As in "Flow Time, Flow Value", or with a name over only one of the two."""
        time, value = self.times[0], self.values[0]
        if any(subject(time.name) == subject(each.name) for each in self.values):
            return True
        return not (time.header and value.header) or not _tag_in(value)


def split_time_per_tag(table: Table, lines: pl.Series, options: ReadOptions) -> list[Series] | None:
    """Returns None if one time serves the whole row."""
    blocks = _blocks(table, options)
    if len(blocks) < 2 or all(_same_times(block, blocks[0]) for block in blocks):
        return None
    paired = {field.name for block in blocks for field in block.values}
    timeless = [f.name for f in table.fields if f.name not in paired and not why_not_an_input(f)]
    timeless = [name for name in timeless if all(name != t.name for b in blocks for t in b.times)]
    headers = {re.sub(r"[\W_]*\d+$", "", block.times[0].header) for block in blocks}
    lengths = {block.times[0].values.count() for block in blocks}
    ragged = len(lengths) > 1 and all(map(_fills_the_top, blocks))
    named = all(block.is_named_as_one() for block in blocks)
    if not (options.time_columns or named or (not timeless and (len(headers) == 1 or ragged))):
        return None
    found, assets = [], [field for field in table.fields if field.role == "asset"]
    for block in blocks:
        quality = [as_codes(field) for field in block.values[1:] if is_quality(field)]
        values = [f for f in block.values if f.name not in {each.name for each in quality}]
        values = [_named(field, block) for field in values]
        own = replace(options, time_columns=tuple(field.name for field in block.times))
        timeline = find_timeline(replace(table, fields=block.times), lines, own, table.assets)
        assert timeline
        quality = [field for field in quality if field.values.count()]
        found += series_of(replace(table, fields=assets + values), timeline, quality)
    names = Counter((each.field.name, each.asset) for each in found)
    if repeated := [name for (name, _), count in names.items() if count > 1]:
        raise TableError(f"{table.source} has several series called {repeated[0]!r}. Rename them.")
    table.notes.append(f"It has {len(blocks):,} time columns, each for the values beside it.")
    if timeless:
        table.warnings.append(f"{timeless[0]!r} has no time column, and is passed over.")
    return found


def _blocks(table: Table, options: ReadOptions) -> list[_Block]:
    """Times stand before their values, unless the names or the first columns say otherwise."""
    named = [table.find(name).name for name in options.time_columns]

    def tells_time(field: Field) -> bool:
        if named:
            return field.name in named
        if field.role or is_sampling(field.name) or is_paperwork(field.name):
            return False
        if field.kind != "number":
            return field.kind == "time"
        return is_timestamp(field) and _is_numeric_clock(field)

    fields = [field for field in table.fields if field.role != "asset"]
    # A tag that logged nothing has an empty time column.
    fields = [f for f in fields if f.kind != "empty" or not mentions_time(f.name)]
    runs = [list(run) for _, run in groupby(fields, tells_time)]
    before = [_Block(one, other) for one, other in pairwise(runs) if tells_time(one[0])]
    after = [_Block(other, one) for one, other in pairwise(runs) if tells_time(other[0])]

    def fit(blocks: list[_Block]) -> tuple[int, int]:
        readings = (not why_not_an_input(field) for block in blocks for field in block.values)
        return sum(block.is_named_as_one() for block in blocks), sum(readings)

    return max(before, after, key=fit) if len(before) + len(after) > 2 else []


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
