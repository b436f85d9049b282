import numpy as np
import pytest

from sensorserve.model.card import Column
from sensorserve.tables.reshape.concat import combine, readings_for
from tests.tables.helpers import at, csv, refused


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
