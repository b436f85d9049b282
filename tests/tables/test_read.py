"""One table, saved in many ways, always reads the same; an ambiguous one is refused."""

import datetime
import gzip
import io
import random
import zipfile

import numpy as np
import polars as pl
import pytest
import xlsxwriter

from sensorserve.tables.columns.sentinels import Sentinel, likely_sentinels
from sensorserve.tables.columns.summary import missing_value_notes, summarise
from sensorserve.tables.errors import TableError
from sensorserve.tables.options import ReadOptions
from sensorserve.tables.reshape.concat import combine
from tests.support.needs import need_data
from tests.tables.helpers import (
    read_file,
    refused,
)

NAMES = ["Time", "Température", "Flow", "P"]
VALUES = np.random.default_rng(0).normal([20, 1500, 0], [5, 300, 1], (30, 3)).round(2)
VALUES[4, 0] = VALUES[0, 2] = np.nan
TIMES = [datetime.datetime(2024, 1, 10, 3) + datetime.timedelta(hours=7 * i) for i in range(30)]


def text(sep=",", number="{:.2f}".format, gap="", time="%Y-%m-%d %H:%M", head=None, quote=""):
    rows = [
        [when.strftime(time), *(gap if np.isnan(v) else number(v) for v in row)]
        for when, row in zip(TIMES, VALUES, strict=True)
    ]
    rows = [*([NAMES] if head is None else head), *rows]
    return "".join(sep.join(f"{quote}{cell}{quote}" for cell in row) + "\n" for row in rows)


def german(value):
    return f"{value:,.2f}".translate(str.maketrans(",.", ".,"))


def workbook(sheets=("Data",), top=0, left=0):
    file = io.BytesIO()
    with xlsxwriter.Workbook(file, {"default_date_format": "dd/mm/yy hh:mm"}) as book:
        book.add_worksheet("Notes").write(0, 0, "Exported on request")
        for sheet in map(book.add_worksheet, sheets):
            sheet.write(0, left, "Unit 2")
            sheet.write_row(top, left, NAMES)
            for i, (when, row) in enumerate(zip(TIMES, VALUES, strict=True), top + 1):
                sheet.write_row(i, left, [when, *("Bad Input" if np.isnan(v) else v for v in row)])
    return file.getvalue()


def parquet(dtype):
    file = io.BytesIO()
    frame = pl.DataFrame(VALUES, NAMES[1:]).cast(dtype).insert_column(0, pl.Series("Time", TIMES))
    frame.write_parquet(file)
    return file.getvalue()


def zipped(files):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return file.getvalue()


UNITS = ["", "°C", "m³/h", "bar"]
SAME = {
    "plain": text(),
    "tabs": text("\t"),
    "bars": text("|"),
    "spaces": text("   ", gap="NaN"),
    "spaces and historian text": text(" ", gap="I/O Timeout"),
    "comma and space": text(", "),
    "quoted": text(quote='"'),
    "semicolons": text(";"),
    "decimal commas": text(";", german, time="%d.%m.%Y %H:%M"),
    "quoted decimal commas": text(",", german, quote='"'),
    "tabs and decimal commas": text("\t", lambda v: f"{v:.2f}".replace(".", ",")),
    "thousands": text(number="{:,.2f}".format, quote='"'),
    "spaced thousands": text(";", lambda v: german(v).replace(".", "\u00a0")),
    "exponents": text(number="{:.6E}".format),
    "CRLF": text().replace("\n", "\r\n"),
    "CR": text().replace("\n", "\r"),
    "no last line end": text().rstrip(),
    "BOM": text().encode("utf-8-sig"),
    "UTF-16": text("\t").encode("utf-16"),
    "UTF-16 without a BOM": text().encode("utf-16-be"),
    "Windows-1252": text().encode("cp1252"),
    "Excel's hint": "sep=;\n" + text(";"),
    "titles": "Unit 2, hourly\nExported: 2024-02-01\n\n" + text(),
    "padded title": "Unit 2,,,\n,,,\n" + text(),
    "unit row": text(head=[NAMES, UNITS]),
    "units in names": text(head=[["Time", "Température (°C)", "Flow [m³/h]", "P (bar)"]]),
    "empty rows": text().replace("\n", "\n\n,,,\n", 9),
    "empty columns": "".join(f",{line},,\n" for line in text().splitlines()),
    "repeated header": text().replace("\n2024-01-15 02", f"\n{','.join(NAMES)}\n2024-01-15 02"),
    "footer": text() + "Average,20,1500,0\nEnd of report\n",
    **{gap: text(gap=gap) for gap in ("NAN", "#N/A", "Bad Input", "I/O Timeout", "-", "Drifting")},
    **{
        time: text(time=time, quote='"')
        for time in ("%m/%d/%y %I:%M:%S %p", "%d-%b-%Y %H:%M", "%Y-%m-%dT%H:%M:%SZ", "%B %d, %Y")
    },
    "UTF-32": text().encode("utf-32"),
    "padded with NUL": text().encode("cp1252") + bytes(900),
    "DOS end of file": text() + "\x1a",
    "quoted, with spaces": text(" , ", quote='"'),
    "a legend": text() + "\nFlow: in m3/h, wet, at 20 C, 1 bar, dry\nWater Office, 2019-2024\n",
    "a row commented out": text().replace("\n2024-01-15 02", "\n#2024-01-15,1,2,3\n2024-01-15 02"),
    "gzip": gzip.compress(text().encode("utf-16")),
    "zip": zipped({"data/": "", "data/a.csv": text(), "__MACOSX/data/._a.csv": "x"}),
    "xlsx in a zip": zipped({"a.xlsx": workbook()}),
    "xlsx": workbook(),
    "xlsx with a title": workbook(top=2, left=1),
    "Parquet": parquet(pl.Float64),
    "Parquet in float32": parquet(pl.Float32),
}


