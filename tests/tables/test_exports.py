"""Invented files in the shapes that HMIs, historians and loggers export."""

import json
import re
from datetime import datetime, timedelta

import pytest

from sensorserve.cli.selecting import read_rows
from sensorserve.tables.columns.roles import why_not_an_input
from sensorserve.tables.errors import TableError
from sensorserve.tables.options import ReadOptions, Selection
from sensorserve.tables.reshape.concat import combine
from tests.support.commands import command
from tests.tables.helpers import long, refused, values

A, B = [46.7, 78.2, 64.8, 72.6], [3.1, 3.4, 3.2, 3.9]
TIMES = [datetime(2025, 4, 17, 8) + timedelta(minutes=10 * i) for i in range(4)]
PLAIN = "{t},{a},{b}"


def export(head, row):
    rows = enumerate(zip(TIMES, A, B, strict=True))
    lines = (
        row.format(t=t, a=a, b=b, i=i, unix=1744876800 + 600 * i, day=t + timedelta(days=3 - i))
        for i, (t, a, b) in rows
    )
    return "\n".join([head, *lines, ""])


# The lines before the data, each time's lines, and the names of the two inputs.
EXPORTS = {
    "WinCC": (
        "ValueID;Timestamp;RealValue;Quality;Flags",
        "1;{t};{a};128;8392704\n2;{t};{b};128;8392704",
        "1,2",
    ),
    "IP.21": ("NAME,IP_TREND_TIME,IP_TREND_VALUE", "A,{t},{a}\nB,{t},{b}", "A,B"),
    "Timestream": ("measure_name,time,measure_value::double", "A,{t},{a}\nB,{t},{b}", "A,B"),
    "Zabbix": ("itemid,clock,value,ns", "1,{unix},{a},{i}371\n2,{unix},{b},9{i}12", "1,2"),
    "numbered tags": ("Time,ID,Value", "{t},1,{a}\n{t},2,{b}", "1,2"),
    "hourly report": ("Date,Time,A,B", "{t:%F},{t:%R}-08:{i}9,{a},{b}", "A,B"),
    "PI DataLink": ("A,,,B,", "{t},{a},,{t},{b}", "A,B"),
    "FactoryTalk": ("Date,Time,Millitm,A,B", "{t:%D},{t:%T},{i}7,{a},{b}", "A,B"),
    "Graphtec": ("Date&Time,A,B\nTime,degC,degC", "{t},+ {a},+  {b}", "A,B"),
    "SMA": (
        "sep=;\n\n;SB 40;SB 40\n;2101;2101\n;Yield;Power\n;Counter;Analog\ndd.MM.yyyy HH:mm;kWh;kW",
        "{t};{a};{b}",
        "Yield,Power",
    ),
    "USGS": ("# One site\ndatetime\tA\tB\n20d\t14n\t14n", "{t}\t{a}\t{b}", "A,B"),
    "Open-Meteo": ("lat,lon,height,offset,zone\n52.5,13.4,38.0,0,GMT\n\ntime,x,y", PLAIN, "x,y"),
    "descriptions": ("Time,A,B\n,Feed flow,Head pressure", PLAIN, "A,B"),
    "limits": ("Time,A,B\nUnits,t/h,bar\nLow,0,0\nHigh,100,10", PLAIN, "A,B"),
}


@pytest.mark.parametrize("maker", EXPORTS)
def test_an_export_gives_its_readings_and_times(read, maker):
    head, row, names = EXPORTS[maker]
    history = combine([read(export(head, row))])
    inputs = {f.name: f.values.to_list() for f in history.table.fields if not why_not_an_input(f)}
    assert inputs == dict(zip(names.split(","), (A, B), strict=True))
    assert history.seconds.tolist() == [1744876800 + 600 * i for i in range(4)]


def test_several_devices_keep_their_names(read):
    head = ",P1,P1,P2,P2\n,Flow,Head,Flow,Head\nTime,t/h,m,t/h,m"
    table = read(export(head, "{t},{a},{b},1{a},1{b}"))
    assert [f.name for f in table.fields] == ["Time", "P1 Flow", "P1 Head", "P2 Flow", "P2 Head"]


def test_factorytalks_letters_mark_bad_values(read):
    rows = ("A", 0, 1.5, ""), ("A", 1, 0, "U"), ("A", 2, 2.5, "")
    assert values(read(long(*rows, header="Tagname,Time,Value,Status")), "A") == [1.5, None, 2.5]


def test_two_series_at_each_second_are_not_taken_for_cut_times(read):
    rows = (("A", i / 60, level + i) for i in range(8) for level in (10, 50))
    with refused("cannot be told apart", hint="--asset-column"):
        read(long(*rows))


def test_times_across_a_row_are_named_as_the_cause(read):
    with refused("its times run across line 1"):
        read("Tag," + ",".join(map(str, TIMES)) + "\nA,1,2,3,4\nB,5,6,7,8\n")


# For each flag that the refusal advises, the count of rows and the inputs that it gives.
AMBIGUOUS = {
    "a fleet": (
        export("Time,Turbine,Wind", "{t},T1,{a}\n{t},T2,{b}"),
        [(8, "Wind"), (4, "T1 T2"), (8, "Wind")],
    ),
    "a second measurement": (
        export("Time,Tag,Target,Value", "{t},A,{b},{a}\n{t},B,{a},{b}"),
        [(8, "Target Value"), (4, "A B"), (8, "Target Value")],
    ),
    "points in turn": (
        export("Time,Point,pH", "{t},in,{a}\n{t:%F %R}:30,out,{b}"),
        [(8, "pH"), (5, "in out"), (8, "pH")],
    ),
    "a column with no time": (
        export("Load,A Time,A,B Time,B", "{b},{t},{a},{t:%F %R}:30,{b}"),
        [(5, "A B"), (4, "Load A B")],
    ),
    "two times": (export("From,A,Other,B", "{t},{a},{day},{b}"), [(4, "A B"), (4, "A B")]),
    "a coarse time first": (
        export("Batch Start,Time,A", "2025-04-0{t:%w} 0{b:.0f}:00,{t},{a}"),
        [(4, "A"), (4, "A")],
    ),
}


@pytest.mark.parametrize("case", AMBIGUOUS)
def test_each_advised_flag_works_as_printed(tmp_path, case):
    content, expected = AMBIGUOUS[case]
    (path := tmp_path / "export.csv").write_text(content)
    with pytest.raises(TableError) as raised:
        command(f"inspect {path}")
    results = []
    for flags in re.findall(r"(?:--[a-z-]+(?: '[^']*')? ?)+", raised.value.hint):
        report = json.loads(command(f"inspect {path} --json {flags}"))
        inputs = (column["name"] for column in report["columns"] if not column["left_out"])
        results.append((report["rows"], " ".join(inputs)))
    assert results == expected


def test_several_series_are_read_if_where_picks_one_or_a_model_scores_each_row(read, tmp_path):
    content = AMBIGUOUS["a fleet"][0]
    assert read(content, model_columns=("Wind",)).rows == 8
    selection = Selection(where=("Turbine == 'T1'",))
    history, *_ = read_rows([tmp_path / "export"], ReadOptions(), selection, lambda _: ())
    assert values(history.only_kept().table, "Wind") == A
