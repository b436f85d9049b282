"""Gets a tick's predictions from the service."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from sensorserve.client.asynchronous import AsyncClient, map_concurrently
from sensorserve.client.batch import Batch
from sensorserve.client.conversations import RemoteModel
from sensorserve.client.errors import InvalidRequestError
from sensorserve.common.arrays import Float32Array
from sensorserve.feedback.prediction_record import Record, RecordedFlag
from sensorserve.inference.result import FLAG_CODES, QUALITIES
from sensorserve.model.card import Column
from sensorserve.stream.assembler import STOPPED, Row, as_fleet
from sensorserve.stream.plant import Plant, PlantError

_CONCURRENT = 4

_Work = Sequence[tuple[Row, Record]]


class Scorer:
    """Asks the service about the assets' rows. Calls may raise ServiceError."""

    def __init__(self, plant: Plant, client: AsyncClient) -> None:
        self._plant, self._service, self._run = plant, client.conversations, client.run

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

    async def predict(self, model: RemoteModel, work: _Work) -> None:
        """Fills in the record of each row, all from one request. One with no answer stays bad.

        If the service refuses the request, its halves are sent, until the rows at fault are alone.
        """
        groups = [work] if work else []
        while groups:
            refused = await map_concurrently(partial(self._predict, model), groups, _CONCURRENT)
            groups = [half for halves in refused for half in halves]

    async def _predict(self, model: RemoteModel, work: _Work) -> list[_Work]:
        """Asks for these rows together, and returns the groups that must be asked for again."""
        runs, assets = as_fleet([row for row, _ in work], model.card), [r.asset for _, r in work]
        batch = Batch(model.card, runs, int(runs.lengths[:, 0].max()), assets=assets)
        options = None, model.has_intervals, self.checks_sensors(model)
        try:
            result = await self._run(self._service.score(model, batch, *options, frozen=False))
        except InvalidRequestError as error:
            if middle := len(work) // 2:
                return [work[:middle], work[middle:]]
            work[0][1].reason = str(error)[:500]
            return []
        inputs, outputs = [column.name for column in model.card.inputs], model.card.outputs
        flags = result.all_flags(len(inputs))
        for i, (row, record) in enumerate(work):
            record.features = {name: record.features[name] for name in inputs}
            record.version, record.quality = model.version, QUALITIES[result.quality[i]]
            record.predictions = {
                column.name: column.shown(float(value)) if column.is_discrete else _number(value)
                for column, value in zip(outputs, result.predictions[i], strict=True)
            }
            if result.lower is not None and result.upper is not None:
                record.lower = _bounds(outputs, result.lower[i])
                record.upper = _bounds(outputs, result.upper[i])
            if flags is not None:
                named = zip([*inputs, None], flags[i].tolist(), strict=False)
                record.flags = [RecordedFlag(k, FLAG_CODES[code]) for k, code in named if code]
            if any(flag.code == "not_running" for flag in record.flags):
                record.running, record.reason = False, STOPPED
            else:
                _add_findings(row, record, inputs)
        return []


def _add_findings(row: Row, record: Record, inputs: Sequence[str]) -> None:
    """Adds what only the stream knows: frozen sensors, and a silent source."""
    if row.frozen:
        codes = {flag.input: flag.code for flag in record.flags}
        codes.update(dict.fromkeys(row.frozen, "frozen"))
        record.flags = [RecordedFlag(key, codes[key]) for key in (*inputs, None) if key in codes]
    if record.quality == "bad":
        record.reason = f"{(row.refusal or 'Its readings give no usable answer')[:499]}."
    elif row.frozen or row.is_silent:
        record.quality = "uncertain"


def _bounds(outputs: list[Column], row: Float32Array) -> dict[str, float | None]:
    return {c.name: _number(v) for c, v in zip(outputs, row, strict=True) if not c.is_discrete}


def _number(value: float) -> float | None:
    """Returns the number with the fewest digits that give the same float32, or None for NaN."""
    return None if math.isnan(value) else float(str(np.float32(value)))
