"""`sensorserve inspect`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument

from sensorserve.cli.options import AsJson
from sensorserve.cli.reading import read_files, reads_files
from sensorserve.cli.show import figure, print_table, printable
from sensorserve.tables.options import ReadOptions


@reads_files
def inspect(
    options: ReadOptions,
    file: Annotated[Path, Argument(help="A text, Excel or Parquet file.")],
    as_json: AsJson = False,
) -> None:
    """Show how a file is read: its columns, units, gaps and likely sentinels."""
    from sensorserve.tables.summary import remarks, summarise

    (table,) = read_files([file], options)
    columns = [summarise(field) for field in table.fields]
    if as_json:
        found = {"rows": table.rows, "columns": [*map(asdict, columns)], "notes": table.notes}
        print(json.dumps(found, indent=2, allow_nan=False))
        return
    print(f"{table.rows:,} rows, {len(columns):,} columns\n")
    rows = [
        [
            c.name,
            c.unit or "",
            f"{c.missing:,}",
            *map(figure, (c.min, c.mean, c.max, c.std)),
            c.left_out or "",
        ]
        for c in columns
    ]
    headers = ["Column", "Unit", "Missing", "Min", "Mean", "Max", "Std", "Not an input"]
    print_table(headers, rows, left=(0, 1, 7))
    if notes := remarks(table.fields):
        print(printable("\n".join(["", *notes])))
