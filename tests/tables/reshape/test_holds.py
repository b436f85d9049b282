"""A tag that is logged on change holds its value, and a scanned one that falls silent does not."""

import re
import shlex
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from sensorserve.cli.reading import parse_read_options
from sensorserve.tables.columns.roles import why_not_an_input
from sensorserve.tables.columns.sentinels import likely_sentinels
from sensorserve.tables.columns.summary import summarise
from sensorserve.tables.errors import TableError
from sensorserve.tables.options import ReadOptions
from sensorserve.tables.reshape.concat import combine
from tests.tables.helpers import at, csv, long, ramp, refused, values
from tests.tables.reshape import exports
from tests.tables.reshape.exports import MINUTES, ON_CHANGE, SCANNED, resampled

SEEDS = [range(5), pytest.param(range(5, 100), marks=pytest.mark.full)]
ALWAYS = MINUTES >= 0


def outcomes(make, seeds):
    randoms = map(np.random.default_rng, seeds)
    return Counter(exports.outcome(*make(random), random) for random in randoms)


def advised(field):
    """Returns the options for each flag that the column's refusal advises, as it is printed."""
    with pytest.raises(TableError, match="does not show whether its value holds") as raised:
        field.numbers()
    flags = re.findall(r"--stale-after ('[^']*'|\S+)\.", raised.value.hint)
    parsed = (parse_read_options(stale_after=shlex.split(flag)) for flag in flags)
    return [{"stale_after_by_tag": options.stale_after_by_tag} for options in parsed]


@pytest.mark.parametrize("seeds", SEEDS, ids=["few", "many"])
@pytest.mark.parametrize("kind", ON_CHANGE)
def test_a_tag_that_is_logged_on_change_holds(kind, seeds):
    seen = outcomes(ON_CHANGE[kind], seeds)
    assert set(seen) <= ({"held", "asked"} if kind.startswith("steps") else {"held"})
    assert seen["held"] >= 0.8 * len(seeds)


@pytest.mark.parametrize("seeds", SEEDS, ids=["few", "many"])
@pytest.mark.parametrize("kind", SCANNED)
def test_a_scanned_tag_that_falls_silent_goes_missing(kind, seeds):
    assert set(outcomes(SCANNED[kind], seeds)) == {"missing"}


def test_a_lone_tag_holds_through_its_silence(read):
    table = read((Path(__file__).parents[1] / "cases/logged_on_change.csv").read_bytes())
    power = table.find("sensor.kettle_power")
    assert (table.rows, power.numbers().mean(), power.steady) == (144, 603.5, True)
    assert power.measured().values.count() == 49
    assert "holds until the next: 'sensor.kettle_power'." in table.notes[-1]


def test_a_lone_scanned_tag_has_no_rows_in_an_outage():
    for random in map(np.random.default_rng, range(10)):
        logged = exports.without(random, 3, 20, 500)
        assert resampled({"x": (logged, exports.analog(random))}).rows == logged.sum()


