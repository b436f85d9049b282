"""Long exports, and those with a time for each tag, come onto one grid."""

import io
from datetime import UTC, datetime, timedelta
from itertools import zip_longest
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl
import pytest

from sensorserve.tables.errors import TableError
from sensorserve.tables.reshape import resample
from sensorserve.tables.reshape.concat import combine
from tests.tables.helpers import (
    FOUR,
    at,
    csv,
    long,
    minutes,
    ramp,
    refused,
    values,
)


@pytest.mark.parametrize(
    "seed", [*range(8), *(pytest.param(s, marks=pytest.mark.full) for s in range(8, 25))]
)
def test_every_layout_in_any_order_gives_the_same_table(read_all, seed):
    random = np.random.default_rng(seed)
    count, tags = random.integers(20, 60), [f"FT{i}.PV" for i in range(random.integers(2, 6))]
    steps = np.where(random.random(count) < 0.08, random.integers(4, 500, count), 1)
    steps[: count // 10] = 1  # So that outages are rarer than the steps that set a value's life.
    steps[np.flatnonzero(steps > 1)[count // 12 :]] = 1
    period, offset = random.choice([1 / 60, 1, 7, 60]), random.integers(60) / 60
    offset += 228 * 1440 * (seed % 2)  # A night on which clocks go back.
    times = [at(minute) for minute in offset + period * steps.cumsum()]
    data = random.normal(0, 10.0 ** random.integers(5), (count, len(tags))).round(2)
    data[random.random(data.shape) < 0.1] = np.nan
    cells = np.where(np.isnan(data), random.choice(["", "Bad Input"]), data.astype(str))

    def shuffled(rows):
        return [rows[i] for i in random.permutation(len(rows))]

    pairs = [shuffled([*zip(times, column, strict=True)]) for column in cells.T]
    rows = [(tag, *pair) for tag, own in zip(tags, pairs, strict=True) for pair in own]
    coded = [(t, tag, *((v, 192) if v[-1:].isdigit() else (0, 24))) for tag, t, v in shuffled(rows)]
    names = [f"{tag} {part}" for tag in tags for part in ("Time", "ValueY")]
    layouts = {
        "wide": [csv([["Time", *tags], *shuffled([*zip(times, *cells.T, strict=True)])])],
        "long": [csv([["TagName", "Timestamp", "Value"], *shuffled(rows)])],
        "long, in two files that overlap": [
            csv([["time", "tag", "value", "quality"], *part])
            for part in (
                [r for r in coded if r[0] <= times[12]],
                [r for r in coded if r[0] > times[8]],
            )
        ],
        "time per tag": [csv([names, *(sum(row, ()) for row in zip(*pairs, strict=True))])],
    }
    for layout, files in layouts.items():
        history = combine(read_all(*files))
        assert [field.name for field in history.table.fields[1:]] == tags, layout
        found = np.column_stack([field.numbers() for field in history.table.fields[1:]])
        np.testing.assert_array_equal(found, data, layout)
        np.testing.assert_array_equal(
            history.seconds, np.array(times, "M8[s]").astype(float), layout
        )


@pytest.mark.parametrize("seed", range(10))
def test_a_row_has_each_tags_latest_value_unless_it_is_stale(read, seed):
    random = np.random.default_rng(seed)
    logged = {tag: np.unique(random.integers(0, 400, 60)) / 4 for tag in "AB"}
    table = read(long(*ramp("A", logged["A"]), *ramp("B", logged["B"])), every=60, stale_after=150)
    assert len(minutes(table)) > 50
    for tag, own in logged.items():
        latest = [
            max((t for t in own if 0 <= now - t <= 2.5), default=None) for now in minutes(table)
        ]
        assert values(table, tag) == latest


def test_a_tag_that_stops_goes_stale_and_a_shutdown_has_no_rows(read):
    running = [*range(30), *range(100, 110)]
    table = read(long(*ramp("A", running), *ramp("B", range(5))))
    assert minutes(table) == running
    assert values(table, "B") == [0, 1, 2, 3, 4, 4, 4, 4] + [None] * 32
    assert table.find("B").measured().values.count() == 5


def test_jitter_gives_round_times(read):
    late = np.random.default_rng(0).integers(1, 20, 50) / 60
    assert minutes(read(long(*ramp("A", np.arange(50) + late)))) == list(range(1, 51))


@pytest.mark.parametrize(
    ("good", "bad"),
    [(192, 0), (216, 64), (0, 0x80000000), ("Good", "Uncertain"), ("", "Bad"), ("TRUE", "FALSE")],
)
def test_a_value_of_bad_quality_is_missing_and_ends_the_one_before(read, good, bad):
    rows = [("A", 0, 1.5, good), ("A", 2, 999, bad), ("A", 4, 3.5, good)]
    table = read(long(*rows, header="Tag,Time,Value,Quality"), every=60)
    assert values(table, "A") == [1.5, 1.5, None, None, 3.5]
    assert "1 values of bad quality" in str(table.notes)


def test_a_file_of_nothing_but_bad_values_is_known_by_the_others(read):
    files = (long(*ramp("A", m, q), header="Tag,Time,Value,Q") for m, q in [([1], 192), ([2], 0)])
    assert values(read(*files), "A") == [1, None]


def test_unknown_quality_codes_are_asked_about(read):
    content = long(("A", 0, 1.5, 0), ("A", 1, 2.5, 1), header="Tag,Time,Value,Status")
    with refused("'0', '1' in 'Status'", hint="--good-quality.*--ignore"):
        read(content)
    assert values(read(content, good_quality=("1",)), "A") == [None, 2.5]
    assert values(read(content, ignore=("Status",)), "A") == [1.5, 2.5]


def test_series_under_different_labels_are_not_mixed(read):
    rows = [*ramp("A", [0, 2, 4], "north"), *ramp("A", [1, 3, 5], "south")]
    content = long(*rows, header="Tag,Time,Value,Area")
    with refused("several series of 'A'", hint="--asset-column 'Area'"):
        read(content)
    assert values(read(content, ignore=("Area",)), "A") == list(range(6))
    named = read(content, tag_columns=("Area", "Tag"), every=60)
    assert values(named, "south.A") == [None, 1, 1, 3, 3, 5]
    assets = read(content, asset_column="Area", every=120)
    assert [*zip(values(assets, "Area"), values(assets, "A"), strict=True)][:3] == [
        ("north", 0),
        ("north", 2),
        ("south", 1),
    ]


def test_series_with_nothing_to_tell_them_apart_are_refused(read):
    twice = long(*ramp("A", range(9)), *(("A", minute, -1) for minute in range(9)))
    with refused("cannot be told apart", hint="--asset-column"):
        read(twice)
    with refused("cannot be told apart", hint="--asset-column"):
        read(long(*ramp("A", range(0, 20, 2))), long(*ramp("A", range(1, 20, 2))))


def test_one_conflict_is_a_missing_value(read):
    table = read(long(*ramp("A", range(9)), ("A", 1, 1), ("A", 2, 77)))
    assert values(table, "A")[:4] == [0, 1, None, 3]


def test_each_tag_has_its_own_kind_and_unit(read):
    rows = [
        ("T", 0, '"1,5"', "°C"),
        ("Pump", 0, "ON", ""),
        ("Open", 0, "TRUE", ""),
        ("F", 0, 1, "t/h"),
    ]
    table = read(long(*rows, ("F", 1, 900, "kg/h"), header="Tag,Time,Value,Units"))
    assert [(f.name, f.unit, f.values[0]) for f in table.fields[2:]] == [
        ("Open", None, 1),
        ("Pump", None, "ON"),
        ("T", "°C", 1.5),
    ]
    with pytest.raises(TableError, match="'F' in kg/h and in t/h"):
        table.find("F").numbers()


def parquet():
    file, times = io.BytesIO(), pl.Series([at(0), at(1), at(0), at(1)]).str.to_datetime()
    pl.DataFrame({"tag": list("AABB"), "ts": times, "v": [1.5, 2.5, 3.5, 4.5]}).write_parquet(file)
    return file.getvalue()


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (long(*FOUR, header="Sensor,Time,Reading"), {}),
        (long(*FOUR, header="Messstelle,Zeit,Wert"), {}),
        (long(*FOUR).partition("\n")[2], {}),
        (long(*((*row, 192) for row in FOUR)).partition("\n")[2], {}),
        (csv([["tag", "time", "value"], *FOUR]), {}),
        (
            long(*((*r, r[2] * r[2]) for r in FOUR), header="k,t,x,y"),
            {"tag_columns": ("k",), "value_column": "x"},
        ),
        (parquet(), {}),
        (
            csv([["A", "", "B", ""], [at(0), 1.5, at(1), 4.5], [at(1), 2.5, at(0), 3.5]]),
            {"header_line": 1},
        ),
        (csv([["Time", "A", "Time", "B"], [at(0), 1.5, at(1), 4.5], [at(1), 2.5, at(0), 3.5]]), {}),
        (
            (
                csv([["t", "A"], [at(0), 1.5], [at(1), 2.5]]),
                csv([["t", "B"], [at(0), 3.5], [at(1), 4.5]]),
            ),
            {"every": 60},
        ),
    ],
    ids=[
        *("likely-names", "unknown-names", "no-header", "no-header-and-quality", "elapsed"),
        *("named-by-flags", "parquet", "names-over-the-times", "same-time-header", "a-file-a-tag"),
    ],
)
def test_other_forms(read, content, options):
    table = read(*content if isinstance(content, tuple) else [content], **options)
    assert (values(table, "A"), values(table, "B")) == ([1.5, 2.5], [3.5, 4.5])


@pytest.mark.parametrize("header", ["asset,Time,Value", "name,Time,value,x", "tag,Time,x,y"])
def test_a_wide_table_with_labels_stays_wide(read, header):
    rows = [(*row, row[2] ** 2)[: header.count(",") + 1] for row in FOUR]
    table = read(long(*rows, header=header), asset_column=header.split(",")[0])
    assert [field.name for field in table.fields] == header.split(",")
    with refused("several series at once", hint="--asset-column"):
        read(long(*rows, header=header))


def test_two_unrelated_times_are_paired_by_row_unless_both_are_named(read):
    rows = zip_longest([at(0), at(1)], [7.1, 7.3], [at(1), at(2)], [1.5, 2.5])
    content = csv([["Sampled", "pH", "Analysed", "NOX"], *rows])
    assert values(table := read(content), "NOX") == [1.5, 2.5]
    assert "--time-column" in table.notes[0]
    assert values(read(content, time_columns=("Sampled", "Analysed")), "NOX") == [None, 1.5, 2.5]


def test_the_repeated_hour_gives_no_value_from_the_future(read):
    clock = ["01:40", "02:00", "02:20", "02:40", "02:00", "02:20", "02:40", "03:00", "03:20"]
    rows = [(tag, f"2024-10-27 {each}", i) for i, each in enumerate(clock) for tag in "AB"]
    content = csv([["Tag", "Time", "Value"], *rows])
    with refused("repeats its times up to 2024-10-27 02:40:00", hint="--time-zone"):
        read(content)
    assert values(read(content, time_zone="Europe/Berlin"), "A") == list(range(9))


@pytest.mark.parametrize("every", [10, 60], ids=["ten-minutes", "hourly"])
@pytest.mark.parametrize("by_tag", [False, True], ids=["by-time", "by-tag"])
def test_the_repeated_hour_loses_no_row(read, every, by_tag):
    start, zone = datetime(2024, 10, 26, 22, tzinfo=UTC), ZoneInfo("Europe/Berlin")
    times = [(start + timedelta(minutes=i)).astimezone(zone) for i in range(0, 361, every)]
    rows = [(tag, f"{time:%F %T}", i) for i, time in enumerate(times) for tag in "AB"]
    content = csv([["Tag", "Time", "Value"], *sorted(rows, key=lambda row: by_tag and row[0])])
    with refused("as when the clocks go back", hint="--time-zone, such as Europe/Berlin"):
        read(content)
    assert values(read(content, time_zone="Europe/Berlin"), "B") == list(range(len(times)))


def test_a_repeated_hour_that_was_sorted_by_its_local_times_needs_the_zone_too(read):
    clock = ["00:30", "01:00", "01:30", "02:00", "02:00", "02:30", "02:30", "03:00", "03:30"]
    rows = (["A", f"2024-10-27 {time}", i] for i, time in enumerate(clock))
    content = csv([["Tag", "Time", "Value"], *rows])
    with refused("as when the clocks go back", hint="--time-zone"):
        read(content)
    table = read(content, time_zone="Europe/Berlin")
    assert values(table, "A") == [0, 1, 2, 7, 8]
    assert "4 values have no time, and are skipped." in table.notes


def test_a_row_that_is_written_twice_on_that_night_is_no_repeated_hour(read):
    rows = [("A", f"2024-10-27 02:{i:02}", i) for i in (*range(10), *range(9, 20))]
    assert values(read(csv([["Tag", "Time", "Value"], *rows])), "A")[:20] == list(range(20))


def test_times_that_cannot_be_joined_are_refused(read):
    with refused("the day or the month first", hint="--date-order"):
        read("Tag,Time,Value\nA,01/02/2024,1\nA,01/03/2024,2\n")
    with refused("have a zone", hint="--time-zone"):
        read(long(("A", 0, 1)), "Tag,Time,Value\nB,2024-03-13T00:00Z,1\n")


def test_the_grid_is_limited(read, monkeypatch):
    monkeypatch.setattr(resample, "_MAX_GRID_VALUES", 100)
    with refused("every 1s would make over the limit of 100 values", hint="--every"):
        read(long(*FOUR), every=1)
