"""--missing applies to every column, or to the one that it names."""

import pytest

from sensorserve.cli.reading import read_files
from sensorserve.model.card import Column, ModelCard
from sensorserve.tables.errors import TableError
from sensorserve.tables.options import ReadOptions

WIDE = "Time,Temp (°C),a=b,t,T\n2026-01-01 00:00,0,0,0,0\n2026-01-01 00:01,5.5,<=0.5,1,1\n"
WIDE += "2026-01-01 00:02,6.5,2,2,2\n"
LONG = "Time,Tag,Value\n" + "".join(
    f"2026-01-01 00:0{i},{tag},{i}.0\n" for i in range(3) for tag in ("Feed", "Temp")
)


@pytest.fixture
def gaps(tmp_path):
    def gaps(content, *missing, options=None):
        """Returns the number of missing values in each column that has any."""
        (path := tmp_path / "data.csv").write_text(content, "utf-8")
        (table,) = read_files([path], options or ReadOptions(missing=missing))
        return {f.name: f.values.null_count() for f in table.fields if f.values.null_count()}

    return gaps


@pytest.mark.parametrize(
    ("flag", "expected"),
    [
        ("Temp=0", {"Temp": 1, "a=b": 1}),
        ("temp = 0,0", {"Temp": 1, "a=b": 1}),
        ("Temp (°C)=0", {"Temp": 1, "a=b": 1}),
        ("a=b=0", {"a=b": 2}),
        ("t=0", {"a=b": 1, "t": 1}),
        ("none", {"a=b": 1}),
    ],
)
def test_it_names_one_column(gaps, flag, expected):
    assert gaps(WIDE, "<=0.5", flag) == expected


def test_it_names_one_tag(gaps):
    assert gaps(LONG, "Temp=1") == {"Temp": 1}
    with pytest.raises(TableError, match="no column 'Value' after it is pivoted"):
        gaps(LONG, "Value=1")


def test_a_value_may_hold_an_equals_sign(gaps):
    assert gaps("a,b\n1,2\n<=0.5,3\n4,5\n", "a=<=0.5") == {"a": 1}
    assert gaps("a,b\n1,2\nERR=5,3\n4,5\n", "ERR=5") == {"a": 1}


def test_an_unknown_column_is_refused_with_the_nearest(gaps):
    with pytest.raises(TableError, match=r"--missing Tempp=0: .* the nearest is 'Temp'"):
        gaps(WIDE, "Tempp=0")


def test_the_word_none_is_missing_with_or_without_the_flag(gaps):
    content = "a,b\n1,2\nnone,3\n4,5\n"
    assert gaps(content) == gaps(content, "none") == {"a": 1}


def test_a_models_own_sentinels_apply_to_their_columns(gaps):
    def card(everywhere, own):
        inputs = [Column(name="Temp", mean=0, scale=1, missing_values=own)]
        absent = [Column(name="Purity", mean=0, scale=1, missing_values=[0])]
        return ModelCard(inputs=inputs, outputs=absent, missing_values=everywhere)

    one, other = card([2], [0, 1]), card([1], [])
    assert gaps(LONG, options=ReadOptions().with_sentinels_of(one)) == {"Feed": 1, "Temp": 3}
    assert gaps(LONG, options=ReadOptions().with_sentinels_of(one, other)) == {"Temp": 1}
