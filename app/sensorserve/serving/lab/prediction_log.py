"""Stores and reads the record of served predictions, in threads of its own."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import timedelta
from itertools import pairwise, takewhile
from typing import TYPE_CHECKING

from sensorserve.errors import InvalidError
from sensorserve.feedback.observation import Observation, Selection, Source, pack_history
from sensorserve.feedback.prediction_record import Record, mean_of
from sensorserve.model.card import ModelCard
from sensorserve.registry.catalog import Versions
from sensorserve.serving.lab.service import LabService, in_thread
from sensorserve.settings import Settings

if TYPE_CHECKING:
    from sensorserve.feedback.storage.predictions import RecordStore

_PERIOD_TOLERANCE = 0.1


class PredictionLog:
    def __init__(self, settings: Settings, feedback: LabService) -> None:
        self._settings, self._feedback = settings, feedback
        self._writer, self._reader = (ThreadPoolExecutor(1, "records") for _ in range(2))

    async def add(self, model: str, records: Sequence[Record]) -> int:
        limits = self._settings.max_assets, self._settings.record_days
        await self._feedback.make_file()
        return await in_thread(self._writer, lambda: self._store().add(model, records, *limits))

    async def read(self, query: "Callable[[RecordStore], list[Record]]") -> list[Record]:
        if self._feedback.has_no_file():
            return []
        return await in_thread(self._reader, lambda: query(self._store()))

    async def with_readings(self, name: str, own: Versions, sample: Observation) -> Observation:
        """Gives a lab value its recorded readings, joined by time as `train` joined them."""
        card, asset = own.shown.card, sample.asset
        lag, average = card.lab_delay, card.average
        end = sample.time - timedelta(seconds=lag)
        if not (found := await self.read(lambda store: store.during(name, asset, end, average))):
            message = (
                f"No prediction is recorded for {asset!r} at {end:%Y-%m-%d %H:%M:%S} UTC. "
                "Check the asset, and the time and its zone, or send features"
            )
            raise InvalidError(("time",), "not_recorded", message)
        rows, recorded = (
            [each.features for each in found],
            own.cards.get(found[0].version or "", card),
        )
        doubt = next((each.doubt for each in found if each.doubt), None)
        if average and 2 * sum(each.period for each in found) < average:
            doubt = doubt or "under half of the time that they are averaged over was recorded"
        longest = max((model.card for model in own.loaded.values()), key=lambda each: each.window)
        earlier = await self._history(name, found[0], longest)
        units = {c.name: c.unit for c in recorded.inputs + card.outputs if c.unit}
        return replace(
            sample,
            features={key: mean_of(rows, key) for key in rows[0]},
            units=units,
            history=pack_history([*rows[0]], [[*map(row.get, rows[0])] for row in earlier]),
            source=Source(lag, average, doubt),
        )

    async def _history(
        self, name: str, last: Record, card: ModelCard
    ) -> list[dict[str, float | None]]:
        """Returns the readings that lead up to this record without a gap, oldest first."""
        period = card.period or last.period
        if card.window == 1 or abs(last.period / period - 1) > _PERIOD_TOLERANCE:
            return []
        before = Selection(name, last.asset, end=last.time)
        found = await self.read(lambda store: store.page(before, None, card.window - 1))
        unbroken = takewhile(
            lambda pair: (
                pair[1].running and (pair[0].time - pair[1].time).total_seconds() < 1.5 * period
            ),
            pairwise([last, *found]),
        )
        return [earlier.features for _, earlier in unbroken][::-1]

    def close(self) -> None:
        for pool in (self._writer, self._reader):
            pool.shutdown(wait=False, cancel_futures=True)

    def _store(self) -> "RecordStore":
        from sensorserve.feedback.storage.predictions import RecordStore

        return RecordStore(self._feedback.store())
