"""Works out an asset's correction and drift from its observations, for one version of a model.

The state is always worked out afresh from what is stored, in time order. So the order of arrival,
withdrawals, restarts and new versions need no handling of their own.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from itertools import chain

import numpy as np

from sensorserve.common.arrays import Float64Array
from sensorserve.feedback.correction.bias_filter import Point
from sensorserve.feedback.correction.drift import Drift, Residual
from sensorserve.feedback.correction.fit import HISTORY
from sensorserve.feedback.correction.output_replay import OutputReplay
from sensorserve.feedback.correction.samples import predict_each
from sensorserve.feedback.observation import NO_CONTROLS, Controls, Observation
from sensorserve.inference.correction import Corrector, corrector
from sensorserve.inference.predictor import Predictor

Reasons = dict[str, dict[str, str]]  # By id, then output.


@dataclass(frozen=True)
class AssetState:
    correct: Corrector | None  # None while no value has been applied.
    margins: Float64Array | None
    drift: dict[str, Drift]
    residuals: dict[str, list[Residual]]
    refusals: Reasons  # Values that are wrong, or that this version cannot use.
    set_aside: Reasons  # Values that may well be right, but must not move the correction.
    horizons: dict[str, datetime]  # For an output with a full history, its oldest value's time.
    misses: dict[str, dict[str, Point]]  # The latest of each output, by id, to compare versions.
    controls: Controls

    @cached_property
    def stale_from(self) -> float:
        return min(each.stale_from for each in self.drift.values())

    def drift_at(self, now: float) -> dict[str, Drift]:
        return {name: each.at(now) for name, each in self.drift.items()}

    def stale_note(self, now: float) -> str | None:
        """Returns a note if the last lab values are too old. Every request calls it."""
        if now <= self.stale_from:
            return None
        return next(note for since, note in self._stale_notes if now > since)

    @cached_property
    def _stale_notes(self) -> list[tuple[float, str]]:
        sampled = sorted(
            (d.stale_from, k, d.last_sample) for k, d in self.drift.items() if d.last_sample
        )
        parts = [f"{name}'s from {last:%Y-%m-%d %H:%M} UTC" for _, name, last in sampled]
        return [
            (
                since,
                f"The correction is stale. The last lab values are {', '.join(parts[: i + 1])}.",
            )
            for i, (since, _, _) in enumerate(sampled)
        ][::-1]

    def not_applied(self, observation: Observation) -> dict[str, str]:
        why = f"It is older than the latest {HISTORY} values, which set the offset."
        old = [
            k
            for k in observation.measured
            if observation.time < self.horizons.get(k, observation.time)
        ]
        own = (each.get(observation.id, {}) for each in (self.set_aside, self.refusals))
        return dict.fromkeys(old, why) | next(own) | next(own)


def replay(
    predictor: Predictor,
    history: Mapping[str, Sequence[Observation]],
    controls: Controls = NO_CONTROLS,
) -> AssetState:
    """Works an asset's state out. `history` has each output's observations, in any order."""
    predicted = predict_each(
        predictor, chain.from_iterable(history.values()), checked=controls.check_sensors
    )
    outputs = {
        name: OutputReplay(predictor.card, i, history.get(name, []), predicted, controls)
        for i, name in enumerate(predictor.outputs)
    }
    refusals, set_aside = Reasons(), Reasons()
    for name, output in outputs.items():
        for reasons, own in (refusals, output.refusals), (set_aside, output.set_aside):
            for key, why in own.items():
                reasons.setdefault(key, {})[name] = why
    drift = {name: output.drift() for name, output in outputs.items()}
    margins = np.array([each.margin for each in drift.values()], float)
    surfaces = [output.adaptation.surface for output in outputs.values()]
    is_corrected = any(each.applied for each in drift.values())
    return AssetState(
        corrector(predictor, surfaces) if is_corrected else None,
        margins if is_corrected and not np.isnan(margins).any() else None,
        drift,
        {name: output.residuals() for name, output in outputs.items()},
        refusals,
        set_aside,
        {k: min(each.time for each in v) for k, v in history.items() if len(v) >= HISTORY},
        {name: output.misses() for name, output in outputs.items()},
        controls,
    )
