"""Simulates a tag under each way of logging it, with the value that it truly had each minute."""

import numpy as np
import polars as pl

from sensorserve.tables.options import ReadOptions
from sensorserve.tables.reshape.resample import pivot
from sensorserve.tables.table import Field, TagSeries
from sensorserve.tables.time.timeline import Timeline

ROWS = 4000
MINUTES = np.arange(ROWS)


def analog(random):
    """Returns a drifting, noisy reading, to a random number of decimals."""
    waves = (np.sin(MINUTES / random.uniform(10, 200) + random.uniform(0, 6)) for _ in range(3))
    noise = random.normal(0, random.choice([0.003, 0.03, 0.3]), ROWS)
    return (100 + 3 * sum(waves) + noise).round(random.choice([1, 2, 4]))


def set_point(random, steps=1, levels=None):
    """Returns a set point that moves about every four hours, in so many equal steps."""
    truth, start = np.full(ROWS, 2.0), 0
    while (start := start + steps + int(random.exponential(240)) + 5) < ROWS - steps:
        old = truth[start]
        new = random.choice([v for v in levels if v != old]) if levels else random.uniform(1, 3)
        truth[start:] = round(new, 3)
        truth[start : start + steps] = np.linspace(old, new, steps + 1)[1:].round(4)
    return truth


def nudged(random):
    """Returns a set point that is moved by a few presses of a button."""
    presses = np.zeros(ROWS)
    for start in random.choice(ROWS - 10, 15):
        presses[start : start + random.integers(1, 7)] = random.choice([-0.5, 0.5])
    return 50 + presses.cumsum()


def changes(truth):
    return np.diff(truth, prepend=np.nan) != 0


def on_change(truth):
    return changes(truth), truth


def with_previous(truth):
    return changes(truth) | np.roll(changes(truth), -1), truth


def with_heartbeat(truth, beat=120):
    last = np.maximum.accumulate(np.where(changes(truth), MINUTES, 0))
    return (MINUTES - last) % beat == 0, truth


def by_exception(random, rests=True):
    """Returns what a historian keeps of a reading that must move by a deadband."""
    moves = random.normal(0, 0.1, ROWS)
    for start in random.choice(ROWS, 12) if rests else ():
        moves[start : start + random.integers(50, 200)] = 0
    truth = (moves.cumsum() + random.normal(0, 0.01, ROWS)).round(3)
    for i in range(1, ROWS):
        truth[i] = truth[i] if abs(truth[i] - truth[i - 1]) > 0.25 else truth[i - 1]
    return on_change(truth)


def without(random, count, shortest, longest):
    """Returns the minutes that are outside so many failures."""
    logged = np.ones(ROWS, bool)
    for start in random.integers(100, ROWS - longest - 100, count):
        logged[start : start + random.integers(shortest, longest)] = False
    return logged


def lab(random, missed=0.1):
    logged = np.zeros(ROWS, bool)
    due = np.arange(0, ROWS - 20, 60)
    due = (due + random.integers(0, 15, len(due)))[random.random(len(due)) > missed]
    logged[due] = True
    return logged & without(random, 1, 600, 900), analog(random)


LEVELS = [1, 1.5, 2, 2.5, 3]
ON_CHANGE = {
    "ramps": lambda r: on_change(set_point(r, 12, LEVELS)),
    "short ramps to any value": lambda r: on_change(set_point(r, 4)),
    "ramps after the old value": lambda r: with_previous(set_point(r, 12)),
    "ramps with a heartbeat": lambda r: with_heartbeat(set_point(r, 20)),
    "steps between levels": lambda r: on_change(set_point(r, 1, LEVELS)),
    "steps to any value": lambda r: on_change(set_point(r)),
    "nudges": lambda r: on_change(nudged(r)),
    "a switch": lambda r: on_change(set_point(r, 1, [0, 2])),
    "a deadband": by_exception,
}
SCANNED = {
    "dies": lambda r: (r.integers(5, 3000) > MINUTES, analog(r)),
    "fails once": lambda r: (without(r, 1, 20, 2000), analog(r)),
    "fails often": lambda r: (without(r, 40, 5, 100), analog(r)),
    "loses scans": lambda r: (without(r, 2, 50, 500) & (r.random(ROWS) > 0.3), analog(r)),
    "runs in bursts": lambda r: (MINUTES % 240 < 12, analog(r)),
    "a total": lambda r: (without(r, 20, 5, 100), r.uniform(9, 11, ROWS).cumsum().round(1)),
    "a set point": lambda r: (without(r, 5, 50, 300), set_point(r, 12, LEVELS)),
    "a slow scan": lambda r: (without(r, 2, 200, 600) & (MINUTES % 10 == 0), analog(r)),
    "lab results": lab,
}


def resampled(tags, **options):
    """Resamples tags, each given as which minutes are logged and its value in every minute."""
    timeline = Timeline(source="export", columns=("Time",), by_order={})
    series = [
        TagSeries(
            Field(
                name=name, header=name, kind="number", values=pl.Series(truth[logged], dtype=float)
            ),
            timeline.with_times(60.0 * MINUTES[logged]),
        )
        for name, (logged, truth) in tags.items()
    ]
    return pivot("export", series, ReadOptions(**options), hold=True)


def outcome(logged, truth, random):
    """Returns how a tag beside a scanned one is read: "held", "missing", "asked" or "mixed"."""
    field = resampled({"x": (logged, truth), "y": (MINUTES >= 0, analog(random))}).find("x")
    assert field.measured().values.count() == logged.sum()
    if field.doubt:
        return "asked"
    if field.steady and np.array_equal(field.numbers(), truth):
        return "held"
    usual = np.quantile(np.diff(MINUTES[logged]), 0.9, method="lower")
    age = MINUTES - np.maximum.accumulate(np.where(logged, MINUTES, -ROWS))
    stale = np.array_equal(np.isnan(field.numbers()), age > 3 * usual)
    return "missing" if stale and not field.steady else "mixed"
