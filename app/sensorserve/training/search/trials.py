"""Fits candidates on every fold, side by side on the cores, within the time budget."""

import math
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from sensorserve.common import host
from sensorserve.common.arrays import Indices
from sensorserve.evaluation.metrics import spaced
from sensorserve.extension import Extension
from sensorserve.training.data.lag_features import Scaled
from sensorserve.training.models.blend import Ensemble
from sensorserve.training.models.mlp import Encoding, Examples, Fit, Layers, Recipe, step_seconds
from sensorserve.training.models.ridge import Linear

_GAPPY_ROWS = 20_000
_MEASURING_SHARE = 0.08  # Of the budget, kept for what follows the refit.


@dataclass(frozen=True, kw_only=True)
class Plan:
    kernels: Extension
    shuffle: bool = False
    seed: int = 0
    seconds: float = 60
    lags: int | Literal["auto"] | None = None  # None is 0, with a hint if more would help.
    fixed: Mapping[str, Any] = field(default_factory=dict)  # Fields of Recipe that flags set.
    advance: Callable[[float], None] = lambda share: None  # The shares add up to 1.

    @property
    def plain(self) -> bool:
        """Whether the flags ask for one SensorRegressor of a given shape, and nothing more."""
        return not self.lags and {"hidden_features", "hidden_layers"} <= self.fixed.keys()


@dataclass(frozen=True)
class FoldData:
    """Rows to fit to, with what is already known from them alone."""

    number: int
    rows: Indices
    ranking: Indices
    linear: Linear


class _OutOfTimeError(Exception):
    pass


class Trainer:
    def __init__(self, scaled: Scaled, plan: Plan, deadline: float) -> None:
        self.cut_short = False
        self._scaled, self._plan = scaled, plan
        self._deadline = deadline - _MEASURING_SHARE * plan.seconds
        self._threads = host.available_cpus() if plan.kernels.kind == "cpu" else 1
        self._interrupted = threading.Event()
        self._fitted: dict[tuple[Recipe, int, int], Layers] = {}  # An ensemble reuses its first.

    def step_seconds(self, recipe: Recipe) -> float:
        inputs = recipe.sensors * self._scaled.x.shape[1]
        return step_seconds(recipe, inputs, self._scaled.y.shape[1], self._plan.kernels)

    def fit(
        self,
        recipes: Sequence[Recipe],
        lessons: Sequence[FoldData],
        progress: float,
        *,
        must: int = 0,
    ) -> Iterator[tuple[Recipe, list[Ensemble]]]:
        """Gives each recipe's ensembles, one a lesson. Time may run out after the first `must`."""
        jobs = [
            (recipe, lesson, member)
            for recipe in recipes
            for lesson in lessons
            for member in range(recipe.members)
        ]
        per_step = progress / max(1, sum(recipe.steps for recipe, *_ in jobs))

        def attempt(job: tuple[Recipe, FoldData, int]) -> Ensemble | None:
            try:
                return self._fit_member(*job, per_step, hurried=job[0] not in recipes[:must])
            except _OutOfTimeError:
                self.cut_short = True
                return None

        with ThreadPoolExecutor(self._threads) as pool:
            try:
                found = iter(list(pool.map(attempt, jobs)))
            except BaseException:
                self._interrupted.set()
                raise
        for recipe in recipes:
            each = [[next(found) for _ in range(recipe.members)] for _ in lessons]
            whole = [[one for one in own if one] for own in each]
            if whole == each:
                yield (
                    recipe,
                    [replace(own[0], members=[m.members[0] for m in own]) for own in whole],
                )

    def _fit_member(
        self, recipe: Recipe, lesson: FoldData, member: int, per_step: float, *, hurried: bool
    ) -> Ensemble:
        started, done = time.monotonic(), 0

        def on_steps(count: int) -> None:
            nonlocal done
            self._plan.advance(per_step * count)
            now, done = time.monotonic(), done + count
            pace = (now - started) / done if 4 * done > recipe.steps else self.step_seconds(recipe)
            refit = pace * recipe.steps * math.ceil(recipe.members / self._threads)
            if self._interrupted.is_set() or (hurried and now + refit > self._deadline):
                raise _OutOfTimeError

        on_steps(0)
        sensors = np.sort(lesson.ranking[: recipe.sensors])
        examples = self._examples(recipe, lesson, sensors)
        key = replace(recipe, members=1), lesson.number, member
        if key not in self._fitted:
            fit = Fit(
                examples, recipe, (self._plan.seed, lesson.number, member), self._plan.kernels
            )
            self._fitted[key] = fit.run(on_steps)
        return Ensemble(recipe, sensors, examples.encoding, [self._fitted[key]])

    def _examples(self, recipe: Recipe, lesson: FoldData, sensors: Indices) -> Examples:
        scaled, random = self._scaled, np.random.default_rng(self._plan.seed)
        # A short fit would never see more rows than these.
        rows = lesson.rows[spaced(np.isfinite(scaled.y[lesson.rows]), 5000 + 64 * recipe.steps)]
        x, y = scaled.x[rows], scaled.y[rows]
        if x.shape[2] > 1:
            again = random.integers(len(rows), size=min(_GAPPY_ROWS, 2**20 // x[0].size))
            x, y = np.concatenate([x, x[again]]), np.concatenate([y, y[again]])
            for sensor, part in zip(
                sensors, np.array_split(x[len(rows) :], len(sensors)), strict=True
            ):
                part[:, :, sensor] = scaled.estimate(part, sensor)
        y = y - lesson.linear(x) if recipe.on_linear else y
        x = np.ascontiguousarray(x[:, :, sensors]).reshape(len(x), -1)
        return Examples(x, y, len(rows), Encoding.of(x[: len(rows)], recipe.bins))
