"""Windows, and frames of several assets, through `load` and the clients. No window mixes assets."""

import asyncio
import tracemalloc
from datetime import datetime, timedelta

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch

import sensorserve
from sensorserve.client import InvalidRequestError
from sensorserve.inference.windows import Windows
from tests.support.unit import INPUTS, simulate

FRAMES = pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame], ids=["pandas", "Polars"])


def minutes(*steps):
    return [datetime(2026, 1, 5) + timedelta(minutes=int(step)) for step in steps]


def requests(server, model):
    return server.metric("model_requests_total", model=model)


def reference(assets, clock, values):
    """Returns each row's mean over its asset's last 3 consecutive rows, and if it has all 3."""
    known, means, full = dict(zip(zip(assets, clock, strict=True), values, strict=True)), [], []
    for asset, time in zip(assets, clock, strict=True):
        run = [known[asset, time]]
        while len(run) < 3 and (asset, time - len(run)) in known:
            run.append(known[asset, time - len(run)])
        means.append(np.mean(run + run[-1:] * (3 - len(run))))
        full.append(len(run) == 3)
    return np.array(means), np.array(full)


def test_every_form_of_windows_gives_one_answer_each(both):
    windows = np.arange(12.0).reshape(4, 3, 1)
    frames = [pl.DataFrame({"time": minutes(2, 1, 0), "a": w[::-1, 0]}) for w in windows]
    for given in (
        *(windows, torch.tensor(windows).float(), windows.tolist(), [*windows], frames),
        [[{"a": value} for (value,) in window] for window in windows],
        [{"a": window[:, 0]} for window in windows],
        windows.view([("a", float)])[..., 0],
        [[[50.0]] * i + window for i, window in enumerate(windows.tolist())],
    ):
        np.testing.assert_array_equal(both(given, "mean"), np.float32([[1], [4], [7], [10]]))
    assert both(windows[:0], "mean").shape == (0, 1)
    assert both([[[1, "mill"]], [[2, "fan"]]], "mill").tolist() == [[11, "calm"], [2, "calm"]]


def test_windows_fill_each_request_and_are_worked_out_once(
    fleet_server, fleet_client, fleet_models, monkeypatch
):
    async def ask():
        async with sensorserve.AsyncClient(fleet_server.url) as client:
            return await client.predict(windows, "mean")

    windows, scored = np.random.default_rng(0).normal(size=(250, 5, 1)), []
    before = requests(fleet_server, "mean"), fleet_server.metric("rows_total", model="mean")
    answers = fleet_client.predict(windows, "mean"), asyncio.run(ask())
    after = requests(fleet_server, "mean"), fleet_server.metric("rows_total", model="mean")
    assert np.subtract(after, before).tolist() == [2 * 3, 2 * 250]  # 100 windows fit in each.
    run = Windows.run
    monkeypatch.setattr(Windows, "run", lambda w, *a: scored.append(len(w.short)) or run(w, *a))
    local = fleet_models["mean"].predict(windows)
    assert (scored, {answer.tobytes() for answer in answers}) == ([250], {local.tobytes()})
    np.testing.assert_allclose(local, windows[:, 2:].mean(axis=1), atol=1e-6)


WRONG_WINDOWS = {
    "short": (np.zeros((4, 2, 1)), {}, r"has 2 consecutive row\(s\), but the model needs 3"),
    "one short": ([[[0]] * 3, [[0]]], {}, r"Window 1 has 1 "),
    "a gap": ([pl.DataFrame({"time": minutes(0, 1, 2, 9), "a": 0})], {}, "has 1 consecutive"),
    "a fleet": ([pl.DataFrame({"engine": [*"ABA"], "a": 0})], {}, "several assets"),
    "transposed": (np.zeros((4, 1, 3)), {}, r"shape \(4, 1, 3\)"),
    "four dimensions": (np.zeros((2, 4, 3, 1)), {}, "shape"),
    "rows among them": ([[[0]] * 3, [0, 0, 0]], {}, "rows"),
    "history": (np.zeros((4, 3, 1)), {"history": [[0]]}, "Leave out `history`"),
    "too few assets": (np.zeros((4, 3, 1)), {"asset": ["A"]}, "1 names for 4 windows"),
    "a number for an asset": (np.zeros((4, 3, 1)), {"asset": 7}, "must be text"),
}


