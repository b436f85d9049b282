"""Gives each row of a model over time its window: itself, and the rows before it."""

from collections.abc import Callable, Sequence

import numpy as np

from sensorserve.common.arrays import Float32Array, Float64Array, Mask
from sensorserve.inference.result import BAD, MISSING, OUT_OF_RANGE, UNCERTAIN
from sensorserve.inference.scaling import Preprocessed

_VALUES_AT_ONCE = 1 << 20

# A history, which gets no answers, and the readings that follow it. Rows are oldest first.
Series = tuple[Float64Array | None, Float64Array]


class Windows:
    """Concatenates several series in `rows`. No window reaches back into another series."""

    def __init__(self, series: Sequence[Series], window: int) -> None:
        parts, starts, ends, count = [], [], [], 0
        for history, readings in series:
            earlier = readings[:0] if history is None or window == 1 else history[1 - window :]
            parts += [earlier, readings]
            starts.append(np.full(len(readings), count))
            count += len(earlier) + len(readings)
            ends.append(np.arange(count - len(readings), count))
        self.rows, self._window = np.concatenate(parts), window
        self._last = np.concatenate(ends)  # For each answer, its own row and its window's first.
        self._first = np.maximum(self._last + 1 - window, np.concatenate(starts))
        self.short = self._last + 1 - self._first < window

    def run(
        self, network: Callable[[Float32Array], Float32Array], scaled: Float32Array
    ) -> Float32Array:
        """Runs the network on each window. In a short one the first row repeats."""
        step = max(1, _VALUES_AT_ONCE // (self._window * scaled.shape[1]))
        back, outputs = np.arange(1 - self._window, 1), []
        for first in range(0, max(1, len(self._last)), step):
            part = slice(first, first + step)
            chosen = np.maximum(self._last[part, None] + back, self._first[part, None])
            outputs.append(network(scaled[chosen]))
        return outputs[0] if len(outputs) == 1 else np.concatenate(outputs)

    def latest(self, values: Float32Array) -> Float32Array:
        """Takes a value for each of `rows`, and returns each window's last."""
        return values[self._last]

    def largest(self, values: Float64Array) -> Float64Array:
        """Takes a value for each of `rows`, and returns each window's maximum."""
        edges = np.column_stack([self._first, self._last + 1]).ravel()
        return np.maximum.reduceat(np.append(values, 0), edges)[::2]

    def worst_quality(self, rows: Preprocessed) -> Preprocessed:
        """Returns each window's quality and flags, which are the worst of its rows'."""
        quality, flags = self.short * np.uint8(UNCERTAIN), None
        if rows.input_flags is not None:
            flags = self._any_in_window(rows.input_flags == OUT_OF_RANGE) * np.uint8(OUT_OF_RANGE)
            flags[self._any_in_window(rows.input_flags == MISSING)] = MISSING
            quality[flags.any(axis=1)] = UNCERTAIN
            quality[self._any_in_window(rows.quality == BAD)] = BAD
        return Preprocessed(rows.scaled, quality, flags)

    def _any_in_window(self, marked: Mask) -> Mask:
        counts = np.zeros((len(marked) + 1, *marked.shape[1:]), np.int32)
        np.cumsum(marked, axis=0, out=counts[1:])
        return np.asarray(counts[self._last + 1] > counts[self._first])
