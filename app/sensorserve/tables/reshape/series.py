"""One tag's values with their own times, before they are put on a grid."""

from collections.abc import Sequence
from dataclasses import dataclass

from sensorserve.tables.table import Field, Table, rows_by_asset
from sensorserve.tables.time.timeline import Timeline


@dataclass(frozen=True)
class Series:
    """One tag's values, for one asset, in one file."""

    field: Field
    timeline: Timeline
    asset: str = ""
    quality: tuple[Field, ...] = ()  # As text, with a code for each value.


def series_of(table: Table, timeline: Timeline, quality: Sequence[Field] = ()) -> list[Series]:
    """Returns the columns of a table whose rows have these times."""
    if not table.fields:
        return []
    fields = [field for field in table.fields if field.role != "asset"]
    found = []
    for asset, rows in rows_by_asset(table).items():
        times, codes = timeline.take(rows), tuple(each.take(rows) for each in quality)
        found += [Series(field.take(rows), times, asset, codes) for field in fields]
    return found
