"""Chooses the network's regularisation and size on the validation rows, one choice at a time.

The budget sets each trial's steps by a fixed estimate of their cost, not by the clock, so a seed
gives the same model on any number of cores. The clock only stops a search that would overrun.
"""

import logging
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from sensorserve import host
from sensorserve.errors import SensorserveError
from sensorserve.model import SensorRegressor
from sensorserve.training.fit import BATCH_ROWS, Recipe, fit, lose_one_reading
from sensorserve.training.graft import can_graft
from sensorserve.training.scaled import Scaled

log = logging.getLogger(__name__)

_INITIAL_RECIPE = Recipe(
    hidden_features=64, hidden_layers=2, activation="silu", noise=0, weight_decay=0.01, steps=0
)
_NOISES = (0.0, 0.05, 0.1, 0.2, 0.4, 0.8)
# Towards the mean, and towards a linear model. The last leaves little but that model.
_DECAYS = ((0.3, False), (3, False), (0.01, True), (0.3, True), (3, True), (30, True))
_LARGER_SIZES = ((64, 4), (128, 3), (256, 4), (512, 4))
_SHORT_TRIAL, _LONG_TRIAL = 1 / 60, 1 / 7  # One trial's share of the budget.
_MAX_EPOCHS = 300
_GAP_WEIGHT = 0.1  # In the score, of the error with one reading missing.
_WORTH_GROWING = 0.99  # A larger network must cut the error to this share.


@dataclass(frozen=True, kw_only=True)
class Plan:
    shuffle: bool = False
    seed: int = 0
    seconds: float = 60
    device: str = "cpu"
    fixed: Mapping[str, Any] = field(default_factory=dict)  # Fields of Recipe that flags set.
    advance: Callable[[float], None] = lambda share: None  # The shares add up to 1.


@dataclass(frozen=True)
class Trial:
    recipe: Recipe
    network: SensorRegressor
    score: float  # Mean absolute error, in standard deviations.


class _OutOfTimeError(Exception):
    pass


class Search:
    def __init__(self, fitting: Scaled, validation: Scaled, plan: Plan) -> None:
        self.trials: list[Trial] = []
        self.cut_short = False
        self._rows, self._truth, self._plan = fitting, validation.y, plan
        gappy = lose_one_reading(validation.x, 1, np.random.default_rng(plan.seed))
        self._inputs = [torch.from_numpy(fitting.filled(x)) for x in (validation.x, gappy)]
        self._deadline = time.monotonic() + plan.seconds
        self._interrupted = threading.Event()

    def run(self) -> Trial:
        log.info("Searching on the %s, for at most %g s", self._plan.device, self._plan.seconds)
        self._run_trials(
            [replace(_INITIAL_RECIPE, noise=noise) for noise in _NOISES], _SHORT_TRIAL, 0.15
        )
        best = self._best().recipe
        decays = [replace(best, weight_decay=d, on_linear=on_linear) for d, on_linear in _DECAYS]
        self._run_trials(decays, _SHORT_TRIAL, 0.15)
        best = self._best().recipe
        smaller = replace(best, hidden_features=16, hidden_layers=1)
        self._run_trials([smaller, replace(best, activation="relu")], _SHORT_TRIAL, 0.05)
        small = self._best()
        larger = [
            replace(small.recipe, hidden_features=w, hidden_layers=d) for w, d in _LARGER_SIZES
        ]
        affordable = [
            recipe for recipe in larger if self._affordable_steps(recipe, _LONG_TRIAL) >= 2000
        ]
        self._run_trials(affordable[-2:], _LONG_TRIAL, 0.35)
        return self._best() if self._best().score < _WORTH_GROWING * small.score else small

    def refit(self, rows: Scaled, recipe: Recipe) -> SensorRegressor:
        plan = self._plan
        return fit(
            rows, recipe, plan.seed, plan.device, lambda n: plan.advance(0.3 * n / recipe.steps)
        )

    def _best(self) -> Trial:
        if not self.trials:
            raise SensorserveError("Training diverged. Lower --weight-decay or --noise.")
        return min(self.trials, key=lambda trial: trial.score)

    def _affordable_steps(self, recipe: Recipe, share: float) -> int:
        """Returns how many steps fit in `share` of the time budget.

        It estimates a step's cost on one core as a fixed part plus a part for each weight.
        """
        width, ends = recipe.hidden_features, self._rows.x.shape[1] + self._rows.y.shape[1]
        weights = width * (ends + width * (recipe.hidden_layers - 1))
        return int(self._plan.seconds * share / (3.5e-4 + 4e-8 * weights))

    def _resolve_recipe(self, recipe: Recipe, share: float) -> Recipe:
        recipe = replace(recipe, **self._plan.fixed)
        if not can_graft(recipe.activation, recipe.hidden_features, self._rows.y.shape[1]):
            recipe = replace(recipe, on_linear=False)
        enough = max(1000, _MAX_EPOCHS * len(self._rows.x) // BATCH_ROWS)
        steps = max(100, round(min(enough, self._affordable_steps(recipe, share)), -2))
        return replace(recipe, steps=self._plan.fixed.get("steps", steps))

    def _run_trials(self, recipes: list[Recipe], share: float, progress: float) -> None:
        tried = {trial.recipe for trial in self.trials}
        recipes = list(dict.fromkeys(self._resolve_recipe(recipe, share) for recipe in recipes))
        recipes = [recipe for recipe in recipes if recipe not in tried]
        if not recipes:
            self._plan.advance(progress)
            return
        attempt = partial(
            self._run_trial,
            needed=None if tried else recipes[0],
            per_step=progress / sum(recipe.steps for recipe in recipes),
        )
        with ThreadPoolExecutor(host.available_cpus() if self._plan.device == "cpu" else 1) as pool:
            try:
                self.trials += [trial for trial in pool.map(attempt, recipes) if trial]
            except BaseException:
                self._interrupted.set()
                raise

    def _run_trial(self, recipe: Recipe, needed: Recipe | None, per_step: float) -> Trial | None:
        started = time.monotonic()

        def on_steps(count: int) -> None:
            self._plan.advance(per_step * count)
            now = time.monotonic()
            refitted = now + (now - started)  # If this trial wins, its refit takes as long again.
            if self._interrupted.is_set() or (recipe != needed and refitted > self._deadline):
                raise _OutOfTimeError

        try:
            on_steps(0)
            network = fit(self._rows, recipe, self._plan.seed, self._plan.device, on_steps)
        except _OutOfTimeError:
            self.cut_short = True
            return None
        answers = [network(x).numpy() for x in self._inputs]
        if not np.isfinite(answers).all():
            return None
        whole, gappy = (np.nanmean(np.abs(each - self._truth), axis=0).mean() for each in answers)
        score = float((1 - _GAP_WEIGHT) * whole + _GAP_WEIGHT * gappy)
        log.info("Validation error %.4f with %s", score, recipe)
        return Trial(recipe, network, score)
