"""Works out an asset's correction and drift from its lab values, for one version of a model.

The state is always worked out afresh from what is stored, in time order. So the order of arrival,
withdrawals, restarts and new versions need no handling of their own.
"""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from functools import cached_property
from itertools import chain
from typing import NamedTuple

import numpy as np

from sensorserve.common.arrays import Float64Array
from sensorserve.feedback.correction.bias_filter import (
    WINDOW,
    BiasFilter,
    FilteredResidual,
    ValidationResiduals,
)
from sensorserve.feedback.correction.drift import (
    TOO_MANY_UNUSABLE,
    Alarm,
    Drift,
    Residual,
    SensorChange,
    alarm,
)
from sensorserve.feedback.correction.gaussian_process import usual_gap
from sensorserve.feedback.correction.loop import HISTORY, CorrectionLoop, Sample
from sensorserve.feedback.correction.predictions import SamplePrediction, predict_samples
from sensorserve.feedback.observation import NO_CONTROLS, Controls, Observation
from sensorserve.inference.correction import CorrectionSurface, Corrector, corrector
from sensorserve.inference.predictor import Predictor
from sensorserve.model.card import Column, ModelCard

_PLOTTED = 120
_LARGEST_RESIDUAL = 1e30  # Any offset under this can be added to a float32 without overflow.
_DAY, _STALE_GAPS, _STALE_AT_FIRST = 86400, 5, 7 * 86400
_TIMING_VALUES = 3  # The fewest that show the lab's usual gap and delay.
_RESENT = timedelta(minutes=5)  # The same value again within this long is the same sample.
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
    sensor_change: SensorChange | None = None

    def alarms_at(self, now: float) -> list[Alarm]:
        """Returns every alarm that is raised."""
        alarms = [Alarm("sensors", None, self.sensor_change.reason)] if self.sensor_change else []
        for output, drift in self.drift_at(now).items():
            alarms += (Alarm(kind, output, reason) for kind, reason in drift.alarms.items())
        return alarms

    def drift_at(self, now: float) -> dict[str, Drift]:
        """Returns each output's drift, with an alarm if its lab values are too old by now."""
        return {output: drift.at(now) for output, drift in self.drift.items()}

    def stale_note(self, now: float) -> str | None:
        """Returns a note if the last lab values are too old. Every request calls it."""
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
) -> AssetState:
    """Returns an asset's state. `history` has each output's lab values, in any order."""
    observations = chain.from_iterable(history.values())
    predictions = predict_samples(predictor, observations, check_sensors=controls.check_sensors)
    card, outputs, drifts = predictor.card, dict[str, _OutputReplay](), dict[str, Drift]()
    for i, column in enumerate(card.outputs):
        name, values = column.name, history.get(column.name, [])
        if column.is_discrete:
            drifts[name] = _agreement(column, i, values, predictions, controls)
        else:
            outputs[name] = _OutputReplay(card, i, values, predictions, controls)
            drifts[name] = outputs[name].drift()
    margins = np.array([drift.margin for drift in drifts.values()], float)
    has_margins = not np.isnan(margins[[name in outputs for name in drifts]]).any()
    surfaces = [outputs[k].fitted.surface if k in outputs else CorrectionSurface(0) for k in drifts]
    is_corrected = any(drift.applied for drift in drifts.values())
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
    )


def _agreement(
    column: Column,
    output: int,
    observations: Sequence[Observation],
    predictions: Mapping[str, SamplePrediction],
    controls: Controls,
) -> Drift:
    """Returns how often a discrete output was right, on the latest samples with sound readings."""
    right = []
    for sample in sorted(observations, key=lambda o: (o.time, o.id)):
        prediction = predictions[sample.id]
        is_reset = controls.reset is not None and sample.time < controls.reset
        if is_reset or prediction.doubt or output in prediction.problems:
            continue
        if (answer := column.shown(prediction.raw[output])) is not None:
            right.append(answer == sample.measured[column.name])
    right = right[-WINDOW:]
    return Drift.of_discrete(_mean(right), len(right), controls.stale_after or _STALE_AT_FIRST)


class _Result(NamedTuple):
    """One sample's result. It may have been sent several times, or measured in replicate."""

    time: datetime
    residual: float
    ids: list[str]
    first: Observation


