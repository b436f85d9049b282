"""Finds values that are no readings: sentinels, and wild values far from a column's others."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from sensorserve.common.arrays import Float64Array, Indices, Mask
from sensorserve.tables.columns.relations import (
    MIN_FIT_ROWS,
    Readings,
    is_scattered,
    present,
    runs_of,
)
from sensorserve.tables.columns.roles import NotAnInput, why_not_an_input
from sensorserve.tables.options import NOT_MISSING, ReadOptions
from sensorserve.tables.table import Field, Table, rows_by_asset

_CODE = re.compile(
    r"-?9{3,}(\.9+)?|-99(\.9+)?|-200|-9998|-8888|-?[67]999|-?3276[678]|6553[45]"
    r"|-?3276\.[78]|6553\.5|-?327\.6[78]|655\.35|-?214748364[78]|4294967295"
)
_HUGE = 1e20
_MAX_CODE_CHARACTERS = 12
_FAR_RANGES = 3  # A value is far if the gap before it is this many times the others' range.
_ABSURD_RANGES = 1000
_MIN_DISTINCT = 10  # A column with no more values than this is a state or a set point.
_MIN_STATE_ROWS, _MANY_ROWS = 5, 1000
_RARE_SHARE, _MAX_SCATTERED_SHARE = 0.05, 0.4


@dataclass(frozen=True)
class Sentinel:
    """A value that seems to mean "no reading" in one column."""

    column: str
    value: float
    count: int


@dataclass(frozen=True)
class WildValues:
    """The different values of one column that lie far beyond one end of its others."""

    column: str
    values: Float64Array  # Sorted.
    count: int
    low: float  # The range of the others.
    high: float


def likely_sentinels(table: Table, options: ReadOptions) -> list[Sentinel]:
    """Returns the sentinels in a table's readings, where no target is known."""
    real = said_to_be_real(table, options)
    fields = [field for field in table.fields if is_reading(field) or _is_sparse(field)]
    order = np.concatenate(list(rows_by_asset(table).values()))
    readings = Readings({f.name: replace(f, doubt=None).numbers()[order] for f in fields})
    codes = find_codes(readings)
    found = codes + find_far_values(without(readings, codes))[0]
    return [sentinel for sentinel in found if sentinel.column not in real]


def is_reading(field: Field) -> bool:
    """Returns whether a column holds measurements that could be an input."""
    return not (field.fault or field.discrete or why_not_an_input(field))


def _is_sparse(field: Field) -> bool:
    reasons = NotAnInput.MOSTLY_MISSING, NotAnInput.CONSTANT
    return not (field.fault or field.discrete) and why_not_an_input(field) in reasons


def find_codes(readings: Readings) -> list[Sentinel]:
    """Returns the codes that loggers are known to use, where one stands apart or piles up."""
    found = []
    for name, column in readings.columns.items():
        values, counts = np.unique(present(column), return_counts=True)
        is_code = _are_codes(values)
        rest, rest_counts = values[~is_code], counts[~is_code]
        found += [
            Sentinel(name, float(value), int(count))
            for value, count in zip(values[is_code], counts[is_code], strict=True)
            if _is_out_of_place(value, count, rest, rest_counts)
        ]
    return found


def find_far_values(readings: Readings) -> tuple[list[Sentinel], list[WildValues]]:
    """Returns the repeated and the wild values that are far from their column's others.

    Those that the other columns show to be a real state of the process are left out.
    """
    sentinels, wild, suspects = [], [], list[WildValues]()
    for name, column in readings.columns.items():
        values, counts = np.unique(present(column), return_counts=True)
        if _has_stray_minus_one(column, values):
            suspects.append(WildValues(name, values[:1], int(counts[0]), values[1], values[-1]))
        elif len(values) > 1:
            groups = list(_far_groups(name, values, counts))
            suspects += groups or _second_cluster(name, values, counts, readings)
    far = {name: np.zeros(len(column), bool) for name, column in readings.columns.items()}
    for group in suspects:
        far[group.column] |= np.isin(readings.columns[group.column], group.values)
    for group in suspects:
        if not _is_fault(group, readings, far):
            continue
        if len(group.values) == 1 and (group.count > 2 or group.values[0] in (0, -1)):
            sentinels.append(Sentinel(group.column, float(group.values[0]), group.count))
        else:
            wild.append(group)
    return sentinels, wild


