"""Files that resemble another layout, or have a second time, label or quality to be misled by."""

import datetime
import io
import zoneinfo

import numpy as np
import polars as pl
import pytest

from sensorserve.tables.errors import TableError
from sensorserve.tables.reshape.concat import combine
from tests.tables.helpers import (
    FOUR,
    START,
    at,
    csv,
    long,
    minutes,
    ramp,
    refused,
    values,
)

CELLS = {
    "t": at,
    "late": lambda i: at(i + 300.5),
    "x": lambda i: i * i + 0.5,
    "y": lambda i: 100.25 - i,
    "z": lambda i: i % 7 + 0.125,
    "ab": lambda i: "AB"[i % 2],
    "id": lambda i: f"S-{i}",
    "bit": lambda i: i // 2 % 2,
    "date": lambda i: at(i)[:10],
    "clock": lambda i: at(i)[11:],
    "later_date": lambda i: at(i * 1440 + 2000)[:10],
    "later_clock": lambda i: at(i + 77)[11:],
    "unix": lambda i: int(START.astype(float)) + 60 * i,
    "none": lambda _: "",
    "once": lambda i: "checked" * (i == 3),
}
X, Y = ([CELLS[each](i) for i in range(12)] for each in "xy")


def made(header, cells):
    return csv([header.split(","), *([CELLS[c](i) for c in cells.split()] for i in range(12))])


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("Date Sampled,Sampled By,Date Analysed,Analysed By,x", "t ab late ab x"),
        ("Report Date,Sample Date,x", "late t x"),
        (
            "Report Date,Report Time,Sample Date,Sample Time,x",
            "later_date later_clock date clock x",
        ),
        ("Date,Run time,Time,x", "date later_clock clock x"),
        ("Last Cal,timestamp,x", "later_date unix x"),
        ("Start Time,Start Temp,End Time,End Temp,x", "t y late z x"),
        ("Time,Signal,x", "t y x"),
        ("Time,Signal,y,x", "t bit y x"),
        ("Time,Product,x", "t ab x"),
    ],
)
def test_an_ordinary_table_keeps_its_rows_and_their_time(read, header, cells):
    table = read(made(header, cells))
    assert [field.name for field in table.fields] == header.split(",")
    assert (values(table, "x"), minutes(table)) == (X, list(range(12)))


def test_a_sample_number_is_no_tag(read):
    assert values(read(made("Time,Sample ID,Result", "t id x")), "Result") == X


def test_the_time_that_was_passed_over_is_named(read):
    assert (
        "'Sample Date', not 'Report" in read(made("Report Date,Sample Date,x", "late t x")).notes[0]
    )


@pytest.mark.parametrize(
    ("header", "cells", "options"),
    [
        ("A,A Time,B,B Time", "x t y late", {}),
        ("A,u,B,v", "x t y late", {"time_columns": ("u", "v")}),
        ("A,A Time,B,B Time,Remarks", "x t y late once", {}),
        ("A Time,A,B Time,B,Remarks", "t x late y once", {}),
        ("TimeA,A,TimeB,B,Exported", "t x late y t", {}),
        ("Load,A Time,A,B Time,B", "z t x late y", {"ignore": ("Load",)}),
        ("A Time,A ValueY,CO Time,CO ValueY,B Time,B ValueY", "t x none none late y", {}),
        ("A,,B,", "t x late y", {}),
    ],
)
def test_each_tag_finds_its_own_time(read, header, cells, options):
    table = read(made(header, cells), **options)
    assert (values(table, "A")[:12], values(table, "B")[-12:]) == (X, Y)
    assert minutes(table)[-1] >= 311.5


@pytest.mark.parametrize(
    ("name", "one", "other"),
    [("Boiler", 1, 2), ("sensor_id", 507, 508), ("description", "in", "out")],
)
@pytest.mark.parametrize("second", [[1, 3, 5], [3]])
def test_any_label_may_hide_a_second_series(read, name, one, other, second):
    rows = [*ramp("A", [0, 2, 4, 6], one), *ramp("A", second, other)]
    with refused("several series", hint=f"--asset-column '{name}'"):
        read(long(*rows, header=f"Tag,Time,Value,{name}"))


