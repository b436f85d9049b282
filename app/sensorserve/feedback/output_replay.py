"""Replays one output's lab values: which of them count, the correction, and its drift."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from itertools import chain
from typing import NamedTuple

import numpy as np

from sensorserve.feedback.adaptation import Adaptation, Sample, adapt
from sensorserve.feedback.alarm import alarm
from sensorserve.feedback.bias_filter import WINDOW, BiasFilter, Point, ValidationResiduals
from sensorserve.feedback.controls import NO_CONTROLS, Controls
from sensorserve.feedback.drift import Drift, Residual
from sensorserve.feedback.observation import Observation
from sensorserve.feedback.process import usual_gap
from sensorserve.feedback.samples import Predicted
from sensorserve.feedback.surface import Doubles
from sensorserve.model.card import ModelCard

_PLOTTED = 120
_LARGEST_RESIDUAL = 1e30  # Any offset under this can be added to a float32 without overflow.
_DAY, _STALE_GAPS, _STALE_AT_FIRST, _RHYTHM_VALUES = 86400, 5, 7 * 86400, 3
_TOO_MANY_UNUSABLE = 10


class _Value(NamedTuple):
    """One sample's result. It may have been sent several times, or measured in replicate."""

    time: datetime
    residual: float
    ids: list[str]
    first: Observation


