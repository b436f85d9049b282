"""Checks whole numbers and categories on their way into a network, and out of it."""

import numpy as np
from numpy.typing import NDArray

from sensorserve.common.arrays import Float32Array, Float64Array, Mask
from sensorserve.inference.result import BAD, OUT_OF_RANGE, UNKNOWN_CATEGORY, Preprocessed
from sensorserve.model.card import MAX_WHOLE, MAX_WHOLE_FLOAT32, Column, ModelCard


class TypedColumns:
    """Applies the rules for a model's discrete columns, which no estimate can stand in for."""

    def __init__(self, card: ModelCard) -> None:
        self._dtype = card.input_dtype
        self._inputs = np.flatnonzero([column.is_discrete for column in card.inputs])
        inputs = [card.inputs[i] for i in self._inputs]
        self._typical = np.array([column.centre for column in inputs])
        self._optional = np.array([column.optional for column in inputs], bool)
        self._low, self._high = _ranges(inputs, MAX_WHOLE)
        self._codes = np.array([UNKNOWN_CATEGORY if c.labels else OUT_OF_RANGE for c in inputs])
        self._outputs = np.flatnonzero([column.is_discrete for column in card.outputs])
        largest = MAX_WHOLE if card.output_dtype == "float64" else MAX_WHOLE_FLOAT32
        self._output_ranges = _ranges([card.outputs[i] for i in self._outputs], largest)

    @property
    def tables(self) -> tuple[Float64Array, Float64Array]:
        """The discrete inputs and outputs, each as its position, lowest value and highest."""
        inputs = np.column_stack([self._inputs, self._low, self._high])
        return inputs, np.column_stack([self._outputs, *self._output_ranges])

    def check_inputs(self, readings: Float64Array, rows: Preprocessed) -> Preprocessed:
        """Makes each row bad whose discrete readings are missing or invalid, and keeps them exact.

        `rows` is the result of treating every reading as a number. A bad row gets typical values,
        and so does an optional input that is missing.
        """
        scaled, quality, flags = rows
        values = readings[:, self._inputs]
        if not (valid := _is_whole(values, self._low, self._high)).all():
            flags = np.zeros(readings.shape, np.uint8) if flags is None else flags
            unchanged = valid | (missing := np.isnan(values))
            flags[:, self._inputs] = np.where(unchanged, flags[:, self._inputs], self._codes)
            quality[~(valid | (missing & self._optional)).all(axis=1)] = BAD
            values = np.where(missing, self._typical, values)
        scaled = scaled.astype(self._dtype, copy=False)
        if flags is not None:
            values[quality == BAD] = self._typical
        scaled[:, self._inputs] = values
        return Preprocessed(scaled, quality, flags)

    def has_invalid_output(self, outputs: Float32Array) -> Mask:
        """Returns which rows have an index with no label, or a whole number that is not exact."""
        return np.asarray(~_is_whole(outputs[:, self._outputs], *self._output_ranges).all(axis=1))


def _ranges(columns: list[Column], largest: int) -> Float64Array:
    """Returns the lowest and the highest value of each."""
    ranges = [column.valid_range or (-largest, largest) for column in columns]
    return np.array(ranges, float).reshape(-1, 2).T


def _is_whole(values: NDArray[np.floating], low: Float64Array, high: Float64Array) -> Mask:
    return np.asarray((values >= low) & (values <= high) & (values == np.rint(values)))
