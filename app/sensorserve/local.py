"""A model in the caller's own process, which `sensorserve.load` returns."""

from functools import partial
from pathlib import Path
from typing import Any

from sensorserve.client.errors import InvalidRequestError
from sensorserve.client.rows import Caveat, as_batch, rows_to_check
from sensorserve.errors import InvalidError
from sensorserve.inference.pipeline import predict
from sensorserve.inference.request import InferenceRequest
from sensorserve.inference.result import InferenceResult
from sensorserve.inference.served_model import ServedModel
from sensorserve.registry.open import open_model

_ROWS_AT_ONCE = 65536


class LoadedModel:
    """One version, compiled and checked for the CPU. Threads may share it."""

    def __init__(self, model: ServedModel) -> None:
        self.name, self.version, self.window = model.name, model.version, model.card.window
        self.inputs, self.outputs = [*model.predictor.inputs], [*model.predictor.outputs]
        self._model, self._caveat = model, Caveat()

    def predict(
        self,
        rows: Any,
        intervals: bool = False,
        *,
        history: Any = None,
        check_sensors: bool = False,
    ) -> Any:
        """Answers as `Client.predict` does, but with no correction from lab values."""
        back = (card := self._model.card).rows_back(checked=check_sensors)
        checked = rows_to_check(self.name, back if card.sensors else None, wanted=check_sensors)
        batch = as_batch(rows, history, self.name, card, checked)
        request = partial(InferenceRequest, intervals=intervals, check_sensors=check_sensors)
        try:
            parts = [
                predict(self._model, request(readings, history=earlier))
                for earlier, readings in batch.parts(_ROWS_AT_ONCE, back)
            ]
        except InvalidError as error:
            raise InvalidRequestError(str(error)) from None
        parts = parts or [batch.no_result(intervals=intervals)]
        return batch.answer(InferenceResult.joined(parts, len(card.inputs)), self._caveat)

    def __repr__(self) -> str:
        return f"<sensorserve model {self.name} version {self.version}>"


def load_model(folder: Path, name: str, version: int | str | None) -> LoadedModel:
    if version is not None and not str(version).isdecimal():
        raise InvalidRequestError(f"A version is a whole number, not {version!r}.")
    return LoadedModel(open_model(folder, name, None if version is None else int(version)))