@pytest.mark.parametrize("scanned", [True, False], ids=["beside-a-scanned-tag", "all-on-change"])
def test_an_outage_has_no_rows_though_tags_hold(scanned):
    up = (MINUTES < 1500) | (MINUTES >= 3000)
    for random in map(np.random.default_rng, range(4)):
        tags = {name: exports.by_exception(random, rests=False) for name in "abc"}
        tags["d"] = ON_CHANGE["ramps"](random)
        if scanned:
            tags["e"] = ALWAYS, exports.analog(random)
        restart = MINUTES == 3000
        table = resampled({k: (on & up | restart, v) for k, (on, v) in tags.items()}, every=60)
        rows = (table.timeline.seconds // 60).astype(int)
        assert up[rows].all()
        assert len(rows) > 2480
        for name, (_, truth) in tags.items():
            np.testing.assert_array_equal(table.find(name).numbers(), truth[rows])


@pytest.mark.parametrize("back", [3000, 4000], ids=["comes-back", "for-good"])
def test_a_tag_with_a_deadband_is_not_held_through_its_failure(back):
    down = (MINUTES >= 1500) & (back > MINUTES)
    for random in map(np.random.default_rng, range(5)):
        logged, truth = exports.by_exception(random, rests=False)
        tags = {"x": (logged & ~down, truth), "y": (ALWAYS, exports.analog(random))}
        if (field := resampled(tags).find("x")).doubt:
            field = resampled(tags, **advised(field)[1]).find("x")
        assert np.isnan(field.numbers()[1700:back]).all()


def test_an_unclear_tag_is_refused_as_an_input_and_both_flags_work(read):
    content = long(*ramp("x", range(200)), ("Set point", 0, 2.1), ("Set point", 20, 2.6))
    field = (table := read(content)).find("Set point")
    assert "--stale-after: 'Set point'" in table.notes[-1]
    assert why_not_an_input(field) is None
    assert summarise(field).max == 2.6
    assert np.nansum(field.measured().numbers()) == 4.7
    held, expired = (read(content, **flag).find("Set point") for flag in advised(field))
    assert held.steady
    assert held.numbers().tolist() == [2.1] * 20 + [2.6] * 180
    assert not expired.steady
    assert np.isfinite(expired.numbers()).sum() == 81


def test_a_single_value_holds_only_for_a_model_that_knows_its_tag(read):
    content = long(*ramp("x", [*range(30), *range(90, 100)]), ("Ratio", 0, 2.5))
    assert values(read(content), "Ratio") == [2.5] * 4 + [None] * 36
    ratio = read(content, steady=("ratio",)).find("Ratio")
    assert ratio.steady
    assert ratio.numbers().tolist() == [2.5] * 40


def test_a_steady_input_that_this_file_scans_still_goes_stale(read):
    content = long(*ramp("x", range(60)), *(("Ratio", minute, 2) for minute in range(40)))
    assert values(read(content, steady=("Ratio",)), "Ratio") == [2] * 43 + [None] * 17


def test_one_asset_shows_how_a_tag_is_logged_for_the_others(read):
    rows = [("Ratio", 0, 2, unit) for unit in "ab"]
    rows += [("Ratio", 50 + i, 2.25 + i / 4, "a") for i in range(4)]
    rows += [row for unit in "ab" for row in ramp("x", range(99), unit)]
    table = read(long(*rows, header="Tag,Time,Value,Site"), asset_column="Site")
    assert values(table, "Ratio")[-2:] == [3, 2]


def wide(logged, truth, rows=slice(None)):
    cells = np.where(logged, truth.astype(str), "")
    return csv(
        [["Time", "x", "y"], *([at(m), cells[m], m % 7 + 0.5] for m in MINUTES[rows].tolist())]
    )


@pytest.mark.parametrize("every", [None, 60])
@pytest.mark.parametrize("kind", ["ramps", "a switch", "nudges"])
def test_a_wide_tables_column_that_is_written_on_change_is_filled(read, kind, every):
    logged, truth = ON_CHANGE[kind](np.random.default_rng(0))
    table = read(wide(logged, truth, slice(None, None, -1)), every=every)
    field = combine([table]).table.find("x")
    assert field.steady
    assert field.measured().values.count() == logged.sum()
    np.testing.assert_array_equal(field.numbers(), truth)
    assert sum("until the next: 'x'" in note for note in table.notes) == 1


def test_one_wide_file_shows_how_a_column_is_written_in_the_others(read_all):
    ratio = np.where(MINUTES < 150, 2, np.minimum(2 + (MINUTES - 149) / 4, 3))
    logged = exports.changes(ratio) | (MINUTES == 100)
    tables = read_all(wide(logged, ratio, slice(100)), wide(logged, ratio, slice(100, 200)))
    np.testing.assert_array_equal(combine(tables).table.find("x").numbers(), ratio[:200])


def test_a_wide_tables_lab_column_stays_sparse(read):
    for random in map(np.random.default_rng, range(4)):
        logged, truth = exports.lab(random)
        logged[0] = True
        field = read(wide(logged, truth)).find("x")
        assert not field.steady
        assert np.isfinite(field.numbers()).sum() == logged.sum()


def test_an_unclear_wide_column_is_refused_as_an_input_and_both_flags_work(read):
    content = wide(np.isin(MINUTES, [0, 7, 60]), MINUTES + 0.5, slice(100))
    held, sparse = (read(content, **flag).find("x") for flag in advised(read(content).find("x")))
    assert held.numbers().tolist() == [0.5] * 7 + [7.5] * 53 + [60.5] * 40
    assert np.isfinite(sparse.numbers()).sum() == 3
    for every in (None, 60):
        table = read(content, stale_after_by_tag={"x": 120}, every=every)
        assert values(table, "x")[:8] == [0.5] * 3 + [None] * 4 + [7.5]


@pytest.mark.parametrize(
    ("cells", "filled"),
    [
        (["", 2, "", ""], [None, 2, 2, 2]),
        ([2, "", "Bad Input", "", 3, ""], [2, 2, None, None, 3, 3]),
        ([2, -999, "", 3], [2, None, None, 3]),
        ([2, 2, "", 2], [2, 2, None, 2]),
    ],
    ids=["one-value", "a-fault-ends-it", "a-sentinel-ends-it", "written-in-every-row"],
)
def test_a_models_steady_input_is_filled_in_a_wide_table(read, cells, filled):
    content = csv([["y", "x"], *([i + 0.5, cell] for i, cell in enumerate(cells))])
    assert values(read(content, steady=("x",), missing=("-999",)), "x") == filled


def test_an_age_needs_timestamps(read):
    with refused("no timestamps to tell the age of 'x'", hint="never or 0s"):
        read("y,x\n1.5,2\n2.5,\n", stale_after_by_tag={"x": 60})


def plain_steps(seed):
    truth = np.repeat(np.random.default_rng(seed).choice([1, 1.5, 2, 2.5, 3], 40), 100)
    return exports.changes(truth), truth


@pytest.mark.parametrize("seed", range(4))
def test_a_wide_set_point_that_steps_between_round_levels_holds(read, seed):
    logged, truth = plain_steps(seed)
    np.testing.assert_array_equal(read(wide(logged, truth)).find("x").numbers(), truth)


@pytest.mark.parametrize("every", [None, 60])
def test_a_held_value_carries_into_the_file_that_follows(read_all, every):
    logged, truth = plain_steps(0)
    days = slice(1450, 1490), slice(1490, None), slice(1450)  # The first has no value at all.
    tables = read_all(*(wide(logged, truth, rows) for rows in days), every=every)
    np.testing.assert_array_equal(combine(tables).table.find("x").numbers(), truth)


def test_a_value_that_each_file_restates_is_no_sign_of_a_scan(read_all):
    logged, truth = plain_steps(0)
    files = (wide(logged | (MINUTES % 450 == 0), truth, slice(i, i + 450)) for i in MINUTES[::450])
    np.testing.assert_array_equal(combine(read_all(*files)).table.find("x").numbers(), truth)


def test_a_lab_result_at_the_start_of_each_file_stays_sparse(read_all):
    truth = np.repeat([7, 7.5, 8] * 3, 300)
    files = (wide(MINUTES[:2700] % 100 == 0, truth, slice(i, i + 100)) for i in range(0, 2700, 100))
    assert np.isfinite(combine(read_all(*files)).table.find("x").numbers()).sum() == 27


@pytest.mark.parametrize("start", [2050, 1050], ids=["after-a-gap", "at-the-same-times"])
def test_a_held_value_stays_out_of_other_files(read_all, start):
    logged, truth = plain_steps(0)
    files = wide(logged, truth, slice(1450)), wide(logged, truth, slice(start, None))
    assert values(read_all(*files, steady=("x",))[1], "x")[:50] == [None] * 50


def test_lab_results_at_uneven_times_from_the_first_row_stay_sparse(read):
    random = np.random.default_rng(0)
    logged = np.isin(MINUTES, [0, *random.choice(MINUTES, 25)])
    field = read(wide(logged, random.normal(50, 1, len(MINUTES)).round(2))).find("x")
    assert np.isfinite(field.numbers()).sum() == logged.sum()


def test_an_unclear_column_can_be_searched_for_sentinels(read):
    table = read(wide(np.isin(MINUTES, [0, 7, 60]), MINUTES + 0.5, slice(100)))
    assert table.find("x").doubt
    assert likely_sentinels(table, ReadOptions()) == []
