"""Chooses the hyperparameters on the folds by a greedy search, one choice at a time.

The budget sets each trial's steps by a fixed estimate of their cost, not by the clock, so a seed
gives the same model on any number of cores. The clock only stops a search that would overrun.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from sensorserve.common.arrays import Float32Array, Float64Array, Indices, Mask
from sensorserve.errors import SensorserveError
from sensorserve.extension.bindings.fit_code import BATCH_ROWS
from sensorserve.training.data.folds import Fold, block_scores, first_within_noise
from sensorserve.training.data.lag_features import Features
from sensorserve.training.models.blend import BlendedModel, Ensemble, blend
from sensorserve.training.models.mlp import Hyperparameters
from sensorserve.training.models.ridge import LinearModel, RidgeSearch, rank_sensors
from sensorserve.training.models.to_graph import MAX_MLP_FEATURES, max_bins
from sensorserve.training.options import TrainingOptions
from sensorserve.training.search.combine import can_follow_level, choose_shares, level_offsets
from sensorserve.training.search.trials import FoldData, TrialRunner

log = logging.getLogger(__name__)

# In each list of choices, the more regularised and the cheaper come first.
_NOISES = (0.8, 0.4, 0.2, 0.1, 0.05, 0.0)
_DECAYS = [(3, True), (3, False), (0.3, True), (0.3, False), (0.01, True)]  # With `on_residuals`.
# A linear model's large, opposed weights on redundant sensors fail once those drift apart. So a
# split by time starts from more weight decay, and prefers an MLP that does not build on that model.
_TIME_SPLIT_DECAY = 1
_TIME_SPLIT_DECAYS = [(3, False), (1, False), (3, True), (1, True), (0.1, False), (0.01, True)]
_BINS = (8, 32, 256)
_WITH_BINS = {"noise": 0.0, "weight_decay": 1, "dropout": 0.15}  # An encoding overfits more.
_MORE_REGULARISED = [{"weight_decay": 3.0}, {"dropout": 0.3}, {"noise": 0.1}]
# Two cautious networks join the winner, since they err in other ways than it does.
_ON_LINEAR = {"noise": 0.4, "weight_decay": 3, "on_residuals": True}
_COARSE = {"noise": 0.3, "weight_decay": 1, "dropout": 0.15}
_RECENCY = 8  # In the robust linear model, the latest row's weight over the first's.
_MEMBERS = 4
_SHORT_TRIAL, _LONG_TRIAL = 0.02, 0.11  # Shares of the budget, for one MLP on every fold.
_MAX_EPOCHS = 300
_MIN_GAIN = 0.01  # A costlier model must cut the error by this share.


Candidate = Hyperparameters | Literal["ridge regression", "robust ridge regression"]


@dataclass(frozen=True)
class Trial:
    """Holds one candidate's models, and its results on the folds' validation rows."""

    candidate: Candidate
    models: list[BlendedModel]  # One for each fold.
    predictions: Float32Array
    scores: Float64Array  # For each block of rows.


@dataclass(frozen=True)
class Choice:
    """Holds the blend of the finalists, and its results on the folds' validation rows."""

    shares: dict[Candidate, Float32Array]  # Of each output. Every finalist here has some share.
    follows_level: Mask  # For each output, whether it is moved towards its latest level.
    models: list[BlendedModel]  # One for each fold.
    predictions: Float32Array


