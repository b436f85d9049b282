"""The feedback loop that turns one output's residuals into a correction and an interval.

Each residual passes through the bias filter, and a Gaussian process is fitted to those that the
filter accepts. The service's replay, the backtest and training's choice of settings all run it.
"""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from sensorserve.common.arrays import Float64Array
from sensorserve.feedback.correction.bias_filter import (
    INTERVAL_VALUES,
    STEP_VALUES,
    WINDOW,
    BiasFilter,
    FilteredResidual,
    ValidationResiduals,
)
from sensorserve.feedback.correction.gaussian_process import (
    SAMPLES,
    ResidualGaussianProcess,
    usual_gap,
)
from sensorserve.feedback.correction.step_rule import StepRule, may_have_slipped
from sensorserve.feedback.correction.stuck_values import StuckValues
from sensorserve.inference.correction import CorrectionSurface
from sensorserve.model.card import CorrectionSettings, conformal_index

HISTORY = 500  # How many of an output's latest values count. Older ones have no effect left.


class Sample(NamedTuple):
    """One lab sample that has passed through the bias filter."""

    time: float  # In seconds, or in rows.
    operating_point: Sequence[float] | Float64Array
    relative_width: float  # Of the model's own interval there, as a share of the usual.
    filtered: FilteredResidual
    errors_from: float  # The interval that it was served with rested on no error before this time.


