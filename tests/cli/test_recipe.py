"""`predict`, `evaluate` and `compare` apply a model's own recipe, with no flag repeated."""

import json
import shutil
from dataclasses import replace
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from msgspec import structs
from typer.testing import CliRunner

from sensorserve.cli import app
from sensorserve.errors import SensorserveError
from sensorserve.model.format.file import encode_model, read_model
from sensorserve.registry import open as opening
from tests.support.commands import command, printed_rows
from tests.support.server import Server

ROWS, WINDOW, DELAY, STOP = 3000, 30, 20, slice(1500, 1600)
RECIPE = '--lab-delay 20m --average 30m --where "Feed > 50"'
FIT = "--hidden-features 16 --hidden-layers 1 --activation silu --noise 0 --weight-decay 0.01"
LAB = "later.csv --lab later-lab.csv"


def reactor(seed, start):
    """Purity is 20 minutes behind the 30-minute means of two noisy sensors, with noise of 0.02."""
    random, minute = np.random.default_rng(seed), np.arange(ROWS)
    feed = 100 + 4 * np.sin(minute / 37) + random.normal(0, 3, ROWS)
    temp = 180 + 3 * np.sin(minute / 59) + random.normal(0, 3, ROWS)
    feed[STOP], temp[STOP] = 0, 60
    times = [start + timedelta(minutes=int(m)) for m in minute]
    frame = pl.DataFrame({"Time": times, "Feed": feed.round(2), "Temp": temp.round(2)})
    feed, temp = (
        pl.when(pl.col("Feed") > 50).then(name).rolling_mean(WINDOW, min_samples=1).shift(DELAY)
        for name in ("Feed", "Temp")
    )
    purity = (90 + 0.3 * (feed - 100) - 0.4 * (temp - 180)).forward_fill()
    return frame.with_columns(Purity=(purity + random.normal(0, 0.02, ROWS)).round(3))


def write(frame, path):
    frame.write_csv(path, datetime_format="%Y-%m-%d %H:%M:%S")


LATER = reactor(1, datetime(2025, 7, 1))


@pytest.fixture(scope="module")
def trained(tmp_path_factory, device):
    folder = tmp_path_factory.mktemp("recipe")
    for name, frame in (("first", reactor(0, datetime(2025, 6, 1))), ("later", LATER)):
        write(frame.drop("Purity"), folder / f"{name}.csv")
        write(frame.select("Time", "Purity")[60::15], folder / f"{name}-lab.csv")
    write(LATER, folder / "both.csv")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        files = "first.csv --lab first-lab.csv"
        command(f"train {files} --target Purity --name r {RECIPE} {FIT} --steps 600")
    return folder


@pytest.fixture(scope="module")
def open_once():
    """Compiles and checks each distinct model file once, since that is most of a command's time."""
    opened, open_file = {}, opening._open

    def open_once(name, version, path):
        if (key := (version, path.read_bytes())) not in opened:
            opened[key] = open_file(name, version, path)
        return opened[key]

    return open_once


