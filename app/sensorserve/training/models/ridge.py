"""Ranks the sensors, and fits and chooses the linear model."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
import torch
from torch import Tensor

from sensorserve.common.arrays import Float32Array, Indices
from sensorserve.evaluation.metrics import spaced
from sensorserve.training.data.dataset import plausible_range
from sensorserve.training.data.folds import BlockScorer, Fold, first_within_noise

_PENALTIES = (100, 10, 1, 0.1, 1e-2, 1e-3, 1e-4, 1e-5)  # For each row.
_RANKED_COLUMNS, _RANKING_VALUES = 48, 2_000_000
_WORTH_DROPPING = 0.02  # A sensor may matter later, so leaving some out must gain this much.


@dataclass(frozen=True)
class Linear:
    weight: Float32Array  # [boxes, sensors, outputs]
    bias: Float32Array

    def __call__(self, x: Float32Array) -> Float32Array:
        weight = torch.from_numpy(self.weight).flatten(0, 1)
        return np.asarray((torch.from_numpy(x).flatten(1) @ weight).numpy() + self.bias)


def rank_sensors(x: Float32Array, y: Float32Array, rows: Indices) -> Indices:
    """Returns the sensors, the most telling first, by forward regression on x and its size."""
    rows = rows[spaced(np.isfinite(y[rows]), max(500, _RANKING_VALUES // (2 * x[0].size)))]
    columns, left = torch.from_numpy(x[rows]).flatten(1), torch.from_numpy(y[rows])
    columns = columns - columns.mean(0)
    columns = torch.cat([columns, columns.abs() - columns.abs().mean(0)], 1)
    left = (left - left.nanmean(0)).nan_to_num()
    left /= left.norm(dim=0).clamp_min(1e-9)
    sizes, pulls = columns.square().sum(0), columns.T @ left
    floor, basis, chosen = 1e-3 * len(rows), columns[:, :0], []
    alone = (pulls.square().sum(1) / (sizes + floor)).view(-1, x.shape[2]).amax(0)
    for _ in range(min(_RANKED_COLUMNS, columns.shape[1], len(rows) // 2)):
        chosen.append(int((pulls.square().sum(1) / (sizes.clamp_min(0) + floor)).argmax()))
        new = columns[:, chosen[-1]] - basis @ (columns[:, chosen[-1]] @ basis)
        new /= new.norm().clamp_min(1e-3)
        basis, along = torch.cat([basis, new[:, None]], 1), new @ columns
        sizes, pulls = sizes - along.square(), pulls - along[:, None] * (new @ left)
    ranked = [each % x.shape[2] for each in chosen] + alone.argsort(descending=True).tolist()
    return np.array(list(dict.fromkeys(ranked)))


class RidgeSearch:
    """Chooses each output's penalty and number of sensors on the folds.

    Its work grows with the square of the columns, so `seconds` limits those and the rows.
    """

    def __init__(
        self, x: Float32Array, y: Float32Array, folds: Sequence[Fold], seconds: float
    ) -> None:
        # Squared errors would let one wild target set every weight.
        low, high = np.array([plausible_range(each) for each in y.T], np.float32).T
        self._x, self._y, self._seconds = x, y.clip(low, high), max(seconds, 1)
        most = int(min(x.shape[2], max(1, 200 * self._seconds**0.5 // x.shape[1])))
        sizes = [most, *(n for n in (64, 16, 8, 4, 2) if 1.5 * n <= most)]
        self.rankings = [rank_sensors(x, self._y, fold.fitting) for fold in folds]
        paths = [
            self._fit(fold.fitting, ranking, sizes)
            for fold, ranking in zip(folds, self.rankings, strict=True)
        ]
        held_out = [x[fold.validation] for fold in folds]
        judge = BlockScorer(np.concatenate([y[fold.validation] for fold in folds]))

        def answers(models: Sequence[Linear]) -> Float32Array:
            return np.concatenate([m(rows) for m, rows in zip(models, held_out, strict=True)])

        scores = {key: judge(answers([path[key] for path in paths])) for key in paths[0]}
        self._choices = []
        for output in range(y.shape[1]):
            each_size = [[(size, penalty) for penalty in _PENALTIES] for size in sizes]
            best = [own[first_within_noise([scores[k][output] for k in own])] for own in each_size]
            size = first_within_noise([scores[key][output] for key in best], _WORTH_DROPPING)
            self._choices.append(best[size])
        self.models = [self._chosen(path) for path in paths]
        self.answers = answers(self.models)
        self.scores = judge(self.answers)

    def refit(self, rows: Indices, ranking: Indices) -> Linear:
        return self._chosen(self._fit(rows, ranking, sorted({size for size, _ in self._choices})))

    def _chosen(self, path: dict[tuple[int, float], Linear]) -> Linear:
        own = [(path[key], output) for output, key in enumerate(self._choices)]
        return Linear(
            np.stack([model.weight[:, :, output] for model, output in own], axis=2),
            np.array([model.bias[output] for model, output in own]),
        )

    def _fit(
        self, rows: Indices, ranking: Indices, sizes: Sequence[int]
    ) -> dict[tuple[int, float], Linear]:
        (_, boxes, sensors), outputs = self._x.shape, self._y.shape[1]
        path = {
            key: Linear(np.zeros((boxes, sensors, outputs), "f"), np.zeros(outputs, "f"))
            for key in product(sizes, _PENALTIES)
        }
        known, ranking = np.isfinite(self._y[rows]), ranking[: max(sizes)]
        together: dict[bytes, list[int]] = {}  # Outputs that are known in the same rows.
        for output, column in enumerate(known.T):
            together.setdefault(column.tobytes(), []).append(output)
        work = 5e8 * self._seconds / len(together) / (boxes * len(ranking)) ** 2
        for group in together.values():
            own = rows[spaced(known[:, group[:1]], int(np.clip(work, 2000, 200_000)))]
            x = torch.from_numpy(self._x[own][:, :, ranking]).mT.flatten(1).double()
            y = torch.from_numpy(self._y[own][:, group]).double()
            centre = x.mean(0)
            x -= centre
            gram, pull = x.T @ x / len(x), x.T @ (y - y.mean(0)) / len(x)
            for (size, penalty), model in path.items():
                weight = _solve(gram, pull, size * boxes, penalty)
                model.bias[group] = (y.mean(0) - centre[: len(weight)] @ weight).numpy()
                by_box = weight.reshape(size, boxes, -1).transpose(0, 1).numpy()
                model.weight[:, ranking[:size, None], group] = by_box
        return path


def _solve(gram: Tensor, pull: Tensor, columns: int, penalty: float) -> Tensor:
    factor = torch.linalg.cholesky(gram[:columns, :columns] + penalty * torch.eye(columns))
    return torch.cholesky_solve(pull[:columns], factor)
