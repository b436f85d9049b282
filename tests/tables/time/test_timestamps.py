"""Whatever form a file's times have, they give the same timeline."""

import datetime
import zoneinfo

import numpy as np
import pytest

from sensorserve.tables.columns.summary import summarise, summarise_time
from sensorserve.tables.reshape.concat import combine
from sensorserve.tables.time.timestamps import time_format_problem
from tests.tables.helpers import refused

START = datetime.datetime(2024, 9, 11, 18, tzinfo=datetime.UTC)
TIMES = [START + datetime.timedelta(minutes=90 * i) for i in range(40)]
SECONDS = [each.timestamp() for each in TIMES]
BERLIN = zoneinfo.ZoneInfo("Europe/Berlin")


def in_berlin(pattern):
    return lambda when: when.astimezone(BERLIN).strftime(pattern)


def excel(when):
    return when.timestamp() / 86400 + 25569


def hour_24(when):
    before = when - datetime.timedelta(minutes=1)
    return f"{when:%F %R}" if when.hour or when.minute else f"{before:%F} 24:00"


# A header, and how to write a time under it.
LOCAL = {
    **{
        pattern: ("Time", pattern)
        for pattern in (
            *("%Y-%m-%d %H:%M:%S.000", "%Y/%-m/%-d %-H:%M", "%d.%m.%y %H:%M", "%d %m %Y %H:%M"),
            *("%m/%d/%Y %-I:%M %p", "%d-%b-%y %H:%M:%S", "%a, %d %b %Y %H:%M", "%d Sept %Y %R"),
            *("%B %dth, %Y %I:%M%P", "%d. %B %Y %R", "%d%b%Y:%T", "%d.%m.%Y %H.%M.%S", "%F_%T,0"),
            *("%Y%m%d%H%M", "%Y%m%d%H%M%S", "%Y%m%d:%H%M", "%Y%m%dT%H%M%S", "%Y%m%d %T"),
            *("%F_%H-%M-%S", "%Y:%m:%d %T", "%T %d/%m/%Y", "%a %b %d %T %Y", "DT#%F-%T", "'%F %T"),
            *("%b %d, %Y @ %T", "%d.%m.%Y %R Uhr", "%Y年%m月%d日 %R", "%F %R - %F 23:59"),
        )
    },
    "two cells": ("Date;Time", "%d/%m/%Y;%H:%M"),
    "the clock first": ("Uhrzeit;Datum", "%H.%M.%S;%d.%m.%Y"),
    "digits and a clock": ("Date;Clock", "%Y%m%d;%H:%M"),
    "a date and its parts": ("Date;Hour;Minute", "%F;%H;%M"),
    "parts": ("Year;Month;Day;Hour;Minute", "%Y;%m;%d;%H;%M"),
    "short names of parts": ("#YY;MM;DD;hh;mm", "%Y;%m;%d;%H;%M"),
    "AM and PM apart": ("Date;Time;AM/PM", "%F;%I:%M;%p"),
    "after a constant": ("Exported;Time", "2025-01-01 09:00;%F %R"),
    "Excel": ("Timestamp", lambda when: f"{excel(when):.6f}"),
    "Excel in a lab": ("Sampled", lambda when: f"{excel(when):.6f}"),
    "Excel in two cells": ("Date;Time", lambda w: f"{excel(w) // 1:.0f};{excel(w) % 1:.6f}"),
    "24:00": ("Time", hour_24),
    "bare midnight": ("Time", lambda when: f"{when:%F %R}".removesuffix(" 00:00")),
}
ZONED = {
    **{
        pattern: ("Time", in_berlin(pattern))
        for pattern in ("%FT%T%z", "%F %T %Z", "%F %T GMT+2", "%F %R Europe/Berlin")
    },
    "JavaScript": ("Time", in_berlin("%a %b %d %Y %T GMT%z (Central European Summer Time)")),
    "Unix time under t": ("t", lambda when: int(when.timestamp())),
    "Z": ("Time", "%FT%TZ"),
    "half an hour west": ("Time", lambda w: f"{w - datetime.timedelta(hours=3.5):%FT%T}-03:30"),
    "in the header": ('"Date Time, GMT+02:00"', in_berlin("%F %R")),
    **{
        f"Unix time x{scale}": ("ts", lambda when, scale=scale: int(when.timestamp()) * scale)
        for scale in (1, 1000, 10**9)
    },
}


def table_of(header, write, rows=range(40)):
    write = write if callable(write) else lambda when, pattern=write: when.strftime(pattern)
    return f"{header};x\n" + "".join(f"{write(TIMES[i])};{i * i}.5\n" for i in rows)


def xs(history):
    return history.table.find("x").numbers().tolist()


