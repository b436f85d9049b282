"""A lab's file that could be joined wrongly is refused, and the advised flag joins it rightly."""

import re
import shlex

import numpy as np
import pytest
import typer

from sensorserve.cli.reading import reads_files
from sensorserve.cli.selecting import read_rows, selects_rows
from sensorserve.tables.errors import TableError
from tests.tables.helpers import at, csv, refused

DAY = 1440
PROCESS = [["Time", "x"], *([at(m), m] for m in range(0, 20 * DAY + 1, 60))]


@pytest.fixture
def join(tmp_path):
    """Returns the matched pairs of x, which is the minute, and y, for flags as a shell has them."""
    app = typer.Typer(pretty_exceptions_enable=False)

    @app.command()
    @reads_files
    @selects_rows
    def read(options, selection):
        history = read_rows([tmp_path / "process.csv"], options, selection, lambda _: ["y"])[0]
        table = history.table.take(np.flatnonzero(~np.isnan(history.sampled)))
        found[:] = zip(table.find("x").values, table.find("y").values, strict=True)

    def join(lab, flags="", process=PROCESS):
        (tmp_path / "process.csv").write_text(csv(process))
        (tmp_path / "lab.csv").write_text(csv(lab))
        app(["--lab", str(tmp_path / "lab.csv"), *shlex.split(flags)], standalone_mode=False)
        return [*found]

    found = []
    return join


def advice(join, lab, pattern, **more):
    with pytest.raises(TableError) as raised:
        join(lab, **more)
    return re.search(pattern, raised.value.hint)[0]


def results(count=12):
    return [[at(480 + DAY * day), 50 + day % 3] for day in range(count)]


@pytest.mark.parametrize("minutes_later", [0, 5])
def test_a_result_beside_its_correction_is_refused_with_both_lines(join, minutes_later):
    rows = results()
    rows[3][1] = 505
    lab = [["Sampled", "y"], *rows, [at(480 + 3 * DAY + minutes_later), 50.5]]
    with refused(r"lab\.csv, lines 5 and 14: 'y' is both 505 and 50\.5", hint="Delete"):
        join(lab)
    assert join(lab, "--where 'y != 505'")[3] == (480 + 3 * DAY, 50.5)


def test_replicates_are_averaged(join):
    lab = [["Sampled", "y"], *results(), [at(480), 50.5]]
    assert join(lab)[0] == (480, 50.25)


@pytest.mark.parametrize(
    ("name", "points"),
    [("Where", ("Inlet", "Outlet")), ("Sample point", (1, 2)), ("Tap #", ("Joe's $1", "`b`"))],
)
def test_sample_points_that_take_turns_are_not_one_series(join, name, points):
    lab = [["Sampled", "y", name], *([*r, points[i % 3 == 2]] for i, r in enumerate(results()))]
    chosen = join(lab, advice(join, lab, r"--where .*?'(?=\. If)"))
    assert [y for _, y in chosen] == [50, 51] * 4
    assert len(join(lab, advice(join, lab, r"--ignore .*(?=\.)"))) == 12


@pytest.mark.parametrize(
    ("name", "words"), [("Analyst", "AB CD"), ("Batch no", "a1 a2"), ("Spec", "Pass Fail")]
)
def test_a_label_that_is_no_sample_point_needs_no_flag(join, name, words):
    lab = [["Sampled", "y", name], *([*r, words.split()[i % 2]] for i, r in enumerate(results()))]
    assert len(join(lab)) == 12


@pytest.mark.parametrize("zone", ["", "--time-zone Europe/Berlin", "--time-zone +09:00"])
@pytest.mark.parametrize("layout", ["dates", "midnights", "long"])
def test_dates_alone_need_a_time_of_day(join, layout, zone):
    # Berlin's clocks go forward on the last of these days.
    process = [row for row in PROCESS if not row[0].startswith("2024-03-31 02")]
    days = [at(DAY * day)[: 19 if layout == "midnights" else 10] for day in range(15, 19)]
    lab = [["Date", "y"], *([day, 1.5 + i] for i, day in enumerate(days))]
    if layout == "long":
        rows = ([day, tag, y] for day, y in lab[1:] for tag in "yz")
        lab = [["Date", "Test", "Result"], *rows]
    flag = advice(join, lab, r"--lab-time 08:00", flags=zone, process=process)
    expected = [(DAY * day + 480, day - 13.5) for day in range(15, 19)]
    assert join(lab, f"{flag} {zone}", process) == expected


def test_a_daily_composite_ends_with_its_day(join):
    lab = [["Date", "y"], *([at(DAY * day)[:10], 1.5 + day] for day in range(3))]
    flags = advice(join, lab, r"--lab-time 24:00 --average 1d")
    assert join(lab, flags) == [(DAY, 1.5), (2 * DAY, 2.5), (3 * DAY, 3.5)]
    daily = [PROCESS[0], *PROCESS[1::24]]
    assert join(lab, process=daily) == [(0, 1.5), (DAY, 2.5), (2 * DAY, 3.5)]


def test_a_time_of_day_that_is_midnight_only_in_utc_is_kept(join):
    lab = [["Sampled", "y"], *results(3)]
    assert join(lab, "--time-zone +08:00")[0] == (480, 50)
    with refused("their own times of day", hint="Leave out --lab-time"):
        join(lab, "--lab-time 08:00")


def test_samples_that_keep_missing_the_rows_are_refused(join):
    mornings = [PROCESS[0], *(row for row in PROCESS[1:] if row[1] % DAY < 360 or row[1] < 3 * DAY)]
    lab = [["Sampled", "y"], *results()]
    flag = advice(join, lab, "--skip-unmatched", process=mornings)
    assert len(join(lab, flag, mornings)) == 3


def test_a_lab_file_may_cover_an_outage_and_more_time(join):
    process = [PROCESS[0], *(row for row in PROCESS[1:] if row[1] // DAY in (2, 3, 12))]
    assert len(join([["Sampled", "y"], *results(19)], process=process)) == 3
