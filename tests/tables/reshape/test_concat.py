import numpy as np
import pytest

from sensorserve.model.card import Column
from sensorserve.tables.reshape.concat import combine, readings_for
from tests.tables.helpers import at, csv, refused, values


@pytest.fixture
def join(read_all):
    return lambda *contents, **options: combine(read_all(*contents, **options)).table


@pytest.fixture
def history_at(read):
    def history_at(minutes):
        return combine([read(csv([["Time", "x"], *([at(m), m] for m in minutes)]))])

    return history_at


def test_columns_are_matched_by_name(join):
    table = join("a,b,c\n1,2,3\n", "B,a\n5,4\n")
    np.testing.assert_array_equal(
        [f.numbers() for f in table.fields], [[1, 4], [2, 5], [3, np.nan]]
    )
    assert "'c' is not in" in table.notes[0]


def test_rows_are_put_in_time_order(join):
    newest_first = "t,a\n1/14/24 1:00 PM,4\n1/14/24 11:00 AM,3\n1/14/24 12:30 AM,2\n"
    table = join(newest_first, "t,a\n2024-01-02 00:00,1\n")
    assert table.find("a").numbers().tolist() == [1, 2, 3, 4]


def test_dates_whose_order_matters_are_not_guessed(join):
    files = "t,a\n01/02/2024,1\n", "t,a\n02/01/2024,2\n"
    with refused("the day or the month first", hint="--date-order"):
        join(*files)
    assert join(*files, date_order="dmy").find("a").numbers().tolist() == [2, 1]
    assert join(*files, date_order="mdy").find("a").numbers().tolist() == [1, 2]


def test_different_units_are_never_mixed(join):
    table = join("T (°C),b\n1,2\n", "T (°F),b\n3,4\n")
    with refused("in °F, but an earlier file has it in °C", hint="--unit 'T=°C'"):
        table.find("T").numbers()
    column = Column(name="T", unit="°C", mean=0, scale=1)
    assert readings_for(join("T (deg C),b\n1,2\n"), [column]).tolist() == [[1]]
    with refused("the model has it in °C", hint="--unit 'T=°C'"):
        readings_for(join("T (°F),b\n1,2\n"), [column])


@pytest.mark.parametrize("period", [None, 60], ids=["own-period", "given-period"])
@pytest.mark.parametrize(
    ("minutes", "lengths"),
    [
        ([0, 1, 4], [2, 1]),
        ([0, 1, 2, 500, 1000], [3, 1, 1]),
        ([0, 1, 2, 2.5, 3, 4, 5, 6], [3, 1, 4]),
        ([0, 1, 2, 2.2, 3, 4, 5, 6], [3, 5]),
        ([0, 1, 2.3, 3, 4, 5, 6], [7]),
    ],
    ids=["a-gap", "half-are-gaps", "an-extra-row-midway", "an-extra-row-early", "a-late-row"],
)
def test_a_run_ends_where_rows_are_not_one_period_apart(history_at, minutes, lengths, period):
    history, runs = history_at(minutes).in_runs(period)
    assert history.period == 60
    assert [run.stop - run.start for run in runs] == lengths


def test_jittered_rows_have_their_own_period_and_no_other(history_at):
    seconds = 80 * np.arange(200) + np.random.default_rng(0).integers(0, 9, 200)
    history = history_at(seconds / 60)
    assert history.period == pytest.approx(80, abs=2)
    assert history.in_runs(None)[1] == history.in_runs(80)[1] == [slice(0, 200)]
    with refused(r"a row every 1m\d\ds, but the model needs one every 1m\.", hint="--every 1m"):
        history.in_runs(60)


def test_gaps_cannot_be_found_in_ambiguous_dates(read):
    with refused("gaps .* cannot be found", hint="--date-order"):
        combine([read("t,x\n01/02/2024,1\n01/03/2024,2\n")]).in_runs(None)


FLOWS = csv([["Time", "Flow", "Comment"], *([at(i), i * i + 0.5, "ok"] for i in range(6))])
NOX = csv([["Time", "NOX", "Comment"], [at(1), 7.5, "ok"], [at(4), 8.5, "ok"]])


def test_files_with_no_reading_in_common_are_refused(read_all, join):
    with refused("no column of readings in common", hint="--every 1m. .* --lab .*export1 in"):
        join(FLOWS, NOX)
    table = join(FLOWS, NOX, every=60)
    assert (values(table, "Flow")[4], values(table, "NOX")[4]) == (16.5, 8.5)
    with refused("no column of readings in common", hint="side by side in one file"):
        join("index,a\n0,1.5\n1,2.5\n", "index,b\n0,3.5\n1,4.5\n")
    assert combine(read_all(FLOWS, NOX), samples=True).table.rows == 8


def test_files_may_share_readings_through_a_third(join):
    assert join("a\n1.5\n", "b\n2.5\n", "a,b\n3.5,4.5\n").rows == 3


def observations(minutes):
    rows = ([f"{at(m)}+00:00".replace(" ", "T"), "", f"S{m}", -m - 0.5] for m in minutes)
    return csv([["time", "asset", "id", "x"], *rows])


def timed(minutes, zone=""):
    return csv([["Time", "x"], *([at(m) + zone, m + 0.5] for m in minutes)])


UNTIMED = "x\n0.5\n1.5\n2.5\n"
SAMPLES = [[-0.5], [-1.5], [-2.5]]


@pytest.mark.parametrize(
    ("files", "runs", "period"),
    [
        ((UNTIMED, observations(range(3))), [[0.5, 1.5, 2.5], *SAMPLES], None),
        ((timed(range(3)), observations(range(3))), [[0.5, 1.5, 2.5], *SAMPLES], 60),
        ((timed(range(3), "Z"), observations(range(3))), [[0.5, 1.5, 2.5], *SAMPLES], 60),
        ((UNTIMED, timed([4, 5, 6, 9])), [[0.5, 1.5, 2.5], [4.5, 5.5, 6.5], [9.5]], 60),
        ((timed(range(3)), timed([1, 2, 3], "Z")), [[0.5, 1.5, 2.5], [1.5, 2.5, 3.5]], 60),
        ((UNTIMED, "time,x\n0,7\n5,8\n20,9\n"), [[0.5, 1.5, 2.5], [7, 8], [9]], None),
        ((UNTIMED, UNTIMED), [[0.5, 1.5, 2.5]] * 2, None),
        ((timed([2, 3]), timed([0, 1])), [[0.5, 1.5, 2.5, 3.5]], 60),
    ],
    ids=[
        *("untimed-and-lab-values", "local-and-lab-values", "utc-and-lab-values"),
        *("untimed-and-dated", "local-and-utc", "untimed-and-elapsed", "both-untimed", "one-clock"),
    ],
)
def test_no_run_mixes_files_on_different_clocks(read_all, files, runs, period):
    history, slices = combine(read_all(*files)).in_runs(None)
    assert [values(history.table, "x")[run] for run in slices] == runs
    assert history.period == period
