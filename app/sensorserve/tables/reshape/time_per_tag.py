"""Recognises an export in which each tag has a time column of its own, and splits it."""

import re
from collections import Counter
from dataclasses import dataclass, replace
from itertools import groupby, pairwise

import polars as pl

from sensorserve.common.units import VALUE_WORD, split_header
from sensorserve.tables.columns.quality_codes import as_codes, is_quality
from sensorserve.tables.columns.roles import is_timestamp, why_not_an_input
from sensorserve.tables.columns.time_columns import find_timeline
from sensorserve.tables.errors import TableError
from sensorserve.tables.options import ReadOptions
from sensorserve.tables.table import Field, Table, TagSeries, series_of
from sensorserve.tables.time import names
from sensorserve.tables.time.numeric import parse_numeric_dates

_NUMBERING = re.compile(r"[\W_]*\d+$")  # As in "Time_2".
_TIME_WORD = re.compile(r"(?i)(?:^|[\W_])(?:(?:date|time|stamp|datum|zeit)[\W_]*)+(?:$|\d+$)")


@dataclass(frozen=True)
class _Block:
    """Adjacent time columns, and the value columns beside them."""

    times: list[Field]
    values: list[Field]

    def names_match(self) -> bool:
        """Returns whether the names pair up, as in "Flow Time, Flow Value", or one is blank."""
        time, value = self.times[0], self.values[0]
        if any(names.subject(time.name) == names.subject(f.name) for f in self.values):
            return True
        return not (time.header and value.header) or not _tag_name(value)


def split_time_per_tag(
    table: Table, lines: pl.Series, options: ReadOptions
) -> list[TagSeries] | None:
    """Returns a series for each tag and asset, or None if one time applies to the whole row."""
    blocks = _blocks(table, options)
    # With each tag's name over its time, the values have no name of their own.
    is_named_by_time = all(b.times[0].header and not b.values[0].header for b in blocks)
    if len(blocks) < 2 or (not is_named_by_time and all(_same_times(b, blocks[0]) for b in blocks)):
        return None
    paired = {field.name for block in blocks for field in block.times + block.values}
    untimed = [f.name for f in table.fields if f.name not in paired and not why_not_an_input(f)]
    headers = {_NUMBERING.sub("", block.times[0].header) for block in blocks}
    lengths = {block.times[0].values.count() for block in blocks}
    ragged = len(lengths) > 1 and all(map(_is_top_aligned, blocks))
    named = all(block.names_match() for block in blocks)
    if not (options.time_columns or named or (not untimed and (len(headers) == 1 or ragged))):
        return None
    series, assets = [], [field for field in table.fields if field.role == "asset"]
    for block in blocks:
        quality = [as_codes(field) for field in block.values[1:] if is_quality(field)]
        quality_names = {field.name for field in quality}
        values = [_with_tag_name(f, block) for f in block.values if f.name not in quality_names]
        as_named = replace(options, time_columns=tuple(field.name for field in block.times))
        timeline = find_timeline(replace(table, fields=block.times), lines, as_named, table.assets)
        assert timeline
        quality = [field for field in quality if field.values.count()]
        series += series_of(replace(table, fields=assets + values), timeline, quality)
    counts = Counter((tag.field.name, tag.asset) for tag in series)
    if repeated := [name for (name, _), count in counts.items() if count > 1]:
        raise TableError(f"{table.source} has several series called {repeated[0]!r}. Rename them.")
    table.notes.append(f"It has {len(blocks):,} time columns, each for the values beside it.")
    if untimed:
        needed = {field.name for field in map(table.get, options.model_columns) if field}
        if lost := [name for name in untimed if name in needed or not options.model_columns]:
            ignore = " ".join(f"--ignore {name!r}" for name in lost)
            one_time = " ".join(f"--time-column {field.name!r}" for field in blocks[0].times)
            raise TableError(
                f"{table.source}: its tags have their own time columns, but {lost[0]!r} has none.",
                hint=f"Give {ignore} to leave it out, or {one_time} if it times the whole row.",
            )
        table.notes.append(f"{untimed[0]!r} has no time column, and is skipped.")
    return series


def _blocks(table: Table, options: ReadOptions) -> list[_Block]:
    """Pairs each time with the values after it, or with those before it if that fits better."""
    named = [table.find(name).name for name in options.time_columns]

    def holds_time(field: Field) -> bool:
        if named:
            return field.name in named
        is_lab_time = names.is_sample_timestamp(field.name) or names.is_admin_timestamp(field.name)
        if field.role or is_lab_time:
            return False
        if field.kind != "number":
            return field.kind == "time"
        return is_timestamp(field) and _is_numeric_clock(field)

    fields = [field for field in table.fields if field.role != "asset"]
    # A tag that logged nothing has an empty time column.
    fields = [f for f in fields if f.kind != "empty" or not names.mentions_time(f.name)]
    groups = [list(group) for _, group in groupby(fields, holds_time)]
    before = [_Block(one, other) for one, other in pairwise(groups) if holds_time(one[0])]
    after = [_Block(other, one) for one, other in pairwise(groups) if holds_time(other[0])]

    def fit(blocks: list[_Block]) -> tuple[int, int]:
        readings = (not why_not_an_input(field) for block in blocks for field in block.values)
        return sum(block.names_match() for block in blocks), sum(readings)

    return max(before, after, key=fit) if len(before) + len(after) > 2 else []


def _is_numeric_clock(field: Field) -> bool:
    """Returns whether it holds dates or is named just "Time", unlike a "Run time"."""
    name = _NUMBERING.sub("", field.name)
    return names.is_named_time(name) or bool(parse_numeric_dates(field.values))


def _same_times(one: _Block, other: _Block) -> bool:
    pairs = zip(one.times, other.times, strict=False)
    return all(a.values.equals(b.values) for a, b in pairs)


def _is_top_aligned(block: _Block) -> bool:
    """Returns whether its times have no hole, and no value lies below them."""
    count = block.times[0].values.count()
    below = (field.values.slice(count).count() for field in (*block.times, *block.values))
    return not any(below)


def _tag_name(field: Field) -> str:
    """Returns its name without the words Time and Value, which may leave nothing."""
    header = field.name if field.header in ("", field.name) else split_header(field.header)[0]
    name = _TIME_WORD.sub("", VALUE_WORD.sub("", re.sub(r"(?i)(?<=value)[\W_]*\d+$", "", header)))
    return name.strip() if field.header else ""


def _with_tag_name(field: Field, block: _Block) -> Field:
    of_time = _tag_name(block.times[0]) if field is block.values[0] else ""
    name = _tag_name(field) or of_time or field.name
    unit = field.unit or (None if field.header else block.times[0].unit)
    return replace(field, name=name, header=field.header or name, unit=unit)
