"""Screens one output's lab values, and runs the correction loop on them under the controls."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from typing import NamedTuple

import numpy as np

from sensorserve.feedback.correction.bias_filter import (
    WINDOW,
    BiasFilter,
    FilteredResidual,
    ValidationResiduals,
)
from sensorserve.feedback.correction.drift import (
    JUDGED,
    STALE_AT_FIRST,
    TOO_MANY_UNUSABLE,
    AlarmKind,
    Drift,
    Residual,
    filter_alarms,
    first_values_alarm,
    interval_misses,
    intervals_fail,
)
from sensorserve.feedback.correction.gaussian_process import usual_gap
from sensorserve.feedback.correction.loop import HISTORY, CorrectionLoop, Sample
from sensorserve.feedback.correction.predictions import SamplePrediction
from sensorserve.feedback.correction.screening import RESENT
from sensorserve.feedback.correction.step_rule import StepRule
from sensorserve.feedback.observation import NO_CONTROLS, Controls, Observation, Step
from sensorserve.model.card import ModelCard

_PLOTTED = 120
_LARGEST_RESIDUAL = 1e30  # Any offset under this can be added to a float32 without overflow.
_DAY, _STALE_GAPS = 86400, 5
_TIMING_VALUES = 3  # The fewest that show the lab's usual gap and delay.


class _Result(NamedTuple):
    """One sample's result. It may have been sent several times, or measured in replicate."""

    time: datetime
    residual: float
    ids: list[str]
    first: Observation


