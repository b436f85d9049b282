"""Defines the flags that choose the rows of `train` and `evaluate`, and join a lab's file."""

import shlex
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import BadParameter, Option

from sensorserve.cli.reading import check_named_columns, duration_flag, read_and_log, reads_files
from sensorserve.common.conditions import Condition
from sensorserve.tables.errors import TableError
from sensorserve.tables.options import ReadOptions, Selection

if TYPE_CHECKING:
    from sensorserve.tables.reshape.concat import History
    from sensorserve.tables.table import Table

# The lab's file inherits these options, which describe the plant, unless --lab-flags has them.
_INHERITED = "units", "bad_cells_missing", "asset_column", "date_order", "time_zone"


def _flag(text: str, metavar: str) -> Any:
    return Option(help=text, metavar=metavar, rich_help_panel="Choosing the rows")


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
    """Checks the row-selection flags, and returns them as a Selection."""
    selection = Selection(
        where=tuple(Condition(text).text for text in where or ()),
        exclude_periods=tuple(exclude_period or ()),
        lab=tuple(lab or ()),
        lab_flags=lab_flags,
        lab_delay=duration_flag(lab_delay, "--lab-delay") or 0,
        average=duration_flag(average, "--average") or 0,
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
    """Returns the selected rows, notes on the selection, and the readers' already logged notes.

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
    from sensorserve.tables.select.filters import dated_timeline
    from sensorserve.tables.time.timeline import possible_times

    lab = _parse_lab_flags(selection.lab_flags)
    merged = {name: getattr(lab, name) or getattr(options, name) for name in _INHERITED}
    merged["missing"], merged["ignore"] = options.missing + lab.missing, options.ignore + lab.ignore
    try:
        tables = read_and_log(selection.lab, replace(lab, **merged), hold=False)
        if tables:
            check_named_columns(tables, lab)
            possible_times([dated_timeline(table, "Joining lab values") for table in tables])
    except TableError as error:
        hint = "Flags for the lab's file go inside --lab-flags, as --lab-flags '--sheet Results'."
        raise TableError(error, hint=f"{error.hint} {hint}".lstrip()) from error
    return tables


def _parse_lab_flags(text: str) -> ReadOptions:
    parsed, parser = [], typer.Typer(add_completion=False)

    @parser.command()
    @reads_files
    def lab_flags(options: ReadOptions) -> None:
        parsed.append(options)

    try:
        words = shlex.split(text)
    except ValueError as error:
        raise BadParameter(str(error), param_hint="--lab-flags") from None
    parser(words, "--lab-flags", standalone_mode=False)
    if not parsed:  # It has shown its help.
        raise typer.Exit
    if parsed[0].every:
        raise BadParameter("samples keep their own times, so no --every", param_hint="--lab-flags")
    return parsed[0]
