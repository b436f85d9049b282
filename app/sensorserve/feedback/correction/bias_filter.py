"""Estimates an output's offset from its residuals (measured minus predicted), refusing outliers.

The offset is an exponential moving average of clipped errors. The "spread" is the half-width of
the 90% interval. The constants were chosen with benchmarks/filter_settings.py.
"""

import bisect
import math
import statistics
from collections import deque
from dataclasses import dataclass

from sensorserve.model.card import ModelCard, conformal_index

GAIN = 0.3
PULL = 0.5  # Each error is clipped to this many spreads.
WINDOW = 50  # How many values count as recent.
STEP_VALUES = 3  # This many outliers in a row are a step change, if they agree.
INTERVAL_VALUES = 20  # The fewest errors that make an interval, so that no outlier can set it.
PLAUSIBLE_SPREADS = 3.0  # A larger error is an outlier.
# The errors have grown for good after this many outliers, or steps, among the last so many values.
_SCATTERED, _SCATTERED_AMONG, _STEPS, _STEPS_AMONG = 5, 12, 3, 20
_MEDIAN_VALUES = 5  # Without validation, the offset starts as the median of this many values.
_MARGIN_INDEX = [conformal_index(count) for count in range(WINDOW + 1)]


@dataclass(frozen=True)
class ValidationResiduals:
    """The mean, standard deviation and 90% half-width of an output's residuals in validation."""

    bias: float
    deviation: float
    margin: float

    @staticmethod
    def of(card: ModelCard, output: int) -> "ValidationResiduals | None":
        """Reads them from the card. It returns None if the model was never validated."""
        errors = card.accuracy and card.accuracy.outputs.get(card.outputs[output].name)
        if not errors or card.margins is None:
            return None
        # A product overflows to infinity, where a power would raise.
        deviation = math.sqrt(max(0, (errors.rmse - errors.bias) * (errors.rmse + errors.bias)))
        return ValidationResiduals(-errors.bias, deviation, card.margins.complete[output])


@dataclass(slots=True)
class FilteredResidual:
    """One residual, and what the filter made of it."""

    residual: float
    forecast_error: float  # The residual minus the offset before it.
    error: float  # The same, but revised if it turns out to be part of a step change.
    margin: float | None  # Before it.
    offset: float  # After it.
    refusal: str | None = None  # Why it is not applied.
    measured: float = math.nan
    is_far: bool = False  # Whether it takes an operator to believe it, if it is an outlier.
    is_stuck: bool = False
    starts_step: bool = False


