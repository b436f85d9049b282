"""`predict`, `evaluate`, `compare` and `--calibrate` on typed models and on fleets."""

import json
import shutil
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch

import sensorserve
from sensorserve.client import InvalidRequestError
from sensorserve.errors import SensorserveError
from sensorserve.model.format.file import read_card
from tests.support import typed
from tests.support.commands import command, printed_rows
from tests.support.modules import Function
from tests.support.server import Server
from tests.support.typed import KINDS, STATES, WINDOW

ROWS = 240


class Flipped(typed.Mill):
    def forward(self, numbers, kinds):
        wear, state = super().forward(numbers, 2 - kinds)
        return wear, 1 - state


@pytest.fixture(scope="module")
def saved(tmp_path_factory, device):
    """`sum3` adds up three rows. Version 2 of `mill` is version 1 with its labels reversed."""
    folder = tmp_path_factory.mktemp("typed") / "models"
    typed.save_pump(folder)
    typed.save_mill(folder)
    sensorserve.save(
        Flipped(),
        (torch.ones(3, 1), torch.tensor([[0], [1], [2]])),
        "mill",
        folder,
        inputs=(["load"], [sensorserve.Category("kind", KINDS[::-1])]),
        outputs=(["wear"], [sensorserve.Category("state", STATES[::-1])]),
    )
    sensorserve.save(Function(lambda x: x.sum(1)), torch.randn(9, 3, 1), "sum3", folder, "a", "y")
    return folder


@pytest.fixture(autouse=True)
def in_a_new_folder(saved, tmp_path, monkeypatch):
    shutil.copytree(saved, tmp_path / "models")
    monkeypatch.chdir(tmp_path)


def times(count, **step):
    return [datetime(2026, 1, 5) + i * timedelta(**step) for i in range(count)]


def pump_frame(**step):
    rows = typed.pump_windows(ROWS)[:, 0]
    windows = rows[np.maximum(np.arange(ROWS)[:, None] + np.arange(1 - WINDOW, 1), 0)]
    wear, state, following = typed.pump_answers(windows).T
    columns = dict(zip(["flow", "head", "kind", "starts", "vibration"], rows.T, strict=True))
    columns |= {"kind": np.array(KINDS)[rows[:, 2].astype(int)], "starts": rows[:, 3].astype(int)}
    truth = {"wear": wear, "state": np.array(STATES)[state.astype(int)], "next": following}
    return pl.DataFrame({"time": times(ROWS, **step or {"minutes": 1}), **columns, **truth})


def test_predict_gives_labels_and_exact_whole_numbers():
    frame = pump_frame()
    frame[5, "kind"] = "0"
    frame.write_csv("rows.csv")
    rows = printed_rows("predict pump rows.csv")
    bad = rows.pop(5)
    assert (bad["state"], bad["next"], bad["quality"]) == ("", "", "bad")
    assert bad["flags"] == "kind: unknown_category"
    others = frame.filter(pl.int_range(ROWS) != 5)
    assert [row["next"] for row in rows] == [str(n + 1) for n in others["starts"]]
    assert [row["state"] for row in rows] == others["state"].to_list()
    np.testing.assert_allclose([float(row["wear"]) for row in rows], others["wear"], atol=1e-5)


def test_a_fraction_for_a_whole_number_is_refused():
    pump_frame().with_columns(pl.col("starts") + 0.5).write_csv("rows.csv")
    for words in ("predict", "evaluate"):
        with pytest.raises(SensorserveError, match=r"rows\.csv: starts holds whole numbers"):
            command(f"{words} pump rows.csv")


def test_a_category_is_scored_by_the_share_that_is_right():
    frame = pump_frame()
    frame[10, "state"], frame[11, "state"] = "a label that it lacks", None
    frame.write_csv("rows.csv")
    known = ROWS - WINDOW
    for flags in ("", "--lab-every 10"):
        result = json.loads(command(f"evaluate pump rows.csv --json {flags}"))
        state, following = result["outputs"]["state"], result["outputs"]["next"]
        assert (state["rows"], state["mae"], state["share_right"]) == (known, None, 1 - 1 / known)
        assert (following["mae"], following["share_right"]) == (0, 1)
    assert [*result["lab"]] == ["wear"]
    assert "share_right" not in result["outputs"]["wear"]
    assert "99.6%" in command("evaluate pump rows.csv --lab-every 10")


