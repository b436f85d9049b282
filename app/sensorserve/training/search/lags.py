"""Chooses how many earlier rows the model sees, with a quick linear model on the folds."""

from dataclasses import dataclass

import numpy as np

from sensorserve.errors import SensorserveError
from sensorserve.training.data.dataset import MIN_ROWS, Dataset
from sensorserve.training.data.folds import first_within_noise, make_folds
from sensorserve.training.data.lag_features import lag_group_edges, make_features
from sensorserve.training.models.ridge import RidgeSearch
from sensorserve.training.options import TrainingOptions

_MAX_WINDOW_VALUES = 16_384
_CANDIDATES = (2, 4, 8, 16, 32, 64, 128, 256)
_QUICK_CANDIDATES = (4, 16, 64, 256)  # For a model that will use no lags, only to advise on them.
_MIN_SHARE_KEPT = 0.7  # Of the target rows, which must have a candidate's history.
_PROBE_VALUES, _PROBE_SECONDS = 1_500_000, 2  # These limit the quick model's rows and columns.
_MIN_GAIN = 0.02


@dataclass(frozen=True)
class LagChoice:
    """Holds the lags that the model uses, and what the quick model showed."""

    lags: int
    errors: dict[int, float]  # For each number of lags that was tried, in standard deviations.
    is_automatic: bool = False
    advised: int = 0  # The lags that would have been chosen, when none were asked for.


def choose_lags(data: Dataset, options: TrainingOptions) -> LagChoice:
    """Returns the lags that the options give or, for "auto", the fewest that more do not beat."""
    if isinstance(options.lags, int):
        if (values := (options.lags + 1) * len(data.inputs)) > _MAX_WINDOW_VALUES:
            raise SensorserveError(
                f"{options.lags} lags make a window of {values:,} readings; the limit is "
                f"{_MAX_WINDOW_VALUES:,}.",
                hint="Give fewer --lags or inputs, or a longer --every.",
            )
        return LagChoice(options.lags, {})
    if options.lags == "auto":
        return LagChoice(*_probe(data, _CANDIDATES, options), is_automatic=True)
    best, errors = _probe(data, _QUICK_CANDIDATES, options)
    return LagChoice(0, errors, advised=best)


def _probe(
    data: Dataset, candidates: tuple[int, ...], options: TrainingOptions
) -> tuple[int, dict[int, float]]:
    """Returns the best candidate and each one's error, all measured on the same rows.

    The quick model is ridge regression on x and |x|, which shows curved effects too.
    """
    sensors, known = len(data.inputs), np.isfinite(data.truth)
    needed = np.maximum(_MIN_SHARE_KEPT * known.sum(0), 2 * MIN_ROWS)
    possible = [0] + [
        lags
        for lags in candidates
        if (known[data.history_rows >= lags].sum(0) >= needed).all()
        and (lags + 1) * sensors <= _MAX_WINDOW_VALUES
    ]
    while (longest := possible[-1]) > 0:
        rows = max(1000, _PROBE_VALUES // (sensors * len(lag_group_edges(longest, sensors))))
        common = data.with_history(longest, rows)
        try:
            folds = make_folds(common, longest, shuffle=options.shuffle, seed=options.seed)
            break
        except SensorserveError:  # The gap beside the validation rows leaves too few to train on.
            possible.pop()
    else:
        return 0, {}
    scores = []
    for lags in possible:
        features = make_features(common, lags)
        x = np.concatenate([features.x, np.abs(features.x)], axis=1)
        scores.append(RidgeSearch(x, features.y, folds, _PROBE_SECONDS).scores)
    errors = {lags: float(score.mean()) for lags, score in zip(possible, scores, strict=True)}
    return possible[first_within_noise(scores, _MIN_GAIN)], errors
