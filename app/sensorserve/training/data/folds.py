"""Splits the rows into folds, and compares candidates on their validation rows."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sensorserve.common.arrays import Float32Array, Float64Array, Indices
from sensorserve.errors import SensorserveError
from sensorserve.training.data.dataset import MIN_ROWS, Dataset

_VALIDATION_SHARE = 0.2
_VALIDATION_ROWS = (10, 20_000)  # The limits for one fold. A 90% interval needs nine rows.
_FEW_ROWS = 2000  # Under this, a random split has five folds instead of three.
_BLOCKS = 20


@dataclass(frozen=True)
class Fold:
    """Splits a dataset's target rows into those to fit and those to validate on."""

    training: Indices
    validation: Indices


def make_folds(data: Dataset, lags: int, *, shuffle: bool, seed: int) -> list[Fold]:
    """Returns the folds, earliest first. Each has enough values of every output on both sides.

    Unless it shuffles, a fold trains only on rows before its validation rows. No training row's
    window overlaps a validation row's.
    """
    count, random = len(data.truth), np.random.default_rng(seed)
    order = random.permutation(count) if shuffle else np.arange(count)
    if shuffle and lags:  # Neighbouring rows share their history, so whole blocks are shuffled.
        blocks = np.array_split(np.arange(count), _BLOCKS)
        order = np.concatenate([blocks[i] for i in random.permutation(_BLOCKS)])
    known = np.isfinite(data.truth[order]).T
    wanted = np.clip((known.sum(1) * _VALIDATION_SHARE).astype(int), *_VALIDATION_ROWS)
    folds, end = list[Fold](), count
    for _ in range(5 if shuffle and count < _FEW_ROWS else 3):
        unused = [np.flatnonzero(output[:end]) for output in known]
        if folds and any(len(rows) < n for rows, n in zip(unused, wanted, strict=True)):
            break
        start = min(rows[-n:][0] for rows, n in zip(unused, wanted, strict=True))
        validation = np.sort(order[start:end])
        others = np.concatenate([order[:start], order[end : count if shuffle else end]])
        training = _purge(data, np.sort(others), validation, lags)
        training_values = np.isfinite(data.truth[training]).sum(0)
        if folds and (training_values < 1.5 * wanted).any():
            break
        if (training_values < MIN_ROWS // 2).any():
            name = data.outputs[training_values.argmin()].name
            advice = "Train it as a model of its own, or give --split random."
            raise SensorserveError(
                f"{name!r} has too few values to train on before the validation rows.",
                hint=f"Give fewer --lags than {lags}." if lags else advice,
            )
        folds, end = [Fold(training, validation), *folds], start
    return folds


def _purge(data: Dataset, training: Indices, validation: Indices, lags: int) -> Indices:
    """Returns the training rows whose windows share no reading with a validation row's."""
    rows, held_out = data.target_rows[training], np.sort(data.target_rows[validation])
    near = np.searchsorted(held_out, rows - lags) < np.searchsorted(held_out, rows + lags, "right")
    return training[~near]


def block_scores(predictions: Float32Array, truth: Float32Array) -> Float64Array:
    """Returns [outputs, blocks]: the mean of the MAE and the RMSE in each block of rows.

    Neighbouring rows' errors are not independent, so the standard errors come from these blocks.
    """
    known = np.isfinite(truth)
    blocks, scores = min(_BLOCKS, known.sum(axis=0).min()), []
    for rows, output in zip(known.T, (predictions - truth).T, strict=True):
        errors = np.abs(output[rows], dtype=float)
        edges = np.linspace(0, len(errors), blocks + 1).astype(int)
        mae, mse = (np.add.reduceat(v, edges[:-1]) / np.diff(edges) for v in (errors, errors**2))
        scores.append((mae + np.sqrt(mse)) / 2)
    return np.nan_to_num(scores, nan=1e30, posinf=1e30)


def first_within_noise(
    scores: Sequence[Float64Array], min_gain: float = 0, standard_errors: float = 0.5
) -> int:
    """Returns the index of the first candidate whose block scores the best does not clearly beat.

    A clear gain exceeds both the share `min_gain` and so many standard errors of the difference.
    """
    table = np.array(scores)
    best = table[table.mean(axis=1).argmin()]
    behind = table - best
    noise = standard_errors * behind.std(axis=1, ddof=1) / np.sqrt(len(best))
    return int((behind.mean(axis=1) <= np.maximum(noise, min_gain * best.mean())).argmax())
