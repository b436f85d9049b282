"""Searches, measures the winner on the validation rows, then refits it to all rows."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from sensorserve.common.arrays import Float32Array, Float64Array, Indices
from sensorserve.errors import SensorserveError
from sensorserve.evaluation.metrics import measure
from sensorserve.inference.intervals import distances
from sensorserve.model.card import Accuracy, Margins, ModelCard, Widths, scaling
from sensorserve.model.format.file import Model
from sensorserve.model.format.network import Network
from sensorserve.training.calibration.correction import choose_correction
from sensorserve.training.calibration.intervals import calibrate_widths
from sensorserve.training.calibration.sensor_limits import sensor_limits
from sensorserve.training.data.dataset import Dataset
from sensorserve.training.data.folds import Fold, make_folds
from sensorserve.training.data.lag_features import Scaled, box_edges, scale
from sensorserve.training.models.mlp import Recipe
from sensorserve.training.models.to_graph import as_network, as_regressor
from sensorserve.training.search import lags as history
from sensorserve.training.search.search import Search
from sensorserve.training.search.trials import Plan
from sensorserve.training.sensitivity import misses_without, step_responses

log = logging.getLogger(__name__)

_MOST_VALUES = 30_000_000  # With more, evenly spaced rows stand for the rest.
_WIDTH_SENSORS = 12


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """A trained model and its validation results, which were measured before the refit."""

    model: Model
    accuracy: Accuracy
    margins: Margins
    data: Dataset
    validation: Indices
    residuals: Float64Array  # [validation rows, outputs]: prediction minus truth.
    widths: Float64Array  # Half of each one's interval.
    edges: list[int]  # Of the boxes, in rows back.
    responses: Float64Array  # [inputs, boxes, outputs]: to a step of one unit, by each box's end.
    sensitivity: Float64Array  # [inputs, outputs]: mean size of the change, per scale.
    recipe: Recipe | None  # None is the linear model alone.
    shares: list[float]  # For each output, how far it follows the networks.
    trials: list[tuple[Recipe | None, float | None]]  # With no score, it gained nothing.
    history: history.LagChoice | None  # Unless a flag fixed the lags.
    weights: int
    short_share: float  # Of the rows with a target, those that had too little history.
    sought_lags: bool
    cut_short: bool

    @property
    def relative_residuals(self) -> Float64Array:
        """Each as a share of its interval's half-width."""
        return self.residuals / np.maximum(self.widths, 1e-30)