@pytest.mark.parametrize(("rows", "options", "words"), WRONG_WINDOWS.values(), ids=WRONG_WINDOWS)
def test_wrong_windows_are_refused(both, rows, options, words):
    with pytest.raises(InvalidRequestError, match=words):
        both(rows, "mean", **options)


def test_a_model_of_one_row_takes_no_longer_windows(both):
    with pytest.raises(InvalidRequestError, match="2 rows, but the model uses only one"):
        both([[[1, "fan"], [2, "fan"]]], "mill")


# The column of ids, and the frame. Its `a` is 0 for one asset, and 100 for the other.
TURNS, BLOCKS = [0, 100] * 3, [0, 0, 0, 100, 100, 100]
FLEETS = {
    "no times": ("engine", {"engine": [*"ABAB"], "a": TURNS[:4]}),
    "stacked": ("engine", {"engine": [*"AAABBB"], "a": BLOCKS}),
    "a row each": ("engine", {"engine": [*"AB"], "a": TURNS[:2]}),
    "integers in any order": ("machineID", {"machineID": [7, 9, 9, 7], "a": [0, 100, 100, 0]}),
    "whole floats": ("unit", {"unit": [1.0, 2.0] * 3, "a": TURNS}),
    **{
        f"C-MAPSS {name}": (name, {name: [1, 1, 1, 2, 2, 2], count: [1, 2, 3] * 2, "a": BLOCKS})
        for name, count in [("unit_number", "time_in_cycles"), ("id", "cycle"), ("k", "cycle")]
    },
    "any name, in turn": ("which", {"which": ["north", "south"] * 3, "a": TURNS}),
    "any name, stacked": ("which", {"which": ["north"] * 3 + ["south"] * 3, "a": BLOCKS}),
    "any name, like ids": ("tail", {"tail": ["N1", "N2", "N2", "N1"], "a": [0, 100, 100, 0]}),
    "any name, integers in turn": ("k", {"k": [4, 8] * 3, "a": TURNS}),
    "repeated times": ("k", {"k": [4, 8] * 3, "time": minutes(0, 0, 1, 1, 2, 2), "a": TURNS}),
    "restarting times": ("k", {"k": [4, 4, 4, 8, 8, 8], "time": [0, 1, 2] * 2, "a": BLOCKS}),
    "overlapping times": ("k", {"k": [*"xxxyyy"], "time": minutes(0, 1, 2, 1, 2, 3), "a": BLOCKS}),
    "staggered times": ("k", {"k": [*"xy"] * 3, "time": minutes(*range(6)), "a": TURNS}),
    "staggered times, integers": ("k", {"k": [1, 2] * 3, "time": minutes(*range(6)), "a": TURNS}),
    "any name, numbered": ("k", {"k": [1, 1, 1, 2, 2, 2], "a": BLOCKS}),
    "numbers with a point": ("engine", {"engine": [1.1] * 3 + [1.2] * 3, "a": BLOCKS}),
    "successive times": ("pump", {"pump": [*"AAABBB"], "time": minutes(*range(6)), "a": BLOCKS}),
}


@FRAMES
@pytest.mark.parametrize(("name", "columns"), FLEETS.values(), ids=FLEETS)
def test_a_fleet_is_refused_or_kept_apart(both, frame, name, columns):
    with pytest.raises(InvalidRequestError, match=f"asset_column='{name}'"):
        both(frame(columns), "mean")
    answer = both(frame(columns), "mean", asset_column=name)
    assert ([*answer["y"]], [*answer[name]]) == (columns["a"], columns[name])
    assert [*answer["quality"]].count("good") == 2 * (len(answer) == 6)


