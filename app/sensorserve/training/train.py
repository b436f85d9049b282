"""Searches for a model, measures it on the validation rows, and refits it to all rows."""

import logging
import time
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from sensorserve.common.arrays import Float64Array, Indices
from sensorserve.evaluation.metrics import card_accuracy
from sensorserve.model.card import Accuracy, Margins, ModelCard, averaged_window, means_and_scales
from sensorserve.model.format.file import Model
from sensorserve.training.calibration.correction import choose_correction
from sensorserve.training.calibration.intervals import calibrate_widths, drift_factors
from sensorserve.training.calibration.sensor_limits import sensor_limits
from sensorserve.training.data.dataset import Dataset
from sensorserve.training.data.folds import Fold, make_folds
from sensorserve.training.data.lag_features import lag_group_edges, make_features
from sensorserve.training.models.to_graph import to_graph, to_regressor
from sensorserve.training.options import TrainingOptions
from sensorserve.training.search.lags import LagChoice, choose_lags
from sensorserve.training.search.search import Candidate, Search
from sensorserve.training.sensitivity import residuals_without_each_sensor, step_responses

log = logging.getLogger(__name__)

_MAX_FEATURE_VALUES = 30_000_000  # With more, a random sample of the rows is used.


@dataclass(frozen=True, kw_only=True)
class TrainingResult:
    """Holds a trained model and its validation results, which were measured before the refit."""

    model: Model
    accuracy: Accuracy
    margins: Margins
    data: Dataset
    validation: Indices  # The validation rows, as indices into `data.truth`.
    residuals: Float64Array  # [validation rows, outputs]: prediction minus truth.
    half_widths: Float64Array  # [validation rows, outputs]: of the 90% intervals.
    lag_edges: list[int]  # See `lag_group_edges`.
    step_responses: Float64Array  # [inputs, lag groups, outputs]: to a step of one unit.
    sensitivity: Float64Array  # [inputs, outputs]: to a step of one standard deviation.
    shares: dict[Candidate, list[float]]  # Each part of the blend, and its share of each output.
    trials: dict[Candidate, float]  # Each candidate's validation error.
    lag_choice: LagChoice
    weight_count: int
    short_history_share: float  # Of the rows with a target, those left out for too little history.
    ran_out_of_time: bool

    @property
    def relative_residuals(self) -> Float64Array:
        """Returns each residual as a share of its interval's half-width."""
        return self.residuals / np.maximum(self.half_widths, 1e-30)


def train(data: Dataset, options: TrainingOptions) -> TrainingResult:
    """Returns the best model that the search finds within the time budget, with its card."""
    deadline = time.monotonic() + options.seconds
    log.info("Searching on the %s, for at most %g s", options.kernels.kind, options.seconds)
    lag_choice, sensors = choose_lags(data, options), len(data.inputs)
    lags, edges = lag_choice.lags, lag_group_edges(lag_choice.lags, sensors)
    short_history_share = float((data.history_rows < lags).mean())
    data = data.with_history(lags, _MAX_FEATURE_VALUES // (sensors * (len(edges) - 1)))
    features = make_features(data, lags)
    folds = make_folds(data, lags, shuffle=options.shuffle, seed=options.seed)
    search = Search(features, folds, options, deadline)
    best = search.run()
    refitted = search.refit(best)

    validation = np.concatenate([fold.validation for fold in folds])
    y, y_scale = features.y, means_and_scales(data.outputs)[1]
    residuals = (best.predictions - y[validation]) * y_scale
    of_mean = [np.nanmean(y[fold.training], axis=0) - y[fold.validation] for fold in folds]
    baselines = {
        "mean": np.concatenate(of_mean) * y_scale,
        "linear": (search.linear[0].predictions - y[validation]) * y_scale,
    }
    without = residuals_without_each_sensor(features, folds, best.models, options.seconds)
    accuracy, margins = card_accuracy(
        _describe_validation(folds, shuffled=options.shuffle),
        (data.inputs, data.outputs),
        residuals,
        baselines,
        # With its only input missing a model cannot predict, so the mean's error is recorded.
        (each * y_scale for each in without) if sensors > 1 else [baselines["mean"]],
    )
    responses, sensitivity = step_responses(features, refitted, options.seconds)
    points = np.hstack([features.x[validation, 0], best.predictions])  # Standardised.
    widths, half_widths = calibrate_widths(features, points, residuals, sensitivity)
    if not options.shuffle:
        factors = drift_factors(residuals / np.maximum(half_widths, 1e-30))
        widths = replace(widths, base=(widths.base * factors).tolist())
        margins = Margins(
            (margins.complete * factors).tolist(), (margins.without * factors).tolist()
        )
        half_widths = half_widths * factors
    order = data.target_rows[validation].argsort()  # By asset and then by time.
    correction = [
        choose_correction(
            points[order][:, [*range(sensors), sensors + i]].astype(float, order="C"),
            -residuals[order, i],
            sensitivity[:, i],
            margin,
            data.period,
        )
        for i, margin in enumerate(margins.complete)
    ]
    card = ModelCard(
        inputs=data.inputs,
        outputs=data.outputs,
        precision=None if features.precision is None else features.precision.tolist(),
        accuracy=accuracy,
        margins=margins,
        widths=widths,
        correction=correction,
        window=averaged_window(data.average, data.period) if data.average else lags + 1,
        average=data.average,
        period=data.period,
        verified=True,
    )
    card = replace(card, sensors=sensor_limits(card, data.readings, data.strides != 1))
    return TrainingResult(
        model=Model(
            to_regressor(refitted) if options.wants_regressor else to_graph(refitted, edges), card
        ),
        accuracy=accuracy,
        margins=margins,
        data=data,
        validation=validation,
        residuals=residuals,
        half_widths=half_widths,
        lag_edges=edges,
        step_responses=responses * y_scale / means_and_scales(data.inputs)[1][:, None, None],
        sensitivity=sensitivity * y_scale,
        shares={candidate: shares.tolist() for candidate, shares in best.shares.items()},
        trials=search.scores(),
        lag_choice=lag_choice,
        weight_count=refitted.weight_count,
        short_history_share=short_history_share,
        ran_out_of_time=search.runner.ran_out_of_time,
    )


def _describe_validation(folds: list[Fold], *, shuffled: bool) -> str:
    rows = sum(len(fold.validation) for fold in folds)
    which = "chosen at random" if shuffled else "the latest"
    fitted = "the other rows" if shuffled else "the rows before them"
    return (
        f"Measured on {rows:,} rows, {which}, in {len(folds)} fold{'s' * (len(folds) > 1)}, by "
        f"models fitted to {fitted}. They also chose its settings. The served model was then "
        "refitted to all rows."
    )
