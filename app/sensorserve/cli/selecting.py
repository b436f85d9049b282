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
from sensorserve.common.durations import format_duration
from sensorserve.tables.errors import TableError
from sensorserve.tables.options import ReadOptions, Selection

if TYPE_CHECKING:
    from sensorserve.evaluation.pairing import Overrides
    from sensorserve.inference.served_model import ServedModel
    from sensorserve.model.card import ModelCard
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
_KeepHeld = Annotated[
    bool,
    Option(
        "--keep-held",
        help="Use every row of a target that looks held, interpolated or stuck.",
        rich_help_panel="Choosing the rows",
    ),
]
_own = partial(_flag, show_default="the model's")
OtherLabDelay = Annotated[str | None, _own("How long a result's time lags the readings.", "TIME")]
OtherAverage = Annotated[
    str | None, _own("Average the readings over this long; 0 if the rows are means.", "TIME")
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
    keep_held: _KeepHeld = False,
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
        keep_held=keep_held,
    )
    _check_lab_is_given(selection)
    return selection


def _parse_clock(text: str) -> float:
    if not re.fullmatch(r"([01]?[0-9]|2[0-3]):[0-5][0-9]|24:00", text):
        raise BadParameter("give a time of day from 00:00 to 24:00", param_hint="--lab-time")
    hours, minutes = map(int, text.split(":"))
    return 3600 * hours + 60 * minutes


selects_rows = flag_group("selection", _parse_selection)


def _check_lab_is_given(selection: Selection) -> None:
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

    tested = (name for text in selection.where for name in Condition(text).columns)
    options = replace(options, where_columns=tuple(tested))
    labs, lab_zone = _read_labs(selection, options)
    tables = reading.read_and_log(files, options)
    reading.check_named_columns([*tables, *labs], options)
    process, lab = combine(tables), None
    if labs:
        timed = at_time_of_day(labs, process.table, selection.lab_time, lab_zone)
        lab = combine(timed, samples=True).table
    names = targets(lab) if lab else ()
    history, notes = select_rows(process, lab, names, selection, options)
    logged = [f"{t.source}: {text}" for t in (*tables, *labs) for text in t.notes]
    return history, notes, logged


def read_rows_to_score(
    files: Sequence[Path],
    options: ReadOptions,
    selection: Selection,
    overrides: "Overrides",
    *models: "ServedModel",
) -> "History":
    """Returns the selected rows as these versions of one model need them, and logs the notes.

    A lab's file is joined by the first version's recipe. The others pair its samples anew.
    """
    from sensorserve.cli.fleets import refuse_several_assets
    from sensorserve.tables.select.held_targets import KEEP_HELD_HINT, blank_held_targets

    cards, outputs = [model.card for model in models], models[0].predictor.outputs
    recipes = [overrides.applied_to(card) for card in cards]
    if selection.lab:
        selection = replace(selection, lab_delay=recipes[0][0], average=recipes[0][1])
    history, notes, _ = read_rows(
        files,
        for_scoring(options, *cards, in_series=any(card.window > 1 for card in cards)),
        selection,
        lambda lab: [name for name in outputs if lab.get(name)] or outputs,
    )
    if not selection.keep_held:
        history, held = blank_held_targets(history, outputs)
        notes += [f"{note} {KEEP_HELD_HINT}" for note in held.values()]
    for note in notes:
        log.info("%s", note)
    for model, (delay, average) in zip(models, recipes, strict=True):
        if model.card.network_window > 1 or (average and not selection.lab):
            refuse_several_assets(history, model.card, options)
        if len(set(recipes)) > 1 or (delay, average) != (model.card.lab_delay, model.card.average):
            flags = f"--lab-delay {format_duration(delay)} --average {format_duration(average)}"
            log.info("Version %s is scored with %s.", model.version, flags)
    return history


def for_scoring(options: ReadOptions, *cards: "ModelCard", in_series: bool) -> ReadOptions:
    """Returns the options with what these versions know of their files, where no flag says it.

    With `in_series` the rows must come at the models' period. Of several, each version marks its
    other sentinels itself, and a time zone or a period counts only if they do not differ in it.
    """
    zones = {card.time_zone for card in cards} - {None}
    periods = {card.period for card in cards if card.window > 1 or len(cards) == 1} - {None}
    return replace(
        reading.for_models(options.with_sentinels_of(*cards), *cards),
        time_zone=options.time_zone or (zones.pop() if len(zones) == 1 else None),
        model_period=periods.pop() if in_series and len(periods) == 1 else None,
    )


def parse_overrides(lab_delay: str | None, average: str | None) -> "Overrides":
    """Returns the --lab-delay and --average of a command that otherwise takes the model's own."""
    delay = reading.duration_flag(lab_delay, "--lab-delay")
    seconds = reading.duration_flag(average, "--average")

    from sensorserve.evaluation.pairing import Overrides

    return Overrides(delay, seconds)


def _read_labs(selection: Selection, options: ReadOptions) -> "tuple[list[Table], str | None]":
    """Returns the lab's tables, and the zone of their times."""
    from sensorserve.tables.select.filters import dated_timeline
    from sensorserve.tables.time.timeline import possible_times

    lab = parse_lab_flags(selection.lab_flags)
    merged = {name: getattr(lab, name) or getattr(options, name) for name in _INHERITED}
    merged |= {name: getattr(options, name) for name in (*_OF_THE_MODEL, "where_columns")}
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


def parse_lab_flags(text: str) -> ReadOptions:
    """Returns the options that --lab-flags gives."""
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
