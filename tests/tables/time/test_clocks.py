"""Clocks without dates, and local times that repeat: which rows follow which."""

import pytest

from sensorserve.tables.reshape.concat import combine
from tests.tables.helpers import csv, refused

FLEET = {"asset_column": "engine", "model_columns": ("x",)}


def file_of(columns):
    """Returns one engine's file, in which `x` numbers the rows."""
    rows = zip(*columns.values(), strict=True)
    return csv([["engine", *columns, "x"], *(["A", *row, i] for i, row in enumerate(rows))])


def runs_of(table, period=None):
    history, runs = combine([table]).in_runs(period)
    return [history.table.find("x").numbers()[run].tolist() for run in runs]


@pytest.mark.parametrize(
    "name",
    [
        *("cycle", "cycle_no", "cycle_number", "Cycle_Index", "cycle_count", "flight_cycle"),
        *("Cycle #", "step", "time_step", "time_idx", "day"),
    ],
)
def test_a_counter_orders_the_rows_and_shows_their_gaps(read, name):
    assert runs_of(read(file_of({name: [21, 20, 3, 2, 1]}), **FLEET)) == [[4, 3, 2], [1, 0]]


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("step", [1, 1, 2, 3, 3, 4, 5]),
        ("step", [40, 7, 19, 3, 88, 61]),
        ("time_step", [0.11, 0.13, 0.12, 0.14, 0.1]),
        ("cycle_count", [3, 8, 10, 17, 21, 30]),
        ("day", [29, 30, 31, 1, 2, 3]),
        ("cycle_time", [31, 33, 32, 34, 30]),
        ("duty_cycle", [4, 3, 2, 1]),
    ],
    ids=["phase", "position", "step-length", "tally", "day-of-month", "cycle-time", "duty-cycle"],
)
def test_a_sensor_or_a_phase_is_no_counter(read, name, values):
    assert read(file_of({name: values}), **FLEET).timeline is None


@pytest.mark.parametrize("name", ["cycle", "time_in_cycles", "step"])
def test_cycles_that_are_left_yield_to_another_counter(read, name):
    table = read(file_of({"cycles": [4, 3, 2, 1], name: [1, 2, 3, 4]}), **FLEET)
    assert runs_of(table) == [[0, 1, 2, 3]]


@pytest.mark.parametrize("output", ["cycles", "cycle_no", "time"])
def test_a_models_output_is_never_the_clock(read, output):
    options = FLEET | {"model_outputs": (output,)}
    alone = file_of({output: [4, 3, 2, 1]})
    assert read(alone, **options).timeline is None
    both = file_of({output: [4, 3, 2, 1], "cycle": [1, 2, 3, 9]})
    assert runs_of(read(both, **options)) == [[0, 1, 2], [3]]
    with refused("is what the model predicts", hint="--time-column"):
        read(alone, time_columns=(output,), **options)
