"""Ranks the sensors, and fits linear models by plain and by robust ridge regression."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
import torch
from torch import Tensor

from sensorserve.common.arrays import Float32Array, Indices
from sensorserve.evaluation.metrics import sample_known_rows
from sensorserve.training.data.dataset import plausible_range
from sensorserve.training.data.folds import Fold, block_scores, first_within_noise

_PENALTIES = (100, 10, 1, 0.1, 1e-2, 1e-3, 1e-4, 1e-5)  # Per row.
_SELECTED_COLUMNS, _RANKING_VALUES = 48, 2_000_000
_MIN_GAIN_TO_DROP = 0.02  # A sensor may matter later, so leaving some out must gain this share.
_REWEIGHTINGS, _REWEIGHTING_PENALTY = 4, 0.01


@dataclass(frozen=True)
class LinearModel:
    """Predicts a weighted sum of the features, plus a bias."""

    weight: Float32Array  # [lag groups, sensors, outputs]
    bias: Float32Array

    def __call__(self, x: Float32Array) -> Float32Array:
        """Returns the predictions for [rows, lag groups, sensors]."""
        weight = torch.from_numpy(self.weight).flatten(0, 1)
        return np.asarray((torch.from_numpy(x).flatten(1) @ weight).numpy() + self.bias)


_RidgePath = dict[tuple[int, float], LinearModel]  # By the number of sensors and the penalty.


def rank_sensors(x: Float32Array, y: Float32Array, rows: Indices) -> Indices:
    """Returns the sensors, most informative first, by forward selection among x and |x|."""
    max_rows = max(500, _RANKING_VALUES // (2 * x[0].size))
    rows = rows[sample_known_rows(np.isfinite(y[rows]), max_rows)]
    columns, targets = torch.from_numpy(x[rows]).flatten(1), torch.from_numpy(y[rows])
    columns = columns - columns.mean(0)
    columns = torch.cat([columns, columns.abs() - columns.abs().mean(0)], 1)
    targets = (targets - targets.nanmean(0)).nan_to_num()
    targets /= targets.norm(dim=0).clamp_min(1e-9)
    # Each column's squared norm, and its products with the targets, outside the selected span.
    norms, products = columns.square().sum(0), columns.T @ targets
    floor, basis, selected = 1e-3 * len(rows), columns[:, :0], []
    gain_alone = (products.square().sum(1) / (norms + floor)).view(-1, x.shape[2]).amax(0)
    for _ in range(min(_SELECTED_COLUMNS, columns.shape[1], len(rows) // 2)):
        selected.append(int((products.square().sum(1) / (norms.clamp_min(0) + floor)).argmax()))
        direction = columns[:, selected[-1]] - basis @ (columns[:, selected[-1]] @ basis)
        direction /= direction.norm().clamp_min(1e-3)
        basis, along = torch.cat([basis, direction[:, None]], 1), direction @ columns
        norms, products = norms - along.square(), products - along[:, None] * (direction @ targets)
    ranked = [i % x.shape[2] for i in selected] + gain_alone.argsort(descending=True).tolist()
    return np.array(list(dict.fromkeys(ranked)))


class RidgeSearch:
    """Chooses each output's penalty and number of sensors on the folds.

    Its work grows with the square of the columns, so `seconds` limits those and the rows. A
    `robust` model has the Huber loss, so that a few upsets do not set its weights. The latest
    row counts `recency` times as much as its first.
    """

    def __init__(
        self,
        x: Float32Array,
        y: Float32Array,
        folds: Sequence[Fold],
        seconds: float,
        *,
        robust: bool = False,
        recency: float = 1,
        rankings: Sequence[Indices] = (),
    ) -> None:
        # Under a squared loss one outlier would set every weight, so the targets are clipped.
        low, high = np.array([plausible_range(output) for output in y.T], np.float32).T
        self._x, self._y, self._seconds = x, y.clip(low, high), max(seconds, 1)
        self._robust, self._recency = robust, recency
        max_sensors = int(min(x.shape[2], max(1, 200 * self._seconds**0.5 // x.shape[1])))
        counts = [max_sensors, *(n for n in (64, 16, 8, 4, 2) if 1.5 * n <= max_sensors)]
        self.rankings = rankings or [rank_sensors(x, self._y, fold.training) for fold in folds]
        paths = [self._fit(f.training, self.rankings[i], counts) for i, f in enumerate(folds)]
        held_out = [x[fold.validation] for fold in folds]
        truth = np.concatenate([y[fold.validation] for fold in folds])

        def predict(models: Sequence[LinearModel]) -> Float32Array:
            return np.concatenate([m(rows) for m, rows in zip(models, held_out, strict=True)])

        scores = {key: block_scores(predict([p[key] for p in paths]), truth) for key in paths[0]}
        # The plain model errs towards a high penalty, so the robust one takes the best as it is.
        self._chosen_keys, caution = [], 0 if robust else 0.5
        for output in range(y.shape[1]):
            by_penalty = ([scores[n, p][output] for p in _PENALTIES] for n in counts)
            finalists = [
                (n, _PENALTIES[first_within_noise(each, 0, caution)])
                for n, each in zip(counts, by_penalty, strict=True)
            ]
            best = first_within_noise([scores[key][output] for key in finalists], _MIN_GAIN_TO_DROP)
            self._chosen_keys.append(finalists[best])
        self.models = [self._chosen_model(path) for path in paths]  # One for each fold.
        self.predictions = predict(self.models)  # For the folds' validation rows.
        self.scores = block_scores(self.predictions, truth).mean(axis=0)

    def refit(self, rows: Indices, ranking: Indices) -> LinearModel:
        """Fits these rows with the chosen penalties and numbers of sensors."""
        counts = sorted({count for count, _ in self._chosen_keys})
        return self._chosen_model(self._fit(rows, ranking, counts))

    def _chosen_model(self, path: _RidgePath) -> LinearModel:
        models = [path[key] for key in self._chosen_keys]
        return LinearModel(
            np.stack([model.weight[:, :, output] for output, model in enumerate(models)], axis=2),
            np.array([model.bias[output] for output, model in enumerate(models)]),
        )

    def _fit(self, rows: Indices, ranking: Indices, counts: Sequence[int]) -> _RidgePath:
        (_, groups, sensors), width = self._x.shape, self._y.shape[1]
        path = {
            key: LinearModel(np.zeros((groups, sensors, width), "f"), np.zeros(width, "f"))
            for key in product(counts, _PENALTIES)
        }
        known, ranking = np.isfinite(self._y[rows]), ranking[: max(counts)]
        together: dict[bytes | int, list[int]] = {}  # Outputs that weigh the rows alike.
        for output, column in enumerate(known.T):
            together.setdefault(output if self._robust else column.tobytes(), []).append(output)
        solves = len(together) * (1 + _REWEIGHTINGS * self._robust)
        affordable = 5e8 * self._seconds / solves / (groups * len(ranking)) ** 2
        max_rows = int(np.clip(affordable, 2000, 20_000 if self._robust else 200_000))
        for outputs in together.values():
            sample = rows[sample_known_rows(known[:, outputs[:1]], max_rows)]
            x = torch.from_numpy(self._x[sample][:, :, ranking]).mT.flatten(1).double()
            y = torch.from_numpy(self._y[sample][:, outputs]).double()
            by_age = torch.from_numpy(self._recency ** np.linspace(-1, 0, len(x)))[:, None]
            if self._robust:
                by_count = {n: _reweighted(x[:, : n * groups], y, by_age) for n in counts}
            else:
                by_count = dict.fromkeys(counts, _Equations(x, y, by_age))
            for (count, penalty), model in path.items():
                weight, bias = by_count[count].solve(count * groups, penalty)
                by_group = weight.reshape(count, groups, -1).transpose(0, 1).numpy()
                model.weight[:, ranking[:count, None], outputs] = by_group
                model.bias[outputs] = bias.numpy()
        return path


class _Equations:
    """The normal equations of weighted least squares."""

    def __init__(self, x: Tensor, y: Tensor, row_weights: Tensor) -> None:
        weights = row_weights / row_weights.sum()
        self._x_mean, self._y_mean = weights[:, 0] @ x, weights[:, 0] @ y
        scaled = (x - self._x_mean).mul_(root := weights.sqrt())
        self._xtx, self._xty = scaled.T @ scaled, scaled.T @ ((y - self._y_mean) * root)

    def solve(self, columns: int, penalty: float) -> tuple[Tensor, Tensor]:
        """Returns the weights of so many of the first columns, and the bias."""
        matrix = self._xtx[:columns, :columns] + penalty * torch.eye(columns)
        weight = torch.cholesky_solve(self._xty[:columns], torch.linalg.cholesky(matrix))
        return weight, self._y_mean - self._x_mean[:columns] @ weight


def _reweighted(x: Tensor, y: Tensor, row_weights: Tensor) -> _Equations:
    """Weighs down each row whose residual is beyond the median, as the Huber loss does."""
    equations = _Equations(x, y, row_weights)
    for _ in range(_REWEIGHTINGS):
        weight, bias = equations.solve(x.shape[1], _REWEIGHTING_PENALTY)
        sizes = (x @ weight + bias - y).abs().clamp_min(1e-6)
        equations = _Equations(x, y, row_weights * (sizes.median() / sizes).clamp_max(1))
    return equations
