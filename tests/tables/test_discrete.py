"""A model's categories are read as their exact text, and never averaged."""

import io

import numpy as np
import polars as pl
import pytest

from sensorserve.tables.columns.discrete import label_indices
from sensorserve.tables.options import ReadOptions, Selection
from sensorserve.tables.reshape.concat import combine
from sensorserve.tables.select.rows import select_rows
from tests.tables.helpers import at, csv, long, minutes, ramp, values

LABELS = {
    "numbers": ["007", "7", "1.0", "1", "1.50", "1.5", "-999", "9007199254740993"],
    "words for missing": ["NA", "None", "NULL", "nan", "Bad", "-"],
    "truth values": ["true", "TRUE", "off", "false"],
    "dates": ["2024-01-01", "2024-01-02", "12:30"],
    "summaries and comments": ["1", "2", "3", "Max", "Total", "#1", "# 2"],
    "units": ["A", "C", "bar"],
}


def of_model(name, labels, *others, whole=()):
    columns = (name, *others, *whole)
    return {"categories": {name: labels}, "model_columns": columns, "whole_numbers": whole}


def written(frame, form):
    file = io.BytesIO()
    if form == "semicolons":
        frame.write_csv(file, separator=";")
    else:
        getattr(frame, f"write_{form}")(file)
    return file.getvalue()


@pytest.mark.parametrize("form", ["csv", "semicolons", "excel", "parquet"])
@pytest.mark.parametrize("labels", LABELS.values(), ids=LABELS)
def test_labels_are_not_mangled(read, labels, form):
    frame = pl.DataFrame({"kind": labels * 2, "x": np.arange(2 * len(labels)) + 0.5})
    table = read(written(frame, form), missing=("-999",), **of_model("kind", labels, "x"))
    assert (values(table, "kind"), table.timeline) == (labels * 2, None)
    assert values(table, "x") == frame["x"].to_list()


def test_what_programs_do_to_a_label_is_undone(read):
    cells = ["3.0", "TRUE", "'=x", "padded", "NA", "-999.0", "03", "1.00"]
    labels = ["3", "true", "=x", " padded", "1", "1.0"]
    content = csv([["x", "kind"], *([1.5, cell] for cell in cells)])
    table = read(content, missing=("-999",), **of_model("kind", labels))
    expected = [0, 1, 2, 3, np.nan, np.nan, -1, -1]
    np.testing.assert_array_equal(label_indices(table.find("kind"), labels), expected)


@pytest.mark.parametrize(
    "column", [[True, False], [3, 2**60 + 1], [3.0, 0.5], [b"a", b"b"]], ids=lambda c: str(c[0])
)
def test_parquets_types_are_matched_by_their_text(read, column):
    labels = ["true", "false", "3", str(2**60 + 1), "0.5", "a", "b"]
    table = read(written(pl.DataFrame({"kind": column}), "parquet"), **of_model("kind", labels))
    assert set(values(table, "kind")) < set(labels)
    assert table.find("kind").values.n_unique() == 2


@pytest.mark.parametrize("delimiter", ",;\t")
def test_a_file_of_nothing_but_text_keeps_its_unknown_first_row(read, delimiter):
    content = "Plant 3\n\n" + csv([["a", "b"], ["new", "odd"], *[["fan", "hot"]] * 5])
    table = read(content.replace(",", delimiter), categories={"a": ["fan"], "b": ["hot"]})
    assert values(table, "a") == ["new", *["fan"] * 5]


def test_a_row_of_units_is_still_found(read):
    table = read("x,kind\n°C,-\n1.5,fan\n2.5,fan\n", **of_model("kind", ["fan"], "x"))
    assert (table.find("x").unit, table.rows) == ("°C", 2)


@pytest.mark.parametrize("name", ["Tag", "sensor", "Quality", "Value Quality", "state", "unit"])
def test_a_category_has_no_other_role(read, name):
    labels = ["Good", "Bad"]
    content = csv([["Time", name, "Value"], *([at(i), labels[i % 2], i + 0.5] for i in range(8))])
    table = read(content, **of_model(name, labels, "Value"))
    assert values(table, name) == labels * 4
    assert values(table, "Value") == [i + 0.5 for i in range(8)]


def test_a_categorys_own_quality_column_applies(read):
    rows = [["x", "kind", "kind Quality"], [1.5, "fan", "Good"], [2.5, "fan", "Bad"]]
    assert values(read(csv(rows), **of_model("kind", ["fan"])), "kind") == ["fan", None]


def test_an_hour_may_be_both_a_category_and_the_clock(read):
    content = csv([["Date", "Hour", "x"], *(["2024-03-13", i, i + 0.5] for i in range(3))])
    table = read(content, **of_model("Hour", ["0", "1", "2"]))
    assert (minutes(table), values(table, "Hour")) == ([0, 60, 120], ["0", "1", "2"])


def test_a_long_file_holds_a_state_until_it_changes(read):
    states = ("state", 0, "007"), ("state", 1, "off"), ("state", 2, "007"), ("stage", 0, 20240001)
    content = long(*states, *ramp("x", range(30)), header="entity_id,Time,state")
    options = of_model("state", ["007", "off"], "x", whole=("stage",))
    table = read(content, **options)
    assert values(table, "state") == ["007", "off", *["007"] * 28]
    assert values(table, "stage") == [20240001] * 30
    assert values(read(content, stale_after=60, **options), "state")[4:] == [None] * 26


def test_a_category_that_is_logged_regularly_goes_stale(read):
    content = long(*(("kind", i, "fan") for i in range(5)), *ramp("x", range(30)))
    assert values(read(content, **of_model("kind", ["fan"], "x")), "kind")[8:] == [None] * 22


def test_resampling_and_shared_rows_take_the_last_value(read, read_all):
    rows = ([at(i), i + 0.5, "13"[i % 2], i * i] for i in range(5))
    content, options = csv([["Time", "x", "kind", "n"], *rows]), of_model("kind", ["1", "3"], "x")
    options |= {"whole_numbers": ("n",), "categories": {"kind": ["1", "3"], "y": ["1", "3"]}}
    table = read(content, every=120, **options)
    assert (values(table, "kind"), values(table, "n")) == (["1"] * 3, [0, 4, 16])
    process, lab = read_all(content, csv([["Time", "y"], [at(3), 1], [at(3.2), 3]]), **options)
    joined = select_rows(combine([process]), lab, ["y"], Selection(), ReadOptions())[0]
    assert values(joined.table, "y") == [None, None, None, "3", None]
