"""Decides from a row's own readings whether the unit is running, by a card's `running_when`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from operator import and_
from typing import Any

import numpy as np

from sensorserve.common.arrays import Float64Array, Mask
from sensorserve.common.conditions import ColumnName, Condition, Operand
from sensorserve.model.card import ModelCard, find_input

_Constant = Callable[[float], Any]  # Makes a number comparable with the readings.


@dataclass(frozen=True)
class Verdict:
    """Where a condition holds, and where it fails. A missing reading may leave it neither."""

    holds: Any
    fails: Any

    def __and__(self, other: "Verdict") -> "Verdict":
        return Verdict(self.holds & other.holds, self.fails | other.fails)

    def __or__(self, other: "Verdict") -> "Verdict":
        return Verdict(self.holds | other.holds, self.fails & other.fails)

    def __invert__(self) -> "Verdict":
        return Verdict(self.fails, self.holds)


class RunningCondition:
    """Tests [..., inputs] readings against every condition in a card's `running_when`."""

    def __init__(self, card: ModelCard) -> None:
        self._card, self._conditions = card, [*map(Condition, card.running_when)]
        names = (name for condition in self._conditions for name in condition.columns)
        self._positions = {name: find_input(name, card.inputs) or 0 for name in names}

    @staticmethod
    def of(card: ModelCard) -> "RunningCondition | None":
        """Returns the card's condition, if it has one."""
        return RunningCondition(card) if card.running_when else None

    def test(self, readings: Float64Array) -> Verdict:
        """Returns which rows are of a running unit, and which of a stopped one."""
        marked = self._card.mark_missing(readings)
        return self.test_ranges(marked, marked)

    def test_ranges(self, low: Any, high: Any, constant: _Constant = float) -> Verdict:
        """Returns what is true of all readings from `low` to `high`, which may be tensors."""
        compare = partial(self._compare, partial(self._bounds, low, high, constant))
        verdicts: list[Verdict] = [condition.evaluate(compare) for condition in self._conditions]
        return reduce(and_, verdicts)

    def failed_inputs(self, readings: Float64Array) -> Mask:
        """Returns, for each row, the inputs that are tested by the conditions that it fails."""
        marked, failed = self._card.mark_missing(readings), np.zeros(readings.shape, bool)
        compare = partial(self._compare, partial(self._bounds, marked, marked, float))
        for condition in self._conditions:
            fails = condition.evaluate(compare).fails
            for name in condition.columns:
                failed[..., self._positions[name]] |= fails
        return failed

    @staticmethod
    def _compare(bounds: Callable[..., Any], sign: str, left: Operand, right: Operand) -> Verdict:
        a, b = bounds(left, right), bounds(right, left)
        above, below = Verdict(a[0] > b[1], b[2] >= a[3]), Verdict(b[0] > a[1], a[2] >= b[3])
        if sign in ("<", ">="):
            return below if sign == "<" else ~below
        if sign in (">", "<="):
            return above if sign == ">" else ~above
        return above | below if sign in ("!=", "<>") else ~(above | below)

    def _bounds(
        self, low: Any, high: Any, constant: _Constant, operand: Operand, other: Operand
    ) -> tuple[Any, ...]:
        """Returns an operand's least and greatest value for `>`, and then those for `>=`.

        A reading equals a constant also if it has been rounded to float32 on its way here.
        """
        if isinstance(operand, ColumnName):
            i = self._positions[operand.name]
            return (low[..., i], high[..., i]) * 2
        assert isinstance(other, ColumnName)
        column = self._card.inputs[self._positions[other.name]]
        exact = column.index_of(operand) if isinstance(operand, str) else operand
        with np.errstate(over="ignore"):
            rounded = exact if column.is_discrete else float(np.float32(exact))
        least, greatest = map(constant, sorted((exact, rounded if np.isfinite(rounded) else exact)))
        return least, greatest, greatest, least
