"""Finds which of an asset's samples have faulty readings, and any lasting change in its sensors."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from itertools import compress

import numpy as np

from sensorserve.feedback.correction.drift import SensorChange
from sensorserve.feedback.correction.predictions import SamplePrediction
from sensorserve.feedback.correction.sensor_baseline import NEVER, SampleResiduals, follow_baseline
from sensorserve.feedback.observation import Controls, Observation
from sensorserve.inference.predictor import Predictor
from sensorserve.inference.sensor_checks import Allowance

RESENT = timedelta(minutes=5)  # The same value again within this long is the same sample.


@dataclass
class Screening:
    """What the sensor checks make of an asset's samples."""

    faults: dict[str, str] = field(default_factory=dict)  # By the observation's id.
    allowance: Allowance | None = None  # For the checks on its requests.
    change: SensorChange | None = None


def screen(
    predictor: Predictor,
    observations: Iterable[Observation],
    predictions: Mapping[str, SamplePrediction],
    controls: Controls,
) -> Screening:
    """Judges the samples in time order. A reset ends any lasting change."""
    faults = {key: prediction.fault for key, prediction in predictions.items() if prediction.fault}
    comparable = (
        o
        for o in {o.id: o for o in observations}.values()
        if (p := predictions[o.id]).residuals and not (p.doubt or p.fault or p.unknown)
        if len(p.problems) < len(predictor.outputs)
    )
    samples = _by_sample(sorted(comparable, key=lambda o: (o.time, o.id)), predictions)
    earlier = sum(group[0].time < controls.reset for group in samples) if controls.reset else 0
    faults |= _judge(predictor, samples[:earlier], predictions).faults
    found = _judge(predictor, samples[earlier:], predictions)
    found.faults = found.faults | faults if controls.check_sensors else {}
    return found


def _by_sample(
    observations: Sequence[Observation], predictions: Mapping[str, SamplePrediction]
) -> list[list[Observation]]:
    """Groups those that have the same readings within minutes, so that they count once."""
    groups: list[list[Observation]] = []
    for o in observations:
        first = groups[-1][0] if groups else None
        same = first and predictions[first.id].residuals == predictions[o.id].residuals
        if first and same and o.time - first.time <= RESENT:
            groups[-1].append(o)
        else:
            groups.append([o])
    return groups


def _judge(
    predictor: Predictor,
    samples: Sequence[Sequence[Observation]],
    predictions: Mapping[str, SamplePrediction],
) -> Screening:
    found, checks, inputs = Screening(), predictor.sensors, predictor.inputs
    if not samples or checks is None:
        return found
    packed = b"".join(predictions[group[0].id].residuals for group in samples)
    table = np.frombuffer(packed, np.float32).reshape(len(samples), -1, len(inputs))
    baseline = follow_baseline(checks, SampleResiduals(*table.astype(float).swapaxes(0, 1)))
    for i in np.flatnonzero(baseline.sound_from == NEVER).tolist():
        named = compress(inputs, baseline.suspects[i])
        why = ", ".join(f"{name} was flagged inconsistent" for name in named)
        found.faults |= dict.fromkeys((o.id for o in samples[i]), why)
    if baseline.changed is not None:
        sensors = [*compress(inputs, baseline.changed)]
        since = samples[baseline.first][0].time
        reason = (
            f"Since {since:%Y-%m-%d %H:%M} UTC, {' or '.join(sensors)} has not agreed with the "
            "other sensors as in training. The checks and the correction allow for that. Check the "
            "instruments, and if they are sound, train again."
        )
        found.allowance, found.change = baseline.allowance, SensorChange(sensors, since, reason)
    return found