def test_compare_matches_labels_by_their_text():
    rows = [f"{load},mill,{STATES[load > 5 or load == 1]}" for load in (1, 2, 3, 8, 9)] * 4
    pl.read_csv("\n".join(["load,kind,state", *rows]).encode()).write_parquet("rows")
    state = json.loads(command("compare mill 1 2 rows --json"))["outputs"]["state"]
    assert (state["first"]["share_right"], state["second"]["share_right"]) == (0.8, 0.8)
    assert state["mae_difference"]["mean"] == 0
    assert "share of wrong rows" in command("compare mill 1 2 rows")


def test_calibration_leaves_discrete_columns_alone():
    frame = pump_frame().with_columns(head=pl.col("flow") + 0.01 * pl.col("head"))
    frame.write_csv("rows.csv")
    command("import models/pump/1.safetensors --name pump --calibrate rows.csv")
    old, new = (read_card(Path(f"models/pump/{version}.safetensors")) for version in "12")
    assert (new.inputs[2:4], new.outputs[1:]) == (old.inputs[2:4], old.outputs[1:])
    assert (new.inputs[0].min, new.inputs[0].max) == (frame["flow"].min(), frame["flow"].max())
    np.testing.assert_array_equal(np.array(new.precision)[2:4], np.eye(5)[2:4])
    limits = np.array([new.sensors.repeats, new.sensors.steps, new.sensors.residuals], float)
    assert np.isnan(limits[:, 2:4]).all()
    assert np.isfinite(limits[:, :2]).all()
    assert new.accuracy.share_right == {"state": 1, "next": 1}
    frame.with_columns(kind=pl.lit("fan"), starts=5).write_csv("later.csv")
    rows = printed_rows("predict pump later.csv --check-sensors")
    assert [*rows[0]][1:-2] == ["wear", "wear_lower", "wear_upper", "state", "next"]
    assert {row["quality"] for row in rows[WINDOW:]} == {"good"}


def sum3_frame(count=40, **step):
    a = np.arange(float(count)) % 7
    return pl.DataFrame({"time": times(count, **step), "a": a, "y": np.convolve(a, [1] * 3)[:-2]})


def test_calibration_stores_the_period():
    sum3_frame(hours=1).write_csv("hours.csv")
    sum3_frame(seconds=1).write_csv("seconds.csv")
    command("import models/sum3/1.safetensors --name sum3 --calibrate hours.csv")
    model = sensorserve.load("sum3")
    assert set(model.predict(sum3_frame(hours=1))["quality"][2:]) == {"good"}
    with pytest.raises(InvalidRequestError, match="every 1s, but the model needs one every 1h"):
        model.predict(sum3_frame(seconds=1))
    with pytest.raises(SensorserveError, match="every 1s, but the model needs one every 1h"):
        command("import models/sum3/2.safetensors --name sum3 --calibrate seconds.csv")


def test_a_model_with_no_window_needs_its_period_only_for_the_sensor_checks():
    def mill_frame(**step):
        load = np.sin(np.arange(ROWS) / 9)
        columns = {"load": load, "kind": "fan", "wear": load, "state": "calm"}
        return pl.DataFrame({"time": times(ROWS, **step), **columns})

    mill_frame(hours=1).write_csv("hours.csv")
    command("import models/mill/1.safetensors --name other --calibrate hours.csv")
    model, seconds = sensorserve.load("other"), mill_frame(seconds=1)
    assert set(model.predict(seconds)["quality"]) == {"good"}
    with pytest.raises(InvalidRequestError, match="needs one every 1h"):
        model.predict(seconds, check_sensors=True)
    seconds.write_csv("seconds.csv")
    command("import models/other/1.safetensors --name other --calibrate seconds.csv")
    card = read_card(Path("models/other/2.safetensors"))
    assert (card.period, card.sensors) == (3600, None)


def fleet(layout, column="engine", ids="ABC"):
    """Each engine reads one value throughout, so a mixed window shows."""
    rows = [
        {column: name, "time": time, "cycle": cycle, "a": 10.0 * i, "y": 30.0 * i}
        for i, name in enumerate(ids)
        for cycle, time in enumerate(times(12, minutes=1), 1)
    ]
    frame = pl.DataFrame(rows)
    frame = frame.sort("cycle", column) if "interleaved" in layout else frame
    return frame.drop({"time", "cycle"} - set(layout.split()))


