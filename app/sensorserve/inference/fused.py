"""Predicts in one native call, which spares a small request most of its cost."""

from collections.abc import Sequence

import numpy as np

from sensorserve.common.arrays import Float32Array, Float64Array, Indices
from sensorserve.common.missing import sentinel_values
from sensorserve.extension.bindings.host_code import PlanKernel
from sensorserve.inference.result import InferenceResult
from sensorserve.inference.scaling import NativeScaling
from sensorserve.inference.typed_columns import TypedColumns
from sensorserve.inference.windows import Fleet, Series
from sensorserve.model.card import ModelCard

_FLAGGED, _SHORT = 1, 2  # As in csrc/host/predict.cpp.
_FLOAT32, _CODE, _BOOL = np.dtype(np.float32), np.dtype(np.uint8), np.dtype(bool)


class FusedCall:
    """Runs the range checks, scaling, windows, network and quality. See csrc/host/predict.cpp.

    The network must be one float32 call on the CPU. It knows nothing of the running condition or
    of averages.
    """

    def __init__(self, card: ModelCard, scaling: NativeScaling, network: PlanKernel) -> None:
        self._network, self._window = network, card.network_window
        self._inputs, self._outputs = len(card.inputs), len(card.outputs)
        self.sharing = network.sharing(self._window)
        self._predict = scaling.kernels.fused_with(
            network,
            self._window,
            sentinel_rows(card),
            TypedColumns(card).tables,
            card.latest_only,
        )

    def __call__(self, series: Sequence[Series]) -> InferenceResult | None:
        """Returns one result for all the series, or None if a reading is missing or unusable."""
        if type(series) is Fleet:
            answers, lengths = len(series.readings), series.lengths
            series = ((series.history, series.readings),)
        else:
            answers, lengths = 0, None
            for _, readings in series:
                answers += len(readings)
        predictions = np.empty((answers, self._outputs), _FLOAT32)
        quality, short = np.empty(answers, _CODE), np.empty(answers, _BOOL)
        flags = np.empty((answers, self._inputs), _CODE)
        outcome = self._predict(series, lengths, answers, predictions, quality, flags, short)
        if outcome < 0:
            return None
        result = InferenceResult(predictions, quality, flags if outcome & _FLAGGED else None)
        if outcome & _SHORT:
            result.short = short
        return result

    def run_windows(self, scaled: Float32Array, first: Indices, last: Indices) -> Float32Array:
        """Runs the network alone, on each window of the scaled rows from `first` to `last`."""
        return self._network.run_windows(scaled, self._window, first, last)


def sentinel_rows(card: ModelCard) -> Float64Array:
    """Returns what `card.mark_missing` looks for in each input, as rows padded with NaN."""
    shared = [np.full(len(card.inputs), value) for value in sentinel_values(card.missing_values)]
    rows = np.array([*shared, *card.own_sentinels], float).reshape(-1, len(card.inputs))
    return np.where([column.type == "category" for column in card.inputs], np.nan, rows)