def test_ids_may_be_categorical_in_an_index_or_in_dicts(both):
    columns = {"engine": [*"AB"] * 3, "time": minutes(0, 0, 1, 1, 2, 2), "a": TURNS}
    pandas, polars = pd.DataFrame(columns), pl.DataFrame(columns)
    for given, name in (
        (pandas.astype({"engine": "category"}), "engine"),
        (pandas.astype({"engine": object}), "engine"),
        (pandas.set_index("engine"), "engine"),
        (pandas.set_index("time"), "engine"),
        (pandas.set_index(["time", "engine"]), "engine"),
        (pandas.set_index(["engine", "time"]).rename_axis([None, None]), 0),
        (polars.cast({"engine": pl.Categorical}), "engine"),
        (polars.cast({"engine": pl.Enum(["B", "C", "A"])}), "engine"),
        (columns, "engine"),
        (polars.to_dicts(), "engine"),
    ):
        with pytest.raises(InvalidRequestError, match=f"asset_column={name!r}"):
            both(given, "mean")
        answer = both(given, "mean", asset_column=name)
        assert [*(answer[:, 0] if isinstance(answer, np.ndarray) else answer["y"])] == TURNS
        assert not isinstance(given, pd.DataFrame) or answer.index.equals(given.index)
    parts = pd.concat({4: pd.DataFrame({"a": [0] * 3}), 8: pd.DataFrame({"a": [100] * 3})})
    with pytest.raises(InvalidRequestError, match="asset_column=0"):
        both(parts, "mean")
    assert [*both(parts, "mean", asset_column=0)["y"]] == BLOCKS
    assert [*both([[a] for a in TURNS], "mean", asset=columns["engine"])[:, 0]] == TURNS


@FRAMES
def test_the_id_may_be_an_input(both, frame):
    given = frame({"engine": [*"ABAB"], "a": TURNS[:4]})
    with pytest.raises(InvalidRequestError, match="asset_column='engine'"):
        both(given, "by_engine")
    answer = both(given, "by_engine", asset_column="engine")
    assert ([*answer["y"]], [*answer["engine"]]) == ([0, 1100] * 2, [*"ABAB"])
    if frame is pd.DataFrame:
        indexed = both(given.set_index("engine"), "by_engine", asset_column="engine")
        assert [*indexed["y"]] == [0, 1100] * 2


ONE_ASSET = {
    "one id": {"engine": ["A"] * 6, "cycle": [*range(6)]},
    "row numbers": {"id": [*range(6)], "uid": [*"uvwxyz"]},
    "comments": {"comment": ["a", "a", "b", "b", "b", "b"], "info": [None, "x", None] * 2},
    "a status": {"status": [*"AABBAB"], "valve": ["open", "closed"] * 3, "pump": ["on", "off"] * 3},
    "the target": {"y": [1, 1, 1, 0, 0, 0], "RUL": [5, 4, 3, 2, 1, 0], "failed": [0] * 4 + [1] * 2},
    "sensors": {"rpm": [900] * 3 + [950] * 3, "engine_speed": [1, 2, 2, 1, 1, 2], "ok": [True] * 6},
    "a sensor named as a machine": {"motor": [0.5, 1.5] * 3},
    "batches in time": {"time": minutes(*range(6)), "lot": ["L1"] * 3 + ["L2"] * 3},
    "lists": {"spectrum": [[1, 2], [3, 4]] * 3},
}


@FRAMES
@pytest.mark.parametrize("others", ONE_ASSET.values(), ids=ONE_ASSET)
def test_one_assets_frame_may_have_other_columns(both, frame, others):
    answer = both(frame({"a": [0.0, 3, 6, 9, 12, 15]} | others), "mean")
    assert [*answer["y"]] == [0, 1, 3, 6, 9, 12]


LONG = {
    "a speed": {"motor": np.random.default_rng(0).integers(1400, 1500, 200)},
    "a state": {"pump": [1] * 100 + [0] * 100},
    "lots": {"lot": ["L1"] * 100 + ["L2"] * 100},
}


@FRAMES
@pytest.mark.parametrize("others", LONG.values(), ids=LONG)
def test_distinct_times_show_one_asset(both, frame, others):
    answer = both(frame({"time": minutes(*range(200)), "a": [1.0] * 200} | others), "mean")
    assert [*answer["quality"]].count("good") == 198


@FRAMES
def test_an_output_is_no_clock_and_keeps_its_name(both, frame):
    given = frame({"unit": [1] * 4, "cycles": [4, 3, 2, 1], "a": [0.0, 3, 6, 9]})
    for options in ({}, {"asset_column": "unit"}):
        assert [*both(given, "life", **options)["cycles"]] == [0, 1, 3, 6]
    assert [*both(given, "life", asset_column="cycles")["cycles"]] == [0, 3, 6, 9]


