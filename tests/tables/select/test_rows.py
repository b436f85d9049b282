"""The filters, and the join with a lab's file."""

from dataclasses import replace

import numpy as np
import pytest

from sensorserve.cli.selecting import read_rows
from sensorserve.common.conditions import Condition
from sensorserve.errors import SensorserveError
from sensorserve.tables.errors import TableError
from sensorserve.tables.options import ReadOptions, Selection
from sensorserve.tables.reshape.concat import combine
from sensorserve.tables.select.averages import Averages
from sensorserve.tables.select.rows import select_rows
from sensorserve.tables.select.where import rows_meeting
from tests.tables.helpers import at, csv, refused

RUNNING = [*range(60), *range(120, 180)]
PROCESS = csv(
    [["Time", "x", "Load"], *([at(m), m * m, 0 if 40 <= m < 50 else 80] for m in RUNNING)]
)
SMALL = "a,Flue Temp,FT-1.PV,Mode,On\n1,10,5,auto,TRUE\n2,20,1,hand,FALSE\n3,,3,auto,TRUE\n"


def lab_of(*rows, header="Sampled,y"):
    return csv([header.split(","), *([at(minute), *rest] for minute, *rest in rows)])


def samples_of(history, selection):
    """Returns the columns in the rows that have a lab sample, with the means of x if asked for."""
    rows = np.flatnonzero(~np.isnan(history.sampled))
    columns = {f.name: f.values.to_list() for f in history.table.take(rows).fields}
    if selection.average:
        moments = history.sampled[rows] - selection.lab_delay
        averages = Averages(history, rows, moments, selection.average)
        columns["x"] = averages.of(history.table.find("x").numbers()).tolist()
    return columns


@pytest.fixture
def select(read_all):
    def select(process=PROCESS, lab=None, window=1, options=None, **selection):
        options = options or {}
        lab = lab and combine(read_all(lab, hold=False, **options)).table
        history, selection = combine(read_all(process, **options)), Selection(**selection)
        history, notes = select_rows(history, lab, ["y"], selection, ReadOptions(**options))
        if lab and window == 1:
            return samples_of(history, selection), " ".join(notes), None
        history, runs = history.in_runs(None) if window > 1 else (history.only_kept(), None)
        return {f.name: f.values.to_list() for f in history.table.fields}, " ".join(notes), runs

    return select


@pytest.mark.parametrize(
    ("text", "verdicts"),
    [
        ("a > 1", [False, True, True]),
        ("1 < a <= 2", [False, True, False]),
        ("flue temp >= 1.5e1", [False, True, None]),
        ("not `Flue Temp` = 10", [False, True, None]),
        ("a == 3 OR Flue Temp < 15", [True, False, True]),
        ("FT-1.PV>a", [True, False, False]),
        ("a == 1 or a == 2 and Mode != 'hand'", [True, False, False]),
        ('(a == 1 or a == 2) and Mode == "hand"', [False, True, False]),
        ("On == true and a > -1", [True, False, True]),
    ],
)
def test_conditions(read, text, verdicts):
    assert rows_meeting(Condition(text), read(SMALL)).to_list() == verdicts


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "has the end where a column"),
        ("a", "where one of"),
        ("a => 1", "has '=>'"),
        ("(a > 1", r"where `\)`"),
        ("a > 1)", "where `and`"),
        ("b > 1", "no column 'b'"),
        ("'a' > 1", "two constants"),
        ("Mode > 1", "takes text for a number"),
        ("Mode == 'Auto'", "never is 'Auto'. It has 'auto', 'hand'"),
        ("__import__('os').getpid() > 0", "has '\\('"),
        ("(" * 99 + "a > 1", "limit of 20"),
        ("a > 1 and " * 999, "limit of 2,000"),
    ],
    ids=lambda text: text[:20],
)
def test_a_faulty_condition_gets_its_cause(read, text, words):
    with pytest.raises(SensorserveError, match=words):
        rows_meeting(Condition(text), read(SMALL))