class OutputReplay:
    """One output's correction and alarms. `faults` has the sensor checks' findings by id."""

    def __init__(
        self,
        card: ModelCard,
        output: int,
        observations: Sequence[Observation],
        predictions: Mapping[str, SamplePrediction],
        faults: Mapping[str, str],
        controls: Controls,
    ) -> None:
        self._card, self._output, self._name = card, output, card.outputs[output].name
        self._observations, self._predictions, self._controls = observations, predictions, controls
        self.refusals, self.set_aside = dict[str, str](), dict[str, str]()  # As in AssetState.
        self._faults, self._validation = faults, ValidationResiduals.of(card, output)
        self._rule = StepRule.of(card, output, controls.confirmed_steps)
        self._tolerance = BiasFilter(self._validation).plausible
        usable = [*filter(self._screen, observations)]
        known = (o for o in observations if not predictions[o.id].unknown)
        self._refuse_doubtful_outliers([o for o in known if o.id in self.set_aside], usable)
        if reset := controls.reset:
            why = "Its sample is from before the correction was reset."
            self._run([o for o in usable if o.time < reset])  # Only to find their outliers.
            self.set_aside |= {o.id: why for o in observations if o.time < reset}
            usable = [o for o in usable if o.time >= reset]
            self._rule = StepRule.of(
                card, output, [s for s in self._rule.confirmed if s.end >= reset]
            )
            self._observations = [o for o in observations if o.time >= reset]
        self._rule = replace(self._rule, starts_midway=len(self._observations) >= HISTORY)
        self._results, loop = self._run(usable)
        self._loop, self._samples, while_frozen = loop, loop.samples, []
        if (frozen := controls.frozen_revision) is not None:
            # Later values move nothing, but still count for the alarm and the intervals.
            why = "The correction is frozen."
            self.set_aside |= {o.id: why for o in usable if o.number > frozen}
            _, loop = self._run([o for o in usable if o.number <= frozen])
            accepted = ((r, s) for r, s in self._latest(len(usable)) if not s.filtered.refusal)
            while_frozen = [sample for result, sample in accepted if result.first.number > frozen]
        self._applied = loop.applied()
        settings = card.correction[output] if card.correction else None
        fitted = loop.fit(
            settings, self._lab_delay(), controls.limits.get(self._name, self._rule.default_limit)
        )
        self.fitted = fitted.frozen_during(while_frozen) if while_frozen else fitted
        self.margin = self._loop.margin(self.fitted)
        self.misses_when_faulty = self._misses_when_faulty()

    def drift(self) -> Drift:
        """Returns the current offset, the recent errors and any alarm."""
        fitted, offset, last_sample = self.fitted, 0.0, None
        if self._applied:
            offset = float(fitted.surface.at(np.array([self._applied[-1].operating_point]))[0])
            last_sample = datetime.fromtimestamp(self._applied[-1].time, UTC)
        step, limit = self._waiting_step(), fitted.surface.limit
        alarms = self._alarms(step, is_limited=abs(offset) >= limit)
        return Drift(
            offset=offset,
            applied=len(self._applied),
            mae=mean_or_none(np.abs(fitted.errors[-WINDOW:]).tolist()),
            raw_mae=mean_or_none([abs(value.residual) for value in self._loop.filter.recent]),
            margin=self.margin,
            coverage=self._coverage(),
            alarm=bool(alarms),
            reason=" ".join(alarms.values()) or None,
            alarms=alarms,
            waiting_step=step,
            limit=None if math.isinf(limit) else limit,
            limited=abs(offset) >= limit,
            last_sample=last_sample,
            stale_after=self._controls.stale_after or self._stale_after(),
        )

    def residuals(self) -> list[Residual]:
        """Returns the latest residuals, for plotting."""
        residuals, is_plain = [], self._card.correction is None and self._controls == NO_CONTROLS
        for result, sample in self._latest(_PLOTTED):
            value = sample.filtered
            offset = (
                value.offset if is_plain else value.residual - self.fitted.forecast_error(sample)
            )
            applied = not value.refusal and result.first.id not in self.set_aside
            residuals.append(Residual(result.time, value.residual, offset, applied))
        return residuals

    def recent_errors(self) -> dict[str, FilteredResidual]:
        """Returns the latest residuals by id, each with the error of the correction as served."""
        return {
            result.ids[0]: replace(
                sample.filtered, forecast_error=self.fitted.forecast_error(sample)
            )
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
        elif doubt := prediction.doubt or self._faults.get(key):
            self.set_aside[key] = f"Its readings are doubtful: {doubt}."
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
        loop, output = CorrectionLoop(self._validation, self._rule), self._output
        for time, residual, ids, first in results:
            prediction = self._predictions[ids[0]]
            point, width = prediction.operating_points[output], prediction.relative_widths[output]
            measured = self._measured(first) + (residual - self._residual(first))
            loop.add(time.timestamp(), residual, point, width, measured)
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
            if (key := first_sent.get(content)) is None or observation.time - key[0] > RESENT:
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

    def _coverage(self) -> float | None:
        """Returns the share of recent samples inside the interval that the earlier ones gave."""
        served = ((s, self.fitted.half_width(s)) for s in self._samples[-WINDOW:])
        return mean_or_none(
            [abs(self.fitted.forecast_error(s)) <= w for s, w in served if w is not None]
        )

    def _alarms(self, step: Step | None, *, is_limited: bool) -> dict[AlarmKind, str]:
        alarms: dict[AlarmKind, str] = {}
        loop, fitted = self._loop, self.fitted
        if step and loop.filter.waiting[-1].is_stuck and step.measured:
            alarms["step"] = (
                f"The lab values stay at {loop.filter.waiting[-1].measured:.4g} while the "
                "predictions move. If they are right, confirm the step. If not, withdraw them."
            )
        elif step:
            alarms["step"] = (
                f"{step.values} lab values of about {step.measured:.4g} ask for a correction of "
                f"{step.offset:+.4g}. If they are right, confirm the step. If not, withdraw them."
            )
        elif why := first_values_alarm(loop.filter) or intervals_fail(
            interval_misses(fitted, self._samples)
        ):
            alarms["intervals"] = why
        if is_limited and self._name not in self._controls.limits:
            alarms["limit"] = (
                f"The correction is at its default limit of {fitted.surface.limit:.4g}. "
                "Train again, or set a wider limit."
            )
        elif fitted.shortfall > loop.filter.plausible:
            cause = "The freeze" if fitted.is_frozen else "Its limit"
            alarms["limit"] = (
                f"{cause} keeps the correction {fitted.shortfall:.4g} from the latest lab values."
            )
        alarms |= filter_alarms(loop.filter)
        if why := self._unusable_alarm():
            alarms["unusable"] = why
        return alarms

    def _waiting_step(self) -> Step | None:
        if not (samples := self._loop.waiting()):
            return None
        start, end = (datetime.fromtimestamp(samples[i].time, UTC) for i in (0, -1))
        measured = statistics.median(sample.filtered.measured for sample in samples)
        offset = statistics.median(sample.filtered.residual for sample in samples)
        return Step(self._name, start, end, len(samples), measured, offset)

    def _misses_when_faulty(self) -> bool:
        """Returns whether samples with faulty readings keep missing their intervals.

        Then so may any row with the same fault, if its request skips the sensor checks. A sound
        sample counts as a hit.
        """
        output, misses = self._output, {result.time: 0.0 for result in self._results[-JUDGED:]}
        latest = sorted(self._observations, key=lambda o: o.time)[-JUDGED:] if self._faults else []
        for o in latest if self.margin else ():
            if o.id in self._faults:
                prediction = self._predictions[o.id]
                if output not in prediction.problems and not prediction.doubt:
                    added = self.fitted.surface.at(np.array([prediction.operating_points[output]]))
                    width = prediction.relative_widths[output] * (self.margin or math.inf)
                    misses[o.time] = abs(self._residual(o) - float(added[0])) / width
        return intervals_fail([misses[time] for time in sorted(misses)]) is not None

    def _unusable_alarm(self) -> str | None:
        latest = sorted(self._observations, key=lambda o: o.time)[-TOO_MANY_UNUSABLE:]
        usable = {key for result in self._results for key in result.ids}
        if len(latest) < TOO_MANY_UNUSABLE or any(o.id in usable for o in latest):
            faults = [self._faults[o.id] for o in latest if o.id in self._faults]
            if faults and self.misses_when_faulty:
                return f"Faulty samples keep missing their intervals. In the last, {faults[-1]}."
            return None
        why = (self.set_aside | self.refusals)[latest[-1].id]
        return f"None of the last {len(latest)} lab values could be used. The latest: {why}"

    def _stale_after(self) -> float:
        times = np.array([sample.time for sample in self._samples[-WINDOW:]])
        gap = usual_gap(times) if len(times) >= _TIMING_VALUES else None
        return max(_DAY, _STALE_GAPS * gap) if gap else STALE_AT_FIRST


def mean_or_none(values: Sequence[float]) -> float | None:
    """Returns the mean, if there are any values."""
    return statistics.fmean(values) if values else None
