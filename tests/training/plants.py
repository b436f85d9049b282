"""Simulated plants to train on, as columns."""

import numpy as np


def plant(rows, seed=0):
    """`twin` is a second sensor for `a`; `b` has none."""
    random = np.random.default_rng(seed)
    a, b, twin, noise = random.normal(size=(4, rows))
    return {"a": 1000 + a, "twin": a + twin / 20, "b": b, "y": 50 + 3 * a + b * b + noise / 3}


def as_rows(columns):
    table = np.column_stack(list(columns.values()))
    return table[:, :-1], table[:, -1:]


def clock(minutes):
    return np.datetime64("2024-03-01T00:00") + np.asarray(minutes)


def delayed(rows, seed=0, delay=6):
    """y rises by 2 with `a`, `delay` rows later, and at once falls by 1 with `b`."""
    a, b, noise = np.random.default_rng(seed).normal(size=(3, rows))
    return {"Time": clock(range(rows)), "a": a, "b": b, "y": 2 * np.roll(a, delay) - b + noise / 10}
