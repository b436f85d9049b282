"""Writes lab values as CSV. It needs no Polars, so that the service starts without that."""

import csv
import io
from collections.abc import Iterable, Mapping

from sensorserve.feedback.correction.replay import AssetState
from sensorserve.feedback.observation import Observation
from sensorserve.model.card import Column, ModelCard
from sensorserve.tables.formats.cells import escape_formula


def observations_header(card: ModelCard) -> str:
    """Returns the first line of an export of lab values, after the BOM that Excel needs."""
    names = [f"{c.name} [{c.unit}]" if c.unit else c.name for c in card.inputs + card.outputs]
    return "\ufeff" + _to_csv([["time", "asset", "id", *map(escape_formula, names)]])


def observations_csv(
    card: ModelCard, observations: Iterable[Observation], states: Mapping[str, AssetState]
) -> str:
    """Returns the lab values as CSV rows that `train` reads, without a header.

    A cell is empty if its unit differs from the card's, or if its asset's state refuses it. So
    are readings that were taken with another lab delay or average.
    """
    rows, columns = [], card.inputs + card.outputs
    for sample in observations:
        refusals = state.refusals if (state := states.get(sample.asset)) else {}
        kept = {k: v for k, v in sample.measured.items() if sample.id not in refusals.get(k, ())}
        is_own = sample.recipe == (card.lab_delay, card.average)
        values = sample.features | kept if is_own else kept
        labels = sample.time.isoformat(), escape_formula(sample.asset), escape_formula(sample.id)
        rows.append(
            [
                *labels,
                *(_as_cell(c, values.get(c.name)) if sample.has(c) else None for c in columns),
            ]
        )
    return _to_csv(rows)


def _as_cell(column: Column, value: float | str | None) -> object:
    if isinstance(value, str):
        return escape_formula(value)
    return value if value is None or column.labels else column.shown(value)


def _to_csv(cells: Iterable[Iterable[object]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows(cells)
    return text.getvalue()