def numbers(table):
    return np.column_stack([f.numbers() for f in table.fields if f.kind != "time"])


@pytest.mark.parametrize("way", SAME)
def test_every_way_of_saving_gives_the_same_table(read, way):
    table = read(SAME[way])
    assert [field.name for field in table.fields] == NAMES
    assert [field.kind for field in table.fields] == ["time", "number", "number", "number"]
    np.testing.assert_array_equal(numbers(table), VALUES)
    days = [when.date() if way == "%B %d, %Y" else when for when in TIMES]
    expected = np.array(days, "datetime64[s]").astype(float)
    np.testing.assert_array_equal(combine([table]).seconds, expected)
    assert ("Windows-1252" in str(table.notes)) == (way in ("Windows-1252", "padded with NUL"))
    if "unit" in way:
        assert [field.unit or "" for field in table.fields] == UNITS


def test_stray_quotes_stay_in_their_cells_and_lines_are_counted(read):
    table = read('a,note,b\n1,5" pipe,2\n3,"two\nlines" ,4\n\n5, "x, ""y""",<1\n7,,8,,,\n')
    assert table.find("note").values.to_list() == ['5" pipe', "two\nlines", 'x, "y"', None]
    assert "line 6: '<1'" in str(table.find("b").fault)


def test_no_header(read):
    table = read(text(head=[]))
    assert [field.name for field in table.fields] == [f"column_{i}" for i in (1, 2, 3, 4)]
    np.testing.assert_array_equal(numbers(table), VALUES)


def test_a_file_longer_than_one_chunk(read, monkeypatch):
    monkeypatch.setattr("sensorserve.tables.formats.delimited._CHUNK_CELLS", 999)
    rows = [f'{i},"two\nlines",{i / 4}\n' for i in range(2000)]
    table = read("a,note,b\n" + "".join(rows))
    np.testing.assert_array_equal(table.find("b").numbers(), np.arange(2000) / 4)


@pytest.mark.parametrize(
    ("content", "cause", "hint", "flags", "first"),
    [
        ("a;b\n1,234;5\n2,345;6\n", "line 2: '1,234'", "--decimal", {"decimal": ","}, 1.234),
        ("a;b\n1,234;5\n2,345;6\n", "thousands mark", "--decimal", {"decimal": "."}, 1234),
        ("a,b\n1,1\n<0.5,2\n3,3\n", "line 3: '<0.5'", "--missing", {"missing": ("<0.5",)}, 1),
        ("x,y\na,b\n1,2\n3,4\n", "line 1 or line 2", "--header-line", {"header_line": 2}, 1),
        ("0,1,2\n5,6,7\n8,9,1\n", "header or data", "--header-line 1", {"header_line": 1}, 5),
        ("a:b\n7.5:2\n3.5:4\n", "no row of data", "--delimiter", {"delimiter": ":"}, 7.5),
        ("note\n" * 500 + "a,b\n1,2\n", "no row of data", "--skip-lines", {"skip_lines": 500}, 1),
        ("Hill,top\n7,2,3\n4,5,6\n", "has 2 names", "--skip-lines 1;", {"skip_lines": 1}, 7),
        (
            "a,b\n1,1\n<0.5,2\n3,3\n",
            "not a plain number",
            "--bad-cells missing",
            {"bad_cells_missing": True},
            1,
        ),
        (
            "温度、,b\n1,2\n".encode("shift_jis"),
            "unknown encoding",
            "--encoding",
            {"encoding": "shift_jis"},
            1,
        ),
        (workbook(("A", "B")), "each hold a table", "--sheet", {"sheet": "B"}, VALUES[0, 0]),
    ],
    ids=[
        "decimal-comma",
        "thousands-comma",
        "below-detection-limit",
        "two-headers",
        "numeric-header",
        "colon-delimiter",
        "long-preamble",
        "title-like-a-header",
        "bad-cells",
        "shift-jis",
        "two-sheets",
    ],
)
def test_an_ambiguous_file_names_the_flag_that_settles_it(read, content, cause, hint, flags, first):
    with refused(cause, hint):
        numbers(read(content))
    assert numbers(read(content, **flags))[0, 0] == first


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "it is empty"),
        ("a,b\n", "no row of data"),
        ("a,b\n1,5,2,5\n3,5,4,5\n", "Decimal commas"),
        ("a,b\n" + "1,2\n" * 500 + "1,2,3\n", "line 502 has 3 cells"),
        ("a b c\n1 2 3\n4 5 6\n7 8\n1 2 3\n1 2 3\n", "line 4 has 2 cells"),
        ('a,b\n1,2\n3,"4\n' + "5,6\n" * 9, "line 3 opens a quote"),
        ("1," * 2001, "limit is 2,000"),
        ("1" * 2**20, "line over the limit"),
        (gzip.compress(text().encode())[:-9], "damaged or encrypted"),
        (zipped({"a.csv": text(), "b.csv": text()}), "holds 2 files"),
        (bytes(range(256)) * 9, "not a text, Excel or Parquet"),
        (b"a\x81,b\n1,2\n", "unknown encoding"),
        (workbook()[:2000], "damaged or encrypted"),
        (parquet(pl.Float64)[:-9], "damaged Parquet"),
    ],
    ids=[
        "empty",
        "header-only",
        "unquoted-decimal-commas",
        "extra-cell",
        "missing-cell-between-spaces",
        "unclosed-quote",
        "too-many-columns",
        "line-too-long",
        "truncated-gzip",
        "two-files-in-a-zip",
        "binary",
        "no-known-encoding",
        "truncated-workbook",
        "truncated-parquet",
    ],
)
def test_a_broken_file_gets_its_cause(read, content, words):
    with refused(words):
        read(content)


