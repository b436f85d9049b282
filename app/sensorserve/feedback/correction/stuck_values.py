"""Finds an analyser that repeats one value while the predictions move.

Applied, such values would teach the correction to cancel the model.
"""

import math

from sensorserve.feedback.correction.bias_filter import PLAUSIBLE_SPREADS, STEP_VALUES

_USUAL_VALUES = 10  # The fewest that show how often the lab's values repeat by chance.


class StuckValues:
    """Follows the runs of equal values among one output's lab values, in time order."""

    def __init__(self) -> None:
        self._value, self._low, self._high = math.nan, math.inf, -math.inf
        self._count = self._run = self._longest = 0
        self._is_stuck = False

    def add(self, measured: float, residual: float, spread: float, *, is_confirmed: bool) -> bool:
        """Returns whether the value is stuck. Once one is, so is the rest of its run."""
        if measured != self._value or is_confirmed:
            if is_confirmed or not self._is_stuck:
                self._longest = max(self._longest, self._run)
            self._low, self._high, self._is_stuck = residual, residual, False
        self._run = self._run + 1 if measured == self._value else 1
        self._value, self._count = measured, self._count + 1
        self._low, self._high = min(self._low, residual), max(self._high, residual)
        moved = (self._high - self._low) / spread
        is_long = self._count - self._run >= _USUAL_VALUES and self._run > 1.5 * self._longest + 3
        # No one offset makes all of them plausible.
        self._is_stuck |= self._run >= STEP_VALUES and moved > 2 * PLAUSIBLE_SPREADS
        # A true value may well stay at zero for long.
        self._is_stuck |= is_long and moved > 1 and measured != 0
        return self._is_stuck
