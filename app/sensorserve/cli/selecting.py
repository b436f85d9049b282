"""Defines the flags that choose the rows to train on or to score, and join a lab's file."""

import logging
import re
import shlex
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import BadParameter, Option

from sensorserve.cli import reading
from sensorserve.cli.options import flag_group, panel_flag
from sensorserve.common.conditions import Condition
from sensorserve.tables.errors import TableError
from sensorserve.tables.options import ReadOptions, Selection

if TYPE_CHECKING:
    from sensorserve.inference.served_model import ServedModel
    from sensorserve.tables.reshape.concat import History
    from sensorserve.tables.table import Table

log = logging.getLogger(__name__)

# The lab's file inherits these options, which describe the plant, unless --lab-flags has them.
_INHERITED = "units", "bad_cells_missing", "asset_column", "date_order", "time_zone"
_OF_THE_MODEL = "model_columns", "model_outputs", "categories", "whole_numbers", "model_sentinels"
_flag = partial(panel_flag, "Choosing the rows")

_Where = Annotated[list[str] | None, _flag("Keep rows where 'TEY > 50', say. Repeatable.", "TEST")]
_Periods = Annotated[list[str] | None, _flag("Leave out these times. Repeatable.", "FROM..TO")]
_Lab = Annotated[list[Path] | None, _flag("A file of lab results, to join by time.", "FILE")]
_LabFlags = Annotated[str, _flag("Flags for reading that file, as '--sheet Results'.", "FLAGS")]
_LabDelay = Annotated[str, _flag("How long a result's time lags the readings, as 20m.", "TIME")]
_Average = Annotated[str, _flag("Average the readings over this long before a sample.", "TIME")]
_LabTime = Annotated[str | None, _flag("The time of day of samples with only a date.", "HH:MM")]
_SkipUnmatched = Annotated[
    bool,
    Option(
        "--skip-unmatched",
        help="Go on even if most samples miss the rows.",
        rich_help_panel="Choosing the rows",
    ),
]


def _parse_selection(
    where: _Where = None,
    exclude_period: _Periods = None,
    lab: _Lab = None,
    lab_flags: _LabFlags = "",
    lab_delay: _LabDelay = "0",
    average: _Average = "0",
    lab_time: _LabTime = None,
    skip_unmatched: _SkipUnmatched = False,
) -> Selection:
    selection = Selection(
        where=tuple(Condition(text).text for text in where or ()),
        exclude_periods=tuple(exclude_period or ()),
        lab=tuple(lab or ()),
        lab_flags=lab_flags,
        lab_delay=reading.duration_flag(lab_delay, "--lab-delay") or 0,
        average=reading.duration_flag(average, "--average") or 0,
        lab_time=None if lab_time is None else _parse_clock(lab_time),
        skip_unmatched=skip_unmatched,
    )
    check_lab_is_given(selection)
    return selection


def _parse_clock(text: str) -> float:
    if not re.fullmatch(r"([01]?[0-9]|2[0-3]):[0-5][0-9]|24:00", text):
        raise BadParameter("give a time of day from 00:00 to 24:00", param_hint="--lab-time")
    hours, minutes = map(int, text.split(":"))
    return 3600 * hours + 60 * minutes


selects_rows = flag_group("selection", _parse_selection)


def check_lab_is_given(selection: Selection) -> None:
    """Refuses a flag about the lab's file, if there is no --lab."""
    for name in ("lab_flags", "lab_delay", "average", "lab_time", "skip_unmatched"):
        if getattr(selection, name) != getattr(Selection(), name) and not selection.lab:
            raise BadParameter("it needs --lab", param_hint=f"--{name.replace('_', '-')}")


def read_rows(
    files: Sequence[Path],
    options: ReadOptions,
    selection: Selection,
    targets: "Callable[[Table], Sequence[str]]",
) -> "tuple[History, list[str], list[str]]":
    """Returns the selected rows, notes on the selection, and the readers' already logged notes.

    `targets` says which of the lab's columns to join.
    """
    from sensorserve.tables.reshape.concat import combine
    from sensorserve.tables.select.lab_dates import at_time_of_day
    from sensorserve.tables.select.rows import select_rows

    labs, lab_zone = _read_labs(selection, options)
    tables = reading.read_and_log(files, options)
    reading.check_named_columns([*tables, *labs], options)
    process, lab = combine(tables), None
    if labs:
        lab = combine(at_time_of_day(labs, process.table, selection.lab_time, lab_zone)).table
    names = targets(lab) if lab else ()
    history, notes = select_rows(process, lab, names, selection, options)
    logged = [f"{t.source}: {text}" for t in (*tables, *labs) for text in (*t.notes, *t.warnings)]
    return history, notes, logged


def read_rows_to_score(
    files: Sequence[Path], options: ReadOptions, selection: Selection, *models: "ServedModel"
) -> "History":
    """Returns the selected rows as these versions of one model need them, and logs the notes."""
    from sensorserve.cli.fleets import refuse_several_assets
    from sensorserve.training.provenance import describe_join_mismatch

    # A version that lacks a missing-value code gets it as a reading, unless it would be averaged.
    cards = [model.card for model in models]
    for group in [[card] for card in cards] if selection.average else [cards]:
        options = options.with_sentinels_of(*group)
    outputs = models[0].predictor.outputs
    history, notes, _ = read_rows(
        files,
        reading.for_models(options, *cards),
        selection,
        lambda lab: [name for name in outputs if lab.get(name)] or outputs,
    )
    for note in notes:
        log.info("%s", note)
    for model in models:
        if model.card.window > 1:
            refuse_several_assets(history, model.card, options)
        if mismatch := describe_join_mismatch(model.card, selection):
            log.warning("Version %s %s, which may be unfair to it.", model.version, mismatch)
    return history


def _read_labs(selection: Selection, options: ReadOptions) -> "tuple[list[Table], str | None]":
    """Returns the lab's tables, and the zone of their times."""
    from sensorserve.tables.select.filters import dated_timeline
    from sensorserve.tables.time.timeline import possible_times

    lab = _parse_lab_flags(selection.lab_flags)
    merged = {name: getattr(lab, name) or getattr(options, name) for name in _INHERITED}
    merged |= {name: getattr(options, name) for name in _OF_THE_MODEL}
    merged["missing"], merged["ignore"] = options.missing + lab.missing, options.ignore + lab.ignore
    try:
        tables = reading.read_and_log(selection.lab, replace(lab, **merged), hold=False)
        if tables:
            reading.check_named_columns(tables, lab)
            possible_times([dated_timeline(table, "Joining lab values") for table in tables])
    except TableError as error:
        hint = "Flags for the lab's file go inside --lab-flags, as --lab-flags '--sheet Results'."
        raise TableError(error, hint=f"{error.hint} {hint}".lstrip()) from error
    return tables, merged["time_zone"]


def _parse_lab_flags(text: str) -> ReadOptions:
    parser = typer.Typer(add_completion=False)
    parser.command(help="")(reading.parse_read_options)
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise BadParameter(str(error), param_hint="--lab-flags") from None
    parsed = parser(words, "--lab-flags", standalone_mode=False)
    if not isinstance(parsed, ReadOptions):  # It has shown its help.
        raise typer.Exit
    if parsed.every:
        raise BadParameter("samples keep their own times, so no --every", param_hint="--lab-flags")
    return parsed