@pytest.mark.parametrize(
    "padding", [b"\x1a", bytes(8), bytes(4095)], ids=["ctrl-z", "NULs", "a-block"]
)
@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_padding_at_the_end_does_not_change_the_encoding(read, encoding, padding):
    table = read("é,b\n1,2\n3,4\n".encode(encoding) + padding)
    assert (table.find("é").values.to_list(), table.rows) == ([1, 3], 2)


def test_a_workbooks_small_numbers_keep_all_their_digits(read):
    file, small = io.BytesIO(), [3e-12, 1.23456789012e-8, 0.1234567890123]
    with xlsxwriter.Workbook(file) as book:
        book.add_worksheet().write_column(0, 0, ["Pressure", *small])
    assert read(file.getvalue()).find("Pressure").values.to_list() == small


def test_a_sheets_hint_reaches_the_user(read):
    file = io.BytesIO()
    with xlsxwriter.Workbook(file) as book:
        book.add_worksheet("Notes").write(0, 0, "Nothing yet")
    with refused("in sheet 'Notes', no row of data", hint="--skip-lines"):
        read(file.getvalue())


def test_random_damage_is_read_or_refused(read):
    choose, failures = random.Random(0), 0
    wholes = [each if isinstance(each, bytes) else each.encode() for each in SAME.values()]
    pieces = [b'"', b",", b";", b"\n", b"\0", b"\xff", b" ", b"e999", b"#", b""]
    for _ in range(150):
        whole = choose.choice(wholes)
        at = choose.randrange(choose.choice([60, len(whole)]))
        try:
            table = read(whole[:at] + choose.choice(pieces) + whole[at + choose.randrange(30) :])
            assert all(summarise(field).missing <= table.rows for field in table.fields)
        except TableError:
            failures += 1
    assert 5 < failures < 140


def test_sentinels_are_pointed_out_and_compared_as_numbers(read):
    content = "a,b\n" + "".join(f"{i % 7}.5,{i * i}\n" for i in range(40))
    content += "-200,1\n-200.00,2\n-2e2,3\n"
    assert likely_sentinels(read(content), ReadOptions()) == [Sentinel("a", -200, 3)]
    table = read(content, missing=("-200.0",))
    assert (summarise(table.find("a")).missing, missing_value_notes(table.fields)) == (3, [])
    assert likely_sentinels(table, ReadOptions()) == []


def test_the_hobo_logger_file():
    table = read_file(need_data("loggers/U23-001_HOBOware.csv"))
    usable = [(s.name, s.unit) for s in map(summarise, table.fields) if not s.left_out]
    assert table.rows == 1000
    assert usable == [("Temp", "°F"), ("RH", "%"), ("Batt", "V"), ("DewPt", "°F")]


def test_the_campbell_logger_file():
    table = read_file(need_data("loggers/campbell_scientific_tao5.dat"))
    sentinels = likely_sentinels(table, ReadOptions())
    found = {field.name: summarise(field, sentinels) for field in table.fields}
    assert (table.rows, len(found)) == (1272, 23)
    assert (found["AirTC_Avg"].unit, found["PAR_Den_Avg"].missing) == ("Deg C", 738)
    assert (found["TIMESTAMP"].left_out, found["RECORD"].left_out) == (
        "a timestamp",
        "a row counter",
    )
    assert found["NetTot_Tot"].likely_sentinels == [-7999, 7999]
