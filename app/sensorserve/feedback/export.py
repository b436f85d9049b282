"""Observations as CSV that `train` reads."""

import csv
import io
from collections.abc import Iterable

from sensorserve.feedback.observation import Observation
from sensorserve.model.card import ModelCard
from sensorserve.tables.cells import inert


def header(card: ModelCard) -> str:
    names = [f"{c.name} [{c.unit}]" if c.unit else c.name for c in card.inputs + card.outputs]
    return "\ufeff" + _lines([["time", "asset", "id", *map(inert, names)]])  # Excel needs the BOM.


def rows(card: ModelCard, observations: Iterable[Observation]) -> str:
    """A value in another unit than the card's is left out."""
    return _lines(
        [
            each.time.isoformat(),
            inert(each.asset),
            inert(each.id),
            *(each.features.get(c.name) if each.fits(c) else None for c in card.inputs),
            *(each.measured.get(c.name) if each.fits(c) else None for c in card.outputs),
        ]
        for each in observations
    )


def _lines(cells: Iterable[Iterable[object]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows(cells)
    return text.getvalue()
