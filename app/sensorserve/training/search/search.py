"""Chooses the hyperparameters on the folds by a greedy search, one choice at a time.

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
from sensorserve.training.data.folds import Fold, block_scores, first_within_noise
from sensorserve.training.data.lag_features import Features
from sensorserve.training.models.blend import BlendedModel, Ensemble, blend
from sensorserve.training.models.mlp import Hyperparameters
from sensorserve.training.models.ridge import RidgeSearch, rank_sensors
from sensorserve.training.models.to_graph import MAX_MLP_FEATURES, max_bins
from sensorserve.training.options import TrainingOptions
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
_MLP_SHARES = [0, 0.25, 0.5, 0.75, 1]
_MEMBERS = 4
_SHORT_TRIAL, _LONG_TRIAL = 0.02, 0.11  # Shares of the budget, for one MLP on every fold.
_MAX_EPOCHS = 300
_MIN_GAIN = 0.01  # A costlier model must cut the error by this share.


@dataclass(frozen=True)
class Trial:
    """Holds one candidate's models, and its results on the folds' validation rows."""

    params: Hyperparameters | None  # None is the linear model alone.
    models: list[BlendedModel]  # One for each fold.
    predictions: Float32Array
    mlp_shares: Float32Array
    scores: Float64Array  # For each block of rows.


class Search:
    """Tries changes to the best hyperparameters so far, and keeps those that validate better."""

    def __init__(
        self, features: Features, folds: list[Fold], options: TrainingOptions, deadline: float
    ) -> None:
        self._features, self._folds, self._options = features, folds, options
        self._fixed, self._allowed_shares = options.fixed, _MLP_SHARES
        if options.wants_regressor:  # One plain MLP, with no part for the linear model.
            self._fixed = {**options.fixed, "bins": 0, "on_residuals": False, "members": 1}
            self._allowed_shares = [1]
        self._truth = np.concatenate([features.y[fold.validation] for fold in folds])
        self._ridge = ridge = RidgeSearch(features.x, features.y, folds, options.seconds)
        self._fold_data = [
            FoldData(i, f.training, ridge.rankings[i], ridge.models[i]) for i, f in enumerate(folds)
        ]
        # Future rows differ from every fold, so a split by time asks for more evidence of a gain.
        self._standard_errors = 0.5 if options.shuffle else 1.0
        self.runner = TrialRunner(features, options, deadline)
        models, no_shares = [*map(BlendedModel, ridge.models)], np.zeros_like(self._truth[0])
        self.linear = Trial(None, models, ridge.predictions, no_shares, ridge.scores)
        self._fallbacks = [self.linear] if 0 in self._allowed_shares else []
        self.trials: dict[Hyperparameters, Trial] = {}

    def run(self) -> Trial:
        """Returns the best trial, which is the linear model's unless an MLP clearly beats it."""
        _, groups, sensors = self._features.x.shape
        max_sensors = min(sensors, max(1, MAX_MLP_FEATURES // groups))
        self._best, decays = Hyperparameters(sensors=max_sensors, noise=0.1), _DECAYS
        if not self._options.shuffle:
            self._best = replace(self._best, weight_decay=_TIME_SPLIT_DECAY)
            decays = _TIME_SPLIT_DECAYS
        if max_sensors > 24:  # Most may be irrelevant, which would hide every other choice's gain.
            self._try([{"sensors": n} for n in (4, 8, 16)], 0)
        self._try([{"noise": noise} for noise in _NOISES], 0.1)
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
        finalists = list(self._fallbacks)
        if self._best in self.trials:
            finalists.append(self._try_an_ensemble(self._best))
        if not finalists:
            raise SensorserveError("Training diverged.", hint="Lower --weight-decay or --noise.")
        return finalists[first_within_noise([trial.scores for trial in finalists], _MIN_GAIN)]

    def refit(self, trial: Trial) -> BlendedModel:
        """Fits the trial's model to all rows, however long that takes."""
        rows = np.arange(len(self._features.y))
        ranking = rank_sensors(self._features.x, self._features.y, rows)
        data = FoldData(len(self._folds), rows, ranking, self._ridge.refit(rows, ranking))
        if trial.params is None:
            return BlendedModel(data.linear)
        (ensemble,) = self.runner.fit([trial.params], [data], 0.1, finish_first=True)[trial.params]
        return blend(data.linear, ensemble, trial.mlp_shares)

    def scores(self) -> list[tuple[Hyperparameters | None, float | None]]:
        """Returns the linear model's score, and each trial's, or None if it gained nothing."""
        gained = {p: t.scores.mean() for p, t in self.trials.items() if t.mlp_shares.any()}
        return [(None, self.linear.scores.mean()), *((p, gained.get(p)) for p in self.trials)]

    def _try(
        self,
        changes: Sequence[dict[str, Any]],
        progress: float,
        budget_share: float = _SHORT_TRIAL,
        *,
        costlier: bool = False,
    ) -> None:
        """Tries each change to the best hyperparameters. A `costlier` one has to gain clearly."""
        candidates = [self._candidate(change, budget_share) for change in changes]
        untried = [params for params in dict.fromkeys(candidates) if params not in self.trials]
        needs_mlp = not self.trials and (not self._fallbacks or "steps" in self._fixed)
        fitted = self.runner.fit(untried, self._fold_data, progress, finish_first=needs_mlp)
        for params, ensembles in fitted.items():
            self._record(params, ensembles)
        order = [self._best, *candidates] if costlier else [*candidates, self._best]
        # Those that fell back on the linear model all tie, and would lead the search nowhere.
        if useful := [p for p in order if p in self.trials and self.trials[p].mlp_shares.any()]:
            scores, min_gain = [self.trials[p].scores for p in useful], _MIN_GAIN * costlier
            self._best = useful[first_within_noise(scores, min_gain, self._standard_errors)]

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
            error = f"Validation error {trial.scores.mean():.4f}"
            log.info("%s with %s", error if trial.mlp_shares.any() else "No gain", params)
        return trial

    def _validate(self, params: Hyperparameters, ensembles: list[Ensemble]) -> Trial | None:
        """Blends each fold's MLPs with its linear model. Returns None if they diverged."""
        x, linear = self._features.x, self.linear.predictions
        pairs = zip(ensembles, self._folds, strict=True)
        outputs = np.concatenate([e(x[fold.validation][:, :, e.sensors]) for e, fold in pairs])
        change = outputs if params.on_residuals else outputs - linear
        if not np.isfinite(change).all():
            return None
        shares = self._choose_shares(change)
        predictions = linear + shares * change
        models = [blend(m, e, shares) for m, e in zip(self._ridge.models, ensembles, strict=True)]
        scores = block_scores(predictions, self._truth).mean(axis=0)
        return Trial(params, models, predictions, shares, scores)

    def _choose_shares(self, change: Float32Array) -> Float32Array:
        """Returns each output's MLP share: the lowest, unless both its MAE and its RMSE gain."""
        linear, allowed = self.linear.predictions, np.array(self._allowed_shares, np.float32)
        scores = np.stack([block_scores(linear + s * change, self._truth) for s in allowed], axis=1)
        shares = allowed[[first_within_noise(each, 0, self._standard_errors) for each in scores]]
        errors = np.abs(np.stack([linear + shares * change, linear]) - self._truth, dtype=float)
        for blended, of_linear in (np.nanmean(errors, axis=1), np.nanmean(errors**2, axis=1)):
            shares[blended >= of_linear] = allowed[0]
        return shares