def test_a_column_for_each_type_of_value(read):
    rows = [(1, "NULL", 1.5), (2, 7, "NULL"), (1, "", 2.5), (2, 8, "")]
    rows = [(*row, 192, CELLS["unix"](i // 2) * 1000) for i, row in enumerate(rows)]
    table = read(csv([["tagid", "intvalue", "floatvalue", "dataintegrity", "t_stamp"], *rows]))
    assert (values(table, "1"), values(table, "2")) == ([1.5, 2.5], [7, 8])


def test_tags_are_not_footers(read):
    assert values(read(long(*ramp("Flow", range(9)), *ramp("Count", [0, 1]))), "Count")[:2] == [
        0,
        1,
    ]
    content = long(*ramp("10FT1", range(9))) + "\n" + long(*ramp("NOX", [0, 1])).partition("\n")[2]
    assert values(read(content), "NOX")[:2] == [0, 1]


def test_a_sparse_tag_on_a_coarse_grid_is_no_target_for_readings_that_have_moved(read):
    def export(minutes_a_turn):
        readings = (("A", i, round(np.sin(i / minutes_a_turn * 6.28), 4)) for i in range(600))
        return long(*readings, *ramp("Lab", range(5, 600, 120)))

    lab = read(export(200), every=3600).find("Lab")
    assert lab.numbers()[1] == 5
    with refused("'Lab' is about 55m older", hint="--every 1m,"):
        lab.measured().numbers()
    for table in (read(export(200), every=60), read(export(200)), read(export(9000), every=1800)):
        assert np.isfinite(table.find("Lab").measured().numbers()).sum() == 5


@pytest.mark.parametrize(
    ("columns", "good", "bad", "flag"),
    [
        ("Quality", "192.0", "0.0", ()),
        ("Qualität", "Gut", "Bad", ()),
        ("Status,Questionable", "0,False", "-246,False", ()),
        ("Status,Questionable", "1,0", "1,1", ("1",)),
        ("Quality,QualityDetail", "0,192", "1,24", ()),
        ("Code", "V", "X", ("v",)),
    ],
)
def test_bad_quality_under_any_name(read, columns, good, bad, flag):
    rows = [("A", i, i + 0.5, each) for i, each in enumerate([good, bad, good])]
    table = read(long(*rows, header=f"Tag,Time,Value,{columns}"), good_quality=flag)
    assert values(table, "A") == [0.5, None, 2.5]


def test_quality_as_booleans_in_parquet(read):
    file, times = io.BytesIO(), pl.Series([at(0), at(1)]).str.to_datetime()
    pl.DataFrame({"tag": "A", "ts": times, "v": 1.5, "good": [True, False]}).write_parquet(file)
    assert values(read(file.getvalue()), "A") == [1.5, None]


def test_one_known_quality_column_does_not_excuse_another(read):
    rows = ("A", 0, 1.5, "Good", 3), ("A", 1, 2.5, "Good", 4)
    with pytest.raises(TableError, match="'3', '4' in 'Status'"):
        read(long(*rows, header="Tag,Time,Value,Quality,Status"))


@pytest.mark.parametrize("content", [long(*FOUR), made("Time,x", "t x")])
def test_a_good_code_that_is_nowhere_is_refused(read, content):
    with refused("no quality column has the code 'OK'", hint="--good-quality"):
        read(content, good_quality=("OK",))


@pytest.mark.parametrize("every", [None, 60])
@pytest.mark.parametrize(
    "header", ["Time,A,A Quality,Time,B,B Quality", "Time,A,Quality,Time,B,Quality"]
)
def test_a_wide_tables_quality_applies_to_its_own_column(read, header, every):
    rows = [[at(i), i + 0.5, q, at(i), i + 0.25, 192] for i, q in enumerate([192, 0, 192])]
    table = read(csv([header.split(","), *rows]), every=every)
    assert (values(table, "A"), values(table, "B")) == ([0.5, None, 2.5], [0.25, 1.25, 2.25])


@pytest.mark.parametrize(
    ("zone", "change"),
    [("Europe/Berlin", "2024-10-27 01:00"), ("America/Santiago", "2024-04-07 03:00")],
)
@pytest.mark.parametrize("by_tag", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_the_repeated_hour_never_comes_early(read_all, zone, change, by_tag, seed):
    change = datetime.datetime.fromisoformat(change + "Z").timestamp()
    random = np.random.default_rng(seed)
    logged = [("A", each) for each in range(-9000 + seed * 60, 9000, 420)]
    logged += [("B", each) for each in (-8000, int(random.integers(-3000, 3000)), 8000)]
    logged.sort(key=lambda row: row if by_tag else row[1])

    def local(seconds):
        return f"{datetime.datetime.fromtimestamp(change + seconds, zoneinfo.ZoneInfo(zone)):%F %T}"

    content = csv([["Tag", "Time", "Value"], *([tag, local(s), s] for tag, s in logged)])
    (table,) = read_all(content, hold=False, time_zone=zone)
    for tag in "AB":
        late = table.timeline.seconds - change - table.find(tag).numbers()
        assert set(late[~np.isnan(late)]) == {0}


@pytest.mark.parametrize(
    ("zone", "hours"), [("UTC + 1", 1), ("UTC\u221205:00", -5), ("UTC+5.5", None)]
)
def test_a_zone_in_the_header(read, zone, hours):
    content = made(f"Time {zone},x", "t x")
    if hours is None:
        assert "--time-zone" in read(content).notes[0]
    assert minutes(read(content, time_zone="+05:30"))[0] == -60 * (hours or 5.5)


def test_a_short_year_first_is_not_taken_for_the_day(read):
    content = "Tag,Time,Value\nA,25/03/17 10:00,1\nA,25/03/18 10:00,2\n"
    with refused("the day or the month first", hint="--date-order"):
        read(content)
    assert read(content.replace("25/03/18", "26/03/17")).rows == 2


def test_dates_that_a_spreadsheet_has_swapped_are_refused(read):
    content = "Time,x\n2024-11-03 00:00:00,1\n2024-12-03 00:00:00,2\n13/03/2024,3\n"
    with pytest.raises(TableError, match="swapped their days and months"):
        combine([read(content)])


@pytest.mark.parametrize("name", ["Unit", "Turbine", "machine_id", "Line No"])
@pytest.mark.parametrize("stacked", [False, True], ids=["in-turns", "stacked"])
def test_numbered_assets_that_share_their_times_are_not_pooled(read, name, stacked):
    rows = [(unit, at(i), i + unit / 4, 9.5 - i) for i in range(8) for unit in (1, 2)]
    content = csv([[name, "Time", "x", "y"], *(sorted(rows) if stacked else rows)])
    with refused("several series at once", hint=f"--asset-column '{name}'"):
        read(content)
    assert len(combine([read(content, asset_column=name)]).in_runs(60)[1]) == 2


@pytest.mark.parametrize("name", ["Pump", "Unit"])
def test_whole_numbers_under_an_assets_name_may_be_readings(read, name):
    assert values(read(made(f"Time,{name},x,y", "t bit x y")), name)[:4] == [0, 0, 1, 1]


@pytest.mark.parametrize("name", ["Shift", "Time", "Crew", "Schicht"])
def test_the_shifts_of_a_date_are_one_series(read, name):
    rows = [(at(i // 2 * 1440)[:10], ("Day", "Night")[i % 2], X[i], Y[i]) for i in range(12)]
    assert values(read(csv([["Date", name, "x", "y"], *rows])), "x") == X
