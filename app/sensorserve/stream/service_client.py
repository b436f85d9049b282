"""The stream's calls to the service."""

import hashlib
import math
import os
from collections.abc import Sequence
from datetime import UTC, datetime

import msgspec

from sensorserve.client.asynchronous import AsyncClient, map_concurrently
from sensorserve.client.batch import Batch
from sensorserve.client.conversations import RemoteModel
from sensorserve.client.errors import InvalidRequestError
from sensorserve.common.arrays import Float32Array
from sensorserve.feedback.prediction_record import Record, RecordedFlag, Values
from sensorserve.inference.result import FLAG_CODES, QUALITIES
from sensorserve.stream.assembler import Row
from sensorserve.stream.plant import Plant, PlantError
from sensorserve.stream.tags import LabValue

_LAB_ID_PREFIX = "stream-"
_TIMEOUT_SECONDS, _CONCURRENT_ASSETS, _LAB_VALUES_SEARCHED = 10, 4, 1000


class ServiceClient:
    """Calls the service about the plant's model, with no retries. Calls may raise ServiceError."""

    def __init__(self, plant: Plant) -> None:
        key = os.environ.get("SENSORSERVE_API_KEY")
        client = AsyncClient(plant.url, key, timeout=_TIMEOUT_SECONDS, retries=0)
        self._plant, self._service = plant, client.conversations
        self._run, self.close = client.run, client.close

    async def live_model(self) -> RemoteModel:
        """Returns the model's live version."""
        return await self._run(self._service.find(self._plant.model))

    def checks_sensors(self, model: RemoteModel) -> bool:
        """Returns whether to ask for the sensor checks: by default, if the model has them."""
        setting = self._plant.check_sensors
        return model.checked_rows is not None if setting is None else setting

    async def check_options(self, model: RemoteModel) -> None:
        """Raises PlantError if the service would refuse `check_sensors` for this model."""
        no_rows, checked = Batch(model.card, [], 0), self.checks_sensors(model)
        try:
            await self._run(self._service.score(model, no_rows, None, False, checked))
        except InvalidRequestError as error:
            raise PlantError(f"`check_sensors` is true, but {error}") from None

    async def predict(self, model: RemoteModel, work: Sequence[tuple[Row, Record]]) -> None:
        """Fills in the record of each row. One that gets no answer stays bad."""
        await map_concurrently(lambda pair: self._predict(model, *pair), work, _CONCURRENT_ASSETS)

    async def _predict(self, model: RemoteModel, row: Row, record: Record) -> None:
        inputs = [column.name for column in model.card.inputs]
        outputs = [column.name for column in model.card.outputs]
        batch = Batch(model.card, [row.arrays(inputs)], rows_back=len(row.history))
        options = record.asset, model.has_intervals, self.checks_sensors(model)
        try:
            result = await self._run(self._service.score(model, batch, *options))
        except InvalidRequestError as error:  # The other assets' rows may still be valid.
            record.reason = str(error)[:500]
            return
        record.features = {name: record.features[name] for name in inputs}
        record.version, record.quality = model.version, QUALITIES[result.quality[0]]
        record.predictions = _by_name(outputs, result.predictions)
        record.lower = _by_name(outputs, result.lower)
        record.upper = _by_name(outputs, result.upper)
        if (flags := result.all_flags(len(inputs))) is not None:
            named = zip([*inputs, None], flags[0].tolist(), strict=False)
            record.flags = [RecordedFlag(name, FLAG_CODES[code]) for name, code in named if code]
        record.reason = "Its readings give no usable answer." if record.quality == "bad" else None

    async def add_records(self, records: Sequence[bytes]) -> None:
        """Adds records, each already encoded as JSON, to the prediction log."""
        await self._run(self._service.add_records(self._plant.model, records))

    async def latest_records(self, asset: str, count: int) -> list[Record]:
        """Returns the asset's latest records, oldest first."""
        listing = self._service.listing(self._plant.model, "predictions", {"asset": asset}, count)
        return msgspec.convert(await self._run(listing), list[Record])[::-1]

    async def last_lab_value(self, asset: str, output: str) -> float | None:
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
        return max(sent)[1] if sent else None

    async def observe(self, lab: LabValue) -> str | None:
        """Stores a lab value. If it is new but is not applied, returns the reason."""
        asset, output, value, time, _ = lab
        digest = hashlib.sha256(repr((asset, output, value, time)).encode()).hexdigest()
        key = _LAB_ID_PREFIX + digest[:24]  # So a value that is sent twice is stored once.
        model, when = self._plant.model, datetime.fromtimestamp(time, UTC)
        storing = self._service.observe(None, {output: value}, model, asset, time=when, id=key)
        receipt = await self._run(storing)
        return None if receipt["duplicate"] else receipt["reason"]


def _by_name(outputs: list[str], values: Float32Array | None) -> Values:
    """Names the first row's values, each with the fewest digits that give the same float32."""
    numbers = () if values is None else (float(str(value)) for value in values[0])
    return {k: None if math.isnan(v) else v for k, v in zip(outputs, numbers, strict=False)}