@FRAMES
def test_rows_of_another_asset_do_not_get_this_ones_correction(both, frame):
    def ask(asset, /, **ids):
        columns = {name: [value] for name, value in ids.items()} | {"load": [1], "kind": ["fan"]}
        return [*both(frame(columns), "mill", asset=asset)["wear"]]

    for name, ids in ("A", {"engine": "B"}), ("k-7", {"unit": "K8"}), ("east", {"asset": "west"}):
        with pytest.raises(InvalidRequestError, match=f"`asset` is '{name}', but"):
            ask(name, **ids)
    assert ask("kiln-7", unit=7, line=2, machine="press") == ask("A", engine="A", unit="B") == [1]


@FRAMES
def test_the_caller_may_say_that_it_is_one_asset(both, frame):
    given = frame({"unit": [*"ABAB"], "a": [0.0, 3, 6, 9]})
    assert [*both(given, "mean", asset_column=False)["y"]] == [0, 1, 3, 6]


@FRAMES
def test_unclear_assets_are_refused(both, frame):
    fleet, alone = frame({"engine": [*"AB"], "a": [0, 1]}), frame({"engine": ["A"], "a": [0]})
    for rows, options, words in (
        (frame({"e": ["A", None], "a": [0, 1]}), {"asset_column": "e"}, "null or empty in row 1"),
        (frame({"e": [np.nan, 1], "a": [0, 1]}), {"asset_column": "e"}, "null or empty in row 0"),
        (fleet, {"asset_column": "motor"}, "'motor', which `rows` lacks"),
        (fleet, {"asset_column": "engine", "asset": "A"}, "not both"),
        (fleet, {"asset_column": "engine", "history": [[1]]}, "which `history` lacks"),
        (fleet, {"asset": [*"AB"], "history": [[1]]}, "does not say whose"),
        (alone, {"history": fleet}, "`history` may hold several"),
        (alone, {"history": frame({"engine": ["B"], "a": [0]})}, "`history` may hold several"),
        (frame({"cycle": [1, 2, 3] * 2, "a": BLOCKS}), {}, "'cycle' restarts"),
    ):
        with pytest.raises(InvalidRequestError, match=words):
            both(rows, "mean", **options)


