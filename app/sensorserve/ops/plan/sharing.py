"""Finds the work that consecutive windows have in common.

A value's time is that of the latest reading that it depends on. Positions of a step are alike if
they are the same function of the readings up to their times, as those of a causal convolution are
away from its padding. Such a value is worked out once for each time, and kept beside the readings.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from sensorserve.common.arrays import Indices
from sensorserve.ops.plan.expressions import Expression, Ids
from sensorserve.ops.plan.steps import PANEL, padded

_MAX_HISTORY = 1 << 22  # Values in one window of it. A thread holds up to five.


class Shared(NamedTuple):
    """A plan's form for consecutive windows. See Series in csrc/math/plan.h."""

    expressions: list[Expression]  # The shared ones come first, and their ids are inputs'.
    shared_count: int
    window: Ids  # [times, time_slots]
    output: Ids


def share(
    expressions: Sequence[Expression], readings: Ids, output: Ids, id_count: int
) -> Shared | None:
    """Returns the shared form, or None if it saves nothing. `readings` is [times, inputs]."""
    (times, inputs), history = readings.shape, _History(readings, id_count)
    leaders = [history.add(expression) for expression in expressions]
    line = padded(history.slots) | PANEL
    if history.slots == inputs or times * line > _MAX_HISTORY:
        return None

    def moved(ids: Ids, later: Indices | int = 0) -> Ids:
        own = np.maximum(ids, 0)
        kept = id_count + (history.time[own] + later) * line + history.slot[own]
        return np.where((ids >= 0) & (history.slot[own] >= 0), kept, ids)

    def rewritten(expression: Expression, later: Indices | int = 0) -> Expression:
        operands = tuple(moved(operand, later) for operand in expression.operands)
        whole = tuple(map(moved, expression.whole))
        return replace(expression, ids=moved(expression.ids, later), operands=operands, whole=whole)

    shared, rest = [], []
    for expression, positions in zip(expressions, leaders, strict=True):
        if len(positions):
            part = expression.at(positions)
            shared.append(rewritten(part, times - 1 - history.time[part.ids[:, :1]]))
        if (unshared := history.slot[expression.ids[:, 0]] < 0).any():
            rest.append(rewritten(expression.at(unshared)))
    window = id_count + np.arange(times * line).reshape(times, line)
    return Shared(shared + rest, len(shared), window, moved(output))


class _History:
    """Gives each value its time and, if it is shared, its slot in that time's line."""

    def __init__(self, readings: Ids, id_count: int) -> None:
        self.time, self.slot = np.zeros(id_count, np.int64), np.full(id_count, -1)
        self.time[readings], self.slot[readings] = np.indices(readings.shape)
        self.slots: int = readings.shape[1]

    def add(self, expression: Expression) -> Indices:
        """Shares each set of alike positions that has several times, and returns one of each."""
        if not expression.operands or any((operand >= 0).any() for operand in expression.whole):
            return np.zeros(0, np.int64)
        ids = np.concatenate(expression.operands, 1)
        is_constant, own = ids < 0, np.maximum(ids, 0)
        time = np.where(is_constant, 0, self.time[own]).max(1)
        candidates = np.flatnonzero((is_constant | (self.slot[own] >= 0)).all(1))
        # A slot and how far back it is, or a constant's id.
        keys = np.where(is_constant, ids, (time[:, None] - self.time[own] << 32) + self.slot[own])
        table, alike = expression.table, dict[bytes, list[int]]()
        for i in candidates.tolist():
            numbers = table[i].tobytes() if table is not None and len(table) > 1 else b""
            alike.setdefault(keys[i].tobytes() + numbers, []).append(i)
        width, leaders = expression.ids.shape[1], []
        for positions in alike.values():
            if np.ptp(time[positions]):
                first = padded(self.slots) if width >= PANEL else self.slots
                self.slot[expression.ids[positions]] = first + np.arange(width)
                self.time[expression.ids[positions]] = time[positions, None]
                self.slots = first + width
                leaders.append(positions[0])
        return np.array(leaders, np.int64)
