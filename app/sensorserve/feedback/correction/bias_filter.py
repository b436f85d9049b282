"""Follows one output's residuals, measured minus predicted, in time order.

The offset is an exponential average in which no single value can pull far. The constants were
chosen with benchmarks/filter_settings.py.
"""

import bisect
import math
import statistics
from collections import deque
from dataclasses import dataclass, replace

from sensorserve.model.card import ModelCard, conformal_index

GAIN = 0.3
PULL = 0.5  # The most that one error counts for, in spreads.
WINDOW = 50  # The values that count as recent.
_PLAUSIBLE_SPREADS = 3.0  # Beyond this many spreads, a value is implausible.
STEP_VALUES = 3  # So many implausible values in a row, if they agree, are a real step.
_MEDIAN_VALUES = 5  # With no validation, the offset is the median of so many first values.
INTERVAL_VALUES = 20  # For an interval that one wild value cannot set.
_MARGIN_INDEX = [conformal_index(count) for count in range(WINDOW + 1)]


@dataclass(frozen=True)
class ValidationResiduals:
    """What an output's residuals were in validation."""

    bias: float
    deviation: float
    margin: float

    @staticmethod
    def of(card: ModelCard, output: int) -> "ValidationResiduals | None":
        found = card.accuracy and card.accuracy.outputs.get(card.outputs[output].name)
        if not found or card.margins is None:
            return None
        # A product overflows to infinity, where a power would raise.
        deviation = math.sqrt(max(0, (found.rmse - found.bias) * (found.rmse + found.bias)))
        return ValidationResiduals(-found.bias, deviation, card.margins.complete[output])


@dataclass(slots=True)
class Point:
    residual: float
    error: float  # What was left of it after the offset of the time.
    margin: float | None  # Of the time.
    offset: float  # After it.
    miss: float  # The same as `error`, but never revised with hindsight.
    refusal: str | None = None
    starts_step: bool = False

    def without_hindsight(self) -> "Point":
        return replace(self, error=self.miss)


class BiasFilter:
    """Estimates one output's offset and interval from its residuals."""

    def __init__(self, validation: ValidationResiduals | None) -> None:
        self.validation = validation
        self.offset = 0.0
        self.step_level = 0.0  # The offset just after the last step.
        self.margin = validation.margin if validation else None
        self.recent: deque[Point] = deque(maxlen=WINDOW)  # Only those that were applied.
        self.seen: deque[Point] = deque(maxlen=WINDOW)  # The refused ones too.
        self._refused_run: list[Point] = []
        self._sizes: list[float] = []  # Of the recent errors, in order.

    def add(self, residual: float) -> Point:
        """Takes the next residual. If it is refused, the values that follow may lift that."""
        error, spread = residual - self.offset, self._spread()
        plausible = _PLAUSIBLE_SPREADS * spread
        point = Point(residual, error, self.margin, self.offset, error)
        self.seen.append(point)
        if self.validation is None and len(self.recent) < _MEDIAN_VALUES:
            self._begin(point)
            return point
        if abs(error) <= plausible:
            self.offset += GAIN * max(-PULL * spread, min(error, PULL * spread))
            self._apply([point])
            return point
        self._refused_run = run = [*self._refused_run, point][-STEP_VALUES:]
        step = statistics.median(each.error for each in run)
        leeway = min(max(plausible, abs(step) / 4), abs(step))
        if len(run) == STEP_VALUES and all(abs(each.error - step) < leeway for each in run):
            self.offset += step
            self.step_level, run[0].starts_step = self.offset, True
            for each in run:  # The step is corrected now, so it must not widen the intervals.
                each.error -= step
            self._apply(run)
        else:
            point.refusal = (
                f"It is {abs(error):.4g} {'above' if error > 0 else 'below'} the corrected "
                f"prediction, and at most {plausible:.4g} is plausible. Check its decimal "
                f"point and unit. If {STEP_VALUES} such values in a row agree, they are applied."
            )
        return point

    def _begin(self, point: Point) -> None:
        """Takes one of the first values of an unvalidated model. Medians outvote a wild one."""
        self.recent.append(point)
        self.offset = point.offset = statistics.median(each.residual for each in self.recent)
        for each in self.recent:
            each.error = each.residual - self.offset
        self._sizes = sorted(abs(each.error) for each in self.recent)
        if len(self.recent) == _MEDIAN_VALUES:
            self.margin = 4 * statistics.median(self._sizes)

    @property
    def plausible(self) -> float:
        """The farthest from the offset that a value is applied at once."""
        return _PLAUSIBLE_SPREADS * self._spread()

    def _spread(self) -> float:
        """Returns the margin, or validation's if more, lest a quiet spell shut real values out."""
        return max(self.margin or 0, self.validation.margin if self.validation else 0) or math.inf

    def _apply(self, points: list[Point]) -> None:
        self._refused_run = []
        points[-1].offset = self.offset
        recent, sizes = self.recent, self._sizes
        for point in points:
            point.refusal = None
            if len(recent) == WINDOW:
                del sizes[bisect.bisect_left(sizes, abs(recent[0].error))]
            recent.append(point)
            bisect.insort(sizes, abs(point.error))
        if len(sizes) >= INTERVAL_VALUES:
            self.margin = sizes[_MARGIN_INDEX[len(sizes)]]
