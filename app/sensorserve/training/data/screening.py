"""Halts training on sentinels, wild values and stopped periods, and says which flags to give."""

import math
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from sensorserve.common.arrays import Float64Array, Indices, Mask
from sensorserve.errors import SensorserveError
from sensorserve.tables.columns.relations import Readings, present, runs_of
from sensorserve.tables.columns.sentinels import (
    WildValues,
    advise,
    count_of,
    find_codes,
    find_far_values,
    is_reading,
    said_to_be_real,
    value_text,
    without,
)
from sensorserve.tables.options import NOT_MISSING, ReadOptions
from sensorserve.tables.reshape.concat import History
from sensorserve.tables.select.held_targets import KEEP_HELD_HINT, blank_held_targets
from sensorserve.tables.table import Field, Table, rows_by_asset
from sensorserve.training.data.dataset import MIN_ROWS
from sensorserve.training.data.stops import Stop, find_frozen, find_stop, find_stuck_inputs

_MAX_LISTED = 5
_MAX_WILD_FLAGS = 3
_BARE_NAME = re.compile(r"(?!(?i:and|or|not|true|false)$)[A-Za-z_]\w*")

_Advice = dict[str, list[str]]  # Each finding, and the words of the flags that put it right.


def screen(
    history: History,
    inputs: Sequence[str],
    targets: Sequence[str],
    options: ReadOptions,
    *,
    keep_stopped: bool = False,
    can_select: bool = True,
) -> None:
    """Raises one error for all that would spoil a model of these columns in the kept rows.

    A command that lacks --where passes `can_select=False`, and is halted only by --missing's cases.
    """
    rows, find = _Rows.of(history), history.table.find
    used = rows.readings([*map(find, inputs)], [find(name).measured() for name in targets])
    codes = find_codes(used)
    used, real = without(used, codes), said_to_be_real(history.table, options)
    # A column that is no input may be the only one to show a stop plainly.
    names = set(used.columns)
    spare = [f for f in history.table.fields if f.name not in names and is_reading(f)]
    witnesses = rows.readings(spare, [])
    witnesses = without(witnesses, find_codes(witnesses))
    everything = Readings(used.columns | witnesses.columns, used.targets)
    stop = rows.find_stop(everything)
    running = ~stop.with_ramps if stop else np.ones(len(rows.positions), bool)
    frozen = rows.find_frozen(used) & running
    sentinels, wild = find_far_values(used.take(running & ~frozen))

    periods: _Advice = {}
    if can_select and not keep_stopped:
        if stop:
            cleaned = without(everything, [*sentinels, *wild])
            periods, left = _advise_on_stop(stop, everything, cleaned, names, rows)
            if left.any():  # The ends of ramps will be trained on.
                sentinels, wild = find_far_values(used.take((running | left) & ~frozen))
        if frozen.any():
            periods |= _advise_on_frozen(frozen, used, rows)
        sound = without(used, [*sentinels, *wild])
        for name, stuck in find_stuck_inputs(sound, running & ~frozen).items():
            periods |= _advise_on_stuck(name, stuck, used, rows)
    values = advise((s for s in codes + sentinels if s.column not in real), history.table)
    for group in (group for group in wild if group.column not in real):
        values |= _advise_on_wild(group, group.column in used.targets, can_select)
    if values or periods:
        raise _refusal(values, periods)


def without_held_targets(
    history: History, targets: Sequence[str], *, keep_stuck: bool
) -> tuple[History, list[str]]:
    """Leaves out the targets' copied values, with notes. It refuses a target with too few left."""
    history, notes = blank_held_targets(history, targets, keep_stuck=keep_stuck)
    for name, note in notes.items():
        count = len(present(history.table.find(name).numbers()[history.kept]))
        if count < MIN_ROWS:
            raise SensorserveError(
                f"{note} That leaves {count_of(count, 'result')}, and training needs {MIN_ROWS}.",
                hint=KEEP_HELD_HINT,
            )
    return history, [f"{note} {KEEP_HELD_HINT}" for note in notes.values()]


def _refusal(values: _Advice, periods: _Advice) -> SensorserveError:
    advice = values | periods
    words = [word for flags in advice.values() for word in flags]
    if_real = [f"--missing {NOT_MISSING}"] * bool(values) + ["--keep-stopped"] * bool(periods)
    return SensorserveError(
        "\n  ".join(["This data would spoil the model.", *advice]),
        hint=f"\nTo leave that out, add:\n  {shlex.join(words)}\n"
        f"If it is real, and the model should learn it, add instead:\n  {' '.join(if_real)}",
    )


