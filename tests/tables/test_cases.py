"""Small files in the forms that loggers and historians write, each with its right reading."""

import gzip
import io
from pathlib import Path

import numpy as np
import pytest
import xlsxwriter

from sensorserve.common import host
from sensorserve.common.units import same_unit
from sensorserve.tables.columns.summary import summarise
from sensorserve.tables.errors import TableError
from sensorserve.tables.formats import detect
from sensorserve.tables.reshape.concat import combine
from tests.tables.helpers import long, ramp, refused, values

FIRST = [46.7, 78.2, 64.8, 72.6, 44.7, 81.8]
IN_TIME_ORDER = {
    "influx_annotated.csv": ("flow", FIRST),
    "influx_pivoted.csv": ("flow", FIRST),
    "dates_epoch_newest_first.csv": ("Flow", FIRST),
    "dates_with_spaces.csv": ("Power", FIRST),
    "dotted_times_newest_first.csv": ("Flow", [54.5, 55.5, 56.5, 57.5, 58.5, 59.5]),
    "date_and_time_cells.xlsx": ("Flow", [13.06, 13.12, 13.18, 14.06, 14.12, 14.18]),
    "clock_change.csv": ("Flow", [40.5, 41.5, 42.5, 43.5, 44.5, 45.5]),
    "summary_max_hour.csv": ("Dust", FIRST),
    "legend_footer.csv": ("Temp", FIRST),
    "hash_asset.csv": ("Flow", [40.5, 43.5, 46.5, 42.5, 45.5, 41.5]),
    "two_title_lines.dat": ("column_5", FIRST),
    "packed.csv.gz": ("Flow", FIRST),
    "date_colon_clock.csv": ("Head", [12.2, 12.9, 12.1, 12.4]),
    "long_times_cut_to_seconds.csv": ("outlet", [50, 53, 56, 59]),
    "packed.zip": ("Flow", FIRST),
    "long_home_assistant.csv": ("sensor.loft_temp", [20.5, 20.7, np.nan, 21.2]),
}


@pytest.fixture
def case(read):
    return lambda name, **options: read(
        (Path(__file__).parent / "cases" / name).read_bytes(), **options
    )


def inputs(table):
    return [each.name for each in map(summarise, table.fields) if not each.left_out]


@pytest.mark.parametrize("name", IN_TIME_ORDER)
def test_its_rows_come_oldest_first(case, name):
    column, expected = IN_TIME_ORDER[name]
    table = case(name, asset_column="asset" if "asset" in name else None)
    np.testing.assert_array_equal(combine([table]).table.find(column).numbers(), expected)


@pytest.mark.parametrize(
    ("name", "rows", "columns"),
    [
        ("long_tags.csv", 24, ["AT103", "FT101", "TT102"]),
        ("long_home_assistant.csv", 4, ["sensor.loft_humidity", "sensor.loft_temp"]),
        ("title_then_numbers.txt", 8, [f"column_{i}" for i in (1, 2, 3, 4)]),
        ("title_with_commas.txt", 4, ["column_1", "column_2", "column_3"]),
        ("device_rows_above_names.csv", 6, ["Supply", "Return", "Load_4", "Load_5"]),
        ("long_times_cut_to_seconds.csv", 4, ["inlet", "outlet"]),
        ("short_rows.lvm", 400, ["Force", "Travel", "Strain"]),
    ],
)
def test_its_rows_and_inputs(case, name, rows, columns):
    table = case(name)
    assert (table.rows, inputs(table)) == (rows, columns)


@pytest.mark.parametrize("name", ["influx_annotated.csv", "influx_pivoted.csv"])
def test_influx_is_timed_by_its_time_and_not_its_start(case, name):
    assert case(name).timeline.columns == ("_time",)


def test_a_time_for_each_tag_is_joined_on_time(case):
    table = case("time_per_tag.csv")
    flow, nox = table.find("Flow").numbers(), table.find("NOX").measured().numbers()
    np.testing.assert_allclose(nox[::2], 2 * flow[::2])
    assert np.isnan(nox[1::2]).all()


def test_an_hmis_log_has_its_tags_but_not_its_own_events(case):
    table = case("hmi_tag_log.csv")
    assert [field.name for field in table.fields[1:]] == ["BeltSpeed", "OvenTemp"]
    assert table.find("BeltSpeed").values.to_list() == [2.5, 2.5, 2.5, None, 2.5, 2.5]
    assert table.find("OvenTemp").values.mean() == 183


def test_two_header_rows_ask_which(case):
    with refused("line 1 or line 2", hint="--header-line"):
        case("two_header_rows.csv")
    assert inputs(case("two_header_rows.csv", header_line=2)) == ["Temp (C)_2", "Wind (m/s)_4"]


