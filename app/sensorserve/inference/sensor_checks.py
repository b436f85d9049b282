"""Finds frozen, spiking and inconsistent sensors, by the limits in a model's card.

A sensor's residual is its reading minus its best linear estimate from the rest of its row.
"""

from copy import copy
from functools import cached_property
from typing import NamedTuple

import numpy as np

from sensorserve.common.arrays import Codes, Float64Array, Indices, Mask
from sensorserve.inference.result import FROZEN, INCONSISTENT, SPIKE
from sensorserve.inference.scaling import fill_gaps
from sensorserve.inference.windows import Series, starts_after_stops
from sensorserve.model.card import SPIKE_ROWS, ModelCard, SensorLimits
from sensorserve.model.running import RunningCondition

_CLEAR_SPIKE = 2  # Times the limit. A smaller one may be real, so it is flagged but kept.
_SUSPECT_MARGIN = 9  # A sensor whose squared score is this near the highest is named too.
_MOST_FAULTS = 2  # If a row is inconsistent even without this many, the plant has changed.
_MAX_DEVIATIONS = 1e6
_VALUES_AT_ONCE = 1 << 19


class CheckedSeries(NamedTuple):
    """Readings after the sensor checks, and the faults found."""

    series: Series  # With NaN in place of each reading that is clearly faulty.
    faults: Codes  # [readings, inputs]: the code of the latest fault in each answer's window.


class Allowance(NamedTuple):
    """A lasting change in one asset's sensors. Both are by input, in standard deviations."""

    shift: Float64Array  # It is taken off the readings before they are checked.
    limits: Float64Array  # For the residuals, in place of the card's.


class Residuals:
    """Standardises readings, and compares each with the others of its row."""

    def __init__(self, card: ModelCard) -> None:
        self._centre = np.array([column.centre for column in card.inputs])
        # An endless spread keeps whole numbers and categories out of every residual.
        spreads = [np.inf if c.is_discrete else c.spread or c.scale for c in card.inputs]
        self._spread = np.array(spreads)
        self._precision = None if card.precision is None else np.array(card.precision)
        # What each residual's deviation was in training.
        self.deviations = np.ones(len(card.inputs))
        if self._precision is not None:
            self.deviations = np.diag(self._precision) ** -0.5

    @np.errstate(over="ignore")
    def standardised(self, readings: Float64Array) -> Float64Array:
        """Returns the readings in standard deviations from their centres."""
        deviations = (readings - self._centre) / self._spread
        return np.asarray(deviations.clip(-_MAX_DEVIATIONS, _MAX_DEVIATIONS))

    def __call__(self, standardised: Float64Array) -> Float64Array:
        """Returns each reading's residual. A missing reading has none."""
        if self._precision is None:
            return standardised
        filled = standardised.astype(np.float32, order="C")
        fill_gaps(filled, self._precision)
        weighted = np.einsum("ri,ji->rj", filled.astype(float), self._precision)
        return np.where(np.isnan(standardised), np.nan, weighted * self.deviations**2)

    def readings_with(self, residuals: Float64Array) -> Float64Array:
        """Returns the standardised rows that have these residuals."""
        if self._covariance is None:
            return residuals
        return np.asarray(np.einsum("ri,ij->rj", residuals / self.deviations**2, self._covariance))

    @cached_property
    def _covariance(self) -> Float64Array | None:
        return None if self._precision is None else np.linalg.inv(self._precision)


def repeat_counts(readings: Float64Array, reach: Indices | None = None) -> Indices:
    """Returns how many readings in a row, up to and with each, have had its value.

    A missing one does not end the run. With `reach`, only that many earlier rows count.
    """
    at, known = np.arange(len(readings))[:, None], ~np.isnan(readings)
    held = np.take_along_axis(readings, np.maximum.accumulate(at * known), 0)
    changed = np.ones(readings.shape, bool)
    changed[1:] = held[1:] != held[:-1]
    start, counts = np.maximum.accumulate(at * changed), known.cumsum(axis=0)
    start = start if reach is None else np.maximum(start, at - reach)
    return np.asarray((counts - np.take_along_axis(counts - known, start, 0)) * known)


