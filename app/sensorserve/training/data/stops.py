"""Finds the rows in which the plant stood still, and those in which its logger or a sensor did."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import numpy as np

from sensorserve.common.arrays import Float64Array, Mask
from sensorserve.tables.columns.relations import (
    MIN_FIT_ROWS,
    Readings,
    find_stuck,
    is_scattered,
    present,
    runs_of,
)

_MIN_STOP_ROWS, _MIN_FROZEN_ROWS = 4, 20
_MIN_EXPECTED_TARGETS = 10
_OFF = 0.1  # A column is off within this share of the way from its stopped to its running level.
_CLEAR = 3  # One error is clearly above another at this many times its size.


@dataclass(frozen=True)
class Stop:
    """The rows in which one asset is stopped, however many periods they make up."""

    rows: Mask
    with_ramps: Mask  # Those rows, and the rows of slowing down and starting up around them.
    changed: list[str]  # The inputs that leave their running range, the clearest first.


def find_stop(readings: Readings) -> Stop | None:
    """Returns the rows in which an input falls away and the other columns show a stop."""
    total = len(next(iter(readings.columns.values())))
    rows, ramps, changed = np.zeros(total, bool), np.zeros(total, bool), dict[str, None]()
    falls = [fall for name in readings.inputs for fall in _falls(name, readings.columns[name])]
    judged: list[Mask] = []
    for fall in sorted(falls, key=lambda fall: (not fall.to_zero, fall.is_switch)):
        if any((fall.off ^ earlier).sum() < fall.off.sum() / 50 for earlier in judged):
            continue
        judged.append(fall.off)
        if 2 * (fall.off & ramps).sum() > fall.off.sum():
            continue
        moved = [n for n in readings.inputs if readings.is_shifted(n, fall.off, fall.on)]
        if _is_stop(fall, [name for name in moved if name != fall.column], readings):
            rows |= fall.off
            ramps |= _with_ramps(fall, moved, readings)
            changed |= dict.fromkeys([fall.column, *moved])
    return Stop(rows, ramps, list(changed)) if changed else None


def find_frozen(readings: Readings) -> Mask:
    """Returns the rows of each long run in which no input changes, though two usually do."""
    names = readings.inputs if len(readings.inputs) > 1 else list(readings.columns)
    columns = [readings.columns[name] for name in names]
    moves = [np.nan_to_num(np.diff(x, prepend=np.nan)) != 0 for x in columns]
    frozen = np.zeros(len(columns[0]), bool)
    repeats = np.sum([np.diff(x, prepend=np.nan) == 0 for x in columns], axis=0)
    runs = runs_of((repeats > 1) & ~np.any(moves, axis=0))
    for first, end in runs[runs[:, 1] - runs[:, 0] >= _MIN_FROZEN_ROWS]:
        frozen[first:end] = True
    lively = sum(
        moved[~frozen].sum() > max(0.8 * np.count_nonzero(~np.isnan(x[~frozen])), MIN_FIT_ROWS)
        for moved, x in zip(moves, columns, strict=True)
    )
    return frozen & (lively > 1)


def find_stuck_inputs(readings: Readings, running: Mask) -> dict[str, Mask]:
    """Returns each input's long runs of one value, in which a target shows that it really moved.

    A valve that is put in manual leaves a target that still follows the inputs.
    """
    inputs, found = readings.inputs, {}
    stuck = {n: find_stuck(np.where(running, x, np.nan)) for n, x in readings.columns.items()}
    usual = running & ~np.any(list(stuck.values()), axis=0)
    for name, target in product((name for name in inputs if stuck[name].any()), readings.targets):
        rows, others = stuck[name] & ~stuck[target], [other for other in inputs if other != name]
        if len(readings.sample(target, rows)) < MIN_FIT_ROWS:
            continue
        limit = _CLEAR * readings.error(target, inputs, usual, usual)
        matters = readings.error(target, others, usual, usual) > limit
        if matters and readings.error(target, inputs, usual, rows) > limit:
            found[name] = stuck[name]
    return found


@dataclass(frozen=True)
class _Fall:
    """The rows in which a column rests far below its running level."""

    column: str
    off: Mask
    on: Mask
    to_zero: bool
    is_switch: bool  # It has one running value, so it is no input once the stop is removed.
    is_gradual: bool  # It spends long between the two levels, as sunshine does.


def _falls(name: str, column: Float64Array) -> Iterator[_Fall]:
    """Yields the column's fall to zero, and that to another level under half of the running one."""
    sizes = np.abs(column)
    if len(distinct := np.unique(present(sizes))) < 2:
        return
    top = np.quantile(distinct, 0.99, method="lower" if len(distinct) > 2 else "higher")
    level = np.median(sizes[sizes > top / 2])
    low = sizes[sizes < level / 2]
    if len(low) < _MIN_STOP_ROWS:
        return
    for rest in dict.fromkeys((0.0, float(np.median(low)))):
        share = (sizes - rest) / (level - rest)
        off, on = share <= _OFF, share >= 0.5
        ramp = np.count_nonzero((share > _OFF) & (share <= 2 * _OFF))
        if off.sum() < max(_MIN_STOP_ROWS, 2 * ramp) or on.sum() < MIN_FIT_ROWS:
            continue
        centre = np.median(column[off])
        noise = np.median(np.abs(column[off] - centre))
        to_zero = not rest and abs(centre) <= max(level / 25, 4 * noise)
        is_gradual = np.count_nonzero((share > _OFF) & ~on) > min(0.12 * on.sum(), 10 * off.sum())
        yield _Fall(name, off, on, bool(to_zero), not np.ptp(column[on]), bool(is_gradual))