@dataclass(frozen=True)
class FittedCorrection:
    """One output's correction, with the errors that it made on the latest samples."""

    surface: CorrectionSurface
    samples: Sequence[Sample]
    hindcasts: Float64Array  # The correction at each sample, from the values known by then.
    errors: Float64Array  # Each residual minus its hindcast, and minus any step change there.
    window: int = WINDOW  # How many errors make an interval.
    is_frozen: bool = False

    @cached_property
    def shortfall(self) -> float:
        """How far a limit or a freeze keeps the correction from the latest samples."""
        if not self.samples or (math.isinf(self.surface.limit) and not self.is_frozen):
            return 0
        latest = self.samples[-STEP_VALUES:]
        served = self.surface.at(_points(latest))
        if not self.is_frozen and np.abs(served).max() < self.surface.limit:
            return 0
        return float(np.abs(np.median(_residuals(latest) - served)))

    def margin(self, start: float, end: float, fallback: float | None) -> float | None:
        """Returns the conformal half-width for a period's latest errors, if there are enough."""
        times, errors = self._scaled_errors
        latest = errors[bisect_left(times, start) : bisect_left(times, end)][-self.window :]
        if len(latest) < INTERVAL_VALUES:
            return fallback
        margin, recent = _conformal(latest), latest[-INTERVAL_VALUES * self.window // WINDOW :]
        # If the largest errors are all recent, they have grown, and older ones would hide that.
        has_grown = max(latest[: -len(recent)], default=math.inf) <= margin
        return max(margin, _conformal(recent)) if has_grown else margin

    def forecast_error(self, sample: Sample) -> float:
        """Returns the sample's residual minus the correction that was served for it."""
        value = sample.filtered
        hindcast = self._hindcasts.get((sample.time, value.residual))
        return value.forecast_error if hindcast is None else value.residual - hindcast

    def half_width(self, sample: Sample, shortfall: float = 0) -> float | None:
        """Returns that of the interval which the earlier samples gave."""
        fallback = sample.filtered.margin and sample.filtered.margin + shortfall
        margin = self.margin(sample.errors_from, sample.time, fallback)
        return None if margin is None else margin * sample.relative_width

    @cached_property
    def _scaled_errors(self) -> tuple[list[float], list[float]]:
        """The samples' times in order, and their absolute errors over their relative widths."""
        errors = np.abs(self.errors) / [sample.relative_width for sample in self.samples]
        order = (times := _times(self.samples)).argsort(kind="stable")
        return times[order].tolist(), errors[order].tolist()

    @cached_property
    def _hindcasts(self) -> dict[tuple[float, float], float]:
        keys = ((sample.time, sample.filtered.residual) for sample in self.samples)
        return dict(zip(keys, self.hindcasts.tolist(), strict=True))

    def frozen_during(self, later: Sequence[Sample]) -> "FittedCorrection":
        """Adds the errors on samples that came while the correction was frozen."""
        served = self.surface.at(_points(later))
        hindcasts = np.r_[self.hindcasts, served]
        errors = np.r_[self.errors, _residuals(later) - served]
        samples = [*self.samples, *later]
        return FittedCorrection(self.surface, samples, hindcasts, errors, is_frozen=True)


class CorrectionLoop:
    """Takes one output's residuals in time order, and gives the correction that follows."""

    def __init__(
        self, validation: ValidationResiduals | None, rule: StepRule | None = None
    ) -> None:
        self.filter, self._rule, self._stuck = BiasFilter(validation), rule, StuckValues()
        self._errors_from = -math.inf  # When the errors last grew for good.
        self.samples: list[Sample] = []  # The refused ones too.
        self._spread = (validation and validation.margin) or math.inf

    def add(
        self,
        time: float,
        residual: float,
        point: Sequence[float] | Float64Array,
        width: float = 1,
        measured: float = math.nan,
    ) -> None:
        """Takes the next residual, with its operating point and relative interval width."""
        scatter, rule, is_far, is_stuck = self.filter.scatter, self._rule, False, False
        if rule:
            is_confirmed = rule.is_confirmed(time, residual, is_first=not self.filter.recent)
            is_far = not is_confirmed and self._is_far(rule, residual, measured)
            spread = self.filter.spread
            is_stuck = self._stuck.add(measured, residual, spread, is_confirmed=is_confirmed)
        filtered = self.filter.add(residual, measured, is_far=is_far, is_stuck=is_stuck)
        self.samples.append(Sample(time, point, width, filtered, self._errors_from))
        if self.filter.scatter is not scatter:
            self._errors_from = self._samples_of([self.filter.recent[0]])[0].time
            self._spread = max(self._spread, self.filter.margin or 0)

    def margin(self, fitted: FittedCorrection) -> float | None:
        """Returns the interval's half-width after the last sample."""
        own = self.filter.margin  # The filter knows of no limit or freeze.
        return fitted.margin(self._errors_from, math.inf, own and own + fitted.shortfall)

    def waiting(self) -> list[Sample]:
        """Returns the samples of a step that waits for an operator, if one does."""
        return self._samples_of(self.filter.waiting) if self.filter.waiting else []

    def _samples_of(self, values: Sequence[FilteredResidual]) -> list[Sample]:
        """Returns the samples of consecutive values."""
        end = next(
            i for i in range(len(self.samples), 0, -1) if self.samples[i - 1].filtered is values[-1]
        )
        return self.samples[end - len(values) : end]

    def _is_far(self, rule: StepRule, residual: float, measured: float) -> bool:
        if self.filter.is_warming_up and rule.starts_midway and not self.filter.recent:
            return may_have_slipped(measured, residual)  # Its step may have been waiting.
        if self.filter.is_warming_up:  # Any level may be the usual one, but not a sudden zero.
            return measured == 0 != residual and all(v.measured for v in self.filter.recent)
        return rule.is_far(measured, residual, self.filter.offset)

    def applied(self) -> list[Sample]:
        """Returns the latest samples, without those that the filter refused."""
        return [sample for sample in self.samples[-HISTORY:] if not sample.filtered.refusal]

    def fit(
        self, settings: CorrectionSettings | None, delay: float, limit: float = math.inf
    ) -> FittedCorrection:
        """Returns the correction after the last sample. With no settings it is a plain offset.

        Each lab value was known `delay` after its sample. `limit` caps the correction's size.
        """
        surface, samples = CorrectionSurface(self.filter.offset, limit), self.applied()
        if not samples:
            return FittedCorrection(surface, samples, np.empty(0), np.empty(0))
        # The errors of values that wait in the lab together are alike, so an interval needs more.
        waiting = math.ceil(delay / (usual_gap(_times(samples[-WINDOW:])) or math.inf))
        window = WINDOW * max(1, waiting)
        samples = samples[-max(SAMPLES, 2 * window) :]
        times, filtered = _times(samples), [sample.filtered for sample in samples]
        known = np.minimum(times.searchsorted(times - delay, "right"), np.arange(len(times)))
        first_offset = filtered[0].residual - filtered[0].forecast_error
        hindcasts = np.array([first_offset, *(value.offset for value in filtered)])[known]
        # Those that made a step change are taken without it, or they would widen the interval.
        residuals = np.array([v.residual + (v.error - v.forecast_error) for v in filtered])
        if settings is not None and self.filter.validation is not None:
            steps = _step_starts(samples)  # After a step change, it starts afresh at the new level.
            start, level = max([0, len(samples) - SAMPLES, *steps]), self.filter.step_level
            process = self._process(settings, samples[start:], level)
            surface, known = process.surface(level, limit), known[start:] - start
            # Until the process knows a few samples, the filter's offset is the hindcast.
            is_informed = known >= (STEP_VALUES if start or steps else 0)
            np.copyto(hindcasts[start:], level + process.hindcasts(known), where=is_informed)
            np.copyto(residuals[start:], _residuals(samples[start:]), where=is_informed)
        hindcasts = hindcasts.clip(-limit, limit)
        return FittedCorrection(surface, samples, hindcasts, residuals - hindcasts, window)

    def forecasts(
        self, settings: CorrectionSettings, times: Float64Array, points: Float64Array
    ) -> Float64Array:
        """Returns the correction at each time and operating point, from the samples before it.

        It fits once for each step change, not once for each sample, so it is quick enough to
        compare settings. For that, it takes all operating points without `settings.weights`.
        """
        samples, corrections = self.applied(), np.zeros(len(times))
        known, steps = _times(samples).searchsorted(times), _step_starts(samples)
        for start, end in zip([0, *steps], [*steps, len(samples)], strict=True):
            if start < end:
                confirmed = start + (STEP_VALUES if start in steps else 1)
                level = samples[confirmed - 1].filtered.offset if start in steps else 0
                process = self._process(settings, samples[start:end], level, settings.weights)
                later = known >= confirmed
                counts = np.minimum(known[later], end) - start
                weighted = points[later] * settings.weights
                corrections[later] = level + process.forecasts(weighted, counts)
        return corrections

    def _process(
        self,
        settings: CorrectionSettings,
        samples: Sequence[Sample],
        level: float,
        weights: Sequence[float] = (1,),
    ) -> ResidualGaussianProcess:
        points, residuals = _points(samples) * weights, _residuals(samples) - level
        times, offsets = _times(samples), np.array([s.filtered.offset for s in samples]) - level
        return ResidualGaussianProcess(settings, times, points, residuals, offsets, self._spread)


def _conformal(errors: list[float]) -> float:
    return sorted(errors)[conformal_index(len(errors))]


def _times(samples: Sequence[Sample]) -> Float64Array:
    return np.array([sample.time for sample in samples])


def _points(samples: Sequence[Sample]) -> Float64Array:
    return np.array([sample.operating_point for sample in samples])


def _residuals(samples: Sequence[Sample]) -> Float64Array:
    return np.array([sample.filtered.residual for sample in samples])


def _step_starts(samples: Sequence[Sample]) -> list[int]:
    return [i for i, sample in enumerate(samples) if sample.filtered.starts_step]