def without(readings: Readings, found: Iterable[Sentinel | WildValues]) -> Readings:
    """Returns the readings with these values missing."""
    columns = dict(readings.columns)
    for fault in found:
        values = fault.value if isinstance(fault, Sentinel) else fault.values
        column = columns[fault.column]
        columns[fault.column] = np.where(np.isin(column, values), np.nan, column)
    return replace(readings, columns=columns)


def said_to_be_real(table: Table, options: ReadOptions) -> set[str]:
    """Returns the names of the columns that --missing none covers."""
    if NOT_MISSING in map(str.lower, options.missing):
        return {field.name for field in table.fields}
    names = (name for name, value in options.missing_by_column() if value.lower() == NOT_MISSING)
    return {field.name for name in names if (field := table.get(name))}


def advise(sentinels: Iterable[Sentinel], table: Table) -> dict[str, list[str]]:
    """Returns a sentence about each value, with the words of the flags that make it missing."""
    by_value: dict[str, list[Sentinel]] = {}
    for sentinel in sentinels:
        by_value.setdefault(value_text(sentinel.value), []).append(sentinel)
    advice = {}
    for text, found in by_value.items():
        places = ", ".join(f"{s.column!r} ({count_of(s.count, 'row')})" for s in found)
        flags = [text] if _is_never_real(found, table) else [f"{s.column}={text}" for s in found]
        sentence = f"{text} looks like a sentinel in {places}."
        advice[sentence] = [word for flag in flags for word in ("--missing", flag)]
    return advice


def value_text(value: float) -> str:
    """Returns the shortest text that --missing takes for this value, which may be a float32's."""
    if value.is_integer() and abs(value) < 1e15:
        return str(int(value))
    with np.errstate(over="ignore"):
        single = np.float32(value)
    return str(single) if float(single) == value else repr(value)


def count_of(count: int, noun: str) -> str:
    """Returns a count with its noun, such as "1 row" or "1,200 rows"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _are_codes(values: Float64Array) -> Mask:
    sizes = np.abs(values)
    is_code = sizes >= _HUGE
    if is_code.sum() > _MIN_DISTINCT:  # The column's readings are that large.
        return np.zeros(len(values), bool)
    # Few values are near a code, and only those are turned into text.
    nines = 10.0 ** np.arange(2, _MAX_CODE_CHARACTERS)
    others = [200, 327.67, 655.35, 3276.7, 6553.5, 6999, 7999, 8888, 32767, 65535, 2**31, 2**32]
    for size in (*nines, *others):
        for sign in (-1, 1):
            first, end = np.searchsorted(values, [sign * size - 2.5, sign * size + 2.5])
            for i in first + np.flatnonzero(_has_few_decimals(values[first:end])):
                is_code[i] = bool(_CODE.fullmatch(value_text(float(values[i]))))
    return is_code


def _has_few_decimals(values: Float64Array) -> Mask:
    """Returns which values have up to four decimals, as a float64 or as a float32."""
    return np.asarray(values.round(4).astype(np.float32) == values.astype(np.float32))


def _is_out_of_place(code: float, count: int, rest: Float64Array, counts: Indices) -> bool:
    """Returns whether a known code is far from the column's other values, or piles up."""
    if not len(rest) or abs(code) >= _HUGE:
        return True
    first, last = _body(rest)
    distance = max(rest[first] - code, code - rest[last])
    if len(rest) <= _MIN_DISTINCT:
        return bool(distance > _FAR_RANGES * (rest[last] - rest[first]))
    if distance > _spread(rest[first : last + 1]) or code < 0 <= rest[first]:
        return True
    at = np.searchsorted(rest, code)
    neighbours = counts[max(at - 5, 0) : at + 5]
    could_be_set = abs(code) < 999 and distance < abs(code) / 2  # As a set point of -200 could.
    return bool(count > 5 * neighbours.max() + 5 and not could_be_set)


def _spread(values: Float64Array) -> float:
    """Returns the range of the central 80% of these sorted values."""
    tail = len(values) // 10
    return float(values[-1 - tail] - values[tail])


