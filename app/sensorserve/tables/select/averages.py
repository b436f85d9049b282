"""Averages the readings over the time before each of some moments, as --average asks."""

import numpy as np

from sensorserve.common.arrays import Float64Array, Indices, Mask
from sensorserve.tables.reshape.concat import History
from sensorserve.tables.table import rows_by_asset
from sensorserve.tables.time.timestamps import Seconds

EPSILON = 1e-5  # Seconds, so that rounding cannot move a time across a row.


class Averages:
    """Finds the kept rows of one asset in the `duration` before each moment, and takes their means.

    `rows` has the latest row at or before each moment. It must be kept, and it always counts.
    """

    def __init__(self, history: History, rows: Indices, moments: Seconds, duration: float) -> None:
        times, assets = history.seconds, list(rows_by_asset(history.table).values())
        assert times is not None
        assets = [members[history.kept[members]] for members in assets]
        self._order, self._duration = np.concatenate(assets), duration
        position = np.zeros(history.table.rows, np.intp)
        position[self._order] = np.arange(len(self._order))
        # Rising edges let `reduceat` pass over the rows between two spans only once.
        self._sorted = position[rows].argsort(kind="stable")
        last, since = position[rows][self._sorted], moments[self._sorted] - duration + EPSILON
        first, start = last.copy(), 0
        for members in assets:
            spans = slice(*np.searchsorted(last, [start, start + len(members)]))
            first[spans] = start + np.searchsorted(times[members], since[spans], side="right")
            start += len(members)
        self._edges = np.column_stack([np.minimum(first, last), last + 1]).ravel()

    def has_enough_rows(self, period: float, usable: Mask | None = None) -> Mask:
        """Returns which moments have at least half of the rows that come at this period."""
        counted = np.ones(len(self._order)) if usable is None else usable[self._order].astype(float)
        return np.asarray(2 * self._sums(counted) >= self._duration // period)

    @np.errstate(invalid="ignore", over="ignore")
    def of(self, column: Float64Array) -> Float64Array:
        """Returns a column's mean for each moment. It skips NaN, unless there is nothing else."""
        missing = np.isnan(values := column[self._order])
        return self._sums(np.where(missing, 0, values)) / self._sums(1.0 - missing)

    def _sums(self, values: Float64Array) -> Float64Array:
        sums = np.empty(len(self._sorted))
        sums[self._sorted] = np.add.reduceat(np.append(values, 0), self._edges)[::2]
        return sums
