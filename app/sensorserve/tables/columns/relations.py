"""Compares how a table's numeric columns behave in two sets of rows."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from sensorserve.common.arrays import Float64Array, Indices, Mask

MIN_FIT_ROWS = 20
_MIN_STUCK_ROWS = 20
_SAMPLE_ROWS, _MAX_REGRESSORS, _ROWS_PER_REGRESSOR = 2000, 30, 6


@dataclass(frozen=True)
class Readings:
    """Numeric columns in the order of their rows' times, with NaN for a missing value."""

    columns: dict[str, Float64Array]
    targets: tuple[str, ...] = ()

    @property
    def inputs(self) -> list[str]:
        """The names of the columns that are not targets."""
        return [name for name in self.columns if name not in self.targets]

    def take(self, rows: Indices | Mask | slice) -> "Readings":
        """Returns the readings of only these rows."""
        return replace(self, columns={name: x[rows] for name, x in self.columns.items()})

    def sample(self, name: str, rows: Mask) -> Float64Array:
        """Returns a column's values in these rows, or some thousands of them."""
        values = self.columns[name]
        return values[_thinned(np.flatnonzero(rows & ~np.isnan(values)))]

    def is_shifted(self, name: str, rows: Mask, usual: Mask) -> bool:
        """Returns whether a column's median in `rows` is outside its range in the usual rows."""
        here, there = self.sample(name, rows), self.sample(name, usual)
        if not (len(here) and len(there)):
            return False
        low, high = np.quantile(there, [0.05, 0.95])
        return not low - (high - low) / 4 <= np.median(here) <= high + (high - low) / 4

    def is_held(self, name: str, rows: Mask, usual: Mask) -> bool:
        """Returns whether a column keeps its value in `rows`, where it would usually have moved."""
        here, there = (present(self.columns[name][mask]) for mask in (rows, usual))
        if len(here) < 3 or len(there) < 3:
            return False
        rate = np.mean(np.diff(there) != 0)
        run = np.cumsum(~rows)[rows & ~np.isnan(self.columns[name])]
        steps = np.diff(here)[np.diff(run) == 0]  # Each run may hold another value.
        if not np.diff(here).any():
            steps = np.diff(here)
        expected = rate * len(steps)
        return bool(
            expected >= (1.8 if rate > 0.9 else 8) and np.count_nonzero(steps) <= expected / 5
        )

    def error(self, target: str, inputs: Iterable[str], fit: Mask, test: Mask) -> float:
        """Returns the median error in the `test` rows of a robust linear fit to the `fit` rows.

        It is NaN if there are too few rows. An input counts only within its range in the fit.
        """
        y, names = self.columns[target], [name for name in inputs if name != target]
        fitted, tested = (_thinned(np.flatnonzero(rows & ~np.isnan(y))) for rows in (fit, test))
        if len(fitted) < MIN_FIT_ROWS or not len(tested):
            return np.nan
        x, x_test = self._standardised(names, fitted, tested)
        goal = np.clip(y[fitted], *np.quantile(y[fitted], [0.02, 0.98]))
        count = min(_MAX_REGRESSORS, len(fitted) // _ROWS_PER_REGRESSOR)
        best = np.argsort(-np.abs((goal - goal.mean()) @ x))[:count]
        x, x_test = (np.column_stack([part[:, best], np.ones(len(part))]) for part in (x, x_test))
        weights = np.ones(len(fitted))
        for _ in range(4):  # Huber's loss, by reweighting.
            slopes = np.linalg.lstsq(x * weights[:, None], goal * weights, rcond=1e-6)[0]
            residuals = np.abs(goal - x @ slopes)
            limit = float(np.median(residuals)) or 1.0
            weights = np.sqrt(limit / np.maximum(residuals, limit))
        floor = 1e-3 * float(np.ptp(goal))  # So that two exact fits compare as equal.
        return max(float(np.median(np.abs(y[tested] - x_test @ slopes))), floor)

    def can_tell(self, rows: Mask, usual: Mask) -> bool:
        """Returns whether a linear score of the inputs ranks 95% of pairs from the sets rightly."""
        sample = np.concatenate([_thinned(np.flatnonzero(mask)) for mask in (rows, usual)])
        x, is_in = self._standardised(self.inputs, sample, sample)[0], rows[sample]
        scores = x @ np.linalg.lstsq(x, is_in - is_in.mean(), rcond=1e-6)[0]
        below = np.searchsorted(np.sort(scores[~is_in]), scores[is_in])
        return bool(below.mean() > 0.95 * np.count_nonzero(~is_in))

    def closest_to(self, name: str, rows: Mask) -> list[str]:
        """Returns the other column that is most correlated with this one, if there is any."""
        others = [other for other in self.columns if other != name]
        sample = _thinned(np.flatnonzero(rows))
        x = self._standardised([name, *others], sample, sample)[0]
        return [others[i] for i in np.argsort(-np.abs(x[:, 0] @ x[:, 1:]))[:1]]

    def _standardised(
        self, names: Sequence[str], fitted: Indices, tested: Indices
    ) -> list[Float64Array]:
        parts = [np.zeros((len(rows), len(names))) for rows in (fitted, tested)]
        for i, name in enumerate(names):
            if not len(values := present(self.columns[name][fitted])):
                continue
            low, high = np.quantile(values, [0.02, 0.98])
            values = np.clip(values, low, high)
            for part, rows in zip(parts, (fitted, tested), strict=True):
                centred = np.clip(self.columns[name][rows], low, high) - values.mean()
                part[:, i] = np.nan_to_num(centred / values.std()) if high > low else 0
        return parts


def present(values: Float64Array) -> Float64Array:
    """Returns the values that are not missing."""
    return values[~np.isnan(values)]


def runs_of(rows: Mask) -> Indices:
    """Returns the first row and the end of each run of marked rows, as [runs, 2]."""
    return np.flatnonzero(np.diff(rows, prepend=False, append=False)).reshape(-1, 2)


def find_stuck(values: Float64Array) -> Mask:
    """Returns the repeats in each long run of one value, if the column otherwise keeps changing.

    A value at an end of the range, or one that it rests at again, is a limit or a set point.
    """
    repeats, stuck = np.diff(values, prepend=np.nan) == 0, np.zeros(len(values), bool)
    runs = runs_of(repeats)
    runs = runs[runs[:, 1] - runs[:, 0] >= _MIN_STUCK_ROWS]
    rest = ~np.isnan(values)
    for first, end in runs:
        rest[first - 1 : end] = False
    if rest.sum() < MIN_FIT_ROWS or repeats[rest].mean() > 0.5:
        return stuck
    levels, counts = np.unique(values[runs[:, 0]], return_counts=True)
    levels = levels[(counts == 1) & (levels > np.nanmin(values)) & (levels < np.nanmax(values))]
    for first, end in runs[np.isin(values[runs[:, 0]], levels)]:
        stuck[first:end] = True
    return stuck


def is_scattered(rows: Mask, values: Float64Array) -> bool:
    """Returns whether the rows come in ones and twos, in a column that otherwise moves slowly."""
    rest = present(values[~rows])
    if len(rest) < MIN_FIT_ROWS or rows.sum() > 2.5 * len(runs_of(rows[~np.isnan(values)])):
        return False
    return bool(np.median(np.abs(np.diff(rest))) < np.median(np.abs(rest - np.median(rest))) / 2)


def _thinned(rows: Indices) -> Indices:
    if len(rows) <= _SAMPLE_ROWS:
        return rows
    return np.random.default_rng(0).choice(rows, _SAMPLE_ROWS, replace=False)
