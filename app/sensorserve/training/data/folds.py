"""Splits the rows into folds, and compares candidates on their validation rows."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sensorserve.common.arrays import Float32Array, Float64Array, Indices
from sensorserve.errors import SensorserveError
from sensorserve.training.data.dataset import MIN_ROWS, Dataset

_VALIDATION_SHARE = 0.2
_VALIDATION_ROWS = (10, 20_000)  # Of one fold. A 90% interval needs nine rows.
_FEW_ROWS = 2000  # Under this, a random split validates on all five fifths.
_BLOCKS = 20


@dataclass(frozen=True)
class Fold:
    fitting: Indices
    validation: Indices


def make_folds(data: Dataset, lags: int, *, shuffle: bool, seed: int) -> list[Fold]:
    """Returns them earliest first. Each has enough of every output on both sides.

    Unless it shuffles, a fold is fitted only to rows before its own. No fitted row's window
    overlaps a validation row's.
    """
    count, random = len(data.truth), np.random.default_rng(seed)
    order = np.arange(count)
    if shuffle:  # Neighbours share their history, so with lags they stay together.
        blocks = np.array_split(order, _BLOCKS)
        order = random.permutation(count)
        order = np.concatenate([blocks[i] for i in random.permutation(_BLOCKS)]) if lags else order
    known = np.isfinite(data.truth[order]).T
    wanted = np.clip((known.sum(1) * _VALIDATION_SHARE).astype(int), *_VALIDATION_ROWS)
    folds, end = list[Fold](), count
    for _ in range(5 if shuffle and count < _FEW_ROWS else 3):
        left = [np.flatnonzero(each[:end]) for each in known]
        if folds and any(len(rows) < n for rows, n in zip(left, wanted, strict=True)):
            break
        start = min(rows[-n:][0] for rows, n in zip(left, wanted, strict=True))
        others = np.concatenate([order[:start], order[end : count if shuffle else end]])
        fold = Fold(
            _apart(data, np.sort(others), order[start:end], lags), np.sort(order[start:end])
        )
        have = np.isfinite(data.truth[fold.fitting]).sum(0)
        if folds and (have < 1.5 * wanted).any():
            break
        if (have < MIN_ROWS // 2).any():
            advice = "Train it as a model of its own, or give --split random."
            raise SensorserveError(
                f"{data.outputs[have.argmin()].name!r} has too few values before the rows that "
                + (f"validate it. Give fewer --lags than {lags}." if lags else "")
                + (f"validate the other targets. {advice}" if not lags else "")
            )
        folds, end = [fold, *folds], start
    return folds


def _apart(data: Dataset, rows: Indices, others: Indices, lags: int) -> Indices:
    """Returns those of `rows` whose windows share no reading with the others'."""
    own, taken = data.rows[rows], np.sort(data.rows[others])
    near = np.searchsorted(taken, own - lags) < np.searchsorted(taken, own + lags, side="right")
    return rows[~near]


class BlockScorer:
    """Scores answers for the folds' validation rows, end to end.

    It scores blocks of rows, since the errors of neighbouring rows are not independent.
    """

    def __init__(self, truth: Float32Array) -> None:
        self.truth = truth
        self._known = [np.flatnonzero(np.isfinite(each)) for each in truth.T]

    def __call__(self, answers: Float32Array) -> Float64Array:
        """Returns [outputs, blocks]: the mean of the mean absolute error and the RMSE."""
        blocks, scores = min(_BLOCKS, *map(len, self._known)), []
        for rows, misses in zip(self._known, (answers - self.truth).T, strict=True):
            sizes = np.abs(misses[rows], dtype=float)
            edges = np.linspace(0, len(rows), blocks + 1).astype(int)
            mean, square = (
                np.add.reduceat(v, edges[:-1]) / np.diff(edges) for v in (sizes, sizes**2)
            )
            scores.append((mean + np.sqrt(square)) / 2)
        return np.nan_to_num(scores, nan=1e30, posinf=1e30)


def first_within_noise(
    scores: Sequence[Float64Array], slack: float = 0, errors: float = 0.5
) -> int:
    """Returns the first candidate that the best does not clearly beat. Each has a score a block.

    A clear gain is over the share `slack`, and over that many standard `errors` of the difference.
    """
    table = np.array(scores)
    best = table[table.mean(axis=1).argmin()]
    behind = table - best
    noise = errors * behind.std(axis=1, ddof=1) / np.sqrt(len(best))
    return int((behind.mean(axis=1) <= np.maximum(noise, slack * best.mean())).argmax())