def train(data: Dataset, plan: Plan, description: str, missing: Sequence[float]) -> Outcome:
    deadline = time.monotonic() + plan.seconds
    log.info("Searching on the %s, for at most %g s", plan.kernels.kind, plan.seconds)
    lags, choice = _lags(data, plan)
    edges, short_share = box_edges(lags, len(data.inputs)), float((data.depth < lags).mean())
    data = data.with_history(lags, _MOST_VALUES // (len(data.inputs) * (len(edges) - 1)))
    scaled, folds = scale(data, lags), make_folds(data, lags, shuffle=plan.shuffle, seed=plan.seed)
    search = Search(scaled, folds, plan, deadline)
    best = search.run()
    final = search.refit(best)
    validation = np.concatenate([fold.validation for fold in folds])
    spread, truth = scaling(data.outputs)[1], scaled.y[validation]
    means = [np.nanmean(scaled.y[f.fitting], axis=0) - scaled.y[f.validation] for f in folds]
    baselines = {
        "mean": np.concatenate(means) * spread,
        "linear": (search.linear.answers - truth) * spread,
    }
    without = (each * spread for each in misses_without(scaled, folds, best.models, plan.seconds))
    residuals = (best.answers - truth) * spread
    accuracy, margins = measure(
        _method(folds, plan),
        (data.inputs, data.outputs),
        residuals,
        baselines,
        # With its one input missing a model gives no answer, so the mean stands for what is lost.
        without if data.inputs[1:] else [baselines["mean"]],
    )
    responses, sensitivity = step_responses(scaled, final, plan.seconds)
    widths, judged = _widths(scaled, validation, best.answers, residuals, sensitivity)
    card = ModelCard(
        inputs=data.inputs,
        outputs=data.outputs,
        description=description,
        missing_values=list(missing),
        precision=None if scaled.precision is None else scaled.precision.tolist(),
        accuracy=accuracy,
        margins=margins,
        widths=widths,
        window=lags + 1,
        period=data.period,
        verified=True,
    )
    card = replace(card, sensors=sensor_limits(card, data.readings, data.starts))
    if not plan.plain:  # Format 1 keeps the plain offset.
        order = data.rows[validation].argsort()
        x, each = scaled.x[validation[order], 0], (best.answers[order].T, -residuals[order].T)
        found = [
            choose_correction(
                np.column_stack([x, own]).astype(float), misses, effects, margin, data.period
            )
            for own, misses, effects, margin in zip(
                *each, sensitivity.T, margins.complete, strict=True
            )
        ]
        card = replace(card, correction=found)
    return Outcome(
        model=Model(
            Network.of_regressor(as_regressor(final)) if plan.plain else as_network(final, edges),
            card,
        ),
        accuracy=accuracy,
        margins=margins,
        data=data,
        validation=validation,
        residuals=residuals,
        widths=judged,
        edges=edges,
        responses=responses * spread / scaling(data.inputs)[1][:, None, None],
        sensitivity=sensitivity * spread,
        recipe=best.recipe,
        shares=best.shares.tolist(),
        trials=[
            (None, search.linear.score),
            *((t.recipe, t.score if t.shares.any() else None) for t in search.trials.values()),
        ],
        history=choice,
        weights=final.linear.weight.size + (final.ensemble.weights if final.ensemble else 0),
        short_share=short_share,
        sought_lags=plan.lags == "auto",
        cut_short=search.trainer.cut_short,
    )


def _lags(data: Dataset, plan: Plan) -> tuple[int, history.LagChoice | None]:
    if isinstance(plan.lags, int):
        if (values := (plan.lags + 1) * len(data.inputs)) > history.MAX_WINDOW_VALUES:
            raise SensorserveError(
                f"--lags {plan.lags} makes a window of {values:,} readings; the limit is "
                f"{history.MAX_WINDOW_VALUES:,}. Give fewer lags or inputs, or a longer --every."
            )
        return plan.lags, None
    candidates = history.CANDIDATES if plan.lags else history.QUICK_CANDIDATES
    choice = history.choose_lags(data, candidates, shuffle=plan.shuffle, seed=plan.seed)
    return choice.lags if plan.lags else 0, choice


def _method(folds: list[Fold], plan: Plan) -> str:
    rows = sum(len(fold.validation) for fold in folds)
    which = "chosen at random" if plan.shuffle else "the latest"
    fitted = "the other rows" if plan.shuffle else "the rows before them"
    return (
        f"Measured on {rows:,} rows, {which}, in {len(folds)} fold{'s' * (len(folds) > 1)}, by "
        f"models fitted to {fitted}. They also chose its settings. The served model was then "
        "refitted to all rows."
    )


def _widths(
    scaled: Scaled,
    rows: Indices,
    answers: Float32Array,
    residuals: Float64Array,
    effects: Float64Array,
) -> tuple[Widths, Float64Array]:
    """Each output's width follows its own prediction, and the sensors that move it most."""
    values, sensors = np.hstack([scaled.x[rows, 0], answers]), scaled.x.shape[2]
    found = [
        calibrate_widths(values, [*(-own).argsort()[:_WIDTH_SENSORS].tolist(), sensors + i], misses)
        for i, (own, misses) in enumerate(zip(effects.T, residuals.T, strict=True))
    ]
    curves, base, judged = zip(*found, strict=True)
    far = np.quantile(distances(scaled.x[:: 1 + len(scaled.x) // 5000, 0], scaled.precision), 0.99)
    return Widths(list(base), list(curves), max(float(far), 1e-3)), np.column_stack(judged)
