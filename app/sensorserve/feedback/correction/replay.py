"""Works out an asset's correction and drift from its lab values, for one version of a model.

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
from sensorserve.feedback.correction.bias_filter import (
    WINDOW,
    FilteredResidual,
)
from sensorserve.feedback.correction.drift import (
    STALE_AT_FIRST,
    Alarm,
    Drift,
    Residual,
    SensorChange,
)
from sensorserve.feedback.correction.loop import HISTORY
from sensorserve.feedback.correction.output_replay import OutputReplay, mean_or_none
from sensorserve.feedback.correction.predictions import SamplePrediction, predict_samples
from sensorserve.feedback.correction.screening import screen
from sensorserve.feedback.observation import NO_CONTROLS, Controls, Observation
from sensorserve.inference.correction import CorrectionSurface, Corrector, corrector
from sensorserve.inference.pipeline import no_lab_values
from sensorserve.inference.predictor import Predictor
from sensorserve.inference.result import DRIFT, UNCORRECTED
from sensorserve.inference.sensor_checks import Allowance
from sensorserve.model.card import Column

_DOUBTING = "step", "intervals", "limit"  # Under these alarms, no row is good.
_NEVER_CORRECTED = "It is stored and listed, but categories and whole numbers are never corrected."


@dataclass(frozen=True)
class AssetState:
    """One asset's correction for one version. The dicts are by output, and then by id."""

    correct: Corrector | None  # None while no value has been applied.
    margins: Float64Array | None
    drift: dict[str, Drift]
    residuals: dict[str, list[Residual]]
    refusals: dict[str, dict[str, str]]  # Values that are wrong, or that this version cannot use.
    set_aside: dict[str, dict[str, str]]  # Values that may be right, but must not be applied.
    oldest: dict[str, datetime]  # The oldest value replayed, if there were too many for all to be.
    recent_errors: dict[str, dict[str, FilteredResidual]]  # To compare versions by.
    controls: Controls
    discrete: frozenset[str]  # The outputs that are never corrected.
    sensor_change: SensorChange | None
    allowance: Allowance | None
    drift_note: str | None  # Why no row is good.
    misses_when_faulty: bool  # Whether the latest samples had faults, and missed their intervals.
    is_outdated: bool = False  # Whether later changes could not be replayed.

    def doubt(self, *, checked: bool) -> int:
        """Returns the flag for every row, if the predictions may be wrong, or else 0."""
        if self.is_outdated:
            return UNCORRECTED
        return DRIFT if self.drift_note or (self.misses_when_faulty and not checked) else 0

    def alarms_at(self, now: float) -> list[Alarm]:
        """Returns every alarm that is raised."""
        alarms = [Alarm("sensors", None, self.sensor_change.reason)] if self.sensor_change else []
        for output, drift in self.drift_at(now).items():
            alarms += (Alarm(kind, output, reason) for kind, reason in drift.alarms.items())
        return alarms

    def drift_at(self, now: float) -> dict[str, Drift]:
        """Returns each output's drift, with an alarm if its lab values are too old by now."""
        return {output: drift.at(now) for output, drift in self.drift.items()}

    def note(self, asset: str | None, now: float) -> str | None:
        """Says why the correction is in doubt, absent or stale. Every request calls it."""
        if self.is_outdated:
            return "The correction is an old one, since the latest lab values could not be loaded."
        if self.drift_note:
            return self.drift_note
        if self.misses_when_faulty:
            return "The latest lab values had faulty readings, and missed their intervals."
        if self.correct is None:
            return no_lab_values(asset) if asset else None
        for stale_from, note in self._stale_notes:
            if now > stale_from:
                return note
        return None

    @cached_property
    def _stale_notes(self) -> list[tuple[float, str]]:
        """The note that holds from the time that each output goes stale, the latest first."""
        notes, parts = [], []
        for output in sorted(self.drift, key=lambda name: (self.drift[name].stale_from, name)):
            if (drift := self.drift[output]).last_sample:
                parts.append(f"{output}'s from {drift.last_sample:%Y-%m-%d %H:%M} UTC")
                note = f"The correction is stale. The last lab values are {', '.join(parts)}."
                notes.append((drift.stale_from, note))
        return notes[::-1]

    def not_applied(self, observation: Observation) -> dict[str, str]:
        """Returns the outputs whose value in this observation is not applied, and why."""
        too_old = f"It is older than the latest {HISTORY} values, which set the offset."
        time, key = observation.time, observation.id
        reasons = {k: too_old for k in observation.measured if time < self.oldest.get(k, time)}
        reasons |= {k: _NEVER_CORRECTED for k in observation.measured if k in self.discrete}
        for output, by_id in chain(self.set_aside.items(), self.refusals.items()):
            if key in by_id:
                reasons[output] = by_id[key]
        return reasons


