"""Replays rows and lab values as the service would meet them, without a server."""

from datetime import UTC, datetime, timedelta
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from sensorserve.feedback.correction.predictions import KeptPredictions
from sensorserve.feedback.correction.replay import replay
from sensorserve.feedback.observation import Controls, Observation, pack_history
from sensorserve.inference.pipeline import NO_CORRECTION, run_batch
from sensorserve.inference.request import DEFAULT_ASSET, InferenceRequest
from sensorserve.inference.served_model import ServedModel


class Replayed(NamedTuple):
    """What was served for each row, and what became of the last output's lab values."""

    errors: np.ndarray
    covered: np.ndarray
    uncertain: np.ndarray
    applied_at_once: float
    applied: float
    changes: list[list[str]]  # The sensors that each alarm on a lasting change first named.


def replayed(
    model: ServedModel,
    rows: np.ndarray,
    truth: np.ndarray,
    first: int = 0,
    every: int = 24,
    *,
    checked: bool = True,
) -> Replayed:
    """Serves hourly rows by the service's own code, with lab values that are four rows late."""
    predictor, back, delay = model.predictor, model.card.rows_back(checked=checked), 4
    state, kept, histories = NO_CORRECTION, KeptPredictions(), {}
    samples, results, changes, at_once = [], [], [], 0
    for start, end in pairwise([0, *range(first + delay, len(rows), every), len(rows)]):
        if start:
            row, changed = start - delay, state.allowance
            time = datetime(2014, 1, 1, tzinfo=UTC) + timedelta(hours=row)
            features = dict(zip(predictor.inputs, rows[row].tolist(), strict=True))
            measured = dict(zip(predictor.outputs, truth[row].tolist(), strict=True))
            samples.append(Observation(str(row), "a", time, features, measured, {}, number=row))
            histories[row] = pack_history(predictor.inputs, rows[max(0, row - back) : row].tolist())
            predictions = kept.update(predictor, samples, lambda _: histories)
            controls = Controls(lab_delay=3600 * delay)
            state = replay(predictor, dict.fromkeys(measured, samples), controls, predictions)
            at_once += predictor.outputs[-1] not in state.not_applied(samples[-1])
            changes += [state.sensor_change.sensors] if state.allowance and not changed else []
        request = InferenceRequest(
            rows[start:end],
            intervals=True,
            history=rows[max(0, start - back) : start],
            check_sensors=checked,
        )
        results += run_batch(model, [request], {DEFAULT_ASSET: state}.get)
    values, lower, upper, quality = (
        np.concatenate([getattr(result, name) for result in results])
        for name in ("predictions", "lower", "upper", "quality")
    )
    shares = at_once / len(samples), state.drift[predictor.outputs[-1]].applied / len(samples)
    covered = (lower <= truth) & (truth <= upper)
    return Replayed(np.abs(values - truth), covered, quality > 0, *shares, changes)
