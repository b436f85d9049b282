"""What is reported of one output's correction, and the tests that raise its drift alarm."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from itertools import pairwise
from typing import Literal, NamedTuple

from sensorserve.common.durations import format_duration
from sensorserve.feedback.correction.bias_filter import STEP_VALUES, BiasFilter
from sensorserve.feedback.correction.loop import FittedCorrection, Sample
from sensorserve.feedback.correction.step_rule import may_have_slipped
from sensorserve.feedback.observation import Step
from sensorserve.model.card import COVERAGE

_SIGNIFICANCE = 1e-5  # For each test. It is small because they are repeated with every lab value.
_CRITICAL_Z = statistics.NormalDist().inv_cdf(1 - _SIGNIFICANCE / 2)
STALE_AT_FIRST = 7 * 86400  # In seconds, until the usual gap between samples is known.
TOO_MANY_UNUSABLE = 10  # In a row.
_TOO_MANY_REFUSED = 10
_CLIP = 3  # In standard deviations, so that a few spikes cannot move the mean far.
# Each lab value adds to the evidence that the intervals fail, or takes from it (a CUSUM test).
_NEAR_MISS, _FAR_MISS, _HIT, _FAILING, _ENDED = 2, 4, -2, 12, 6
_ENDING_HITS = (_ENDED - _FAILING) // _HIT
_FAR_MARGINS = 1.5  # Beyond this many half-widths, a miss is a far one.
JUDGED, _STEP_APART = 30, 10


@dataclass(frozen=True, slots=True)
class Residual:
    """One sample's measured minus uncorrected value, and the correction at that time."""

    time: datetime
    residual: float
    offset: float
    applied: bool


AlarmKind = Literal["sensors", "step", "intervals", "limit", "refused", "unusable", "bias", "stale"]


class Alarm(NamedTuple):
    """An alarm on an asset. It is the same one while its kind and output are, whatever its text."""

    kind: AlarmKind
    output: str | None  # None if it is about the sensors.
    reason: str


@dataclass(frozen=True)
class SensorChange:
    """A lasting change in how the sensors relate to each other, which the checks now allow for."""

    sensors: list[str]
    since: datetime
    reason: str


@dataclass(frozen=True)
class Drift:
    """One output's correction and alarm.

    The offset is the correction at the last sample's readings. The errors are over the last 50
    accepted values, and the coverage over the last 50 whose readings were usable. `stale_after` is
    in seconds. A category or a whole number has no correction, errors or alarm. It has
    `share_right`, of the last 50 values that could be `compared`.
    """

    offset: float
    applied: int
    mae: float | None
    raw_mae: float | None
    margin: float | None
    coverage: float | None
    alarm: bool
    reason: str | None
    limited: bool
    last_sample: datetime | None
    stale_after: float
    stale: bool = False
    share_right: float | None = None
    compared: int | None = None
    alarms: dict[AlarmKind, str] = field(default_factory=dict)  # `reason` joins their texts.
    waiting_step: Step | None = None
    limit: float | None = None  # The operator's, or else the default.

    @staticmethod
    def of_discrete(share_right: float | None, compared: int, stale_after: float) -> "Drift":
        """Returns the report on an output that is never corrected."""
        no_correction = Drift(0.0, 0, None, None, None, None, False, None, False, None, stale_after)
        return replace(no_correction, share_right=share_right, compared=compared)

    @property
    def stale_from(self) -> float:
        """When the correction becomes stale, in seconds since 1970."""
        return self.last_sample.timestamp() + self.stale_after if self.last_sample else math.inf

    def at(self, now: float) -> "Drift":
        """Returns it with a staleness alarm, if the last lab value is too old by `now`."""
        if now <= self.stale_from:
            return self
        why = (
            f"The last applied lab value is from {self.last_sample:%Y-%m-%d %H:%M} UTC, and one is "
            f"expected within {format_duration(self.stale_after)}."
        )
        reason = f"{self.reason} {why}" if self.reason else why
        return replace(
            self, alarm=True, stale=True, reason=reason, alarms=self.alarms | {"stale": why}
        )


