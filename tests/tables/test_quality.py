"""A wide file's quality columns, and the lab results and grades that are named like them."""

import pytest

from sensorserve.registry.folder import add_version
from sensorserve.tables.columns.roles import why_not_an_input
from tests.support.commands import printed_rows
from tests.support.models import small_model
from tests.tables.helpers import at, csv, refused, values

ALL, MASKED = [1.5, 2.5, 3.5], [1.5, None, 3.5]


def wide(name, codes):
    rows = ([at(i), i + 1.5, 7, code] for i, code in enumerate(codes.split("|")))
    return csv([["Time", "a", "b", name], *rows])


@pytest.mark.parametrize(
    ("name", "codes"),
    [
        ("Quality", "Good|Bad|Good"),
        ("Quality", "|Uncertain|"),
        ("Status", "OK|Comm Fail|OK"),
        ("StatusCode", "Good|BadNoCommunication|GoodClamped"),
        ("Quality", "192|24|216"),
        ("Quality", "0|2147483648|0"),
        ("Data Status", "Good|Bad|Good"),
        ("Valid", "TRUE|FALSE|TRUE"),
    ],
)
def test_a_bad_rows_readings_are_missing(read, name, codes):
    table = read(wide(name, codes))
    assert (values(table, "a"), values(table, "b")) == (MASKED, [7, None, 7])
    assert why_not_an_input(table.find(name)) == "text"


@pytest.mark.parametrize(
    ("name", "codes"),
    [
        ("Quality", "5|6|0"),
        ("Quality", "180|192|150"),
        ("Quality", "0|-1|-2"),
        ("Quality", "A|B|C"),
        ("Quality", "Good|Bad|Medium"),
        ("Quality", "OK|Reject|OK"),
        ("Status", "Running|Stopped|Running"),
        ("Status", "Normal|Fault|Normal"),
        ("Quality", "A|n/a|B"),
        ("Product Quality", "Good|Bad|Good"),
        ("Flag", "OK|-|None"),
        ("a_Q", "0|-3|-1"),
        ("a Quality", "7|8|5"),
    ],
)
def test_a_result_a_grade_or_a_state_stays(read, name, codes):
    table = read(wide(name, codes))
    assert table.find("a").numbers().tolist() == ALL
    assert [str(cell).removesuffix(".0") for cell in values(table, name)] == codes.split("|")
    assert table.find(name).kind == ("number" if codes[0].isdigit() else "text")


@pytest.mark.parametrize(
    ("name", "codes"),
    [
        ("a.StatusCode", "Good|Bad|Good"),
        ("a_Q", "192|0|192"),
        ("a (Quality)", "Good|Bad|Good"),
        ("Quality a", "Good|Bad|Good"),
        ("a Status", "OK|Fault|OK"),
    ],
)
def test_a_columns_own_quality_leaves_the_others(read, name, codes):
    table = read(wide(name, codes))
    assert (values(table, "a"), values(table, "b")) == (MASKED, [7] * 3)


@pytest.mark.parametrize(
    ("name", "codes", "good"),
    [("Quality", "Good|Bad|Edited", ("Good", "Edited")), ("a Quality", "1|0|1", ("1",))],
)
def test_unknown_codes_are_asked_about(read, name, codes, good):
    with refused(f"in '{name}' mean a good value", hint=f"--good-quality.*--ignore '{name}'"):
        read(wide(name, codes)).find("a").numbers()
    assert values(read(wide(name, codes), good_quality=good), "a") == MASKED
    assert read(wide(name, codes), ignore=(name,)).find("a").numbers().tolist() == ALL


def test_no_value_is_held_into_a_bad_row(read):
    rows = [at(0), 1.5, "Good"], [at(1), "", "Good"], [at(2), "", "Bad"], [at(3), 2.5, "Good"]
    table = read(csv([["Time", "a", "Quality"], *rows]), steady=("a",))
    assert values(table, "a") == [1.5, 1.5, None, 2.5]


def test_only_an_empty_cell_may_be_good(read):
    assert values(read(wide("Flag", "|X|"), good_quality=("",)), "a") == MASKED


def test_a_quality_that_the_model_takes_is_a_reading(read):
    assert values(read(wide("Quality", "192|0|192"), model_columns=("a", "Quality")), "a") == ALL


@pytest.mark.parametrize("codes", ["Good|Bad|Good", "Bad"])
def test_predict_calls_a_bad_row_bad(tmp_path, monkeypatch, codes):
    monkeypatch.chdir(tmp_path)
    add_version(tmp_path / "models", "m", small_model())
    (tmp_path / "rows.csv").write_text(wide("Quality", codes))
    qualities = [row["quality"] for row in printed_rows("predict m rows.csv")]
    assert qualities == codes.lower().split("|")


@pytest.mark.parametrize("code", ["TRUE", "1"])
def test_true_can_be_named_as_a_wide_tables_good_code(read, code):
    content = "Flow,Quality\n1.5,TRUE\n0.0,FALSE\n3.5,TRUE\n"
    assert values(read(content, good_quality=(code,)), "Flow") == [1.5, None, 3.5]