def _is_stop(fall: _Fall, moved: list[str], readings: Readings) -> bool:
    """Returns whether the other columns show the fall to be a stop. `moved` have left their range.

    A spare pump, a grade or a load level leaves a target that still follows the inputs.
    """
    off, on, inputs, targets = fall.off, fall.on, readings.inputs, readings.targets
    fallen = [name for name in moved if _level(readings, name, off, on) < 0.5]
    all_zero = not any(readings.sample(name, off).any() for name in (fall.column, *fallen))
    if all_zero and is_scattered(off, readings.columns[fall.column]):
        return False  # Those are lost readings.
    if fall.is_gradual and not any(_breaks_the_trend(fall, t, readings) for t in targets):
        return False
    if any(_is_held(fall, target, readings) for target in targets):
        return True
    if not fall.to_zero:
        return False
    others = [name for name in inputs if name != fall.column]
    if any(_is_erratic(fall, target, others, readings) for target in targets):
        return True
    if any(_is_zero_or_missing(fall, target, readings) for target in targets):
        return True
    if fallen and len(moved) > max(1, len(others) / 2):
        return True
    steady = [name for name in others if name not in moved]
    return bool(fallen) and not all(_carries_on(fall, t, steady, readings) for t in targets)


def _level(readings: Readings, name: str, off: Mask, on: Mask) -> float:
    """Returns the size of a column's median when off, as a share of that when on."""
    stopped, running = (abs(float(np.median(readings.sample(name, rows)))) for rows in (off, on))
    return stopped / running if running else np.inf


def _breaks_the_trend(fall: _Fall, target: str, readings: Readings) -> bool:
    """Returns whether the target is not where the running rows lead, as the column nears zero."""
    x, y = np.abs(readings.columns[fall.column]), readings.columns[target]
    known = ~np.isnan(x + y)
    near = known & ~fall.off
    if min(near.sum(), fall.off.sum()) < MIN_FIT_ROWS or not (known & fall.off).any():
        return False
    lower = near & (x <= np.median(x[near]))
    trend = np.linalg.lstsq(np.column_stack([x[lower], np.ones(lower.sum())]), y[lower])[0]
    expected = trend @ [np.median(x[fall.off]), 1]
    return bool(abs(np.median(y[known & fall.off]) - expected) > np.std(y[near]))


def _is_held(fall: _Fall, target: str, readings: Readings) -> bool:
    """Returns whether the target keeps a value while off, which it seldom has while running."""
    if not readings.is_held(target, fall.off, fall.on):
        return False
    value = np.median(readings.sample(target, fall.off))
    return bool(np.mean(readings.sample(target, fall.on) == value) < 0.2)


def _is_erratic(fall: _Fall, target: str, others: list[str], readings: Readings) -> bool:
    """Returns whether the other inputs explain the target while running, and not while off."""
    if fall.off.sum() > fall.on.sum():  # So few running rows may show only part of the process.
        return False
    error = readings.error(target, others, fall.off, fall.off)
    unexplained = error > 0.7 * readings.error(target, [], fall.off, fall.off)
    return unexplained and error > _CLEAR * readings.error(target, others, fall.on, fall.on)


def _is_zero_or_missing(fall: _Fall, target: str, readings: Readings) -> bool:
    known = ~np.isnan(readings.columns[target])
    expected = known[fall.on].mean() * fall.off.sum()
    if expected >= _MIN_EXPECTED_TARGETS and known[fall.off].sum() <= expected / 5:
        return True
    shifted = readings.is_shifted(target, fall.off, fall.on)
    return shifted and _level(readings, target, fall.off, fall.on) <= _OFF


def _carries_on(fall: _Fall, target: str, steady: list[str], readings: Readings) -> bool:
    """Returns whether the target follows the inputs about as well while off as while running."""
    off, on, inputs = fall.off, fall.on, readings.inputs
    limit = _CLEAR * readings.error(target, inputs, on, on)
    if readings.error(target, steady, on, off) <= limit:
        return True
    spread = readings.error(target, [], on, on)
    is_near = readings.error(target, [], on, off) < 15 * spread  # As another grade would be.
    varies = readings.error(target, [], off, off) > spread / 4
    return is_near and varies and readings.error(target, inputs, off, off) <= limit


def _with_ramps(fall: _Fall, moved: list[str], readings: Readings) -> Mask:
    """Extends each stop both ways, until every column that moved is back among its usual values.

    A ramp is taken to last at most four times as long as its first three quarters do.
    """
    marked, index = fall.off.copy(), np.arange(len(fall.off))
    last = np.maximum.accumulate(np.where(fall.off, index, -np.inf))
    following = np.minimum.accumulate(np.where(fall.off, index, np.inf)[::-1])[::-1]
    distance = np.minimum(index - last, following - index)
    for name in {fall.column, *moved}:
        stopped = np.median(readings.sample(name, fall.off))
        running = np.quantile(readings.sample(name, fall.on), [0.25, 0.75])
        span = running[np.abs(running - stopped).argmin()] - stopped
        share = (readings.columns[name] - stopped) / (span or 1)
        away = fall.off | ~(share >= 1)
        run, side = np.cumsum(~away), np.cumsum(~away | fall.off)
        lengths = np.bincount(side, weights=~fall.off & (share < 0.75))
        marked |= away & np.isin(run, run[fall.off]) & (distance <= 4 * lengths[side])
    return marked