class BiasFilter:
    """Tracks one output's offset and interval as its residuals arrive in time order."""

    def __init__(self, validation: ValidationResiduals | None) -> None:
        self.validation = validation
        self.offset = 0.0
        self.step_level = 0.0  # The offset just after the last step change.
        self.margin = validation.margin if validation else None
        self.recent: deque[FilteredResidual] = deque(maxlen=WINDOW)  # Only the applied ones.
        self.seen: deque[FilteredResidual] = deque(maxlen=WINDOW)  # The refused ones too.
        self.waiting: list[FilteredResidual] = []  # A step of far values, until a usual one comes.
        self.scatter: FilteredResidual | None = None  # The first value since the errors last grew.
        self._outliers: list[FilteredResidual] = []  # The latest, if they came in a row.
        self._sorted_errors: list[float] = []  # The recent ones' absolute values.

    @property
    def plausible(self) -> float:
        """The largest error that is applied at once."""
        return PLAUSIBLE_SPREADS * self.spread

    @property
    def is_warming_up(self) -> bool:
        """Whether it has nothing yet to tell an outlier by."""
        return self.validation is None and len(self.recent) < _MEDIAN_VALUES

    def add(
        self,
        residual: float,
        measured: float = math.nan,
        *,
        is_far: bool = False,
        is_stuck: bool = False,
    ) -> FilteredResidual:
        """Takes the next residual. A refusal is lifted if the next ones show a lasting change."""
        error, spread = residual - self.offset, self.spread
        new = FilteredResidual(residual, error, error, self.margin, self.offset)
        new.measured, new.is_far, new.is_stuck = measured, is_far or is_stuck, is_stuck
        self.seen.append(new)
        if self.is_warming_up:
            (self._add_outlier if is_far else self._warm_up)(new)
        elif abs(error) <= PLAUSIBLE_SPREADS * spread and not is_stuck:
            self.offset += GAIN * max(-PULL * spread, min(error, PULL * spread))
            self._apply([new])
        else:
            self._add_outlier(new)
        return new

    def _warm_up(self, new: FilteredResidual) -> None:
        """Takes one of an unvalidated model's first values. Medians outvote an outlier."""
        self._outliers, self.waiting = [], []
        self.recent.append(new)
        self.offset = new.offset = statistics.median(value.residual for value in self.recent)
        for value in self.recent:
            value.error = value.residual - self.offset
        self._sorted_errors = sorted(abs(value.error) for value in self.recent)
        if len(self.recent) == _MEDIAN_VALUES:
            self.margin = 4 * statistics.median(self._sorted_errors)

    def _add_outlier(self, new: FilteredResidual) -> None:
        """Refuses the value, unless it completes a step change or shows that the errors grew."""
        self._outliers = run = [*self._outliers, new][-STEP_VALUES:]
        step = statistics.median(value.error for value in run)
        tolerance = min(max(self.plausible, abs(step) / 4), abs(step))
        is_step = len(run) == STEP_VALUES and all(abs(v.error - step) < tolerance for v in run)
        are_equal = sum(value.measured == new.measured for value in run) == STEP_VALUES
        if new.is_stuck or ((is_step or are_equal) and sum(value.is_far for value in run) > 1):
            goes_on = self.waiting and self.waiting[-1] is run[-2]
            self.waiting = [*self.waiting, new] if goes_on else run
            why = f"It is part of a step of {step:+.4g}, which is too large to be applied"
            if new.is_stuck:
                why = "The value stays the same while the predictions move, so it is not applied"
            for value in run:
                value.refusal = f"{why} until an operator confirms it with confirm_step."
        elif not new.is_far and (scattered := self._scattered(is_step=is_step)):
            self._restart(scattered)
        elif is_step:
            self.offset += step
            self.step_level, run[0].starts_step = self.offset, True
            for value in run:  # The step is corrected now, so it must not widen the intervals.
                value.error -= step
            self._apply(run)
        else:
            bound = "" if self.is_warming_up else f", and at most {self.plausible:.4g} is plausible"
            fate = "wait for an operator" if new.is_far else "are applied"
            new.refusal = (
                f"It is {abs(new.error):.4g} {'above' if new.error > 0 else 'below'} the corrected "
                f"prediction{bound}. Check its decimal point and unit. "
                f"If {STEP_VALUES} such values in a row agree, they {fate}."
            )

    def _scattered(self, *, is_step: bool) -> list[FilteredResidual]:
        """Returns the values since the errors grew, if outliers or steps now keep coming."""
        latest = [value for value in self.seen if not (value.is_far and value.refusal)]
        latest = latest[-(_STEPS_AMONG if is_step else _SCATTERED_AMONG) :]
        signs = [i for i, v in enumerate(latest) if (v.starts_step if is_step else v.refusal)]
        return latest[signs[0] :] if len(signs) + 1 >= (_STEPS if is_step else _SCATTERED) else []

    def _restart(self, values: list[FilteredResidual]) -> None:
        """Forgets the earlier errors, and takes the offset and the spread from these values."""
        self.offset = self.step_level = statistics.median(value.residual for value in values)
        for value in values:
            value.error, value.starts_step = value.residual - self.offset, value is values[0]
        self.recent.clear()
        self.scatter, self._sorted_errors = values[0], []
        self._apply(values)

    @property
    def spread(self) -> float:
        """Is never below validation's, or a quiet spell would make real values into outliers."""
        return max(self.margin or 0, self.validation.margin if self.validation else 0) or math.inf

    def _apply(self, values: list[FilteredResidual]) -> None:
        self._outliers, self.waiting = [], []
        values[-1].offset = self.offset
        recent, errors = self.recent, self._sorted_errors
        for value in values:
            value.refusal = None
            if len(recent) == WINDOW:
                del errors[bisect.bisect_left(errors, abs(recent[0].error))]
            recent.append(value)
            bisect.insort(errors, abs(value.error))
        if len(errors) >= INTERVAL_VALUES:
            self.margin = errors[_MARGIN_INDEX[len(errors)]]
        elif self.scatter:
            self.margin = errors[-1]