class _OutputReplay:
    """Screens one output's lab values, and runs the correction loop on them under the controls."""

    def __init__(
        self,
        card: ModelCard,
        output: int,
        observations: Sequence[Observation],
        predictions: Mapping[str, SamplePrediction],
        controls: Controls,
    ) -> None:
        self._card, self._output, self._name = card, output, card.outputs[output].name
        self._observations, self._predictions, self._controls = observations, predictions, controls
        self.refusals, self.set_aside = dict[str, str](), dict[str, str]()  # As in AssetState.
        self._validation = ValidationResiduals.of(card, output)
        self._tolerance = BiasFilter(self._validation).plausible
        usable = [*filter(self._screen, observations)]
        known = (o for o in observations if not predictions[o.id].unknown)
        self._refuse_doubtful_outliers([o for o in known if o.id in self.set_aside], usable)
        if reset := controls.reset:
            why = "Its sample is from before the correction was reset."
            self._run([o for o in usable if o.time < reset])  # Only to find their outliers.
            self.set_aside |= {o.id: why for o in observations if o.time < reset}
            usable = [o for o in usable if o.time >= reset]
            self._observations = [o for o in observations if o.time >= reset]
        self._results, loop = self._run(usable)
        self._filter, self._samples, while_frozen = loop.filter, loop.samples, []
        if (frozen := controls.frozen_revision) is not None:
            # Later values move nothing, but still count for the alarm and the intervals.
            why = "The correction is frozen."
            self.set_aside |= {o.id: why for o in usable if o.number > frozen}
            _, loop = self._run([o for o in usable if o.number <= frozen])
            accepted = ((r, s) for r, s in self._latest(len(usable)) if not s.filtered.refusal)
            while_frozen = [sample for result, sample in accepted if result.first.number > frozen]
        self._applied = loop.applied()
        settings = card.correction[output] if card.correction else None
        fitted = loop.fit(settings, self._lab_delay(), controls.limits.get(self._name, math.inf))
        self.fitted = fitted.frozen_during(while_frozen) if while_frozen else fitted
        keys = ((sample.time, sample.filtered.residual) for sample in self.fitted.samples)
        self._hindcasts = dict(zip(keys, self.fitted.hindcasts.tolist(), strict=True))

    def drift(self) -> Drift:
        """Returns the current offset, the recent errors and any alarm."""
        fitted, offset, last_sample = self.fitted, 0.0, None
        if self._applied:
            offset = float(fitted.surface.at(self._applied[-1].operating_point[None])[0])
            last_sample = datetime.fromtimestamp(self._applied[-1].time, UTC)
        margin = self._filter.margin  # The filter knows of no limit or freeze.
        reason = alarm(self._filter) or self._unusable_alarm()
        return Drift(
            offset=offset,
            applied=len(self._applied),
            mae=_mean(np.abs(fitted.errors[-WINDOW:]).tolist()),
            raw_mae=_mean([abs(value.residual) for value in self._filter.recent]),
            margin=fitted.margin(fitted.scaled_errors, margin and margin + fitted.shortfall),
            coverage=self._coverage(),
            alarm=reason is not None,
            reason=reason,
            alarms={"bias": reason} if reason else {},
            limited=abs(offset) >= fitted.surface.limit,
            last_sample=last_sample,
            stale_after=self._controls.stale_after or self._stale_after(),
        )

    def residuals(self) -> list[Residual]:
        """Returns the latest residuals, for plotting."""
        residuals, is_plain = [], self._card.correction is None and self._controls == NO_CONTROLS
        for result, sample in self._latest(_PLOTTED):
            value = sample.filtered
            offset = value.offset if is_plain else value.residual - self._forecast_error(sample)
            applied = not value.refusal and result.first.id not in self.set_aside
            residuals.append(Residual(result.time, value.residual, offset, applied))
        return residuals

    def recent_errors(self) -> dict[str, FilteredResidual]:
        """Returns the latest residuals by id, each with the error of the correction as served."""
        return {
            result.ids[0]: replace(sample.filtered, forecast_error=self._forecast_error(sample))
            for result, sample in self._latest(WINDOW)
        }

    def _latest(self, count: int) -> list[tuple[_Result, Sample]]:
        return [*zip(self._results[-count:], self._samples[-count:], strict=True)]

    def _screen(self, observation: Observation) -> bool:
        """Returns whether the value can be used, and notes why if not."""
        prediction, key, output = self._predictions[observation.id], observation.id, self._output
        if output in prediction.problems:
            self.refusals[key] = prediction.problems[output]
        elif prediction.unknown:  # It stays in exports, since the next version may learn from it.
            self.set_aside[key] = prediction.unknown
        elif not abs(self._residual(observation)) < _LARGEST_RESIDUAL:
            why = f": {prediction.doubt}" if prediction.doubt else ""
            self.refusals[key] = f"Its readings give no usable prediction to compare it with{why}."
        elif prediction.doubt:
            self.set_aside[key] = f"Its readings are doubtful: {prediction.doubt}."
        else:
            return True
        return False

    def _residual(self, observation: Observation) -> float:
        return self._measured(observation) - self._predictions[observation.id].raw[self._output]

    def _measured(self, observation: Observation) -> float:
        return float(observation.measured[self._name])  # `_screen` has refused any text.

    def _refuse_doubtful_outliers(
        self, doubtful: Sequence[Observation], usable: Sequence[Observation]
    ) -> None:
        """Keeps a doubtful value out of exports unless its residual is like the usable ones'."""
        residuals = [0, *map(self._residual, usable)] if doubtful else [0]
        low, high = np.quantile(residuals, [0.25, 0.75])
        for observation in doubtful:
            if not low - self._tolerance <= self._residual(observation) <= high + self._tolerance:
                self.refusals[observation.id] = self.set_aside[observation.id]

    def _run(self, observations: Sequence[Observation]) -> tuple[list[_Result], CorrectionLoop]:
        """Feeds their results to a new loop, and notes those that it refuses."""
        results = sorted(map(self._merge, self._by_sample(observations)))
        loop, output = CorrectionLoop(self._validation), self._output
        for time, residual, ids, _ in results:
            prediction = self._predictions[ids[0]]
            point, width = prediction.operating_points[output], prediction.relative_widths[output]
            loop.add(time.timestamp(), residual, point, width)
        for result, sample in zip(results, loop.samples, strict=True):
            if sample.filtered.refusal:
                self.refusals |= dict.fromkeys(result.ids, sample.filtered.refusal)
        return results, loop

    def _by_sample(self, observations: Sequence[Observation]) -> list[list[Observation]]:
        """Groups replicates, which share a time and readings, and values that were sent again."""
        groups: dict[tuple[datetime, float], list[Observation]] = {}
        first_sent: dict[tuple[float, float | None], tuple[datetime, float]] = {}
        for observation in sorted(observations, key=lambda o: (o.time, o.id)):
            raw = self._predictions[observation.id].raw[self._output]
            content = self._measured(observation), None if observation.is_from_log else raw
            if (key := first_sent.get(content)) is None or observation.time - key[0] > _RESENT:
                key = first_sent[content] = observation.time, raw
            groups.setdefault(key, []).append(observation)
        return [*groups.values()]

    def _merge(self, group: list[Observation]) -> _Result:
        """Takes the median of one sample's values, and refuses those that are far from it."""
        first, residual = group[0], self._residual(group[0])
        if len(group) == 1:
            return _Result(first.time, residual, [first.id], first)
        shift = residual - self._measured(first)
        by_id = {o.id: self._measured(o) + shift for o in group}
        low, high = statistics.median_low(by_id.values()), statistics.median_high(by_id.values())
        residual = (low + high) / 2 if high - low <= self._tolerance else min(low, high, key=abs)
        outliers = {key for key in by_id if abs(by_id[key] - residual) > self._tolerance}
        self.refusals |= dict.fromkeys(outliers, "It is far from the other values of its sample.")
        first_stored = min(group, key=lambda o: (o.number, o.id))
        return _Result(first.time, residual, sorted(by_id.keys() - outliers), first_stored)

    def _lab_delay(self) -> float:
        """Returns the median seconds from a sample to its value, or 0 if they came in bulk."""
        if self._controls.lab_delay is not None:
            return self._controls.lab_delay
        latest = (result.first for result in self._results[-WINDOW:])
        times = [(o.time.timestamp(), o.received.timestamp()) for o in latest if o.received]
        if len(times) < _TIMING_VALUES:
            return 0
        sampled, received = np.array(times).T
        spans = np.diff(np.quantile([sampled, received], [0.25, 0.75], axis=1), axis=0)[0]
        return max(0, float(np.median(received - sampled))) if spans[1] > spans[0] / 2 else 0

    def _forecast_error(self, sample: Sample) -> float:
        value = sample.filtered
        hindcast = self._hindcasts.get((sample.time, value.residual))
        return value.forecast_error if hindcast is None else value.residual - hindcast

    def _coverage(self) -> float | None:
        """Returns the share of recent samples inside the interval that the earlier ones gave."""
        errors, covered = self.fitted.scaled_errors, []
        times = np.array([sample.time for sample in self.fitted.samples])
        for sample in self._samples[-WINDOW:]:
            margin = self.fitted.margin(errors[times < sample.time], sample.filtered.margin)
            if margin is not None:
                covered.append(abs(self._forecast_error(sample)) <= margin * sample.relative_width)
        return _mean(covered)

    def _unusable_alarm(self) -> str | None:
        latest = sorted(self._observations, key=lambda o: o.time)[-TOO_MANY_UNUSABLE:]
        usable = {key for result in self._results for key in result.ids}
        if len(latest) < TOO_MANY_UNUSABLE or any(o.id in usable for o in latest):
            return None
        why = (self.set_aside | self.refusals)[latest[-1].id]
        return f"None of the last {len(latest)} lab values could be used. The latest: {why}"

    def _stale_after(self) -> float:
        times = np.array([sample.time for sample in self._samples[-WINDOW:]])
        gap = usual_gap(times) if len(times) >= _TIMING_VALUES else None
        return max(_DAY, _STALE_GAPS * gap) if gap else _STALE_AT_FIRST


def _mean(values: Sequence[float]) -> float | None:
    return statistics.fmean(values) if values else None