@pytest.mark.parametrize("way", [*LOCAL, *ZONED])
def test_every_form_gives_the_times_and_orders_the_rows(read, way):
    table = read(table_of(*(LOCAL | ZONED)[way], np.random.default_rng(0).permutation(40)))
    history = combine([table])
    assert (history.seconds.tolist(), table.timeline.zoned) == (SECONDS, way in ZONED)
    assert xs(history) == [i * i + 0.5 for i in range(40)]
    assert [each.name for each in map(summarise, table.fields) if not each.left_out] == ["x"]


@pytest.mark.parametrize("pattern", ["%Hh%M on %d.%m.%Y", "%d%m%YT%H%M%S.%f", "%j/%Y %Hh%M"])
def test_any_other_form_needs_its_format(read, pattern):
    content = table_of("Time", pattern)
    with refused("in 'Time' is not a known form", hint="--time-format.*--ignore 'Time'"):
        read(content)
    assert read(content, ignore=("Time",)).timeline is None
    with refused("not a known form", hint="--time-format"):
        read(content, time_columns=("Time",))
    assert time_format_problem(pattern) is None
    assert combine([read(content, time_format=pattern)]).seconds.tolist() == SECONDS


def test_a_format_that_gives_no_date_or_fits_nothing_is_refused(read):
    assert all(map(time_format_problem, ["%H:%M", "%Q", "yyyy-MM-dd", "%Y-%M-%d", "%"]))
    with refused("no column fits the time format", hint="--time-format"):
        read(table_of("Time", "%F %R"), time_format="%d/%m/%Y %H:%M")


def test_time_column_chooses_among_several(read):
    content = "Done,t,x\n2024-01-05,30,1.5\n2024-01-06,10,2.5\n2024-01-07,21,3.5\n"
    table = read(content, time_columns=("t",))
    assert (xs(combine([read(content)])), xs(combine([table]))) == (
        [1.5, 2.5, 3.5],
        [2.5, 3.5, 1.5],
    )
    assert summarise(table.find("t")).left_out == "a timestamp"


@pytest.mark.parametrize("minutes", [20, 60])
@pytest.mark.parametrize("direction", [1, -1], ids=["oldest-first", "newest-first"])
@pytest.mark.parametrize("zone", [None, "Europe/Berlin"])
def test_the_repeated_hour_keeps_its_order(read, minutes, direction, zone):
    start = datetime.datetime(2024, 10, 26, 20, tzinfo=datetime.UTC)
    times = [start + datetime.timedelta(minutes=minutes * i) for i in range(30)]
    rows = [f"{when.astimezone(BERLIN):%F %R},{i}\n" for i, when in enumerate(times)]
    history = combine([read("Time,x\n" + "".join(rows[::direction]), time_zone=zone)])
    assert xs(history) == list(range(30))
    assert not zone or history.seconds.tolist() == [when.timestamp() for when in times]


@pytest.mark.parametrize("clock", ["%H%M", "%H%M%S"])
def test_a_clock_in_digits_orders_each_day(read, clock):
    table = read(table_of("Date;Time", f"%F;{clock}", range(39, -1, -1)))
    assert combine([table]).seconds.tolist() == SECONDS


def test_milliseconds_in_a_column_of_their_own(read):
    table = read("Time,ms,x\n" + "".join(f"2024-03-13 08:00:00,{i}00,{i}.5\n" for i in (2, 1, 3)))
    assert (xs(combine([table])), summarise(table.find("ms")).left_out) == (
        [1.5, 2.5, 3.5],
        "a timestamp",
    )


def test_a_repeated_hour_that_is_logged_once_gets_no_guessed_time(read):
    clocks = "00:30", "01:30", "02:30", "03:30"
    lines = [f"2024-10-27 {clock},{i}\n" for i, clock in enumerate(clocks)]
    table = read("Time,x\n" + "".join(lines), time_zone="Europe/Berlin")
    assert np.isnan(table.timeline.seconds).tolist() == [False, False, True, False]
    assert xs(combine([table])) == [0, 1, 2, 3]
    with refused("in which pass", hint=r"--time-zone \+02:00"):
        combine([read("Time,x\n" + lines[2], time_zone="Europe/Berlin")])
    assert summarise_time(read("Time,x\n" + lines[2], time_zone="+02:00")).last.endswith(
        "00:30:00Z"
    )


def test_times_with_and_without_a_zone_need_the_others_zone(read):
    content = "Time,x\n2024-01-05T08:00Z,1\n2024-01-05T08:30,2\n2024-01-05T09:00Z,3\n"
    with refused("line 3: that time has no known zone", hint="--time-zone"):
        combine([read(content)])
    assert xs(combine([read(content, time_zone="Europe/Berlin")])) == [2, 1, 3]