@dataclass(frozen=True)
class _Rows:
    """The kept rows, by asset and then by time."""

    history: History
    positions: Indices
    assets: dict[str, slice]

    @classmethod
    def of(cls, history: History) -> "_Rows":
        kept = {a: rows[history.kept[rows]] for a, rows in rows_by_asset(history.table).items()}
        kept = {asset: rows for asset, rows in kept.items() if len(rows)}
        ends = np.cumsum([0, *map(len, kept.values())]).tolist()
        slices = dict(zip(kept, map(slice, ends, ends[1:]), strict=False))
        return cls(history, np.concatenate(list(kept.values())), slices)

    @property
    def table(self) -> Table:
        return self.history.table

    def readings(self, inputs: Sequence[Field], targets: Sequence[Field]) -> Readings:
        fields = [field for field in (*inputs, *targets) if not field.discrete]
        in_order = len(self.positions) == self.table.rows and len(self.assets) == 1
        columns = {f.name: f.numbers()[slice(None) if in_order else self.positions] for f in fields}
        return Readings(columns, tuple(f.name for f in targets if not f.discrete))

    def find_stop(self, readings: Readings) -> Stop | None:
        """Searches each asset, since their levels differ, and then all, for one that never ran."""
        rows, ramps = np.zeros((2, len(self.positions)), bool)
        changed = dict[str, None]()
        for part in self.assets.values() if readings.columns else ():
            if stop := find_stop(readings.take(part)):
                rows[part], ramps[part] = stop.rows, stop.with_ramps
                changed |= dict.fromkeys(stop.changed)
        if len(self.assets) > 1 and (stop := find_stop(readings.take(rest := ~ramps))):
            rows[rest] = ramps[rest] = stop.rows
            changed |= dict.fromkeys(stop.changed)
        return Stop(rows, ramps, list(changed)) if changed else None

    def find_frozen(self, readings: Readings) -> Mask:
        if not readings.columns:
            return np.zeros(len(self.positions), bool)
        return np.concatenate([find_frozen(readings.take(part)) for part in self.assets.values()])

    def periods(self, marked: Mask) -> Iterator[tuple[str, Indices]]:
        """Yields the asset, and the first and last row in the table, of each marked run."""
        for asset, part in self.assets.items():
            for ends in runs_of(marked[part]) - [0, 1]:
                yield asset, self.positions[part][ends]

    def times(self, rows: Indices) -> list[str] | None:
        timeline = self.table.timeline
        if timeline is None or timeline.seconds is None or np.isnan(timeline.seconds[rows]).any():
            return None
        return timeline.as_text(timeline.seconds[rows]).to_list()

    def describe(self, marked: Mask) -> str:
        """Returns how many rows are marked, and the times or numbers of the first few runs."""
        periods, texts = list(self.periods(marked)), []
        for asset, ends in periods[:_MAX_LISTED]:
            first, last = self.times(ends) or [f"row {n + 1:,}" for n in self.history.order[ends]]
            text = first if first == last else f"{first} to {last}"
            texts.append(f"{asset!r} {text}" if self.table.assets is not None else text)
        more = f"; and {len(periods) - len(texts):,} more" * (len(periods) > len(texts))
        return f"{count_of(int(marked.sum()), 'row')} ({'; '.join(texts)}{more})"


def _advise_on_wild(group: WildValues, is_target: bool, can_select: bool) -> _Advice:
    is_high = group.values[0] > group.high
    sentence = (
        f"{group.column!r} has {count_of(group.count, 'value')} far from all its others, such as "
        f"{group.values[-1 if is_high else 0]:.10g}. The others are from {group.low:.6g} to "
        f"{group.high:.6g}."
    )
    # A lab's target may be a mean of replicates, which is in no cell for --missing to match.
    if len(group.values) <= _MAX_WILD_FLAGS and not (is_target and can_select):
        flags = [f"{group.column}={value_text(float(value))}" for value in group.values]
        return {sentence: [word for flag in flags for word in ("--missing", flag)]}
    if not can_select:
        return {}
    width = group.high - group.low or abs(group.high) or 1
    edge, sign = (group.high, 1) if is_high else (group.low, -1)
    gap = min(np.abs(group.values - edge).min(), 4 * width)
    limit = _roundest(*sorted((edge + sign * gap / 4, edge + sign * gap * 3 / 4)))
    return {sentence: ["--where", _condition(group.column, "<" if is_high else ">", limit)]}