def test_filters_say_what_each_removed_and_end_a_run(select):
    periods = f"{at(45)}..{at(54)}", f"{at(170)}.."
    rows, notes, runs = select(where=("Load > 50",), exclude_periods=periods, window=3)
    assert rows["x"] == [m * m for m in (*range(40), *range(55, 60), *range(120, 170))]
    assert runs == [slice(0, 40), slice(40, 45), slice(45, 95)]
    assert notes == (
        f"--where 'Load > 50' removed 10 rows. --exclude-period {periods[0]} removed 5 rows. "
        f"--exclude-period {periods[1]} removed 10 rows."
    )


def test_a_period_ends_with_its_last_day_in_the_files_own_zone(select):
    days = "13T23:59", "14T00:00", "14T23:59", "15T00:00"
    process = csv([["t", "x"], *([f"2024-03-{day}+09:00", i] for i, day in enumerate(days))])
    assert select(process, exclude_periods=("2024-03-14..14.03.2024",))[0]["x"] == [0, 3]


@pytest.mark.parametrize(
    ("period", "words"),
    [
        ("2024-03-13", "not FROM..TO"),
        ("soon..", "'soon' is not a date"),
        ("2024-03-14..2024-03-12", "ends before"),
        ("..2025-01-01", "Nothing is left.*removed 120 rows"),
    ],
)
def test_a_faulty_period_gets_its_cause(select, period, words):
    with pytest.raises(TableError, match=words):
        select(exclude_periods=(period,))


@pytest.mark.parametrize(
    ("period", "flag"), [("01/02/2024..", "--date-order"), ("2024-03-13T01:00Z..", "--time-zone")]
)
def test_an_ambiguous_period_names_the_flag_that_settles_it(select, period, flag):
    with pytest.raises(TableError, match=r"month first|have a zone") as raised:
        select(exclude_periods=(period,))
    assert flag in raised.value.hint


def test_samples_take_the_readings_from_before_the_delay(select):
    minutes = 5, 30.5, 55, 100, 140, 150, 165, 400
    lab = lab_of(*((m, "" if m == 150 else m) for m in minutes)) + ",7\n"
    rows, notes, _ = select(lab=lab, lab_delay=600, where=("Load > 50", "y != 165"))
    assert (rows["x"], rows["y"]) == ([20 * 20, 130 * 130], [30.5, 140])
    assert "Matched 2 of 9 lab samples to the readings 10m earlier." in notes
    for why in (
        *("before the process", "after the process", "in a gap", "with no result", "with no time"),
        *("removed by --where 'Load > 50'", "removed by --where 'y != 165'"),
    ):
        assert f"1 {why}" in notes


def test_an_average_ends_at_the_sample_and_skips_removed_rows(select):
    lab = lab_of((10, 1), (12, 2), (52, 3), (120, 4))
    rows, notes, _ = select(lab=lab, average=240, where=("Load > 50",))
    means = [np.mean(np.square(m)) for m in ([7, 8, 9, 10], [9, 10, 11, 12], [50, 51, 52])]
    assert (rows["x"], rows["y"]) == (means, [1, 2, 3])
    assert "1 with under half of the rows to average" in notes


@pytest.mark.parametrize("seed", range(5))
def test_averages_match_a_loop_over_the_rows(read_all, seed):
    random = np.random.default_rng(seed)
    minutes, units = np.sort(random.choice(400, 200, replace=False)), random.integers(3, size=200)
    x = np.where(random.random(200) < 0.3, np.nan, random.normal(size=200))
    content = csv([["t", "Unit", "x"], *zip(map(at, minutes.tolist()), units, x, strict=True)])
    history = combine(read_all(content, asset_column="Unit"))
    history = replace(history, kept=random.random(200) < 0.8)
    rows = random.choice(np.flatnonzero(history.kept), 50)
    means = Averages(history, rows, history.seconds[rows], 900).of(x)
    for row, mean in zip(rows, means, strict=True):
        recent = (minutes > minutes[row] - 15) & (minutes <= minutes[row])
        values = x[recent & (units == units[row]) & history.kept & ~np.isnan(x)]
        assert mean == pytest.approx(values.mean() if len(values) else np.nan, nan_ok=True)


