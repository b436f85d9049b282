"""Chooses the networks on the folds, one choice at a time.

The budget sets each trial's steps by a fixed estimate of their cost, not by the clock, so a seed
gives the same model on any number of cores. The clock only stops a search that would overrun.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from sensorserve.common.arrays import Float32Array, Float64Array
from sensorserve.errors import SensorserveError
from sensorserve.extension.bindings.fit_code import BATCH_ROWS
from sensorserve.training.data.folds import BlockScorer, Fold, first_within_noise
from sensorserve.training.data.lag_features import Scaled
from sensorserve.training.models.blend import Ensemble, Fitted
from sensorserve.training.models.mlp import Recipe
from sensorserve.training.models.ridge import RidgeSearch, rank_sensors
from sensorserve.training.models.to_graph import MOST_COLUMNS, most_bins
from sensorserve.training.search.trials import FoldData, Plan, Trainer

log = logging.getLogger(__name__)

# In each list of choices, the more regularised and the cheaper come first.
_NOISES = (0.8, 0.4, 0.2, 0.1, 0.05, 0.0)
_DECAYS = [(3, True), (3, False), (0.3, True), (0.3, False), (0.01, True)]
# A linear model's large, opposed weights on twin sensors fail once those drift apart. So over time
# the search starts firmer, and a network of its own comes before one that adds to that model.
_DRIFT_DECAY = 1
_DRIFT_DECAYS = [(3, False), (1, False), (3, True), (1, True), (0.1, False), (0.01, True)]
_BINS = (8, 32, 256)
_ENCODED = {"noise": 0.0, "weight_decay": 1, "dropout": 0.15}  # An encoding has more to overfit.
_SHARES = (0, 0.25, 0.5, 0.75, 1)
_MEMBERS = 4
_SHORT_TRIAL, _LONG_TRIAL = 0.02, 0.11  # Of the budget, for one network on every fold.
_MAX_EPOCHS = 300
_WORTH_GROWING = 0.01  # A costlier model must cut the error by this share.


@dataclass(frozen=True)
class Trial:
    recipe: Recipe | None  # None is the linear model alone.
    models: list[Fitted]  # One for each fold.
    answers: Float32Array  # For the folds' validation rows.
    shares: Float32Array
    scores: Float64Array  # For each block of those.

    @property
    def score(self) -> float:
        return float(self.scores.mean())


class Search:
    def __init__(self, scaled: Scaled, folds: list[Fold], plan: Plan, deadline: float) -> None:
        self._scaled, self._folds, self._plan = scaled, folds, plan
        self.trainer = Trainer(scaled, plan, deadline)
        self._ridge = ridge = RidgeSearch(scaled.x, scaled.y, folds, plan.seconds)
        self._judge = BlockScorer(np.concatenate([scaled.y[fold.validation] for fold in folds]))
        self._lessons = [
            FoldData(i, fold.fitting, ridge.rankings[i], ridge.models[i])
            for i, fold in enumerate(folds)
        ]
        none = np.zeros(scaled.y.shape[1], np.float32)
        models = [*map(Fitted, ridge.models)]
        self.linear = Trial(None, models, ridge.answers, none, ridge.scores.mean(axis=0))
        self.trials: dict[Recipe, Trial] = {}
        # The future differs from every fold, so over time a bolder model needs more evidence.
        self._errors_apart = 0.5 if plan.shuffle else 1.0

    def run(self) -> Trial:
        _, boxes, sensors = self._scaled.x.shape
        most = min(sensors, max(1, MOST_COLUMNS // boxes))
        self._best, decays = Recipe(sensors=most, noise=0.1), _DECAYS
        if not self._plan.shuffle:
            self._best, decays = replace(self._best, weight_decay=_DRIFT_DECAY), _DRIFT_DECAYS
        if most > 24:  # Among many sensors most may be noise, which would hide every other choice.
            self._choose([{"sensors": n} for n in (4, 8, 16)], 0)
        self._choose([{"noise": noise} for noise in _NOISES], 0.1)
        self._choose([{"weight_decay": d, "on_linear": on} for d, on in decays], 0.1)
        fewer = sorted({-(-self._best.sensors * n // 4) for n in (2, 3)}, reverse=True)
        self._choose([{"sensors": n} for n in fewer], 0.05, costlier=True)
        room = most_bins(sensors * boxes, self._best.sensors * boxes)
        encoded = [_ENCODED | {"bins": min(bins, room)} for bins in _BINS if room >= 4]
        self._choose(encoded, 0.1, costlier=True)
        best = self._best
        tweaks: list[dict[str, Any]] = [{"dropout": 0 if best.dropout else _ENCODED["dropout"]}]
        if best.bins:
            firmer = {"weight_decay": 3}, {"dropout": 0.3}, {"noise": 0.1}
            tweaks = [*firmer, *tweaks, {"weight_decay": 0.1}]
        self._choose(tweaks, 0.05, costlier=True)
        self._choose([{"hidden_features": 16, "hidden_layers": 1}, {"activation": "relu"}], 0.05)
        sizes: list[dict[str, Any]] = [{}, {"hidden_features": 128, "hidden_layers": 3}]
        self._choose(sizes, 0.2, _LONG_TRIAL, costlier=True)
        if self._plan.plain:
            if self._best not in self.trials:
                raise SensorserveError("Training diverged. Lower --weight-decay or --noise.")
            return self.trials[self._best]
        self._try_an_ensemble()
        found = [self.linear, *filter(None, [self.trials.get(self._best)])]
        return found[first_within_noise([t.scores for t in found], _WORTH_GROWING)]

    def refit(self, trial: Trial) -> Fitted:
        rows = np.arange(len(self._scaled.y))
        ranking = rank_sensors(self._scaled.x, self._scaled.y, rows)
        lesson = FoldData(len(self._folds), rows, ranking, self._ridge.refit(rows, ranking))
        if trial.recipe is None:
            return Fitted(lesson.linear)
        ((_, (ensemble,)),) = self.trainer.fit([trial.recipe], [lesson], 0.1, must=1)
        return Fitted.blend(lesson.linear, ensemble, trial.shares)

    def _choose(
        self,
        changes: Sequence[dict[str, Any]],
        progress: float,
        share: float = _SHORT_TRIAL,
        *,
        costlier: bool = False,
    ) -> None:
        """Tries each change to the best recipe. A `costlier` one has to gain clearly."""
        recipes = [self._resolved(replace(self._best, **each), share) for each in changes]
        new = [recipe for recipe in dict.fromkeys(recipes) if recipe not in self.trials]
        must = int(not self.trials and (self._plan.plain or "steps" in self._plan.fixed))
        for recipe, ensembles in self.trainer.fit(new, self._lessons, progress, must=must):
            self._record(recipe, ensembles)
        order = [self._best, *recipes] if costlier else [*recipes, self._best]
        # Those that fell back on the linear model all tie, and would lead the search nowhere.
        if found := [r for r in order if r in self.trials and self.trials[r].shares.any()]:
            scores = [self.trials[recipe].scores for recipe in found]
            self._best = found[
                first_within_noise(scores, _WORTH_GROWING * costlier, self._errors_apart)
            ]

    def _try_an_ensemble(self) -> None:
        """It is set against its average member, since the one that won so far was partly lucky."""
        if (single := self._best) not in self.trials:
            return
        several = replace(single, members=_MEMBERS)
        for recipe, ensembles in self.trainer.fit([several], self._lessons, 0.25):
            alone = [
                self._judged(single, [replace(e, members=e.members[i : i + 1]) for e in ensembles])
                for i in range(_MEMBERS)
            ]
            if trial := self._record(recipe, ensembles):
                usual = np.mean([each.scores for each in alone if each], axis=0)
                self._best = (single, recipe)[
                    first_within_noise([usual, trial.scores], _WORTH_GROWING)
                ]

    def _record(self, recipe: Recipe, ensembles: list[Ensemble]) -> Trial | None:
        if trial := self._judged(recipe, ensembles):
            self.trials[recipe] = trial
            found = f"Validation error {trial.score:.4f}" if trial.shares.any() else "No gain"
            log.info("%s with %s", found, recipe)
        return trial

    def _resolved(self, recipe: Recipe, share: float) -> Recipe:
        """Applies the flags, and gives it the steps that its share of the budget pays for."""
        recipe = replace(recipe, **self._plan.fixed)
        recipe = replace(recipe, bins=0, on_linear=False) if self._plan.plain else recipe
        if "steps" in self._plan.fixed:
            return recipe
        enough = max(1000, _MAX_EPOCHS * len(self._folds[-1].fitting) // BATCH_ROWS)
        enough *= 2 if share > _SHORT_TRIAL else 1
        seconds = self._plan.seconds * share / len(self._folds)
        steps = min(enough, int(seconds / self.trainer.step_seconds(recipe)))
        return replace(recipe, steps=max(100, round(steps, -2)))

    def _judged(self, recipe: Recipe, ensembles: list[Ensemble]) -> Trial | None:
        """Chooses how far each output follows the networks. Returns None if they diverged."""
        x, linear = self._scaled.x, self.linear.answers
        own = [
            e(x[f.validation][:, :, e.sensors]) for e, f in zip(ensembles, self._folds, strict=True)
        ]
        change = np.concatenate(own) - (0 if recipe.on_linear else linear)
        if not np.isfinite(change).all():
            return None
        shares = np.ones(change.shape[1], np.float32) if self._plan.plain else self._shares(change)
        answers = linear + shares * change
        models = [
            Fitted.blend(m, e, shares) for m, e in zip(self._ridge.models, ensembles, strict=True)
        ]
        return Trial(recipe, models, answers, shares, self._judge(answers).mean(axis=0))

    def _shares(self, change: Float32Array) -> Float32Array:
        """An output follows them only if both its errors are then under the linear model's."""
        linear = self.linear.answers
        scores = np.stack([self._judge(linear + share * change) for share in _SHARES], axis=1)
        shares = np.array(
            [_SHARES[first_within_noise(each, 0, self._errors_apart)] for each in scores],
            np.float32,
        )
        ours, theirs = (self._errors(answers) for answers in (linear + shares * change, linear))
        shares[(ours >= theirs).any(axis=0)] = 0
        return shares

    def _errors(self, answers: Float32Array) -> Float64Array:
        """Returns each output's mean absolute and mean square error."""
        misses = np.abs(answers - self._judge.truth, dtype=float)
        return np.asarray(np.nanmean([misses, misses**2], axis=1))
