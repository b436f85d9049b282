"""The stream's calls to the service."""

import hashlib
import os
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import partial

import msgspec

from sensorserve.client.asynchronous import AsyncClient
from sensorserve.client.conversations import RemoteModel
from sensorserve.client.errors import InvalidRequestError
from sensorserve.client.sample import sample_time
from sensorserve.feedback.prediction_record import Record
from sensorserve.stream.plant import Plant
from sensorserve.stream.spool.backlog import LabValue

_LAB_ID_PREFIX = "stream-"
_NOT_RECORDED = "No prediction is recorded"  # How the service begins that refusal.
_TIMEOUT_SECONDS, _LAB_VALUES_SEARCHED = 10, 1000


class ServiceClient:
    """Calls the service about the plant's model, with no retries. Calls may raise ServiceError."""

    def __init__(self, plant: Plant) -> None:
        key = os.environ.get("SENSORSERVE_API_KEY")
        self.client = client = AsyncClient(plant.url, key, timeout=_TIMEOUT_SECONDS, retries=0)
        self._plant, self._service = plant, client.conversations
        self._run, self.close = client.run, client.close

    async def live_model(self) -> RemoteModel:
        """Returns the model's live version."""
        return await self._run(self._service.find(self._plant.model))

    async def add_records(self, records: Sequence[bytes]) -> None:
        """Adds records, each already encoded as JSON, to the prediction log."""
        await self._run(self._service.add_records(self._plant.model, records))

    async def latest_records(self, asset: str, count: int) -> list[Record]:
        """Returns the asset's latest records, oldest first."""
        listing = self._service.listing(self._plant.model, "predictions", {"asset": asset}, count)
        return msgspec.convert(await self._run(listing), list[Record])[::-1]

    async def last_lab_value(self, asset: str, output: str) -> float | str | None:
        """Returns the last lab value that a stream sent, even if it has been withdrawn."""
        sent, model = [], self._plant.model
        for withdrawn in ("false", "true"):
            filters = {"asset": asset, "withdrawn": withdrawn}
            listing = self._service.listing(model, "observations", filters, _LAB_VALUES_SEARCHED)
            sent += [
                (datetime.fromisoformat(stored["time"]), stored["measured"][output])
                for stored in await self._run(listing)
                if stored["id"].startswith(_LAB_ID_PREFIX) and output in stored["measured"]
            ]
        return max(sent, key=lambda pair: pair[0])[1] if sent else None

    async def assets_without_room(self) -> list[str]:
        """Returns the plant's assets that SENSORSERVE_MAX_ASSETS keeps out of the log."""
        if not self._plant.record:
            return []
        page = await self._run(self._service.latest_records(self._plant.model))
        known = {record["asset"] for record in page["records"]}
        new = [asset for asset in self._plant.assets if asset not in known]
        return new[max(page["max_assets"] - len(known), 0) :] if "max_assets" in page else []

    async def with_zone(self, lab: LabValue) -> LabValue:
        """Places a local time in the file's zone or the service's. Without either, it raises."""
        if lab.local_time is None:
            return lab
        zone = self._plant.time_zone or await self._run(self._service.local_zone(self._plant.model))
        return lab._replace(time=sample_time(lab.local_time, zone).timestamp(), local_time=None)

    async def observe(self, lab: LabValue) -> str | None:
        """Stores a lab value. If it is new but is not applied, returns the reason."""
        asset, output, value, time, *_ = lab
        digest = hashlib.sha256(repr((asset, output, value, time)).encode()).hexdigest()
        store = partial(
            self._service.observe,
            measured={output: value},
            model=self._plant.model,
            asset=asset,
            time=datetime.fromtimestamp(time, UTC),
            id=_LAB_ID_PREFIX + digest[:24],  # So a value that is sent twice is stored once.
        )
        try:
            receipt = await self._run(store(None))
        except InvalidRequestError as error:
            if _NOT_RECORDED not in str(error):
                raise
            inputs = (await self.live_model()).card.inputs
            receipt = await self._run(store([None] * len(inputs)))
            receipt["reason"] = "No prediction is recorded at its time, so it has no readings."
        return None if receipt["duplicate"] else receipt["reason"]
