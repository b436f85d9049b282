"""Fits the search's candidates on every fold, in parallel, within the time budget."""

import math
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np

from sensorserve.common import host
from sensorserve.common.arrays import Float32Array, Indices
from sensorserve.evaluation.metrics import sample_known_rows
from sensorserve.training.data.lag_features import Features
from sensorserve.training.models import mlp
from sensorserve.training.models.blend import Ensemble
from sensorserve.training.models.mlp import Encoding, Hyperparameters, TrainingSet
from sensorserve.training.models.ridge import LinearModel
from sensorserve.training.options import TrainingOptions

_MAX_IMPUTED_ROWS = 20_000
_MEASURING_SHARE = 0.08  # Of the time budget, kept for the measurements that follow the refit.


@dataclass(frozen=True)
class FoldData:
    """Holds a fold's training rows, and what every candidate needs to know of them."""

    number: int
    rows: Indices
    ranking: Indices
    linear: LinearModel
    bounds: Float32Array  # [2, lag groups, sensors]: the lowest and highest values.


class _OutOfTimeError(Exception):
    pass


class TrialRunner:
    """Fits MLPs on a pool of threads, and abandons any that would leave no time for the refit."""

    def __init__(self, features: Features, options: TrainingOptions, deadline: float) -> None:
        self.ran_out_of_time = False
        self._features, self._options = features, options
        self._deadline = deadline - _MEASURING_SHARE * options.seconds
        self._threads = host.available_cpus() if options.kernels.kind == "cpu" else 1
        self._interrupted = threading.Event()
        self._fitted: dict[tuple[Hyperparameters, int, int], Ensemble] = {}  # By `_key`.

    def step_seconds(self, params: Hyperparameters) -> float:
        """Estimates the time of one training step of this candidate."""
        inputs = params.sensors * self._features.x.shape[1]
        return mlp.step_seconds(params, inputs, self._features.y.shape[1], self._options.kernels)

    def fit(
        self,
        candidates: Sequence[Hyperparameters],
        folds: Sequence[FoldData],
        progress: float,
        must_finish: int = 0,
    ) -> dict[Hyperparameters, list[Ensemble]]:
        """Returns an ensemble for each fold, for each candidate that finished in time.

        `progress` is this call's share of the run. The first `must_finish` have no deadline.
        """
        jobs = [(c, fold, i) for c in candidates for fold in folds for i in range(c.members)]
        step_progress = progress / max(1, sum(params.steps for params, *_ in jobs))
        unfinished = set()

        def attempt(job: tuple[Hyperparameters, FoldData, int]) -> None:
            deadline = math.inf if job[0] in candidates[:must_finish] else self._deadline
            try:
                self._fit_member(*job, step_progress, deadline)
            except _OutOfTimeError:
                self.ran_out_of_time = True
                unfinished.add(job[0])

        with ThreadPoolExecutor(self._threads) as pool:
            try:
                list(pool.map(attempt, jobs))
            except BaseException:
                self._interrupted.set()
                raise
        return {c: [self._ensemble(c, f) for f in folds] for c in candidates if c not in unfinished}

    def _ensemble(self, params: Hyperparameters, fold: FoldData) -> Ensemble:
        singles = [self._fitted[_key(params, fold, member)] for member in range(params.members)]
        return replace(singles[0], params=params, members=[s.members[0] for s in singles])

    def _fit_member(
        self, params: Hyperparameters, fold: FoldData, member: int, progress: float, deadline: float
    ) -> None:
        started, done = time.monotonic(), 0

        def on_steps(count: int) -> None:
            nonlocal done
            self._options.on_progress(progress * count)
            now, done = time.monotonic(), done + count
            pace = (now - started) / done if 4 * done > params.steps else self.step_seconds(params)
            refit_seconds = pace * params.steps * math.ceil(params.members / self._threads)
            if self._interrupted.is_set() or now + refit_seconds > deadline:
                raise _OutOfTimeError

        on_steps(0)
        if (key := _key(params, fold, member)) not in self._fitted:
            sensors = np.sort(fold.ranking[: params.sensors])
            data = self._make_data(params, fold, sensors)
            seed = self._options.seed, fold.number, member
            layers = mlp.MlpTrainer(data, params, seed, self._options.kernels).run(on_steps)
            bounds = None if self._options.wants_regressor else fold.bounds[:, :, sensors]
            self._fitted[key] = Ensemble(params, sensors, data.encoding, [layers], bounds)

    def _make_data(self, params: Hyperparameters, fold: FoldData, sensors: Indices) -> TrainingSet:
        features, random = self._features, np.random.default_rng(self._options.seed)
        max_rows = 5000 + 64 * params.steps  # A short fit would never see more rows than these.
        rows = fold.rows[sample_known_rows(np.isfinite(features.y[fold.rows]), max_rows)]
        x, y = features.x[rows], features.y[rows]
        if x.shape[2] > 1:  # Copies with one sensor imputed teach the MLP to bear a lost reading.
            copies = random.integers(len(rows), size=min(_MAX_IMPUTED_ROWS, 2**20 // x[0].size))
            x, y = np.concatenate([x, x[copies]]), np.concatenate([y, y[copies]])
            parts = np.array_split(x[len(rows) :], len(sensors))
            for sensor, part in zip(sensors, parts, strict=True):
                part[:, :, sensor] = features.impute(part, sensor)
        y = y - fold.linear(x) if params.on_residuals else y
        x = np.ascontiguousarray(x[:, :, sensors]).reshape(len(x), -1)
        return TrainingSet(x, y, len(rows), Encoding(x[: len(rows)], params.bins))


def _key(params: Hyperparameters, fold: FoldData, member: int) -> tuple[Hyperparameters, int, int]:
    """Names one MLP, so that an ensemble reuses the single MLP as its first member."""
    return replace(params, members=1), fold.number, member