class OutputReplay:
    def __init__(
        self,
        card: ModelCard,
        output: int,
        observations: Sequence[Observation],
        predicted: Mapping[str, Predicted],
        controls: Controls,
    ) -> None:
        self._card, self._output, self._name = card, output, card.outputs[output].name
        self._predicted, self._controls = predicted, controls
        self.refusals, self.set_aside = dict[str, str](), dict[str, str]()
        if reset := controls.reset:
            why = "Its sample is from before the correction was reset."
            self.set_aside = {each.id: why for each in observations if each.time < reset}
        self._observations = [each for each in observations if each.id not in self.set_aside]
        usable = [each for each in self._observations if self._is_usable(each)]
        self._values = self._merged(usable)
        self._filter, self._samples = moving = self._follow(self._values)
        values, held = self._values, list[Sample]()
        if (revision := controls.frozen_revision) is not None:
            # The later values still count for the alarm and the intervals.
            why = "The correction is frozen."
            self.set_aside |= {each.id: why for each in usable if each.number > revision}
            moving = self._follow(
                values := self._merged([o for o in usable if o.number <= revision])
            )
            later = zip(self._values, self._samples, strict=True)
            held = [s for v, s in later if v.first.number > revision and not s.point.refusal]
        for value, sample in chain(*map(zip, (values, self._values), (moving[1], self._samples))):
            if sample.point.refusal and (own := set(value.ids) - self.set_aside.keys()):
                self.refusals |= dict.fromkeys(own, sample.point.refusal)
        self._applied = [each for each in moving[1] if not each.point.refusal]
        settings = card.correction[output] if card.correction else None
        limit = controls.limits.get(self._name, math.inf)
        found = adapt(settings, moving[0], self._applied, self._delay(), limit)
        self.adaptation: Adaptation = found.with_unused(held)
        each = zip(self.adaptation.samples, self.adaptation.expected.tolist(), strict=True)
        self._expected = {(s.time, s.point.residual): offset for s, offset in each}

    def _is_usable(self, observation: Observation) -> bool:
        own, key = self._predicted[observation.id], observation.id
        if isinstance(raw := own.raw[self._output], str):
            self.refusals[key] = raw
        elif not abs(observation.measured[self._name] - raw) < _LARGEST_RESIDUAL:
            self.refusals[key] = "Its readings give no usable prediction to compare it with."
        elif own.doubt:
            self.set_aside[key] = f"Its readings are doubtful: {own.doubt}."
        else:
            return True
        return False

    def _merged(self, observations: Sequence[Observation]) -> list[_Value]:
        """Values of one time and the same readings are one sample, and their median counts."""
        groups: dict[tuple[datetime, float | str], list[Observation]] = {}
        for each in observations:
            groups.setdefault((each.time, self._predicted[each.id].raw[self._output]), []).append(
                each
            )
        values = []
        for (time, raw), same in groups.items():
            first, ids, measured = same[0], [same[0].id], same[0].measured[self._name]
            if len(same) > 1:
                first = min(same, key=lambda each: (each.number, each.id))
                ids = sorted(each.id for each in same)
                measured = statistics.median(each.measured[self._name] for each in same)
            values.append(_Value(time, measured - float(raw), ids, first))
        return sorted(values)

    def _follow(self, values: Sequence[_Value]) -> tuple[BiasFilter, list[Sample]]:
        bias_filter, samples = BiasFilter(ValidationResiduals.of(self._card, self._output)), []
        for time, residual, ids, _ in values:
            own, point = self._predicted[ids[0]], bias_filter.add(residual)
            place, shape = own.places[self._output], own.shapes[self._output]
            samples.append(Sample(time.timestamp(), place, shape, point))
        return bias_filter, samples

    def _delay(self) -> float:
        """Returns how late results usually come. A file of old ones, sent at once, does not say."""
        if self._controls.lab_delay is not None:
            return self._controls.lab_delay
        firsts = (value.first for value in self._values[-WINDOW:])
        pairs = [
            (each.time.timestamp(), at.timestamp()) for each in firsts if (at := each.received)
        ]
        if len(pairs) < _RHYTHM_VALUES:
            return 0
        sampled, received = np.array(pairs).T
        spans = np.diff(np.quantile([sampled, received], [0.25, 0.75], axis=1), axis=0)[0]
        return max(0, float(np.median(received - sampled))) if spans[1] > spans[0] / 2 else 0

    def _miss(self, sample: Sample) -> float:
        point = sample.point
        expected = self._expected.get((sample.time, point.residual))
        return point.miss if expected is None else point.residual - expected

    def drift(self) -> Drift:
        found, recent = self.adaptation, self._filter.recent
        sizes, offset = found.sizes, 0.0
        if self._applied:
            offset = float(found.surface.at(self._applied[-1].place[None])[0])
        reason = alarm(self._filter) or self._unusable()
        accepted = [
            v for v, s in zip(self._values, self._samples, strict=True) if not s.point.refusal
        ]
        return Drift(
            offset=offset,
            applied=len(self._applied),
            mae=_mean(np.abs(found.errors[-WINDOW:]).tolist()),
            raw_mae=_mean([abs(point.residual) for point in recent]),
            margin=found.margin(sizes, self._filter.margin),
            coverage=self._coverage(sizes),
            alarm=reason is not None,
            reason=reason,
            limited=abs(offset) >= found.surface.limit,
            last_sample=accepted[-1].time if accepted else None,
            stale_after=self._controls.stale_after or self._stale_after(),
        )

    def _coverage(self, sizes: Doubles) -> float | None:
        """Returns the share that lay inside the interval that the samples before them gave."""
        times, covered = np.array([each.time for each in self.adaptation.samples]), []
        for sample in self._samples[-WINDOW:]:
            margin = self.adaptation.margin(sizes[times < sample.time], sample.point.margin)
            if margin is not None:
                covered.append(abs(self._miss(sample)) <= margin * sample.shape)
        return _mean(covered)

    def _unusable(self) -> str | None:
        latest = sorted(self._observations, key=lambda each: each.time)[-_TOO_MANY_UNUSABLE:]
        usable = {key for value in self._values for key in value.ids}
        if len(latest) < _TOO_MANY_UNUSABLE or any(each.id in usable for each in latest):
            return None
        why = (self.set_aside | self.refusals)[latest[-1].id]
        return f"None of the last {len(latest)} lab values could be used. The latest: {why}"

    def _stale_after(self) -> float:
        times = np.array([each.time for each in self._samples[-WINDOW:]])
        gap = usual_gap(times) if len(times) >= _RHYTHM_VALUES else None
        return max(_DAY, _STALE_GAPS * gap) if gap else _STALE_AT_FIRST

    def residuals(self) -> list[Residual]:
        found, is_plain = [], self._card.correction is None and self._controls == NO_CONTROLS
        for value, sample in list(zip(self._values, self._samples, strict=True))[-_PLOTTED:]:
            point = sample.point
            offset = point.offset if is_plain else point.residual - self._miss(sample)
            applied = not point.refusal and value.first.id not in self.set_aside
            found.append(Residual(value.time, point.residual, offset, applied))
        return found

    def misses(self) -> dict[str, Point]:
        latest = list(zip(self._values, self._samples, strict=True))[-WINDOW:]
        return {v.ids[0]: replace(s.point, miss=self._miss(s)) for v, s in latest}


def _mean(values: Sequence[float]) -> float | None:
    return statistics.fmean(values) if values else None