@pytest.mark.parametrize(
    ("encoding", "garbled", "name"), [("gbk", "Ê±¼ä", "时间"), ("cp1251", "Âðåìÿ", "Время")]
)
def test_another_alphabet_needs_its_encoding(case, encoding, garbled, name):
    (note,) = (note for note in case(f"{encoding}_names.csv").notes if "--encoding" in note)
    assert garbled in note
    table = case(f"{encoding}_names.csv", encoding=encoding)
    assert table.fields[0].name == name


@pytest.mark.parametrize(
    "tag", ["Größe °C", "Débit µS", "Määrä", "±°µ²"], ids=["de", "fr", "fi", "symbols"]
)
def test_western_text_is_read_as_it_is_and_shown(read, tag):
    table = read(long(*ramp(tag, range(4)), *ramp("x", range(4))).encode("cp1252"))
    assert values(table, tag) == [0, 1, 2, 3]
    assert f"As Windows-1252 it has {tag!r};" in table.notes[0]


def test_a_column_in_two_units_names_them(case):
    power = case("grafana_units.csv").find("Power")
    assert "W and kW" in summarise(power).left_out
    with pytest.raises(TableError, match="W and kW"):
        power.numbers()


def test_units_that_differ_only_in_case():
    assert not any(same_unit(*pair) for pair in [("mS", "ms"), ("Nm", "nm"), ("µS/cm", "us/cm")])
    alike = [("kW", "KW"), ("l/s", "L/s"), ("kg/s", "KG/S"), ("m³/h", "m3/h"), ("Ohm", "ohm")]
    assert all(same_unit(*pair) for pair in alike)


def test_a_bad_cell_among_decimal_commas(case):
    with refused("line 4: '9,887,715'", hint="--bad-cells missing"):
        case("comma_decimal_bad_cell.csv").find("Starch").numbers()
    starch = case("comma_decimal_bad_cell.csv", bad_cells_missing=True).find("Starch")
    np.testing.assert_array_equal(starch.numbers(), [3019.53, 3024.41, np.nan, 367.383, 2990.5])


def test_an_old_excel_file_is_named_as_one(case):
    with pytest.raises(TableError, match="an old Excel format"):
        case("excel4.xls")


def test_a_stray_cell_far_down_a_sheet_is_refused(read):
    file = io.BytesIO()
    with xlsxwriter.Workbook(file) as book:
        for name in ("Stray", "Clean"):
            for row, cells in enumerate([["a", "b"], [1, 2], [3, 4]]):
                (book.get_worksheet_by_name(name) or book.add_worksheet(name)).write_row(
                    row, 0, cells
                )
        book.get_worksheet_by_name("Stray").write("CV1048576", "x")
    with pytest.raises(TableError, match=r"'Stray' has 7 cells.*row 1,048,576 and column CV"):
        read(file.getvalue())
    assert read(file.getvalue(), sheet="Clean").rows == 2


def test_blank_lines_in_a_wide_file_take_no_memory(read, monkeypatch):
    monkeypatch.setattr(host, "memory_bytes", lambda: 10**7)
    header, row = ",".join(f"c{i}" for i in range(200)), ",".join(["1.5"] * 200)
    assert read(f"{header}\n{row}\n" + "\n" * 200_000 + row).rows == 2


@pytest.mark.parametrize(
    "content",
    ["a,b\n" + "1,2\n" * 30_000, "a,b,c,d,e,f,g,h\n" + "1,2,3,4,5,6,7,8\n" * 400 + "1\n" * 5000],
    ids=["by-its-size", "by-its-cells"],
)
def test_a_file_larger_than_memory_gets_a_plain_message(read, monkeypatch, content):
    monkeypatch.setattr(host, "memory_bytes", lambda: 400_000)
    with pytest.raises(TableError, match=r"too large for the .* of memory"):
        read(content)


def test_the_unpacked_size_is_limited(read, monkeypatch):
    monkeypatch.setattr(detect, "_MAX_UNPACKED", 1000)
    with pytest.raises(TableError, match="over the limit of 1,000 bytes"):
        read(gzip.compress(b"1,2\n" * 251))


@pytest.mark.parametrize(
    ("above", "line", "first"),
    [
        ("Boiler Test Run\nFlow Temp Level\nm3/h degC mm\n", 2, "Flow"),
        ("Boiler test run\n\n", 0, "column_1"),
        ("Flow temp level\n\n", 1, "Flow"),
    ],
    ids=["over-names-and-units", "over-the-data", "a-header-after-all"],
)
def test_a_title_with_a_word_for_each_column_is_not_taken_for_the_header(read, above, line, first):
    content = above + "1.5 20.5 7.5\n2.5 21.5 7.25\n3.5 22.5 7.0\n"
    with refused("could be (the|a) header", hint="--header-line"):
        read(content)
    assert values(read(content, header_line=line), first) == [1.5, 2.5, 3.5]