def interval_misses(fitted: FittedCorrection, samples: Sequence[Sample]) -> list[float]:
    """Returns the latest samples' errors, each over the half-width that it was served with.

    A step change that is now corrected is left out of its errors, unless it closely follows one.
    """
    samples, misses = samples[-JUDGED - _STEP_APART :], list[float]()
    steps = [i for i, sample in enumerate(samples) if sample.filtered.starts_step]
    lone = (i for last, i in pairwise([-math.inf, *steps]) if i - last > _STEP_APART)
    excused = {i + k for i in lone for k in range(STEP_VALUES) if not fitted.shortfall}
    for i in reversed(range(len(samples))[-JUDGED:]):
        if half_width := fitted.half_width(sample := samples[i], fitted.shortfall):
            error = sample.filtered.error if i in excused else fitted.forecast_error(sample)
            misses.append(abs(error) / half_width)
        if len(misses) == _ENDING_HITS and max(misses) <= 1:
            break  # No earlier one matters.
    return misses[::-1]


def intervals_fail(misses: Sequence[float]) -> str | None:
    """Says so if these errors, each over its half-width, show that the intervals fail just now.

    Three far misses in a row show it, as do six near ones. Three hits in a row end it.
    """
    evidence, fails, first = 0, False, 0
    for i, miss in enumerate(misses):
        first = first if evidence else i
        weight = _HIT if miss <= 1 else _NEAR_MISS if miss <= _FAR_MARGINS else _FAR_MISS
        evidence = min(max(evidence + weight, 0), _FAILING)
        fails = evidence == _FAILING or (fails and evidence > _ENDED)
    if not fails:
        return None
    missed = sum(miss > 1 for miss in misses[first:])
    return f"{missed} of the last {len(misses) - first} lab values missed the 90% interval."


def first_values_alarm(bias_filter: BiasFilter) -> str | None:
    """Says so if an unvalidated model's correction rests on a value that may be mistyped."""
    if not bias_filter.is_warming_up or len(bias_filter.recent) >= STEP_VALUES:
        return None
    for value in bias_filter.recent:
        if may_have_slipped(value.measured, value.residual):
            predicted = value.measured - value.residual
            return (
                f"The correction rests on a lab value of {value.measured:.4g}, where the model "
                f"gives {predicted:.4g}. Check its decimal point and unit, or send more values."
            )
    return None


def filter_alarms(bias_filter: BiasFilter) -> dict[AlarmKind, str]:
    """Returns the alarm on too many outliers, or else on residuals unlike validation's."""
    refused, seen = sum(bool(value.refusal) for value in bias_filter.seen), len(bias_filter.seen)
    if refused >= _TOO_MANY_REFUSED:
        why = f"{refused} of the last {seen} lab values were too far off to be applied."
        return {"refused": why}
    return {"bias": bias} if (bias := _bias_alarm(bias_filter)) else {}


def _bias_alarm(bias_filter: BiasFilter) -> str | None:
    validation, residuals = bias_filter.validation, [value.residual for value in bias_filter.recent]
    if validation is None or not residuals:
        return None
    count, clip = len(residuals), _CLIP * validation.deviation
    # The refit after validation may have removed its bias, so any level between the two is usual.
    low, high = min(0, validation.bias), max(0, validation.bias)
    mean = statistics.fmean(max(low - clip, min(value, high + clip)) for value in residuals)
    if max(low - mean, mean - high) > _CRITICAL_Z * validation.deviation / math.sqrt(count):
        return (
            f"The last {count} lab values differ from the model's own by "
            f"{statistics.fmean(residuals):+.3g} on average, "
            f"against {validation.bias:+.3g} in validation."
        )
    outside = sum(abs(value) > validation.margin for value in residuals)
    if _binomial_tail(outside, count, 1 - COVERAGE) < _SIGNIFICANCE:
        return f"{outside} of the last {count} lab values lie outside the model's own 90% interval."
    return None


def _binomial_tail(hits: int, trials: int, chance: float) -> float:
    return sum(
        math.comb(trials, k) * chance**k * (1 - chance) ** (trials - k)
        for k in range(hits, trials + 1)
    )