def test_a_long_lab_file_holds_no_result_over(select):
    lab = lab_of((3, "y", 1.5), (7, "z", 9), (31, "y", 2.5), header="Sampled,Test,Result")
    rows, notes, _ = select(lab=lab)
    assert (rows["x"], rows["y"]) == ([9, 961], [1.5, 2.5])
    assert "1 with no result" in notes


def test_the_labs_column_takes_the_place_of_the_analysers(select):
    rows, notes, _ = select(PROCESS.replace("Load", "y"), lab_of((3, 1.875), (3, 2.125)))
    assert rows["y"] == [2]
    assert "takes their mean" in notes
    assert "'y' is the lab's" in notes


def test_assets_are_joined_and_windowed_apart(select):
    rows = [[at(m), unit, 100 * unit + m] for m in range(9) for unit in (1, 2)]
    process, options = csv([["t", "Unit", "x"], *rows]), {"asset_column": "Unit"}
    lab = lab_of((4, 2, 0.5), (4, 1, 1.5), (4, 3, 2.5), header="t,Unit,y")
    with refused("share their time", hint="--asset-column"):
        select(process, lab, options={"one_asset": True})
    found, notes, _ = select(process, lab, options=options, average=180)
    assert (found["x"], found["y"]) == ([103, 203], [1.5, 0.5])
    assert "1 of an asset with no process data" in notes
    found, _, runs = select(process, options=options, window=2)
    assert (found["Unit"], runs) == (["1"] * 9 + ["2"] * 9, [slice(0, 9), slice(9, 18)])


def test_two_sample_points_are_not_averaged(select):
    lab = lab_of(*((m, p, len(p)) for m in range(9) for p in ("in", "out")), header="t,Where,y")
    with refused("'Where' is 'in', 'out'", hint="sample point"):
        select(lab=lab)
    assert select(lab=lab, where=("Where == 'out'",))[0]["y"] == [3] * 9


def test_a_lab_in_local_time_is_not_joined_to_utc_unasked(select):
    process, lab = PROCESS.replace(":00,", ":00Z,"), lab_of((70, 1.5))
    with refused("have a zone", hint="--time-zone"):
        select(process, lab)
    assert select(process, lab, options={"time_zone": "Europe/Berlin"})[0]["x"] == [100]


def test_an_error_in_the_labs_file_keeps_its_hint(tmp_path):
    (lab := tmp_path / "lab.csv").write_text("x,y\na,b\n1,2\n3,4\n")
    with refused("could be the header", hint="--header-line.*inside --lab-flags"):
        read_rows([], ReadOptions(), Selection(lab=(lab,)), lambda _: ["y"])


def test_no_match_is_an_error_with_the_reasons(select):
    with refused("Matched 0 of 1.*1 after the process data", hint="--lab-delay"):
        select(lab=lab_of((999, 1.5)))


def test_a_long_lab_file_averages_repeated_results_and_keeps_its_points_apart(read_all):
    rows = [(m, "y", m + d, p) for m, p in [(10, "a"), (20, "b"), (30, "a")] for d in (0, 1)]
    content, process = lab_of(*rows, header="Sampled,Test,Result,Point"), combine(read_all(PROCESS))

    def joined(where=(), **options):
        lab = combine(read_all(content, hold=False, **options)).table
        history, _ = select_rows(process, lab, ["y"], Selection(where=where), ReadOptions())
        return samples_of(history, Selection())["y"]

    with refused("several series", hint="--asset-column 'Point'"):
        joined()
    with refused("has no assets", hint="--where 'Point == \"a\"'"):
        joined(asset_column="Point")
    with refused("'Point' after it is pivoted", hint="--asset-column"):
        joined(("Point == 'a'",), ignore=("Point",))
    assert joined(("`Point` == 'a'",), asset_column="Point") == [10.5, 30.5]
