"""Runs a model in the caller's own process, for `sensorserve.load` and `sensorserve predict`."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from sensorserve.client.batch import Batch, Warnings
from sensorserve.client.errors import InvalidRequestError
from sensorserve.client.rows import as_batch
from sensorserve.errors import InvalidError
from sensorserve.inference import pipeline
from sensorserve.inference.request import InferenceRequest
from sensorserve.inference.result import InferenceResult
from sensorserve.inference.served_model import ServedModel
from sensorserve.inference.windows import Fleet
from sensorserve.registry.open import open_model

_PART_ROWS = 65536


class LoadedModel:
    """One version, compiled and checked for the CPU. Threads may share it."""

    def __init__(self, model: ServedModel) -> None:
        self.name, self.version, self.window = model.name, model.version, model.card.window
        self.inputs, self.outputs = [*model.predictor.inputs], [*model.predictor.outputs]
        self._model, self._warnings = model, Warnings()

    def predict(
        self,
        rows: Any,
        intervals: bool = False,
        *,
        asset: Any = None,
        asset_column: Any = None,
        history: Any = None,
        check_sensors: bool = False,
    ) -> Any:
        """Predicts as `Client.predict` does, but with no correction from lab values.

        So `asset` and `asset_column` only say which rows belong together.
        """
        card, request = self._model.card, None
        if asset is None and asset_column is None and not check_sensors:
            request = self._plain_request(rows, history, intervals)
        try:
            if request is None:
                rows_back = card.rows_back(checked=check_sensors)
                batch = as_batch(rows, history, card, rows_back, asset, asset_column)
                result = score(self._model, batch, intervals, check_sensors)
            else:
                batch, result = Batch(card, [], 0), pipeline.predict(self._model, request)
        except InvalidError as error:
            raise InvalidRequestError(str(error)) from None
        return batch.answer(self.name, result, self._warnings)

    def _plain_request(self, rows: Any, history: Any, intervals: bool) -> InferenceRequest | None:
        """Returns the request for arrays of floats that are valid and fit one part, or else None.

        They have no names, times or assets, and looking for those takes longer than a small model.
        """
        card = self._model.card
        if not self._is_plain(rows) or card.is_typed or card.exact_inputs:
            return None
        if not 0 < rows.size <= _PART_ROWS * len(card.inputs):
            return None
        if history is not None and not (self._is_plain(history) and history.ndim == 2):
            return None
        if rows.ndim < 3:
            readings = np.asarray(rows, np.float64).reshape(-1, len(card.inputs))
            if history is not None:
                history = np.asarray(history[max(0, len(history) + 1 - card.window) :], np.float64)
            return InferenceRequest(readings, intervals, history=history)
        if rows.ndim > 3 or history is not None or not 1 < card.window <= rows.shape[1]:
            return None
        fleet = Fleet.of_windows(rows)
        return InferenceRequest(
            fleet.readings, intervals, history=fleet.history, lengths=fleet.lengths
        )

    def _is_plain(self, rows: Any) -> bool:
        is_floats = type(rows) is np.ndarray and rows.dtype.kind == "f"
        return is_floats and rows.shape[-1:] == (len(self._model.card.inputs),)

    def __repr__(self) -> str:
        return f"<sensorserve model {self.name} version {self.version}>"


def load_model(folder: Path, name: str, version: int | str | None) -> LoadedModel:
    """Compiles and checks the version named, or else the live one."""
    if version is not None and not str(version).isdecimal():
        raise InvalidRequestError(f"A version is a whole number, not {version!r}.")
    return LoadedModel(open_model(folder, name, None if version is None else int(version)))


def score(
    model: ServedModel, batch: Batch, intervals: bool, check_sensors: bool
) -> InferenceResult:
    """Scores a batch in parts, and returns the joined result. It may raise InvalidError."""
    request = partial(InferenceRequest, intervals=intervals, check_sensors=check_sensors)
    results = []
    for runs, _ in batch.parts(max(_PART_ROWS, 2 * batch.rows_back), batch.rows_back):
        lengths = runs.lengths if len(runs) > 1 else None
        part = request(runs.readings, history=runs.history, lengths=lengths)
        results.append(pipeline.predict(model, part))
    if not results:
        pipeline.check_request(model, request(np.empty((0, len(model.card.inputs)))))
    return batch.join(results, intervals=intervals)