def median_jumps(values: Float64Array) -> Float64Array:
    """Returns each value minus the median of the three before it.

    If some of those are missing, it is its distance from the range of the others.
    """
    jumps = np.full(values.shape, np.nan)
    if len(values) > SPIKE_ROWS:
        a, b, c, latest = values[:-3], values[1:-2], values[2:-1], values[3:]
        median = np.maximum(np.minimum(a, b), np.minimum(np.maximum(a, b), c))
        nearest = latest.clip(np.fmin(np.fmin(a, b), c), np.fmax(np.fmax(a, b), c))
        jumps[3:] = latest - np.where(np.isnan(median), nearest, median)
    return jumps


class SensorChecks:
    """Applies a card's sensor limits to readings."""

    def __init__(self, card: ModelCard, limits: SensorLimits) -> None:
        self._card, self._residuals = card, Residuals(card)
        table = np.array([limits.repeats, limits.steps, limits.residuals], float)
        self._repeats, self._steps, self._limits = np.where(np.isnan(table), np.inf, table)
        self._repeats[[column.steady for column in card.inputs]] = np.inf
        self._running = RunningCondition.of(card)
        self._reach = np.array([2 * (limit or 0) for limit in limits.repeats])

    def without_frozen(self) -> "SensorChecks":
        """Returns the same checks, but none for frozen sensors."""
        others = copy(self)
        others._repeats = np.full(len(self._repeats), np.inf)
        return others

    def without_inconsistent(self) -> "SensorChecks":
        """Returns the checks for frozen sensors and spikes alone."""
        others = copy(self)
        others._limits = np.full(len(self._limits), np.inf)
        return others

    @property
    def residual_limits(self) -> Float64Array:
        """Each input's limit, which is endless if the others do not predict it."""
        return np.asarray(self._limits)

    def residuals(self, readings: Float64Array) -> Float64Array:
        """Returns each reading's residual. A missing one, or a stopped unit's, has none."""
        x = self._residuals.standardised(given := self._card.mark_missing(readings))
        if self._running:
            x[self._running.test(given).fails] = np.nan
        return self._residuals(x)

    def suspects(self, residuals: Float64Array) -> Mask:
        """Returns the sensors whose shift best explains each row of residuals."""
        x = self._residuals.readings_with(residuals)
        return self._isolate_faults(x, residuals, self._limits)[0]

    def allowance(self, residuals: Float64Array, limits: Float64Array) -> Allowance:
        """Returns the allowance that makes these residuals the usual ones."""
        return Allowance(self._residuals.readings_with(residuals[None])[0], limits)

    def __call__(
        self,
        history: Float64Array | None,
        readings: Float64Array,
        allowance: Allowance | None = None,
    ) -> CheckedSeries:
        """Checks the readings. With no history and no window, each row is checked by itself.

        A stopped unit's row is left as it is, and no check reaches back across it.
        """
        card = self._card
        consecutive, back = history is not None or card.window > 1, card.rows_back(checked=True)
        earlier = readings[:0] if history is None else history[max(0, len(history) - back) :]
        given = card.mark_missing(np.concatenate([earlier, readings]))
        rows, codes = given.copy(), np.zeros(given.shape, np.uint8)
        stopped = self._running.test(given).fails if self._running else np.zeros(len(given), bool)
        since = np.arange(len(given)) - starts_after_stops(stopped)
        given[stopped] = np.nan
        step = max(back + 1, _VALUES_AT_ONCE // rows.shape[1])
        for first in range(0, len(rows), step):
            start, part = max(0, first - back), slice(first, first + step)
            seen = slice(start, part.stop)
            part_codes, faulty = self._faults(
                given[seen], since[seen], allowance, consecutive=consecutive
            )
            codes[part] = part_codes[first - start :]
            rows[part][faulty[first - start :] & ~stopped[part, None]] = np.nan
        if card.window > 1 and codes.any():
            at = np.arange(len(codes), dtype=np.int32)[:, None]
            latest = np.maximum.accumulate(at * (codes > 0))
            latest[:, card.latest_only] = at
            in_window = at - latest <= np.minimum(since, card.window - 1)[:, None]
            codes = np.take_along_axis(codes, latest, 0) * in_window
        return CheckedSeries((rows[: len(earlier)], rows[len(earlier) :]), codes[len(earlier) :])

    def _faults(
        self, rows: Float64Array, since: Indices, allowance: Allowance | None, *, consecutive: bool
    ) -> tuple[Codes, Mask]:
        """Returns each reading's code, and whether it is clearly faulty.

        `since` is how many earlier rows each row may be compared with.
        """
        x, codes = self._residuals.standardised(rows), np.zeros(rows.shape, np.uint8)
        limits = self._limits
        if allowance:
            x, limits = x - allowance.shift, allowance.limits
        if consecutive:
            frozen = repeat_counts(rows, np.minimum(self._reach, since[:, None])) > self._repeats
            codes[frozen], x[frozen] = FROZEN, np.nan
        residuals = self._residuals(x)
        if consecutive and self._find_spikes(x, residuals, codes, since):
            residuals = self._residuals(x)
        if len(odd := np.flatnonzero((np.abs(residuals) > limits).any(axis=1))):
            named, x[odd] = self._isolate_faults(x[odd], residuals[odd], limits)
            codes[odd] = np.where(named & (codes[odd] == 0), INCONSISTENT, codes[odd])
        return codes, np.isnan(x)

    def _find_spikes(
        self, x: Float64Array, residuals: Float64Array, codes: Codes, since: Indices
    ) -> bool:
        """Flags each row's worst spike, and blanks it in `x` if it is clear.

        A change of load moves the readings but not the residuals, and a spike moves correlated
        sensors' residuals but not their readings. So a spike is where both have moved.
        """
        jumps = median_jumps(residuals)
        jumps[since < SPIKE_ROWS] = np.nan
        if not (beyond := np.abs(jumps) > self._steps).any():
            return False
        beyond &= median_jumps(x) * np.sign(jumps) > np.abs(jumps) / 2
        rows = np.flatnonzero(beyond.any(axis=1))
        sizes = np.where(beyond[rows], np.abs(jumps[rows]), 0)
        worst = (sizes / self._residuals.deviations).argmax(axis=1)
        codes[rows, worst] = SPIKE
        clear = np.abs(jumps[rows, worst]) > _CLEAR_SPIKE * self._steps[worst]
        x[rows[clear], worst[clear]] = np.nan
        return bool(clear.any())

    def _isolate_faults(
        self, x: Float64Array, residuals: Float64Array, limits: Float64Array
    ) -> tuple[Mask, Float64Array]:
        """Returns the suspects in rows that are inconsistent, and the rows without the clear ones.

        The likeliest is the one whose absence brings the row nearest to those of training.
        """
        named, blanked = np.zeros(x.shape, bool), x.copy()
        inconsistent, clear, rows = np.ones(len(x), bool), np.ones(len(x), bool), np.arange(len(x))
        for _ in range(_MOST_FAULTS):
            scores = np.nan_to_num(residuals / self._residuals.deviations) ** 2
            threshold = np.maximum(scores.max(axis=1, keepdims=True) - _SUSPECT_MARGIN, 0)
            suspects = inconsistent[:, None] & (scores > threshold)
            named |= suspects
            clear &= suspects.sum(axis=1) <= 1
            blanked[rows[inconsistent], scores.argmax(axis=1)[inconsistent]] = np.nan
            residuals = self._residuals(blanked)
            inconsistent &= (np.abs(residuals) > limits).any(axis=1)
            if not inconsistent.any():
                break
        return named, np.where((clear & ~inconsistent)[:, None], blanked, x)
