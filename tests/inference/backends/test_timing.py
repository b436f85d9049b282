"""From timings to routes."""

import random

from sensorserve.inference.backends.timing import choose_routes

SIZES = [4**power for power in range(8)]


def timed(fixed, each, sizes=SIZES):
    return {rows: fixed + each * rows for rows in sizes}


def test_the_gpu_takes_over_where_it_repays_the_thread():
    timings = {"cuda": timed(40, 0.01), "cpu": timed(5, 0.2)}
    assert choose_routes(timings, inline_rows=2000) == {1: "cpu", 861: "cuda"}
    assert choose_routes(timings, inline_rows=0) == {1: "cpu", 304: "cuda"}


def test_a_tie_stays_on_the_cpu():
    assert choose_routes({"cuda": timed(95, 0.95), "cpu": timed(100, 1)}, 0) == {1: "cpu"}


def test_a_path_that_was_too_slow_to_time_further_does_not_win_by_that():
    timings = {"cuda": timed(50, 1), "cpu": timed(0, 30000, [1])}
    assert choose_routes(timings, 0) == {1: "cuda"}


def test_no_route_is_much_slower_than_the_best():
    for seed in range(50):
        draw = random.Random(seed)
        costs = {n: (10 ** draw.uniform(0, 3), 10 ** draw.uniform(-2, 1)) for n in "abc"}
        routes = choose_routes({name: timed(*cost) for name, cost in costs.items()}, 0)
        for rows in SIZES:
            taken = routes[max(first for first in routes if first <= rows)]
            times = {name: 100 + fixed + each * rows for name, (fixed, each) in costs.items()}
            assert times[taken] <= min(times.values()) / 0.9, seed