def replay(
    predictor: Predictor,
    history: Mapping[str, Sequence[Observation]],
    controls: Controls = NO_CONTROLS,
    predictions: Mapping[str, SamplePrediction] | None = None,
) -> AssetState:
    """Returns an asset's state. `history` has each output's lab values, in any order.

    It predicts for their samples, unless it is given the `predictions`.
    """
    observations = [*chain.from_iterable(history.values())]
    predictions = predictions or predict_samples(predictor, observations)
    screening = screen(predictor, observations, predictions, controls)
    card, outputs, drifts = predictor.card, dict[str, OutputReplay](), dict[str, Drift]()
    for i, column in enumerate(card.outputs):
        name, values = column.name, history.get(column.name, [])
        if column.is_discrete:
            drifts[name] = _agreement(column, i, values, predictions, screening.faults, controls)
        else:
            outputs[name] = OutputReplay(card, i, values, predictions, screening.faults, controls)
            drifts[name] = outputs[name].drift()
    margins = np.array([drift.margin for drift in drifts.values()], float)
    has_margins = not np.isnan(margins[[name in outputs for name in drifts]]).any()
    surfaces = [outputs[k].fitted.surface if k in outputs else CorrectionSurface(0) for k in drifts]
    is_corrected = any(drift.applied for drift in drifts.values())
    doubts = (
        f"{name}: {why}"
        for name, drift in drifts.items()
        for kind, why in drift.alarms.items()
        if kind in _DOUBTING
    )
    return AssetState(
        correct=corrector(predictor, surfaces) if is_corrected else None,
        margins=margins if is_corrected and has_margins else None,
        drift=drifts,
        residuals={name: output.residuals() for name, output in outputs.items()},
        refusals={name: output.refusals for name, output in outputs.items()},
        set_aside={name: output.set_aside for name, output in outputs.items()},
        oldest={k: min(o.time for o in v) for k, v in history.items() if len(v) >= HISTORY},
        recent_errors={name: output.recent_errors() for name, output in outputs.items()},
        controls=controls,
        discrete=frozenset(drifts.keys() - outputs),
        sensor_change=screening.change,
        allowance=screening.allowance,
        drift_note=" ".join(doubts) or None,
        misses_when_faulty=any(output.misses_when_faulty for output in outputs.values()),
    )


def _agreement(
    column: Column,
    output: int,
    observations: Sequence[Observation],
    predictions: Mapping[str, SamplePrediction],
    faults: Mapping[str, str],
    controls: Controls,
) -> Drift:
    """Returns how often a discrete output was right, on the latest samples with sound readings."""
    right = []
    for sample in sorted(observations, key=lambda o: (o.time, o.id)):
        prediction = predictions[sample.id]
        is_reset = controls.reset is not None and sample.time < controls.reset
        if is_reset or prediction.doubt or sample.id in faults or output in prediction.problems:
            continue
        if (answer := column.shown(prediction.raw[output])) is not None:
            right.append(answer == sample.measured[column.name])
    right = right[-WINDOW:]
    return Drift.of_discrete(
        mean_or_none(right), len(right), controls.stale_after or STALE_AT_FIRST
    )
