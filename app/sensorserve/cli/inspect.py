"""Defines `sensorserve inspect`, which shows how a file is read."""

import json
import shlex
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument

from sensorserve.cli.options import AsJson
from sensorserve.cli.reading import read_files, reads_files
from sensorserve.cli.show import format_number, print_table, printable
from sensorserve.common.durations import format_duration
from sensorserve.tables.options import ReadOptions

if TYPE_CHECKING:
    from sensorserve.tables.columns.summary import TimeSummary


@reads_files
def inspect(
    options: ReadOptions,
    file: Annotated[Path, Argument(help="A text, Excel or Parquet file.")],
    as_json: AsJson = False,
) -> None:
    """Show how a file is read: its times, columns, units, gaps and likely sentinels."""
    from sensorserve.tables.columns.sentinels import advise, likely_sentinels
    from sensorserve.tables.columns.summary import missing_value_notes, summarise, summarise_time

    (table,) = read_files([file], options)
    sentinels = likely_sentinels(table, options)
    columns = [summarise(field, sentinels) for field in table.fields]
    time = summarise_time(table)
    if as_json:
        report = {
            "rows": table.rows,
            "columns": [*map(asdict, columns)],
            "notes": table.notes,
            "time": time and asdict(time),
        }
        print(json.dumps(report, indent=2, allow_nan=False))
        return
    print(f"{table.rows:,} rows, {len(columns):,} columns\n")
    rows = []
    for c in columns:
        stats = map(format_number, (c.min, c.mean, c.max, c.std))
        rows.append([c.name, c.unit or "", f"{c.missing:,}", *stats, c.left_out or ""])
    headers = ["Column", "Unit", "Missing", "Min", "Mean", "Max", "Std", "Not an input"]
    print_table(headers, rows, left=(0, 1, 7))
    notes = ["", _describe(time), *missing_value_notes(table.fields)]
    for sentence, flags in advise(sentinels, table).items():
        notes.append(f"{sentence} If it means no reading, give {shlex.join(flags)}")
    print(printable("\n".join(notes)))


def _describe(time: "TimeSummary | None") -> str:
    if time is None:
        return "No column holds the time, so the rows keep the file's order."
    text = f"The time is in {' and '.join(map(repr, time.columns))}"
    if time.problem:
        return f"{text}. {time.problem}"
    length = "{:g}".format if time.kind == "elapsed" else format_duration
    text += f", from {time.first} to {time.last}"
    text += f", usually every {length(time.period)}." if time.period else "."
    longest = f" (the longest {length(time.longest_gap)})" if time.longest_gap else ""
    text += f"\nGaps: {time.gaps:,}{longest}. Duplicate times: {time.duplicates:,}."
    return text + (f" Rows with no time: {time.without_time:,}." if time.without_time else "")
