"""What a stream asks of the service. Every call may raise ServiceError."""

import asyncio
import math
import os
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

import msgspec

from sensorserve.client.asynchronous import AsyncClient
from sensorserve.client.calls import Call
from sensorserve.client.conversations import RemoteModel, json_answer, route_of
from sensorserve.client.errors import InvalidRequestError, ServiceError
from sensorserve.client.rows import Batch
from sensorserve.common.arrays import Float32Array
from sensorserve.feedback.prediction_record import Record, RecordedFlag, Values
from sensorserve.inference.result import FLAG_CODES, QUALITIES
from sensorserve.stream.assembler import Row
from sensorserve.stream.plant import Plant

_TIMEOUT_SECONDS, _IN_FLIGHT = 10, 4
ID_PREFIX = "stream-"
_JSON = {"Content-Type": "application/json"}


class Service:
    def __init__(self, plant: Plant) -> None:
        key = os.environ.get("SENSORSERVE_API_KEY")
        self._client = AsyncClient(plant.url, key, timeout=_TIMEOUT_SECONDS, retries=0)
        self._plant, self._route = plant, route_of(plant.model)
        self._run, self._talk, self.close = (
            self._client._run,
            self._client._conversations,
            self._client.close,
        )

    async def model(self) -> RemoteModel:
        return await self._run(self._talk.find(self._plant.model, None))

    def checks_sensors(self, model: RemoteModel) -> bool:
        wanted = self._plant.check_sensors
        return model.checked_rows is not None if wanted is None else wanted

    async def predict(self, model: RemoteModel, work: Sequence[tuple[Row, Record]]) -> None:
        """Fills each row's record in. One that it does not reach stays bad."""
        waiting = iter(work)

        async def take_turns() -> None:
            for row, record in waiting:
                try:
                    await self._predict(model, row, record)
                except InvalidRequestError as error:  # The fault is this row's alone.
                    record.reason = str(error)[:500]

        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(_IN_FLIGHT):
                    group.create_task(take_turns())
        except* ServiceError as errors:
            raise errors.exceptions[0] from None

    async def _predict(self, model: RemoteModel, row: Row, record: Record) -> None:
        inputs, checks = [column.name for column in model.card.inputs], self.checks_sensors(model)
        card = msgspec.structs.replace(model.card, window=len(row.history) + 1)  # To send them all.
        batch = Batch(model.name, card, [row.arrays(inputs)], has_flags=True, check_sensors=checks)
        result = await self._run(self._talk.score(model, batch, record.asset, model.has_intervals))
        outputs, flags = [column.name for column in card.outputs], result.all_flags(len(inputs))
        record.features = {name: record.features[name] for name in inputs}
        record.version, record.quality = model.version, QUALITIES[result.quality[0]]
        record.predictions = _by_name(outputs, result.predictions)
        record.lower, record.upper = (
            _by_name(outputs, each) for each in (result.lower, result.upper)
        )
        named = zip([*inputs, None], () if flags is None else flags[0].tolist(), strict=False)
        record.flags = [RecordedFlag(name, FLAG_CODES[code]) for name, code in named if code]
        record.reason = "Its readings give no usable answer." if record.quality == "bad" else None

    async def record(self, records: Sequence[bytes]) -> None:
        body = b'{"records":[%s]}' % b",".join(records)
        call = Call("POST", f"{self._route}/predictions", lambda: (_JSON, body))
        await self._run(json_answer(call, "stored"))

    async def recorded(self, asset: str, count: int) -> list[Record]:
        """Returns the asset's latest records, newest first."""
        query, found = {"asset": asset, "limit": str(min(count, 1000))}, list[Record]()
        while len(found) < count and query.get("after", "") is not None:
            page = await self._get("predictions", query)
            found += msgspec.convert(page["records"], list[Record])
            query["after"] = page["next"]
        return found[:count]

    async def last_lab_value(self, asset: str, output: str) -> float | None:
        """Returns the last that a stream sent, even if it has been withdrawn."""
        found = []
        for withdrawn in ("false", "true"):
            page = await self._get(
                "observations", {"asset": asset, "withdrawn": withdrawn, "limit": "1000"}
            )
            found += [
                (datetime.fromisoformat(each["time"]), each["measured"][output])
                for each in page["observations"]
                if each["id"].startswith(ID_PREFIX) and output in each["measured"]
            ]
        return max(found)[1] if found else None

    async def observe(
        self, asset: str, measured: dict[str, float], time: float, key: str
    ) -> str | None:
        """Returns why it is not applied, if it is not."""
        when = datetime.fromtimestamp(time, UTC)
        receipt = await self._client.observe(
            None, measured, self._plant.model, asset, time=when, id=key
        )
        return None if receipt["duplicate"] else receipt["reason"]

    async def _get(self, route: str, query: dict[str, str]) -> dict[str, Any]:
        return await self._run(
            json_answer(Call("GET", f"{self._route}/{route}", query=query), "next")
        )


def _by_name(outputs: list[str], values: Float32Array | None) -> Values:
    """Gives each the shortest digits that are the same float32."""
    numbers = () if values is None else (float(str(each)) for each in values[0])
    return {k: None if math.isnan(v) else v for k, v in zip(outputs, numbers, strict=False)}
