"""Exports observations as CSV that `train` reads."""

import csv
import io
from collections.abc import Iterable, Mapping

from sensorserve.feedback.observation import Observation
from sensorserve.feedback.replay import AssetState
from sensorserve.model.card import ModelCard
from sensorserve.tables.cells import escape_formula


def header(card: ModelCard) -> str:
    names = [f"{c.name} [{c.unit}]" if c.unit else c.name for c in card.inputs + card.outputs]
    return "\ufeff" + _to_csv(
        [["time", "asset", "id", *map(escape_formula, names)]]
    )  # Excel needs the BOM.


def rows(
    card: ModelCard, observations: Iterable[Observation], states: Mapping[str, AssetState]
) -> str:
    """Returns the observations as CSV rows, without a header.

    A cell is empty if its unit differs from the card's, or if `states` records it as refused.
    """

    def cells(each: Observation) -> list[object]:
        state = states.get(each.asset)
        refused = state.refusals.get(each.id, {}) if state else {}
        values = each.features | {k: v for k, v in each.measured.items() if k not in refused}
        numbers = (values.get(c.name) if each.fits(c) else None for c in card.inputs + card.outputs)
        return [
            each.time.isoformat(),
            escape_formula(each.asset),
            escape_formula(each.id),
            *numbers,
        ]

    return _to_csv(map(cells, observations))


def _to_csv(cells: Iterable[Iterable[object]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows(cells)
    return text.getvalue()