class Search:
    """Tries changes to the best hyperparameters so far, and keeps those that validate better."""

    def __init__(
        self, features: Features, folds: list[Fold], options: TrainingOptions, deadline: float
    ) -> None:
        self._features, self._folds, self._options = features, folds, options
        self._fixed, x, y = options.fixed, features.x, features.y
        if options.wants_regressor:  # One plain MLP, with no part for the linear model.
            self._fixed = {**options.fixed, "bins": 0, "on_residuals": False, "members": 1}
        self._truth = np.concatenate([y[fold.validation] for fold in folds])
        ridge = RidgeSearch(x, y, folds, options.seconds)
        recency = 1 if options.shuffle else _RECENCY
        robust = RidgeSearch(
            x, y, folds, options.seconds, robust=True, recency=recency, rankings=ridge.rankings
        )
        self._ridges: dict[Candidate, RidgeSearch] = {
            "ridge regression": ridge,
            "robust ridge regression": robust,
        }
        self._fold_data = [
            self._describe(i, f.training, ridge.rankings[i], ridge.models[i])
            for i, f in enumerate(folds)
        ]
        # Future rows differ from every fold, so a split by time asks for more evidence of a gain.
        self._standard_errors = 0.5 if options.shuffle else 1.0
        self.runner = TrialRunner(features, options, deadline)
        self.linear = [
            Trial(name, [*map(BlendedModel, each.models)], each.predictions, each.scores)
            for name, each in self._ridges.items()
        ]
        self.trials: dict[Hyperparameters, Trial] = {}

    def run(self) -> Choice:
        """Returns the blend of the linear models, the best network and the cautious ones."""
        networks = self._find_networks()
        if self._options.wants_regressor:
            if not networks:
                raise SensorserveError(
                    "Training diverged.", hint="Lower --weight-decay or --noise."
                )
            (only,), outputs = networks, np.ones(self._truth.shape[1], np.float32)
            return Choice({only.candidate: outputs}, outputs == 0, only.models, only.predictions)
        finalists, shuffled = [*self.linear, *networks], self._options.shuffle
        stacked = np.stack([trial.predictions for trial in finalists])
        shares = choose_shares(stacked, self._truth, len(self.linear), shuffled=shuffled)
        models = [blend(each, shares) for each in zip(*(t.models for t in finalists), strict=True)]
        predictions = (stacked * shares[:, None]).sum(axis=0)
        used = {t.candidate: s for t, s in zip(finalists, shares, strict=True) if s.any()}
        if shuffled:  # Such rows have no latest level.
            return Choice(used, np.zeros(self._truth.shape[1], bool), models, predictions)
        pairs = zip(models, self._folds, strict=True)
        offsets = np.stack([level_offsets(m, self._features, f.training) for m, f in pairs])
        by_row = offsets.repeat([len(fold.validation) for fold in self._folds], axis=0)
        follows = can_follow_level(predictions, predictions + by_row, stacked[0], self._truth)
        return Choice(
            used,
            follows,
            [model.shifted(each) for model, each in zip(models, offsets * follows, strict=True)],
            predictions + by_row * follows,
        )

    def _find_networks(self) -> list[Trial]:
        """Returns the trials of the best network and of the cautious ones, as time allows."""
        _, groups, sensors = self._features.x.shape
        max_sensors = min(sensors, max(1, MAX_MLP_FEATURES // groups))
        self._best, decays = Hyperparameters(sensors=max_sensors, noise=0.1), _DECAYS
        if not self._options.shuffle:
            self._best = replace(self._best, weight_decay=_TIME_SPLIT_DECAY)
            decays = _TIME_SPLIT_DECAYS
        if max_sensors > 24:  # Most may be irrelevant, which would hide every other choice's gain.
            self._try([{"sensors": n} for n in (4, 8, 16)], 0)
        cautious = [] if self._options.wants_regressor else [_ON_LINEAR]
        if cautious and (room := max_bins(sensors * groups, self._best.sensors * groups)) >= 4:
            cautious.append(_COARSE | {"bins": min(_BINS[0], room)})
        companions = self._fit(cautious, 0.03)
        self._try([{"noise": noise} for noise in _NOISES], 0.07)
        self._try([{"weight_decay": decay, "on_residuals": on} for decay, on in decays], 0.1)
        fewer = sorted({-(-self._best.sensors * n // 4) for n in (2, 3)}, reverse=True)
        self._try([{"sensors": n} for n in fewer], 0.05, costlier=True)
        room = max_bins(sensors * groups, self._best.sensors * groups)
        encodings = [_WITH_BINS | {"bins": min(bins, room)} for bins in _BINS if room >= 4]
        self._try(encodings, 0.1, costlier=True)
        tweaks = [{"dropout": 0 if self._best.dropout else _WITH_BINS["dropout"]}]
        if self._best.bins:
            tweaks = [*_MORE_REGULARISED, *tweaks, {"weight_decay": 0.1}]
        self._try(tweaks, 0.05, costlier=True)
        self._try([{"hidden_features": 16, "hidden_layers": 1}, {"activation": "relu"}], 0.05)
        larger = {"hidden_features": 128, "hidden_layers": 3}
        self._try([{}, larger], 0.2, _LONG_TRIAL, costlier=True)
        others = [self.trials[p] for p in dict.fromkeys(companions) if p != self._best]
        return [self._try_an_ensemble(self._best), *others] if self._best in self.trials else others

    def refit(self, choice: Choice) -> BlendedModel:
        """Fits the chosen blend to all rows, however long that takes."""
        rows = np.arange(len(self._features.y))
        ranking = rank_sensors(self._features.x, self._features.y, rows)
        linear = {name: ridge.refit(rows, ranking) for name, ridge in self._ridges.items()}
        data = self._describe(len(self._folds), rows, ranking, linear["ridge regression"])
        networks = [each for each in choice.shares if isinstance(each, Hyperparameters)]
        models = {name: BlendedModel(model) for name, model in linear.items()}
        for params, (mlps,) in self.runner.fit(networks, [data], 0.1, len(networks)).items():
            models[params] = BlendedModel.of(mlps, data.linear)
        model = blend([models[each] for each in choice.shares], np.stack([*choice.shares.values()]))
        return model.shifted(level_offsets(model, self._features, rows) * choice.follows_level)

    def scores(self) -> dict[Candidate, float]:
        """Returns the validation error of each candidate that was tried."""
        return {t.candidate: float(t.scores.mean()) for t in (*self.linear, *self.trials.values())}

    def _describe(
        self, number: int, rows: Indices, ranking: Indices, linear: LinearModel
    ) -> FoldData:
        x = self._features.x[rows]
        return FoldData(number, rows, ranking, linear, np.stack([x.min(axis=0), x.max(axis=0)]))

    def _try(
        self,
        changes: Sequence[dict[str, Any]],
        progress: float,
        budget_share: float = _SHORT_TRIAL,
        *,
        costlier: bool = False,
    ) -> None:
        """Tries each change to the best hyperparameters. A `costlier` one has to gain clearly."""
        tried, best = self._fit(changes, progress, budget_share), [self._best]
        if order := [p for p in (best + tried if costlier else tried + best) if p in self.trials]:
            scores, min_gain = [self.trials[p].scores for p in order], _MIN_GAIN * costlier
            self._best = order[first_within_noise(scores, min_gain, self._standard_errors)]

    def _fit(
        self, changes: Sequence[dict[str, Any]], progress: float, budget_share: float = _SHORT_TRIAL
    ) -> list[Hyperparameters]:
        """Validates each change to the best hyperparameters, and returns those that finished."""
        candidates = [self._candidate(change, budget_share) for change in changes]
        untried = [params for params in dict.fromkeys(candidates) if params not in self.trials]
        needs_mlp = not self.trials and (self._options.wants_regressor or "steps" in self._fixed)
        for params, ensembles in self.runner.fit(
            untried, self._fold_data, progress, needs_mlp
        ).items():
            self._record(params, ensembles)
        return [params for params in candidates if params in self.trials]

    def _try_an_ensemble(self, single: Hyperparameters) -> Trial:
        """Returns an ensemble's trial if it beats its average member, or else the single MLP's.

        The single MLP's own score is no fair rival, since it won the search partly by luck.
        """
        several = replace(single, members=self._fixed.get("members", _MEMBERS))
        fitted = self.runner.fit([several], self._fold_data, 0.25) if several != single else {}
        if (ensembles := fitted.get(several)) and (trial := self._record(several, ensembles)):
            members = (
                self._validate(single, [replace(e, members=[e.members[i]]) for e in ensembles])
                for i in range(several.members)
            )
            average = np.mean([member.scores for member in members if member], axis=0)
            if first_within_noise([average, trial.scores], _MIN_GAIN) == 1:
                return trial
        return self.trials[single]

    def _candidate(self, change: dict[str, Any], budget_share: float) -> Hyperparameters:
        """Applies the change and the fixed values, and sets the steps that the budget pays for."""
        params = replace(self._best, **{**change, **self._fixed})
        if "steps" in self._fixed:
            return params
        enough = max(1000, _MAX_EPOCHS * len(self._folds[-1].training) // BATCH_ROWS)
        enough *= 2 if budget_share > _SHORT_TRIAL else 1
        seconds = self._options.seconds * budget_share / len(self._folds)
        steps = min(enough, int(seconds / self.runner.step_seconds(params)))
        return replace(params, steps=max(100, round(steps, -2)))

    def _record(self, params: Hyperparameters, ensembles: list[Ensemble]) -> Trial | None:
        if trial := self._validate(params, ensembles):
            self.trials[params] = trial
            log.info("Validation error %.4f with %s", trial.scores.mean(), params)
        return trial

    def _validate(self, params: Hyperparameters, ensembles: list[Ensemble]) -> Trial | None:
        """Scores each fold's MLPs on its validation rows. Returns None if they diverged."""
        pairs = zip(ensembles, self._fold_data, strict=True)
        models = [BlendedModel.of(mlps, fold.linear) for mlps, fold in pairs]
        held_out = (self._features.x[fold.validation] for fold in self._folds)
        predictions = np.concatenate([m(x) for m, x in zip(models, held_out, strict=True)])
        if not np.isfinite(predictions).all():
            return None
        return Trial(params, models, predictions, block_scores(predictions, self._truth).mean(0))