def _advise_on_stop(
    stop: Stop, readings: Readings, cleaned: Readings, inputs: set[str], rows: _Rows
) -> tuple[_Advice, Mask]:
    """Chooses limits on inputs, or else on other columns. Returns the ramps' rows that pass too."""
    running, left, conditions = ~stop.with_ramps, stop.with_ramps.copy(), []
    limits = {}
    for name in stop.changed:
        if len(usual := present(cleaned.columns[name][running])):
            limits[name] = _limit(name, readings.columns[name], usual, stop)
    varying = {n for n in limits if np.ptp(present(cleaned.columns[n][running]))}
    for name in sorted(limits, key=lambda name: name not in inputs or name not in varying):
        condition, removed = limits[name]
        needed = (left & stop.rows).any() or name in inputs & varying
        if needed and (left & removed).any():
            conditions += ["--where", condition]
            left &= ~removed
    shown = [
        f"{name!r} is about {np.median(here):.3g} against {np.median(there):.3g}"
        for name in stop.changed[:3]
        if len(here := readings.sample(name, stop.rows))
        and len(there := readings.sample(name, running))
    ]
    sentence = f"The plant looks stopped in {rows.describe(stop.rows)}: {', '.join(shown)}."
    if (left & stop.rows).sum() > stop.rows.sum() / 10:  # No one limit fits all the assets.
        conditions += _exclusions(left & stop.rows, readings, rows)
    return {sentence: conditions}, left & ~stop.rows


def _limit(name: str, column: Float64Array, usual: Float64Array, stop: Stop) -> tuple[str, Mask]:
    """Returns a condition that the running values meet, and the rows that fail it."""
    stopped = present(column[stop.rows])
    sign = 1 if not len(stopped) or np.median(stopped) < np.median(usual) else -1
    signed, edge = sign * column, float((sign * usual).min())
    margin = float(np.ptp(usual)) / 20 or abs(edge) / 20
    beyond = signed[stop.with_ramps & (signed < edge - margin)]
    nearest = float(beyond.max()) if len(beyond) else edge - margin
    quarter = (edge - nearest) / 4
    limit = _roundest(nearest + quarter, edge - quarter)
    return _condition(name, ">" if sign > 0 else "<", sign * limit), signed <= limit


def _advise_on_frozen(frozen: Mask, readings: Readings, rows: _Rows) -> _Advice:
    sentence = f"The logger looks frozen in {rows.describe(frozen)}: no input changes."
    return {sentence: _exclusions(frozen, readings, rows)}


def _advise_on_stuck(name: str, stuck: Mask, readings: Readings, rows: _Rows) -> _Advice:
    sentence = f"{name!r} looks stuck in {rows.describe(stuck)}: the target moves as if it changed."
    return {sentence: _exclusions(stuck, Readings({name: readings.columns[name]}), rows)}


def _exclusions(marked: Mask, readings: Readings, rows: _Rows) -> list[str]:
    """Returns flags that remove the marked runs by their dates or, with none, by their values."""
    timeline, flags = rows.table.timeline, dict[tuple[str, str], None]()
    has_dates = timeline is not None and timeline.kind == "dates" and not timeline.join_fault
    place = np.empty(rows.table.rows, np.intp)
    place[rows.positions] = np.arange(len(rows.positions))
    for _, ends in rows.periods(marked):
        if has_dates and (times := rows.times(ends)):
            flags["--exclude-period", "..".join(times)] = None
            continue
        row = place[ends[0]]
        names = [n for n, x in readings.columns.items() if not np.isnan(x[row])]
        names.sort(key=lambda name: -len(np.unique(readings.sample(name, ~marked))))
        tests = [_condition(name, "!=", float(readings.columns[name][row])) for name in names[:2]]
        flags["--where", " or ".join(tests)] = None
    return [word for flag in flags for word in flag]


def _condition(name: str, sign: str, value: float) -> str:
    column = name if _BARE_NAME.fullmatch(name) else f"`{name}`"
    return f"{column} {sign} {repr(value + 0.0).removesuffix('.0')}"


def _roundest(low: float, high: float) -> float:
    """Returns a number from `low` to `high` that has few digits."""
    if low >= high or low <= 0 <= high:
        return min(max(low, 0.0), high)
    exponent = math.ceil(math.log10(max(abs(low), abs(high))))
    for power in range(exponent, exponent - 16, -1):
        for step in (5 * 10.0**power, 10.0**power):
            if low <= (value := round(round((low + high) / 2 / step) * step, -power)) <= high:
                return float(value)
    return float(low + high) / 2