@pytest.fixture(autouse=True)
def in_a_new_folder(trained, open_once, tmp_path, monkeypatch):
    monkeypatch.setattr(opening, "_open", open_once)
    shutil.copytree(trained, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def add_version(number=2, shift=0.0, **changes):
    """Adds a version that is the first with another card, and `shift` on its predictions."""
    model = read_model(Path("models/r/1.safetensors"))
    outputs = [structs.replace(c, mean=c.mean + shift) for c in model.card.outputs]
    card = structs.replace(model.card, **{"outputs": outputs} | changes)
    Path(f"models/r/{number}.safetensors").write_bytes(encode_model(replace(model, card=card)))


def evaluated(words):
    return json.loads(command(f"evaluate r {words} --json"))


def mae(words):
    return evaluated(words)["outputs"]["Purity"]["mae"]


def predictions(rows):
    return np.array([float(row["Purity"] or "nan") for row in rows])


def test_predict_averages_flags_the_stop_and_says_when_the_lab_sees_it():
    rows = printed_rows("predict r later.csv")
    good = np.array([row["quality"] == "good" for row in rows])[:-DELAY]
    errors = predictions(rows)[:-DELAY] - LATER["Purity"].to_numpy()[DELAY:]
    assert good.mean() > 0.85
    assert np.abs(errors[good]).mean() < 0.05
    assert {(r["Purity"], r["quality"], r["flags"]) for r in rows[STOP]} == {
        ("", "bad", "Feed: not_running")
    }
    assert "short_history" in rows[STOP.stop]["flags"]
    assert [*rows[0].items()][-1] == ("lab_time", "2025-07-01 00:20:00")


@pytest.mark.full
def test_a_service_prints_the_same(tmp_path):
    write(LATER[::WINDOW], "means.csv")
    with Server(tmp_path, "--default-model", "r") as server:
        for words in ("later.csv", "later.csv --check-sensors", "means.csv --average 0"):
            assert command(f"predict r {words} --url {server.url}") == command(f"predict r {words}")


def test_evaluate_gives_the_same_figures_with_or_without_the_flags():
    alone, repeated = evaluated(LAB), evaluated(f"{LAB} {RECIPE}")
    assert alone["outputs"]["Purity"] == pytest.approx(repeated["outputs"]["Purity"])
    assert alone["outputs"]["Purity"]["mae"] < 0.05
    assert (alone["not_running"], alone["quality"]["bad"], repeated["not_running"]) == (6, 6, 0)
    assert "6 bad (6 of them not running)" in command(f"evaluate r {LAB}")


@pytest.mark.parametrize("files", [LAB, "both.csv"])
@pytest.mark.parametrize(
    "flag", ["--lab-delay 0", "--lab-delay 40m", "--average 0", "--average 5m"]
)
def test_a_flag_takes_the_place_of_the_models_own(files, flag):
    assert mae(f"{files} {flag}") > 0.25


def test_true_values_beside_the_readings_go_with_the_earlier_prediction():
    found, rows = evaluated("both.csv"), printed_rows("predict r both.csv")
    full = np.array(["short_history" not in row["flags"] for row in rows])[:-DELAY]
    errors = (predictions(rows)[:-DELAY] - LATER["Purity"].to_numpy()[DELAY:])[full]
    score = found["outputs"]["Purity"]
    assert (found["not_running"], score["rows"]) == (100, ROWS - DELAY - 100 - 2 * (WINDOW - 1))
    assert score["mae"] == pytest.approx(np.nanmean(np.abs(errors)), rel=1e-3)
    assert score["mae"] < 0.05


def test_one_wild_reading_is_not_hidden_in_the_means():
    wild = pl.when(pl.int_range(200) == 100).then(130).otherwise("Temp").alias("Temp")
    write(LATER[:200].with_columns(wild), "wild.csv")
    rows, clean = printed_rows("predict r wild.csv"), printed_rows("predict r later.csv")[:200]
    assert {row["quality"] for row in clean[100 : 100 + WINDOW]} == {"good"}
    assert {row["flags"] for row in rows[100 : 100 + WINDOW]} == {"Temp: out_of_range"}
    assert rows[100 + WINDOW :] == clean[100 + WINDOW :]


def test_lost_rows_cost_only_their_own_true_values():
    write(LATER[:1400].filter(pl.int_range(1400) % 25 != 24), "lossy.csv")
    found = evaluated("lossy.csv")
    assert (found["rows"], found["quality"]["bad"]) == (1344, 0)
    assert found["outputs"]["Purity"]["rows"] > 1200
    assert found["outputs"]["Purity"]["mae"] < 0.08
    assert evaluated("lossy.csv --lab-every 100")["lab"]["Purity"]["lab_values"] == 13


@pytest.mark.parametrize("lab", ["", "--lab fleet-lab.csv"], ids=["one-file", "lab-file"])
def test_assets_are_delayed_and_averaged_apart(lab):
    units = LATER[:600], reactor(2, datetime(2025, 7, 1))[:600]
    fleet = pl.concat(u.with_columns(Unit=pl.lit(n)) for u, n in zip(units, "ab", strict=True))
    write(fleet.sort("Time", maintain_order=True), "fleet.csv")
    write(fleet.select("Time", "Unit", "Purity")[::15], "fleet-lab.csv")
    assert mae(f"fleet.csv {lab} --asset-column Unit") < 0.05
    with pytest.raises(SensorserveError, match=r"several assets|several series|share their time"):
        command(f"evaluate r fleet.csv {lab}")


def test_rows_that_are_means_already_are_not_averaged_again():
    means = pl.col("Feed", "Temp").rolling_mean(WINDOW)
    frame = LATER[:1400].with_columns(means, pl.col("Purity").shift(-DELAY))[WINDOW:-DELAY:60]
    write(frame, "means.csv")
    for words in ("predict r means.csv", "evaluate r means.csv"):
        with pytest.raises(SensorserveError, match="a row every 1h"):
            command(words)
    rows = printed_rows("predict r means.csv --average 0")
    assert np.abs(predictions(rows) - frame["Purity"].to_numpy()).mean() < 0.05
    with pytest.raises(SensorserveError, match="no readings from that much earlier") as raised:
        command("evaluate r means.csv --average 0")
    assert "--lab-delay 0m" in raised.value.hint
    assert mae("means.csv --average 0 --lab-delay 0m") < 0.05
    assert "give that or 0" in command("predict r means.csv --average 1h", fails=True)
    export = frame.select(time="Time", asset=pl.lit("u"), id=pl.int_range(len(frame)) * 7)
    write(export.hstack(frame.drop("Time")), "observations.csv")
    assert mae("observations.csv") < 0.05


def test_a_backtest_keeps_its_samples_and_cannot_see_ahead():
    sparse = pl.when(pl.int_range(ROWS) % 50 == 0).then("Purity")
    write(LATER[:1400].with_columns(LATER.select(sparse)[:1400]), "sparse.csv")
    assert evaluated("sparse.csv --lab-every 50")["lab"]["Purity"]["lab_values"] == 27
    write(LATER[:160], "dense.csv")
    held = evaluated("dense.csv --lab-every 1 --lab-delay 3")["lab"]["Purity"]["last_lab_value"]
    changes = LATER[WINDOW - 1 + DELAY : 160]["Purity"].diff(DELAY + 3)
    assert held["mae"] == pytest.approx(changes.abs().mean())
    joined = evaluated(f"{LAB} --lab-every 1")
    assert joined["lab"]["Purity"]["uncorrected"] == evaluated(LAB)["outputs"]["Purity"]
    assert joined["lab"]["Purity"]["doubtful"] < 30


def test_a_faster_long_export_is_resampled_at_the_models_period():
    tags = LATER[:200].drop("Purity").unpivot(index="Time", variable_name="Tag", value_name="Value")
    between = tags.with_columns(pl.col("Time") + timedelta(seconds=30), pl.col("Value") + 1)
    write(pl.concat([tags, between]).sort("Time"), "long.csv")
    found, wide = (predictions(printed_rows(f"predict r {f}.csv"))[:200] for f in ("long", "later"))
    np.testing.assert_array_equal(found, wide)


def test_the_models_zone_and_a_columns_own_sentinel_apply():
    card = read_model(Path("models/r/1.safetensors")).card
    inputs = [card.inputs[0], structs.replace(card.inputs[1], missing_values=[0.0])]
    add_version(time_zone="Europe/Berlin", inputs=inputs)
    lab = pl.read_csv("later-lab.csv", try_parse_dates=True)
    utc = lab.with_columns(pl.col("Time") - timedelta(hours=2))
    utc.write_csv("utc.csv", datetime_format="%Y-%m-%dT%H:%M:%SZ")
    lost = pl.when(pl.int_range(ROWS) % 100 == 7).then(0).otherwise("Temp").alias("Temp")
    write(LATER.drop("Purity").with_columns(lost), "lost.csv")
    assert mae("lost.csv --lab utc.csv --version 2") < 0.06
    assert mae("lost.csv --lab utc.csv --version 2 --time-zone UTC") > 0.25


@pytest.mark.parametrize("files", [LAB, "both.csv"])
def test_compare_gives_each_version_its_own_recipe_on_the_same_samples(files):
    add_version(lab_delay=150, average=0, window=1)  # It is no whole number of rows.
    forth, back = (
        json.loads(command(f"compare r {order} {files} --json"))["outputs"]["Purity"]
        for order in ("1 2", "2 1")
    )
    assert (forth["first"], forth["second"]) == (back["second"], back["first"])
    assert (forth["better"], back["better"]) == ("1", "1")
    assert forth["first"]["mae"] < 0.05
    truth = LATER["Purity"].to_numpy()
    errors = predictions(printed_rows("predict r later.csv --version 2"))[:-3] - truth[3:]
    errors = errors[57::15] if files == LAB else errors
    assert forth["second"]["mae"] == pytest.approx(np.nanmean(np.abs(errors)), rel=0.03)
    assert forth["not_running"] > 0


@pytest.mark.parametrize(
    ("changes", "files", "reason"),
    [
        ({"shift": 0.5}, LAB, "it is clearly worse"),
        ({"running_when": ["Feed > 95"]}, LAB, "rows and the other"),
        pytest.param(
            {"running_when": ["Feed > 999"]}, LAB, "no true value", marks=pytest.mark.full
        ),
        ({}, f"{LAB} --exclude-period '2025-07-01 02:00..'", "too few to tell"),
    ],
    ids=["worse", "fewer-rows", "no-row", "few-samples"],
)
def test_the_gate_stops_a_candidate(changes, files, reason):
    add_version(**changes)
    with pytest.raises(SensorserveError, match=reason):
        command(f"compare r 1 2 {files} --fail-if-worse")


def test_the_gate_passes_an_equal_or_better_candidate_and_still_prints():
    add_version(shift=0.5)
    for versions in ("2 1", "1 1"):
        assert (
            json.loads(command(f"compare r {versions} {LAB} --fail-if-worse --json"))["failures"]
            == []
        )
    assert "version 1 is better" in command(f"compare r 1 2 {LAB}")
    words = f"compare r 1 2 {LAB} --fail-if-worse --json".split()
    done = CliRunner().invoke(app, words)
    assert done.exit_code == 1
    assert json.loads(done.stdout)["failures"] == ["For Purity, it is clearly worse."]


def test_the_gate_does_not_trust_rows_that_the_candidate_was_trained_on():
    with pytest.raises(SensorserveError, match=r"It was trained on first-lab\.csv"):
        command("compare r 1 1 first.csv --lab first-lab.csv --fail-if-worse")
    export = pl.concat([reactor(0, datetime(2025, 6, 1))[-400:], LATER[:400]])
    write(export, "export.csv")
    write(export.select("Time", "Purity")[::5], "export-lab.csv")
    for files in ("export.csv", "export.csv --lab export-lab.csv"):
        with pytest.raises(SensorserveError, match="trained on the same period") as raised:
            command(f"compare r 1 1 {files} --fail-if-worse")
        advised = str(raised.value).split("as with ")[1].removesuffix(".")
        command(f"compare r 1 1 {files} --fail-if-worse {advised}")


@pytest.mark.full
def test_the_gate_trusts_a_training_files_later_rows_and_what_only_the_first_saw():
    origin = read_model(Path("models/r/1.safetensors")).card.provenance
    add_version(provenance=None)
    add_version(3, provenance=replace(origin, last="2025-06-01 12:00:00"))
    seen = "first.csv --lab first-lab.csv --fail-if-worse"
    command(f"compare r 1 2 {seen}")
    command(f"compare r 2 3 {seen} --exclude-period '..2025-06-01 12:00'")