@FRAMES
@pytest.mark.parametrize("clock", ["time", "cycle", "Time (s)", None])
@pytest.mark.parametrize("seed", [0, *(pytest.param(i, marks=pytest.mark.full) for i in (1, 2))])
def test_random_fleets_match_a_plain_loop(both, frame, clock, seed):
    """With a clock, the rows are shuffled and have gaps. One asset's need several requests."""
    random = np.random.default_rng(seed)
    counts = [*random.integers(1, 12, 40), 400]
    assets = np.repeat(2**60 + np.arange(len(counts)), counts)
    steps = np.concatenate([np.arange(count) for count in counts])
    if clock:
        rows = random.permutation(len(steps))[: len(steps) * 9 // 10]
    else:
        rows = (steps + random.random(len(steps))).argsort()
    assets, steps, values = assets[rows], steps[rows], random.normal(size=len(rows))
    means, full = reference(assets, steps, values)
    columns = {"unit": assets, "a": values}
    if clock:
        columns[clock] = np.array(minutes(*steps), "M8[us]") if clock == "time" else steps

    def check(chosen, history=None):
        given = frame({name: column[chosen] for name, column in columns.items()})
        answer = both(given, "mean", asset_column="unit", history=history)
        np.testing.assert_allclose(answer["y"], means[chosen], atol=1e-6)
        np.testing.assert_array_equal(np.array(answer["quality"]) == "good", full[chosen])
        np.testing.assert_array_equal(answer["unit"], assets[chosen])

    check(slice(None))
    check(steps >= 4, frame({name: column[steps < 4] for name, column in columns.items()}))


def test_the_sensor_checks_keep_assets_apart(both):
    stuck, sound = simulate(80, 5)[0], simulate(80, 6)[0]
    stuck[30:, 3] = stuck[29, 3]
    parts = [pl.DataFrame(rows, INPUTS).with_row_index("row") for rows in (stuck, sound)]
    fleet = pl.concat(part.with_columns(engine=i) for i, part in enumerate(parts))
    fleet, options = fleet.sort("row", "engine").drop("row"), {"check_sensors": True}
    with pytest.raises(InvalidRequestError, match="asset_column='engine'"):
        both(fleet, "unit", **options)
    answer = both(fleet, "unit", asset_column="engine", intervals=True, **options)
    for i, part in enumerate(parts):
        alone = both(part, "unit", intervals=True, **options)
        assert answer.filter(engine=i).drop("engine").equals(alone)
    assert answer["flags"][-2:].to_list() == ["air: frozen", None]
    last = both(np.stack([stuck, sound]), "unit", **options)
    np.testing.assert_array_equal(last, answer.select("y", "z")[-2:])


def test_a_cycle_count_that_restarts_within_an_asset_starts_a_run(both):
    given = pl.DataFrame({"unit": 1, "cycle": [1, 2, 3] * 2, "a": BLOCKS})
    assert [*both(given, "mean", asset_column="unit")["y"]] == BLOCKS


CLOCKS = ["cycle", "Cycle_Index", "step", "Time (s)", "elapsed time"]


@FRAMES
@pytest.mark.parametrize("kind", [int, str])
@pytest.mark.parametrize("clock", CLOCKS[:4])
def test_a_count_orders_one_asset_as_it_does_a_fleet(both, frame, clock, kind):
    counts, values = [*map(kind, [51, 50, 3, 2, 1])], [12.0, 9, 6, 3, 0]
    given = frame({"unit": [1] * 5, clock: counts, "a": values})
    for options in ({}, {"asset_column": "unit"}):
        assert [*both(given, "mean", **options)["y"]] == [10, 9, 3, 1, 0]
    assert both([given[2:]] * 2, "mean").tolist() == [[3], [3]]


@FRAMES
@pytest.mark.parametrize("clock", CLOCKS)
def test_a_numeric_clock_says_whether_the_history_leads_up_to_the_rows(both, frame, clock):
    def ask(earlier, later):
        history, rows = (frame({clock: t, "a": [3.0 * i for i in t]}) for t in (earlier, later))
        answer = both(rows, "mean", history=history)
        return [*answer["y"]], [*answer["quality"]].count("good")

    assert ask([0, 1], [2]) == ([3], 1)
    assert ask([0, 1], [60, 61]) == ([180, 181], 0)
    assert ask([0, 1, 2], [1, 2]) == ([3, 4], 0)


@FRAMES
def test_a_count_that_cannot_order_the_rows_is_refused(both, frame):
    columns = {"unit": [1] * 4, "cycles": [4, 3, 2, 1], "a": [0.0, 3, 6, 9]}
    for options in ({}, {"asset_column": "unit"}):
        with pytest.raises(InvalidRequestError, match="'cycles' counts down"):
            both(frame(columns), "mean", **options)
        counted = frame(columns | {"cycle": [1, 2, 3, 4]})
        assert [*both(counted, "mean", **options)["y"]] == [0, 1, 3, 6]
    shared = frame({"site": [*"NS"] * 3, "unit": [1] * 6, "cycle": [1, 1, 2, 2, 3, 3], "a": TURNS})
    with pytest.raises(InvalidRequestError, match="'cycle' repeats within an asset"):
        both(shared, "mean", asset_column="unit")


@FRAMES
def test_a_date_that_each_asset_keeps_is_not_its_clock(both, frame):
    columns = {"unit": [1, 2] * 3, "commissioned": minutes(-1440, -2880) * 3}
    given = frame(columns | {"time": minutes(0, 0, 1, 1, 2, 2), "a": TURNS})
    assert [*both(given, "mean", asset_column="unit")["quality"]].count("good") == 2


@pytest.mark.parametrize("indexed", [False, True], ids=["field", "name"])
def test_a_pandas_row_keeps_its_time(both, fleet_client, indexed):
    given = pd.DataFrame({"time": minutes(0, 1, 2, 60), "a": [0.0, 3, 6, 9]})
    counted = given.assign(time=[0, 1, 2, 60])
    given, counted = (each.set_index("time") if indexed else each for each in (given, counted))
    for rows in (given, counted):
        assert both(rows.iloc[2], "mean", history=rows.iloc[:2]).tolist() == [[3]]
        assert both(rows.iloc[3], "mean", history=rows.iloc[:3]).tolist() == [[9]]
    assert both([row for _, row in given.iterrows()], "mean")[:, 0].tolist() == [0, 1, 3, 9]
    asset = f"row-{indexed}"
    if indexed:
        given = given.tz_localize("UTC")
    else:
        given["time"] = given["time"].dt.tz_localize("UTC")
    fleet_client.observe(given.iloc[2], {"y": 3}, "mean", asset, history=given.iloc[:2])
    assert fleet_client.observations("mean", asset)[0]["time"].startswith("2026-01-05T00:02")


def test_counts_in_strides_are_sorted(both):
    counts = np.array([0, 3, 6, 1, 4, 7, 2, 5, 8])
    answer = both(pl.DataFrame({"cycle": counts, "a": 3.0 * counts}), "mean")
    assert [*answer["y"].gather(counts.argsort())] == [0, 1, *range(3, 24, 3)]


def test_a_fleet_at_another_rate_is_refused(both):
    columns = dict.fromkeys(["flow", "head", "starts", "vibration"], 1) | {"kind": "fan"}
    given = pl.DataFrame({"unit": [1, 2] * 3, "time": minutes(0, 0, 5, 5, 10, 10)} | columns)
    with pytest.raises(InvalidRequestError, match=r"every 5m.*every 1m"):
        both(given, "pump", asset_column="unit")


def test_each_asset_gets_its_own_correction_in_one_request(fleet_server, fleet_client):
    client, window = fleet_client, [[10.0]] * 3
    for asset, measured in ("high", 12), ("low", 7):
        for _ in range(4):
            client.observe(window[-1], {"y": measured}, "mean", asset, history=window[:-1])
    names = ["low", "new", "high"]
    alone = [client.predict([window], "mean", name)[0, 0] for name in names]
    assert alone[0] < alone[1] == 10 < alone[2]
    before = requests(fleet_server, "mean")
    frame = pl.DataFrame({"engine": names * 3, "a": 10.0})
    assert [*client.predict(frame, "mean", asset_column="engine")["y"][-3:]] == alone
    assert [*client.predict([window] * 3, "mean", names)[:, 0]] == alone
    assert requests(fleet_server, "mean") == before + 2
    row = frame[-1:]
    receipt = client.observe(row, {"y": 12}, "mean", history=frame[:-1], asset_column="engine")
    assert (receipt["asset"], receipt["history_rows"]) == ("high", 2)


def test_independent_rows_need_no_assets_unless_one_is_named(both, fleet_client):
    for _ in range(4):
        fleet_client.observe([1, "fan"], {"wear": 3}, "mill", "north")
    frame = pl.DataFrame({"where": ["south", "north", "south"], "load": 1, "kind": "fan"})
    assert [*both(frame, "mill")["wear"]] == [1, 1, 1]
    with pytest.raises(InvalidRequestError, match="asset_column='where'"):
        both(frame, "mill", asset="north")
    own = fleet_client.predict([1, "fan"], "mill", "north")[0, 0]
    by_column = fleet_client.predict(frame, "mill", asset_column="where")["wear"]
    by_row = fleet_client.predict([[1, "fan"]] * 3, "mill", [None, "north", "south"])[:, 0]
    assert ([*by_column], [*by_row], own > 1) == ([1, own, 1], [1, own, 1], True)


@pytest.mark.full
def test_a_million_rows_of_ten_thousand_assets(fleet_models):
    assets, steps = np.tile(np.arange(10_000), 100), np.repeat(np.arange(100), 10_000)
    times = np.datetime64("2026-01-05", "us") + steps * np.timedelta64(1, "m")
    frame = pl.DataFrame({"engine": assets, "time": times, "a": 3.0 * (assets + steps)})
    tracemalloc.start()
    answer = fleet_models["mean"].predict(frame, asset_column="engine")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_array_equal(answer["y"][20_000:], frame["a"][20_000:] - 3)
    assert peak < 300 * len(frame)
