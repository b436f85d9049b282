"""Clocks without dates, and local times that repeat: which rows follow which."""

from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from sensorserve.tables.columns.roles import why_not_an_input
from sensorserve.tables.columns.summary import summarise_time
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
        ("cycles", [4.1, 4.37, 4.2, 4.9, 3.3, 4.25]),
    ],
    ids=[
        "phase",
        "position",
        "step-length",
        "tally",
        "day-of-month",
        "cycle-time",
        "duty-cycle",
        "cycles-of-concentration",
    ],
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


@pytest.mark.parametrize("asset_column", ["engine", None])
@pytest.mark.parametrize(
    ("name", "clock", "runs"),
    [
        ("cycle", [1, 2, 3, 4, 1, 2, 3], [[0, 1, 2, 3], [4, 5, 6]]),
        ("cycle", [3, 2, 1, 4, 3, 2, 1], [[6, 5, 4, 3], [2, 1, 0]]),
        ("cycle", [1, 2, 3, 50, 51], [[0, 1, 2], [3, 4]]),
        ("cycle", [1, 2, 4, 3, 5, 6], [[0, 1, 3, 2, 4, 5]]),
        ("Time (s)", [0, 60, 120, 0, 60, 120], [[0, 1, 2], [3, 4, 5]]),
        ("Time (s)", [0, 60.2, 120.1, 0.4, 60.5, 120.3], [[0, 1, 2], [3, 4, 5]]),
    ],
    ids=["restart", "restart-newest-first", "gap", "two-swapped", "elapsed", "elapsed-jittered"],
)
def test_a_restart_or_a_gap_starts_a_run(read, name, clock, runs, asset_column):
    table = read(file_of({name: clock}), asset_column=asset_column, model_columns=("x",))
    assert runs_of(table, 60) == runs


def test_training_with_lags_follows_a_counter_that_stays_an_input(read):
    table = read(file_of({"cycle": [3, 2, 1, 4, 3, 2, 1]}), has_lags=True)
    assert runs_of(table) == [[6, 5, 4, 3], [2, 1, 0]]
    assert why_not_an_input(table.find("cycle")) is None


def test_each_asset_restarts_on_its_own(read):
    rows = zip("ABABABABAB", [1, 5, 2, 4, 3, 3, 1, 2, 2, 1], range(10), strict=True)
    table = read(csv([["engine", "cycle", "x"], *rows]), **FLEET)
    assert runs_of(table) == [[0, 2, 4], [6, 8], [9, 7, 5, 3, 1]]


def test_a_clock_that_restarts_is_not_resampled(read):
    with refused("its clock restarts", hint="--asset-column"):
        read(file_of({"Time (s)": [0, 60.2, 120.1, 0.4, 60.5, 120.3]}), every=60)


@pytest.mark.parametrize(
    ("name", "step"),
    [("Time (s)", 600), ("Time [min]", 10), ("time_ms", 600_000), ("Time (minutes)", 10)],
)
def test_elapsed_times_with_a_unit_must_have_the_models_period(read, name, step):
    content = file_of({name: [0, step, 2 * step]})
    assert runs_of(read(content), 600) == [[0, 1, 2]]
    with refused("a row every 10m, but the model needs one every 1m", hint="--every 1m"):
        runs_of(read(content), 60)
    assert summarise_time(read(content)).period == step
    resampled = read(content, every=60)
    assert runs_of(resampled, 60) == [[0] * 10 + [1] * 10 + [2]]
    assert float(resampled.fields[0].values[10]) == step


def test_shuffled_elapsed_times_keep_their_unit(read):
    table = read(file_of({"Time (s)": [600, 1800, 0, 2400, 1200]}), **FLEET)
    assert runs_of(table, 600) == [[2, 0, 4, 1, 3]]
    with refused("a row every 10m"):
        runs_of(table, 60)


def test_a_period_may_be_under_a_microsecond(read):
    table = read(file_of({"Time (s)": [0, 1e-7, 2e-7, 3e-7]}))
    assert combine([table]).period == pytest.approx(1e-7)


def test_elapsed_times_without_a_unit_fit_any_period(read):
    assert runs_of(read(file_of({"time": [0, 600, 1200]})), 60) == [[0, 1, 2]]


def berlin(first_minute, count):
    """Returns local times, from so many minutes after 00:00 UTC on the night of a change."""
    start = datetime(2025, 10, 26, tzinfo=UTC) + timedelta(minutes=first_minute)
    times = (
        (start + timedelta(minutes=i)).astimezone(ZoneInfo("Europe/Berlin")) for i in range(count)
    )
    return file_of({"time": [time.strftime("%F %T") for time in times]})


def test_resampling_never_joins_the_two_sides_of_a_repeated_hour(read):
    with refused("cannot be resampled", hint="--time-zone"):
        read(berlin(-60, 240), every=60)
    assert runs_of(read(berlin(-60, 240), every=60, time_zone="Europe/Berlin")) == [[*range(240)]]


def test_rows_that_end_early_in_a_repeated_hour_are_not_joined_to_the_next(read):
    lines = berlin(-60, 240).splitlines(keepends=True)
    runs = runs_of(read("".join(lines[:126] + lines[181:])), 60)
    assert (runs[0], runs[-1]) == ([*range(120)], [*range(180, 240)])


def test_rows_that_are_mostly_in_a_repeated_hour_need_their_zone(read):
    with refused("repeats its times up to 2025-10-26 02:59:00", hint="--time-zone"):
        runs_of(read(berlin(30, 70)), 60)
    assert runs_of(read(berlin(30, 70), time_zone="Europe/Berlin"), 60) == [[*range(70)]]


@pytest.mark.parametrize("name", ["time", "since start"])
@pytest.mark.parametrize(
    "clock",
    [
        ["0 days 23:58:00", "0 days 23:59:00", "1 days 00:00:00", "2 days 00:01:00"],
        ["23:58:00", "23:59:00", '"1 day, 0:00:00"', '"2 days, 0:01:00"'],
    ],
    ids=["pandas", "python"],
)
def test_durations_are_a_clock(read, name, clock):
    assert runs_of(read(file_of({name: clock})), 60) == [[0, 1, 2], [3]]
    assert read(file_of({name: clock}), every=60).fields[0].values[2] == "1 days 00:00:00"


def test_durations_that_wander_are_no_clock(read):
    downtime = [f"0 days 00:0{minutes}:00" for minutes in (5, 1, 7, 2)]
    assert read(file_of({"downtime": downtime})).timeline is None


def test_resampled_times_of_day_are_shown_as_such(read):
    table = read(file_of({"time": ["23:59:00", "00:01:00"]}), every=60)
    assert table.fields[0].values.to_list() == ["23:59:00", "00:00:00", "00:01:00"]


def test_shuffled_counts_are_no_restarts(read):
    table = read(file_of({"cycle": [0, 3, 6, 1, 4, 7, 2, 5, 8]}), **FLEET)
    assert runs_of(table) == [[0, 3, 6, 1, 4, 7, 2, 5, 8]]


def test_a_date_that_is_fixed_for_each_asset_is_not_the_clock(read):
    rows = [[e, f"2020-01-0{e}", f"2026-01-01 00:0{i}", i] for e in (1, 2) for i in range(3)]
    table = read(csv([["engine", "commissioned", "time", "x"], *rows]), **FLEET)
    assert runs_of(table) == [[0, 1, 2]] * 2
