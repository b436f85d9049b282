"""The rules for a new lab value: its readings, repeats and conflicts, and whether it is applied."""

import asyncio
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from sensorserve.feedback.observation import ConflictError, Observation, Source, readings_of
from sensorserve.feedback.sample_means import with_means
from sensorserve.inference.served_model import ServedModel
from sensorserve.serving.service import Service


class Intake(NamedTuple):
    """What became of a lab value."""

    stored: Observation
    version: str
    duplicate: bool
    not_applied: dict[str, str]  # The reason, by output.
    offsets: dict[str, float]


async def add_lab_value(
    service: Service, model: ServedModel, new: Observation, *, time_given: bool
) -> Intake:
    """Stores and applies a lab value. It raises ConflictError if a different one has its id."""
    name, card, lab = model.name, model.card, service.lab
    if not new.features:
        versions = service.models.catalog.versions_of(name)
        new = await service.prediction_log.with_readings(name, versions, new)
    elif card.lab_delay or card.average:  # `report` needs these to find the sample's predictions.
        source = Source(card.lab_delay, card.average, None, gave_readings=False)
        new = replace(new, source=source)
        if card.average and new.history is not None:  # Without one, the readings are means.
            new = await asyncio.to_thread(_averaged, model, new)
    known = await lab.add(name, new)
    if known and not _is_repeat(known, new if time_given else replace(new, time=known.time)):
        raise ConflictError("Another observation has this id. To correct it, withdraw it first.")
    model = service.models.catalog.live.get(name, model)  # It may have changed meanwhile.
    if lab.problem:
        not_applied = dict.fromkeys(new.measured, "It is stored, and will be applied soon.")
    elif failure := lab.failures.get((model, new.asset)):
        not_applied = dict.fromkeys(new.measured, f"It is stored. {failure}")
    else:
        not_applied = lab.not_applied(model, known or new)
    state = lab.assets(model).get(new.asset)
    offsets = {output: drift.offset for output, drift in state.drift.items()} if state else {}
    return Intake(known or new, model.version, known is not None, not_applied, offsets)


def _averaged(model: ServedModel, sample: Observation) -> Observation:
    """Replaces the readings and their history by their means. Training's least is half a window."""
    assert sample.source is not None
    card = model.card
    earlier, row = sample.earlier_rows(card.inputs), readings_of([sample.features], card.inputs)
    rows = np.concatenate([earlier, row])[-card.window :]
    doubt = f"it has {len(rows):,} of the {card.window:,} rows that they are averaged over"
    source = replace(sample.source, doubt=doubt if 2 * len(rows) < card.window else None)
    sample = replace(sample, history=None, source=source)
    return with_means(model.predictor, sample, rows, check_sensors=True)


def _is_repeat(known: Observation, new: Observation) -> bool:
    if known.is_from_log and new.is_from_log:  # The log may have grown between the two.
        return (known.asset, known.time, known.measured) == (new.asset, new.time, new.measured)
    return known == replace(new, units=known.units, source=known.source)
