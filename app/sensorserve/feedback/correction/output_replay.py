"""Replays one output's lab values: which of them count, the correction, and its drift."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

import numpy as np

from sensorserve.common.arrays import Float64Array
from sensorserve.feedback.correction.bias_filter import (
    WINDOW,
    BiasFilter,
    Point,
    ValidationResiduals,
)
from sensorserve.feedback.correction.drift import TOO_MANY_UNUSABLE, Drift, Residual, alarm
from sensorserve.feedback.correction.fit import Adaptation, Sample, adapt
from sensorserve.feedback.correction.gaussian_process import usual_gap
from sensorserve.feedback.correction.samples import Predicted
from sensorserve.feedback.observation import NO_CONTROLS, Controls, Observation
from sensorserve.model.card import ModelCard

_PLOTTED = 120
_LARGEST_RESIDUAL = 1e30  # Any offset under this can be added to a float32 without overflow.
_DAY, _STALE_GAPS, _STALE_AT_FIRST, _RHYTHM_VALUES = 86400, 5, 7 * 86400, 3
_RESENT = timedelta(minutes=5)  # The same value again within this long is the same sample.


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
        validation = self._validation = ValidationResiduals.of(card, output)
        self._leeway = BiasFilter(validation).plausible
        usable, self._observations = [*filter(self._is_usable, observations)], observations
        self._refuse_wild(
            doubtful=[each for each in observations if each.id in self.set_aside], sound=usable
        )
        if reset := controls.reset:
            why = "Its sample is from before the correction was reset."
            self._follow(self._merged([each for each in usable if each.time < reset]))
            self.set_aside |= {each.id: why for each in observations if each.time < reset}
            usable = [each for each in usable if each.time >= reset]
            self._observations = [each for each in observations if each.time >= reset]
        values = self._values = self._merged(usable)
        self._filter, self._samples = moving = self._follow(values)
        held = list[Sample]()
        if (revision := controls.frozen_revision) is not None:
            # The later values still count for the alarm and the intervals.
            why = "The correction is frozen."
            self.set_aside |= {each.id: why for each in usable if each.number > revision}
            moving = self._follow(self._merged([o for o in usable if o.number <= revision]))
            later = zip(values, self._samples, strict=True)
            held = [s for v, s in later if v.first.number > revision and not s.point.refusal]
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

    def _residual(self, observation: Observation) -> float:
        raw = self._predicted[observation.id].raw[self._output]
        return observation.measured[self._name] - float(raw)

    def _refuse_wild(self, doubtful: Sequence[Observation], sound: Sequence[Observation]) -> None:
        """A doubtful sample is fit for training only if its value lies among the sound ones'."""
        known = [0, *map(self._residual, sound)] if doubtful else [0]
        low, high = np.quantile(known, [0.25, 0.75])
        for each in doubtful:
            if not low - self._leeway <= self._residual(each) <= high + self._leeway:
                self.refusals[each.id] = self.set_aside[each.id]

    def _merged(self, observations: Sequence[Observation]) -> list[_Value]:
        """Joins replicates, which share a time and readings, and values that were sent again."""
        groups: dict[tuple[datetime, object], list[Observation]] = {}
        first_sent: dict[tuple[float, object], tuple[datetime, object]] = {}
        for each in sorted(observations, key=lambda each: (each.time, each.id)):
            raw = self._predicted[each.id].raw[self._output]
            content = each.measured[self._name], None if each.is_from_record else raw
            if (key := first_sent.get(content)) is None or each.time - key[0] > _RESENT:
                key = first_sent[content] = each.time, raw
            groups.setdefault(key, []).append(each)
        return sorted(self._one_value(same) for same in groups.values())

    def _one_value(self, same: list[Observation]) -> _Value:
        first, residual = same[0], self._residual(same[0])
        if len(same) == 1:
            return _Value(first.time, residual, [first.id], first)
        shift = residual - first.measured[self._name]
        found = {each.id: each.measured[self._name] + shift for each in same}
        middles = statistics.median_low(found.values()), statistics.median_high(found.values())
        agree = middles[1] - middles[0] <= self._leeway
        residual = sum(middles) / 2 if agree else min(middles, key=abs)
        wild = {key for key, own in found.items() if abs(own - residual) > self._leeway}
        self.refusals |= dict.fromkeys(wild, "It is far from the other values of its sample.")
        earliest = min(same, key=lambda each: (each.number, each.id))
        return _Value(first.time, residual, sorted(found.keys() - wild), earliest)

    def _follow(self, values: Sequence[_Value]) -> tuple[BiasFilter, list[Sample]]:
        """Runs a filter over them, and notes what it refuses."""
        bias_filter, samples = BiasFilter(self._validation), []
        for time, residual, ids, _ in values:
            own, point = self._predicted[ids[0]], bias_filter.add(residual)
            place, shape = own.places[self._output], own.shapes[self._output]
            samples.append(Sample(time.timestamp(), place, shape, point))
        for value, sample in zip(values, samples, strict=True):
            if sample.point.refusal:
                self.refusals |= dict.fromkeys(value.ids, sample.point.refusal)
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
        margin = self._filter.margin  # It knows nothing of the controls.
        reason = alarm(self._filter) or self._unusable()
        last = datetime.fromtimestamp(self._applied[-1].time, UTC) if self._applied else None
        return Drift(
            offset=offset,
            applied=len(self._applied),
            mae=_mean(np.abs(found.errors[-WINDOW:]).tolist()),
            raw_mae=_mean([abs(point.residual) for point in recent]),
            margin=found.margin(sizes, margin and margin + found.shortfall),
            coverage=self._coverage(sizes),
            alarm=reason is not None,
            reason=reason,
            limited=abs(offset) >= found.surface.limit,
            last_sample=last,
            stale_after=self._controls.stale_after or self._stale_after(),
        )

    def _coverage(self, sizes: Float64Array) -> float | None:
        """Returns the share that lay inside the interval that the samples before them gave."""
        times, covered = np.array([each.time for each in self.adaptation.samples]), []
        for sample in self._samples[-WINDOW:]:
            margin = self.adaptation.margin(sizes[times < sample.time], sample.point.margin)
            if margin is not None:
                covered.append(abs(self._miss(sample)) <= margin * sample.shape)
        return _mean(covered)

    def _unusable(self) -> str | None:
        latest = sorted(self._observations, key=lambda each: each.time)[-TOO_MANY_UNUSABLE:]
        usable = {key for value in self._values for key in value.ids}
        if len(latest) < TOO_MANY_UNUSABLE or any(each.id in usable for each in latest):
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
