"""Finds how much history helps, with a quick model on the folds."""

from dataclasses import dataclass

import numpy as np

from sensorserve.errors import SensorserveError
from sensorserve.training.data.dataset import MIN_ROWS, Dataset
from sensorserve.training.data.folds import first_within_noise, make_folds
from sensorserve.training.data.lag_features import box_edges, scale
from sensorserve.training.models.ridge import RidgeSearch

MAX_WINDOW_VALUES = 16_384
CANDIDATES = (2, 4, 8, 16, 32, 64, 128, 256)
QUICK_CANDIDATES = (4, 16, 64, 256)
_ROWS_KEPT = 0.7  # The least share of the rows that must have a candidate's history.
_MOST_VALUES = 1_500_000
_PROBE_SECONDS = 2  # It limits the probe's columns.
_WORTH_HISTORY = 0.02


@dataclass(frozen=True)
class LagChoice:
    lags: int
    errors: dict[int, float]  # For each number of lags that was tried, in standard deviations.

    @property
    def gain(self) -> float:
        """The share of the error that the history removes."""
        return 1 - self.errors[self.lags] / self.errors[0] if self.lags else 0


def choose_lags(
    data: Dataset, candidates: tuple[int, ...], *, shuffle: bool, seed: int
) -> LagChoice:
    """Returns the fewest lags that more do not clearly beat, all judged on the same rows.

    The model is ridge regression on the readings and their sizes, which shows curved effects too.
    """
    sensors, known = len(data.inputs), np.isfinite(data.truth)

    def is_possible(lags: int) -> bool:
        have = known[data.depth >= lags].sum(0)
        enough = have >= np.maximum(_ROWS_KEPT * known.sum(0), 2 * MIN_ROWS)
        return bool(enough.all()) and (lags + 1) * sensors <= MAX_WINDOW_VALUES

    possible = [0, *filter(is_possible, candidates)]
    while (longest := possible[-1]) > 0:
        rows = max(1000, _MOST_VALUES // (sensors * len(box_edges(longest, sensors))))
        common = data.with_history(longest, rows)
        try:
            folds = make_folds(common, longest, shuffle=shuffle, seed=seed)
            break
        except SensorserveError:  # The gap beside the validation rows leaves too few.
            possible.pop()
    else:
        return LagChoice(0, {})
    scores = []
    for lags in possible:
        scaled = scale(common, lags)
        x = np.concatenate([scaled.x, np.abs(scaled.x)], axis=1)
        scores.append(RidgeSearch(x, scaled.y, folds, _PROBE_SECONDS).scores.mean(axis=0))
    errors = {lags: float(each.mean()) for lags, each in zip(possible, scores, strict=True)}
    return LagChoice(possible[first_within_noise(scores, _WORTH_HISTORY)], errors)
