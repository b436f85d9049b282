"""The flags that choose the rows of `train` and `evaluate`, and that join the lab's file."""

import shlex
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import BadParameter, Option

from sensorserve.cli.reading import check_named_columns, duration, read_and_log, reads_files
from sensorserve.tables.options import ReadOptions, Selection

if TYPE_CHECKING:
    from sensorserve.tables.reshape.concat import History
    from sensorserve.tables.table import Table

# These say something of the plant, and so hold for the lab's file too. The others describe a file.
_SHARED = (
    "missing",
    "units",
    "bad_cells_missing",
    "ignore",
    "asset_column",
    "date_order",
    "time_zone",
)


def _flag(text: str, metavar: str, *names: str) -> Any:
    return Option(*names, help=text, metavar=metavar, rich_help_panel="Choosing the rows")


Where = Annotated[list[str] | None, _flag("Keep rows where 'TEY > 50', say. Repeatable.", "TEST")]
ExcludePeriod = Annotated[list[str] | None, _flag("Leave out these times. Repeatable.", "FROM..TO")]
Lab = Annotated[list[Path] | None, _flag("A file of lab results, to join by time.", "FILE")]
LabFlags = Annotated[str, _flag("Flags for reading that file, as '--sheet Results'.", "FLAGS")]
LabDelay = Annotated[str, _flag("How long a result's time lags the readings, as 20m.", "TIME")]
Average = Annotated[str, _flag("Average the readings over this long before a sample.", "TIME")]


def parse_selection(
    where: list[str] | None,
    exclude_period: list[str] | None,
    lab: list[Path] | None,
    lab_flags: str,
    lab_delay: str,
    average: str,
) -> Selection:
    from sensorserve.common.conditions import Condition

    selection = Selection(
        where=tuple(Condition(text).text for text in where or ()),
        exclude_periods=tuple(exclude_period or ()),
        lab=tuple(lab or ()),
        lab_flags=lab_flags,
        lab_delay=duration(lab_delay, "--lab-delay") or 0,
        average=duration(average, "--average") or 0,
    )
    for name in ("lab_flags", "lab_delay", "average"):
        if getattr(selection, name) and not lab:
            raise BadParameter("it needs --lab", param_hint=f"--{name.replace('_', '-')}")
    return selection


def read_rows(
    files: Sequence[Path],
    options: ReadOptions,
    selection: Selection,
    targets: "Callable[[Table], Sequence[str]]",
    window: int = 1,
) -> "tuple[History, list[str], list[str]]":
    """Returns the rows, notes on their choice, and the readers' notes, which are logged already.

    `targets` says which of the lab's columns to join.
    """
    from sensorserve.tables.reshape.concat import combine
    from sensorserve.tables.select.rows import select_rows

    labs = _read_labs(selection, options)
    tables = read_and_log(files, options)
    check_named_columns([*tables, *labs], options)
    lab = combine(labs).table if labs else None
    names = targets(lab) if lab else ()
    history, notes = select_rows(combine(tables), lab, names, selection, options, window=window)
    logged = [f"{t.source}: {text}" for t in (*tables, *labs) for text in (*t.notes, *t.warnings)]
    return history, notes, logged


def _read_labs(selection: Selection, options: ReadOptions) -> "list[Table]":
    from sensorserve.tables.errors import TableError
    from sensorserve.tables.select.filters import dated_timeline
    from sensorserve.tables.time.timeline import possible_times

    own = _parse_lab_flags(selection.lab_flags)
    shared = {name: getattr(own, name) or getattr(options, name) for name in _SHARED}
    shared["missing"], shared["ignore"] = options.missing + own.missing, options.ignore + own.ignore
    try:
        tables = read_and_log(selection.lab, replace(own, **shared), hold=False)
        if tables:
            check_named_columns(tables, own)
            possible_times([dated_timeline(table, "--lab") for table in tables])
    except TableError as error:
        raise TableError(
            f"{error} A flag for the lab's file goes inside --lab-flags, as in "
            "--lab-flags '--sheet Results'."
        ) from error
    return tables


def _parse_lab_flags(text: str) -> ReadOptions:
    found, parser = [], typer.Typer(add_completion=False)

    @parser.command()
    @reads_files
    def lab_flags(options: ReadOptions) -> None:
        found.append(options)

    try:
        words = shlex.split(text)
    except ValueError as error:
        raise BadParameter(str(error), param_hint="--lab-flags") from None
    parser(words, "--lab-flags", standalone_mode=False)
    if not found:  # It has shown its help.
        raise typer.Exit
    if found[0].every:
        raise BadParameter("samples keep their own times, so no --every", param_hint="--lab-flags")
    return found[0]
