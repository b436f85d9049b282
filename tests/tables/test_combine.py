import numpy as np
import pytest

from sensorserve.model.card import Column
from sensorserve.tables.errors import TableError
from sensorserve.tables.options import ReadOptions
from sensorserve.tables.read import read_table
from sensorserve.tables.reshape.concat import combine, readings_for


@pytest.fixture
def join(tmp_path):
    def join(*contents, date_order=None):
        for i, content in enumerate(contents):
            (tmp_path / f"{i}.csv").write_text(content)
        paths = [tmp_path / f"{i}.csv" for i in range(len(contents))]
        return combine(
            [read_table(path, ReadOptions(date_order=date_order)) for path in paths]
        ).table

    return join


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
    with pytest.raises(TableError, match="--date-order"):
        join(*files)
    assert join(*files, date_order="dmy").find("a").numbers().tolist() == [2, 1]
    assert join(*files, date_order="mdy").find("a").numbers().tolist() == [1, 2]


def test_different_units_are_never_mixed(join):
    table = join("T (°C),b\n1,2\n", "T (°F),b\n3,4\n")
    with pytest.raises(TableError, match="in °F, but an earlier file has it in °C"):
        table.find("T").numbers()
    column = Column(name="T", unit="°C", mean=0, scale=1)
    assert readings_for(join("T (deg C),b\n1,2\n"), [column]).tolist() == [[1]]
    with pytest.raises(TableError, match="the model has it in °C"):
        readings_for(join("T (°F),b\n1,2\n"), [column])
