"""Writes and reads the prediction log for the service, in threads of its own."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import timedelta
from itertools import takewhile
from typing import TYPE_CHECKING

import numpy as np

from sensorserve.common.runs import last_run_length, same_period
from sensorserve.errors import InvalidError
from sensorserve.feedback.observation import (
    Observation,
    Selection,
    Source,
    pack_history,
    readings_of,
)
from sensorserve.feedback.prediction_record import Record, Values, average_of
from sensorserve.feedback.sample_means import with_means
from sensorserve.inference.predictor import Predictor
from sensorserve.model.card import MAX_WINDOW, ModelCard
from sensorserve.registry.catalog import Versions
from sensorserve.serving.lab.service import LabService, in_thread
from sensorserve.settings import Settings

if TYPE_CHECKING:
    from sensorserve.feedback.storage.predictions import PredictionStore


class PredictionLog:
    """Reads and writes the prediction log, which shares the lab values' database."""

    def __init__(self, settings: Settings, lab: LabService) -> None:
        self._settings, self._lab = settings, lab
        self._writer, self._reader = (ThreadPoolExecutor(1, "records") for _ in range(2))

    async def add(self, model: str, records: Sequence[Record]) -> int:
        """Stores the records, and returns how many were new."""
        limits = self._settings.max_assets, self._settings.record_days
        await self._lab.make_file()
        return await in_thread(self._writer, lambda: self._store().add(model, records, *limits))

    async def read(self, query: "Callable[[PredictionStore], list[Record]]") -> list[Record]:
        """Runs a query. It gives no records if there is no database yet."""
        if self._lab.has_no_file():
            return []
        return await in_thread(self._reader, lambda: query(self._store()))

    async def with_readings(self, name: str, model: Versions, sample: Observation) -> Observation:
        """Gives a lab value its readings from the log, delayed and averaged as in training."""
        card, asset = model.described.card, sample.asset
        end = sample.time - timedelta(seconds=card.lab_delay)
        if not (records := await self.read(lambda log: log.during(name, asset, end, card.average))):
            message = (
                f"No prediction is recorded for {asset!r} at {end:%Y-%m-%d %H:%M:%S} UTC. "
                "Check the asset, and the time and its zone, or send features"
            )
            raise InvalidError(("time",), "not_recorded", message)
        last, rows = records[0], [record.features for record in reversed(records)]
        doubt = next((record.doubt for record in records if record.doubt), None)
        if 2 * sum(record.period for record in records) < card.average:
            doubt = doubt or "under half of the time that they are averaged over was recorded"
        # Means serve only a version with the same average, and need no history.
        cards = () if card.average else (version.card for version in model.loaded.values())
        neediest = max((c for c in cards if c.window <= MAX_WINDOW), key=_rows_back, default=None)
        history = await self._history(name, last, neediest) if neediest else []
        faults = tuple(dict.fromkeys(fault for record in records for fault in record.faults))
        inputs, columns = [*last.features], model.cards.get(last.version or "", card).inputs
        sample = replace(
            sample,
            features=last.features,
            units={column.name: column.unit for column in columns + card.outputs if column.unit},
            history=pack_history(inputs, [[*map(r.features.get, inputs)] for r in history]),
            source=Source(
                card.lab_delay,
                card.average,
                doubt,
                faults=faults,
                held=tuple(sorted({key for r in (last, *history) for key in r.held})),
            ),
        )
        if not card.average:
            return sample
        return await asyncio.to_thread(_averaged, model.described.predictor, sample, rows)

    def close(self) -> None:
        """Ends its threads, without waiting for them."""
        for pool in (self._writer, self._reader):
            pool.shutdown(wait=False, cancel_futures=True)

    async def _history(self, name: str, last: Record, card: ModelCard) -> list[Record]:
        """Returns the consecutive records before this one, oldest first. A stop ends them."""
        period = card.period or last.period
        if not (rows := _rows_back(card)) or not same_period(last.period, period):
            return []
        before = Selection(name, last.asset, end=last.time)
        earlier = await self.read(lambda log: log.page(before, None, rows))
        records = [last, *takewhile(lambda record: record.running, earlier)][::-1]
        seconds = np.array([(record.time - last.time).total_seconds() for record in records])
        return records[-last_run_length(seconds, period) : -1]

    def _store(self) -> "PredictionStore":
        from sensorserve.feedback.storage.predictions import PredictionStore

        return PredictionStore(self._lab.store())


def _rows_back(card: ModelCard) -> int:
    return card.rows_back(checked=True)


def _averaged(predictor: Predictor, sample: Observation, rows: list[Values]) -> Observation:
    """Gives it the means of recorded rows, whose flags already say what the sensor checks found."""
    others = sample.features.keys() - predictor.inputs  # Another version recorded these.
    features = sample.features | {key: average_of(rows, key) for key in others}
    readings = readings_of(rows, predictor.card.inputs)
    return with_means(predictor, replace(sample, features=features), readings, check_sensors=False)