def _body(values: Float64Array) -> tuple[int, int]:
    """Returns the first and last of the sorted, distinct values that no wide gap sets apart.

    A heavy tail has wide gaps of its own, so the longer the tail, the wider a gap must be.
    """
    tail = max(len(values) // 10, min(2, (len(values) - 3) // 2), 0)
    low, high = values[tail], values[-1 - tail]
    if low == high:
        return 0, len(values) - 1

    def reach(outwards: Float64Array, other_end: float) -> int:
        ranges = np.abs(outwards[:-1] - other_end)
        with np.errstate(over="ignore"):
            widest = ranges * np.maximum(_FAR_RANGES, 1.5 * ranges / (high - low))
        return int(np.argmax(np.append(np.abs(np.diff(outwards)) > widest, True)))

    # Each end is judged against the centre first, and then against the whole of the other side.
    first, last = tail, len(values) - 1 - tail
    for _ in range(2):
        first = tail - reach(values[tail::-1], values[last])
        last = len(values) - 1 - tail + reach(values[-1 - tail :], values[first])
    return first, last


def _without_spikes(values: Float64Array, counts: Indices) -> Indices:
    """Returns the first and last value that are no spike, where spikes of all sizes leave no gap.

    They count only in a column with light tails, whose standard deviation they more than double.
    """
    shares = np.cumsum(counts) / counts.sum()
    low, lower, upper, high = values[np.searchsorted(shares, [0.025, 0.1, 0.9, 0.975])]
    width, whole = high - low, np.array([0, len(values) - 1])
    if len(values) < 100 or not 0 < width <= 2.3 * (upper - lower):
        return whole
    near = np.abs(values - np.clip(values, low, high)) <= 5 * width
    scaled = np.clip((values - low) / width, -1e9, 1e9)
    if np.cov(scaled, fweights=counts) <= 4 * np.cov(scaled[near], fweights=counts[near]):
        return whole
    first, end = np.searchsorted(values, [low - width, high + width])
    return np.array([first, end - 1])


def _far_groups(name: str, values: Float64Array, counts: Indices) -> Iterator[WildValues]:
    """Yields each far value that repeats, and the other far values at each end."""
    first, last = _body(values)
    first, last = first + _without_spikes(values[first : last + 1], counts[first : last + 1])
    if last - first >= _MIN_DISTINCT and _is_lone_zero(values[first : last + 1], counts[first:]):
        first += 1
    body = slice(first, last + 1)
    first += _is_lone_pile(values[body], counts[body])
    last -= _is_lone_pile(values[body][::-1], counts[body][::-1])
    low, high = float(values[first]), float(values[last])
    for side in (np.arange(first), np.arange(last + 1, len(values))):
        if last - first < _MIN_DISTINCT:  # Another level is no fault, unless it is absurd.
            side = side[np.abs(values[side] - low) > 100 * max(high - low, abs(low), abs(high))]
        elif counts.sum() < _MANY_ROWS and counts[side].sum() < 3:  # The range is less certain.
            gaps = np.abs(values[side] - np.clip(values[side], low, high))
            side = side[gaps > 2 * _FAR_RANGES * (high - low)]
        repeats = (counts[side] >= max(3, counts[side].sum() / 10)) | np.isin(values[side], (0, -1))
        for group in (*side[repeats, None], side[~repeats]):
            if len(group):
                yield WildValues(name, values[group], int(counts[group].sum()), low, high)


def _second_cluster(
    name: str, values: Float64Array, counts: Indices, readings: Readings
) -> list[WildValues]:
    """Returns the smaller of two clusters that are far apart, however many values it has.

    A burnt-out sensor or a change of unit gives one. A target's counts if the inputs explain the
    other cluster, and cannot tell the two apart.
    """
    cut = int(np.argmax(values[1:] / 2 - values[:-1] / 2)) + 1
    sides = np.split(np.arange(len(values)), [cut])
    odd, usual = sorted(sides, key=lambda side: counts[side].sum())
    width, is_target = max(np.ptp(values[side]) for side in sides), name in readings.targets
    is_far = values[cut] - values[cut - 1] > (1 if is_target else _FAR_RANGES) * width
    count = int(counts[odd].sum())
    if not is_far or len(usual) <= _MIN_DISTINCT or len(odd) < 2 or count < MIN_FIT_ROWS:
        return []
    if is_target:
        rows, rest = (np.isin(readings.columns[name], values[side]) for side in (odd, usual))
        error, spread = (readings.error(name, each, rest, rest) for each in (readings.inputs, []))
        is_lasting = count >= _MIN_STATE_ROWS * len(runs_of(rows[rows | rest]))
        if not (is_lasting and error < spread / 2) or readings.can_tell(rows, rest):
            return []
    return [WildValues(name, values[odd], count, *values[usual[[0, -1]]].tolist())]


def _has_stray_minus_one(column: Float64Array, values: Float64Array) -> bool:
    """Returns whether a positive set point, which has these values, is -1 for a row at a time."""
    is_set_point = 2 < len(values) <= _MIN_DISTINCT + 1
    return is_set_point and values[0] == -1 and values[1] > 0 and is_scattered(column == -1, column)


def _is_lone_zero(values: Float64Array, counts: Indices) -> bool:
    """Returns whether the lowest value is a 0 or a -1 that stands apart, though it is not far."""
    gap, width = values[1] - values[0], values[-1] - values[1]
    if values[0] == -1 and gap >= 1:
        is_pile = counts[0] >= 3 and gap > 10 * (values[_MIN_DISTINCT] - values[1])
        return bool(is_pile or gap > width)
    return bool(values[0] == 0 and gap > width)


def _is_lone_pile(values: Float64Array, counts: Indices) -> bool:
    """Returns whether the first value repeats, further from the others than they are wide."""
    if len(values) < 5 * _MIN_DISTINCT or counts[0] < 5 * np.median(counts):
        return False
    return bool(abs(values[1] - values[0]) > abs(values[-1] - values[1]))


def _is_fault(group: WildValues, readings: Readings, far: Mapping[str, Mask]) -> bool:
    """Returns whether far values are a sensor's fault, as opposed to a state of the process."""
    name, column = group.column, readings.columns[group.column]
    distance = np.abs(group.values - group.low).min()
    size = max(group.high - group.low, abs(group.low), abs(group.high))
    if group.count < _MIN_STATE_ROWS or distance > _ABSURD_RANGES * size:
        return True
    rows, usual = np.isin(column, group.values), ~far[name] & ~np.isnan(column)
    share = group.count / (group.count + usual.sum())
    scattered = share < _MAX_SCATTERED_SHARE and is_scattered(rows, column)
    # Columns that fail together do not vouch for each other.
    failing = {
        other
        for other in readings.columns
        if far[other][rows].mean() > 0.5
        and (scattered or np.isin(readings.sample(other, rows), group.values).all())
    }
    others = [other for other in readings.columns if other != name and other not in failing]
    if any(readings.is_shifted(o, rows, usual) or readings.is_held(o, rows, usual) for o in others):
        return False
    if name in readings.targets:
        return True
    matters = False  # Whether a target depends on the column, and yet took no notice.
    for target in readings.targets or readings.closest_to(name, usual):
        if target in others:
            inputs = [other for other in others if other not in readings.targets]
            inputs = [o for o in inputs if np.isnan(readings.columns[o][rows]).mean() < 0.25]
            blind = readings.error(target, inputs, usual, usual)
            if readings.error(target, inputs, usual, rows) > 3 * blind:
                return False
            matters |= blind > 1.5 * readings.error(target, [*inputs, name], usual, usual)
    if len(group.values) > 1:
        return scattered or matters or share < _RARE_SHARE / 5
    return bool(group.values[0] or scattered or matters or share < _RARE_SHARE)


def _is_never_real(found: list[Sentinel], table: Table) -> bool:
    """Returns whether the value can be missing in every column, so that no flag need name one."""
    value, named = found[0].value, {sentinel.column for sentinel in found}
    if abs(value) >= _HUGE:
        return True
    if value > -999 or not _CODE.fullmatch(value_text(value)):
        return False
    others = (f.values for f in table.fields if f.kind == "number" and f.name not in named)
    return not any(((v < value / 2) & ~v.is_in([value])).sum() > 0 for v in others)
