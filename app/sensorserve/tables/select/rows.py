"""Chooses the rows to train on or to evaluate: it applies the filters, and joins the lab's file."""

from collections.abc import Sequence
from dataclasses import replace

from sensorserve.common.conditions import Condition
from sensorserve.tables.errors import TableError
from sensorserve.tables.options import ReadOptions, Selection
from sensorserve.tables.reshape.concat import History
from sensorserve.tables.select.filters import apply_removals, exclude_period, where
from sensorserve.tables.select.lab_join import LabJoin
from sensorserve.tables.table import Table


def select_rows(
    process: History,
    lab: Table | None,
    targets: Sequence[str],
    selection: Selection,
    options: ReadOptions,
) -> tuple[History, list[str]]:
    """Returns the chosen rows with their raw readings, and notes on those removed.

    `targets` are the lab file's columns. Each gets a value in the rows that its samples match.
    """
    table, row_filters, sample_filters = process.table, [], []
    for condition in map(Condition, selection.where):
        if lab and _is_on_lab(condition, table, lab, targets):
            sample_filters.append(where(lab, condition))
        else:
            row_filters.append(where(table, condition))
    row_filters += [exclude_period(table, period, options) for period in selection.exclude_periods]
    kept, notes = apply_removals(row_filters, table.rows)
    process = replace(process, kept=kept)
    if lab is None:
        return process, notes
    fields = [lab.find(name) for name in targets]
    joined, join_notes = LabJoin(process, lab, fields, selection).run(row_filters, sample_filters)
    return joined, notes + join_notes


def _is_on_lab(condition: Condition, process: Table, lab: Table, targets: Sequence[str]) -> bool:
    """Returns whether it tests the lab's file. A shared column is the lab's only if a target."""
    for name in condition.columns:
        if name.casefold() in lab.file_columns and not process.get(name):
            lab.find(name)  # It raises, saying that the pivot removed the column.
    results = {lab.find(name).name for name in targets}
    in_lab = {name: field.name for name in condition.columns if (field := lab.get(name))}
    on_lab = [name for name in in_lab if in_lab[name] in results or not process.get(name)]
    if on_lab and (others := [n for n in condition.columns if process.get(n) and n not in on_lab]):
        raise TableError(
            f"The condition {condition.text!r} tests both the lab's {on_lab[0]!r} and the process "
            f"data's {others[0]!r}.",
            hint="Give a --where for each file.",
        )
    return bool(on_lab)
