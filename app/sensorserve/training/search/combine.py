"""Weighs the finalists by their errors on the folds, and moves the result to the latest level.

Later rows differ from every fold, so the one winner on the folds is seldom the best on them.
"""

import numpy as np
from numpy.typing import NDArray

from sensorserve.common.arrays import Float32Array, Float64Array, Indices, Mask
from sensorserve.training.data.folds import block_scores, first_within_noise
from sensorserve.training.data.lag_features import Features
from sensorserve.training.models.blend import BlendedModel

# A share is in proportion to the error to minus this power. The last one picks a single winner.
_POWERS = 6, 12, 24, 400
_MIN_SHARE = 0.05  # A smaller one is not worth a network's time.
_MIN_GAIN = 0.01
_LATEST_SHARE, _LATEST_ROWS = 0.1, (10, 5000)
_LEVEL_GAIN, _LEVEL_BLOCKS = 0.75, 3


def choose_shares(
    predictions: Float32Array, truth: Float32Array, linear_models: int, *, shuffled: bool
) -> Float32Array:
    """Returns [finalists, outputs] shares, for predictions of [finalists, rows, outputs].

    The first `linear_models` are linear, and plain ridge regression is the very first. The blend
    never has a larger MAE or RMSE than that, and has networks only if they gain.
    """
    shares = np.zeros((len(predictions), truth.shape[1]), np.float32)
    for output in range(truth.shape[1]):
        known = np.isfinite(truth[:, output])
        errors = predictions[:, known, output].astype(float) - truth[known, output]
        chosen = np.eye(len(errors))[0]
        for count, min_gain in (linear_models, 0.0), (len(errors), _MIN_GAIN):
            wider = np.pad(_by_power(errors[:count], shuffled), (0, len(errors) - count))
            new, old = (_scores(each @ errors).mean() for each in (wider, chosen))
            if new < (1 - min_gain) * old and _is_no_worse(wider @ errors, errors[0]):
                chosen = wider
        shares[:, output] = chosen
    return shares


def _by_power(errors: Float64Array, shuffled: bool) -> Float64Array:
    """Returns the most even shares that less even ones do not clearly beat."""
    scores = np.array([_scores(each).mean() for each in errors]).clip(1e-12)
    choices = (scores.min() / scores) ** np.array(_POWERS)[:, None]
    choices[choices < _MIN_SHARE * choices.sum(axis=1, keepdims=True)] = 0
    choices /= choices.sum(axis=1, keepdims=True)
    evidence = (0, 0.5) if shuffled else (_MIN_GAIN, 1)
    return np.asarray(choices[first_within_noise([*map(_scores, choices @ errors)], *evidence)])


def _scores(errors: Float64Array) -> Float64Array:
    column = errors[:, None].astype(np.float32)
    return np.asarray(block_scores(column, np.zeros_like(column))[0])


def _is_no_worse(errors: NDArray[np.floating], rival: NDArray[np.floating]) -> bool:
    """Returns whether neither the MAE nor the RMSE is above the rival's."""
    sizes = np.abs([errors, rival], dtype=float)
    return all(ours <= theirs for ours, theirs in (np.nanmean(sizes**p, 1) for p in (1, 2)))


def level_offsets(model: BlendedModel, features: Features, rows: Indices) -> Float32Array:
    """Returns most of each output's median residual in the latest tenth of its training rows.

    A plant that has drifted stays nearer to its latest level than to its average one.
    """
    latest = []
    for known in np.isfinite(features.y[rows]).T:
        count = int(np.clip(_LATEST_SHARE * known.sum(), *_LATEST_ROWS))
        latest.append(rows[known][-count:])
    needed = np.unique(np.concatenate(latest))
    residuals = features.y[needed] - model(features.x[needed])
    medians = [_clear_median(residuals[np.isin(needed, own), i]) for i, own in enumerate(latest)]
    return np.array(medians, np.float32) * np.float32(_LEVEL_GAIN)


def _clear_median(values: Float32Array) -> float:
    """Returns the median, shrunk to zero as far as chance alone could explain it.

    Neighbouring residuals are alike, so its standard error comes from blocks of them.
    """
    median = float(np.median(values))
    of_blocks = [np.median(block) for block in np.array_split(values, _LEVEL_BLOCKS)]
    standard_error = float(np.std(of_blocks, ddof=1)) / _LEVEL_BLOCKS**0.5
    return median - standard_error**2 / median if abs(median) > standard_error else 0


def can_follow_level(
    plain: Float32Array, moved: Float32Array, ridge: Float32Array, truth: Float32Array
) -> Mask:
    """Returns which outputs' offsets neither clearly harm them, nor lose to ridge regression."""
    pairs = zip(block_scores(moved, truth), block_scores(plain, truth), strict=True)
    is_harmless = np.array([first_within_noise(pair, _MIN_GAIN, 2) == 0 for pair in pairs])
    return np.asarray(is_harmless & [*map(_is_no_worse, (moved - truth).T, (ridge - truth).T)])