FLEETS = {
    **{
        layout: fleet(layout)
        for order in ("stacked", "interleaved")
        for layout in (order, f"{order} time")
    },
    "C-MAPSS": fleet("stacked cycle", "unit_number", [1, 2, 3]),
    "a counter that restarts": fleet("stacked cycle", "k", [1, 2, 3]),
    "an hour after another": fleet("stacked").with_columns(time=pl.Series(times(36, hours=1))),
}
CALIBRATE = "import models/sum3/1.safetensors --name other --calibrate"
COMMANDS = "predict sum3", "evaluate sum3", "compare sum3 1 1", CALIBRATE


@pytest.mark.parametrize("name", FLEETS)
def test_a_fleets_windows_are_never_mixed(name):
    (frame := FLEETS[name]).write_csv("rows.csv")
    for words in COMMANDS if name == "interleaved" else COMMANDS[:1]:
        with pytest.raises(SensorserveError, match=r"^rows\.csv may hold several assets") as caught:
            command(f"{words} rows.csv")
        assert "--asset-column" in caught.value.hint
        assert "asset_column" not in str(caught.value)
    rows = printed_rows(f"predict sum3 rows.csv --asset-column {(column := frame.columns[0])}")
    assert [(row[column], float(row["y"])) for row in rows] == [
        (str(asset), y) for asset, y in frame.select(column, "y").rows()
    ]
    assert sum(row["quality"] == "good" for row in rows) == 30


def test_a_fleet_is_scored_and_calibrated_by_asset():
    FLEETS["interleaved time"].write_csv("rows.csv")
    scores = json.loads(command("evaluate sum3 rows.csv --asset-column engine --json"))["outputs"]
    assert (scores["y"]["rows"], scores["y"]["mae"]) == (30, 0)
    command(f"{CALIBRATE} rows.csv --asset-column engine")
    card = read_card(Path("models/other/1.safetensors"))
    assert (card.accuracy.rows, card.margins.complete, card.period) == (30, [0], 60)


def test_a_gap_in_an_assets_cycles_ends_its_window():
    FLEETS["C-MAPSS"].filter(pl.col("cycle") != 6).write_csv("rows.csv")
    rows = printed_rows("predict sum3 rows.csv --asset-column unit_number")
    assert {row["cycle"] for row in rows if row["quality"] != "good"} == {"1", "2", "7", "8"}


def test_one_asset_is_taken_at_its_word_and_every_row_needs_its_asset():
    frame = FLEETS["stacked"].clone()
    frame[4, "engine"] = None
    frame.write_csv("rows.csv")
    assert len(printed_rows("predict sum3 rows.csv --one-asset")) == 36
    with pytest.raises(SensorserveError, match="1 rows with no 'engine'"):
        command("predict sum3 rows.csv --asset-column engine")


@pytest.mark.full
def test_a_service_prints_the_same_and_corrects_each_asset(tmp_path):
    pump_frame().write_csv("rows.csv")
    FLEETS["interleaved"].write_csv("fleet.csv")
    (tmp_path / "mills.csv").write_text("site,load,kind\nB,1,fan\nA,1,fan\nB,2,fan\n")
    with Server(tmp_path) as server, sensorserve.Client(server.url) as client:
        for words in ("predict pump rows.csv", "predict sum3 fleet.csv --asset-column engine"):
            assert command(f"{words} --url {server.url}") == command(words)
        client.observe({"load": 1, "kind": "fan"}, {"wear": 1.5}, "mill", "B")
        rows = printed_rows(f"predict mill mills.csv --asset-column site --url {server.url}")
    assert [float(row["wear"]) > load for row, load in zip(rows, [1, 1, 2], strict=True)] == [
        1,
        0,
        1,
    ]


@pytest.mark.full
def test_other_commands_take_a_typed_model():
    Path("models/mill/2.safetensors").unlink()
    assert json.loads(command("check relu --models models --json"))["models"].keys() >= {"pump"}
    load = np.random.default_rng(0).normal(size=100)
    pl.DataFrame({"load": load, "kind": "fan", "wear": load, "state": load}).write_csv("rows.csv")
    flags = "--target wear --target state --time-budget 1 --steps 20"
    assert "For wear, version 1" in command(f"train rows.csv --name mill {flags}")
