"""Chooses the rows to train on or to evaluate: it applies the filters, and joins the lab's file."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from sensorserve.common.conditions import Condition
from sensorserve.tables.errors import TableError
from sensorserve.tables.options import ReadOptions, Selection
from sensorserve.tables.reshape.concat import History
from sensorserve.tables.select.filters import describe, exclude_period, where
from sensorserve.tables.select.lab_join import LabJoin
from sensorserve.tables.table import Table


def select_rows(
    process: History,
    lab: Table | None,
    targets: Sequence[str],
    selection: Selection,
    options: ReadOptions,
    *,
    window: int = 1,
) -> tuple[History, list[str]]:
    """Returns the rows with notes on what was removed. With a lab, `targets` are its columns."""
    table, of_rows, of_samples = process.table, [], []
    for condition in map(Condition, selection.where):
        if lab and _is_on_lab(condition, table, lab, targets):
            of_samples.append(where(lab, condition))
        else:
            of_rows.append(where(table, condition))
    of_rows += [exclude_period(table, period, options) for period in selection.exclude_periods]
    kept, notes = describe(of_rows, table.rows)
    process = replace(process, kept=kept)
    if lab is None:
        return process, notes
    if window > 1 and selection.average:
        raise TableError("--average is for a model of one row, and this one has a window.")
    fields = [lab.find(name) for name in targets]
    join = LabJoin(process, lab, fields, selection.lab_delay, selection.average)
    joined, sampled, more = join.run(of_rows, of_samples)
    if window == 1:
        joined = replace(joined, kept=np.isin(np.arange(table.rows), sampled))
    return joined, notes + more


def _is_on_lab(condition: Condition, process: Table, lab: Table, targets: Sequence[str]) -> bool:
    """A column that both files have is the process data's, unless it is a target."""
    for name in condition.columns:
        if name.casefold() in lab.file_columns and not process.get(name):
            lab.find(name)  # It says why a long file's column is gone.
    results = {lab.find(name).name for name in targets}
    own = [
        name
        for name in condition.columns
        if (field := lab.get(name)) and (field.name in results or not process.get(name))
    ]
    if own and (others := [n for n in condition.columns if process.get(n) and n not in own]):
        raise TableError(
            f"--where {condition.text!r} tests both the lab's {own[0]!r} and the process data's "
            f"{others[0]!r}. Give a --where for each file."
        )
    return bool(own)