def test_a_damaged_time_is_refused(read):
    content = "Time,x\n2024-01-05 08:00,1\n2024-01-05 8h30,2\n2024-01-05 09:00,3\n"
    with refused("line 3: '2024-01-05 8h30'", hint="--bad-cells missing"):
        combine([read(content)])
    assert xs(combine([read(content, bad_cells_missing=True)])) == [1, 2, 3]


def test_a_time_that_the_zone_skips_is_refused(read):
    content = "Time,x\n2024-03-31 01:30,1\n2024-03-31 02:30,2\n"
    with refused("line 3: the clocks in Europe/Berlin", hint=r"--time-zone \+01:00"):
        combine([read(content, time_zone="Europe/Berlin")])
    assert "--time-zone +01:00" in summarise_time(read(content, time_zone="Europe/Berlin")).problem
    assert summarise_time(read(content, time_zone="+01:00")).last == "2024-03-31 01:30:00Z"


def test_a_zone_name_of_several_countries_is_not_guessed(read):
    assert not read(table_of("Time", "%F %T CST")).timeline.zoned


def test_a_wrong_date_is_named_with_its_line(read):
    content = "Time,x\n13/01/2024,1\n31/02/2024,2\n14/03/2024,3\n"
    with refused("line 3: '31/02/2024'", hint="--bad-cells missing"):
        combine([read(content)])
    assert xs(combine([read(content, bad_cells_missing=True)])) == [1, 2, 3]


def test_one_file_settles_the_order_of_anothers_dates(read_all):
    history = combine(read_all("t,x\n02/01/2024,2\n", "t,x\n13/01/2024,3\n01/01/2024,1\n"))
    assert (xs(history), np.diff(history.seconds).tolist()) == ([1, 2, 3], [86400, 11 * 86400])


@pytest.mark.parametrize(
    ("times", "order"),
    [
        ([30, 20, 10, 0], [3, 2, 1, 0]),
        (["23:00", "23:30", "00:00", "00:30"], [0, 1, 2, 3]),
        (["00:30", "00:00", "23:30", "23:00"], [3, 2, 1, 0]),
        ([*range(60), *range(60)], list(range(120))),
    ],
    ids=["elapsed-newest-first", "past-midnight", "past-midnight-newest-first", "restarted"],
)
def test_a_clock_without_dates_orders_its_own_file(read, times, order):
    history = combine([read("time,x\n" + "".join(f"{t},{i}\n" for i, t in enumerate(times)))])
    assert (xs(history), history.seconds) == (order, None)


def test_elapsed_time_does_not_interleave_files(read_all):
    history = combine(read_all("time,x\n0,1\n1,2\n2,3\n3,4\n", "time,x\n0,5\n1,6\n2,7\n3,8\n"))
    assert (xs(history), history.in_runs(None)[1]) == ([*range(1, 9)], [slice(0, 4), slice(4, 8)])


def test_a_countdown_is_no_clock(read):
    assert read("Time to failure,x\n30,1\n20,2\n10,3\n0,4\n").timeline is None


def test_the_summary_has_the_span_the_gaps_and_the_duplicates(read):
    content = table_of("Time", "%F %R", [0, 1, 2, 2, 3, 7, 8, 10, 11]) + ";7.5\n"
    found = summarise_time(read(content))
    assert (found.first, found.last) == ("2024-09-11 18:00:00", "2024-09-12 10:30:00")
    counts = found.period, found.gaps, found.longest_gap, found.duplicates, found.without_time
    assert counts == (5400, 2, 21600, 1, 1)
    assert "--date-order" in summarise_time(read("t,x\n01/02/2024,1\n01/03/2024,2\n")).problem


MONTHS = {
    "German": "Januar Februar März April Mai Juni Juli August September Oktober November Dezember",
    "German, short": "Jän Feb Mrz Apr Mai Jun Jul Aug Sep Okt Nov Dez",
    "French": "janvier février mars avril mai juin juillet août septembre octobre novembre "
    "décembre",
    "French, short": "janv. févr. mars avr. mai juin juil. août sept. oct. nov. déc.",
    "Spanish": "enero febrero marzo abril mayo junio julio agosto septiembre octubre noviembre "
    "diciembre",
    "Spanish, short": "ENE FEB MAR ABR MAY JUN JUL AGO SEPT OCT NOV DIC",
}


@pytest.mark.parametrize("language", MONTHS)
@pytest.mark.parametrize("form", ["13-{}-2024 18:00", "13 de {} de 2024 6:00 p. m."])
def test_months_in_other_languages(read, language, form):
    rows = (f"{form.format(month)};{i}.5\n" for i, month in enumerate(MONTHS[language].split()))
    expected = (datetime.datetime(2024, m, 13, 18, tzinfo=datetime.UTC) for m in range(1, 13))
    seconds = read("Date;x\n" + "".join(rows)).timeline.seconds
    assert seconds.tolist() == [when.timestamp() for when in expected]
