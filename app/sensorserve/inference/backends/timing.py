"""Times a model's paths, and works out which is the fastest at each batch size."""

import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

Timings = dict[int, float]  # Microseconds for a batch, by its rows.

_TIMED_ROWS = [4**power for power in range(8)]
_ROUTED_ROWS = sorted({round(2 ** (step / 4)) for step in range(65)})
_ROUNDS = 5
_MOST_VALUES = 1 << 21  # In a timed batch.
_LONGEST_US = 20_000  # A path that takes this long is not timed on more rows.
_HANDOVER_US = 100  # What it costs to pass a batch from the event loop to a thread, and back.
_CLEAR_GAIN = 0.9  # Less of a gain than this is noise.


def time_paths(
    paths: Mapping[str, Callable[[NDArray[Any]], object]], samples: NDArray[Any]
) -> dict[str, Timings]:
    """Returns each path's best time at each size. They take turns, so that noise hits all."""
    timings: dict[str, Timings] = {name: {} for name in paths}
    for rows in _TIMED_ROWS:
        batch = samples[np.arange(rows) % len(samples)]
        for _ in range(_ROUNDS):
            for name, call in paths.items():
                started = time.perf_counter()
                call(batch)
                took = round((time.perf_counter() - started) * 1e6, 1)
                timings[name][rows] = min(took, timings[name].get(rows, took))
        paths = {name: call for name, call in paths.items() if timings[name][rows] < _LONGEST_US}
        if not paths or 4 * batch.size > _MOST_VALUES:
            break
    return timings


def choose_routes(timings: Mapping[str, Timings], inline_rows: int) -> dict[int, str]:
    """Returns each path with the rows from which it takes over.

    The path `cpu` needs no thread up to `inline_rows`, and keeps its place in a tie.
    """
    routes: dict[int, str] = {}
    current = "cpu" if "cpu" in timings else next(iter(timings))
    for rows in _ROUTED_ROWS:
        cost = {
            name: _estimate(times, rows) + (name != "cpu" or rows > inline_rows) * _HANDOVER_US
            for name, times in timings.items()
        }
        best = min(cost, key=cost.__getitem__)
        if cost[best] < (1 if best == "cpu" else _CLEAR_GAIN) * cost[current]:
            current = routes[rows] = best
        routes.setdefault(1, current)
    return routes


def _estimate(timings: Timings, rows: int) -> float:
    most = max(timings)
    return float(np.interp(rows, list(timings), list(timings.values()))) * max(1, rows / most)
