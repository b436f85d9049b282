"""A version that fails `train`'s checks stays a candidate, and a sound one goes live."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import sensorserve
from sensorserve.errors import SensorserveError
from sensorserve.model.format.file import read_card
from tests.support.commands import command

ROWS = 900
FLAGS = "--missing -999 --missing Ratio=-1 --where 'Feed > 50'"
QUICK = "--hidden-features 8 --activation relu --noise 0 --weight-decay 0"
full = pytest.mark.full


def reactor(rows=ROWS, start=0):
    """Has a row a minute. A sound model of Purity has an MAE of 0.08."""
    random, t = np.random.default_rng(start), np.arange(start, start + rows)
    feed = 100 + 10 * np.sin(t / 19) + random.normal(0, 0.3, rows)
    temp = 200 + 4 * np.sin(t / 7 + 1) + random.normal(0, 0.1, rows)
    ratio = random.uniform(1, 3, rows)
    purity = 0.2 * feed + 0.5 * temp + 4 * ratio - 78 + random.normal(0, 0.1, rows)
    times = pd.Index(pd.Timestamp("2026-11-02") + pd.to_timedelta(t, "min"), name="Time")
    return pd.DataFrame({"Feed": feed, "Temp": temp, "Ratio": ratio, "Purity": purity}, times)


def train(frame, flags=FLAGS, *, timed=True):
    frame.round(3).to_csv("rows.csv", index=timed)
    return command(f"train rows.csv --name m --target Purity {QUICK} --steps 20 {flags}")


def failures(version=2):
    return " ".join(read_card(Path(f"models/m/{version}.safetensors")).failed_checks)


def live():
    return sensorserve.load("m").version


@pytest.fixture(scope="module")
def first_version(tmp_path_factory, device):
    threads = torch.get_num_threads()
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("first"))
        train(reactor())
    yield folder / "models"
    torch.set_num_threads(threads)


@pytest.fixture
def empty_folder(first_version, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def live_version(first_version, empty_folder):
    shutil.copytree(first_version, "models")


def spoilt(column, value, every=200):
    frame = reactor()
    frame.loc[frame.index[3::every], column] = value
    return frame


def with_shutdown():
    frame = reactor()
    frame.iloc[200:260] = 0, 60, 2, 50
    return frame


@pytest.mark.usefixtures("live_version")
def test_wild_readings_do_not_hide_that_a_retrain_is_worse(caplog):
    """The live version's error on these few rows exceeds the spoilt model's on all the rest."""
    train(spoilt("Temp", -9999), f"{FLAGS} --missing none")
    assert "For Purity it is clearly worse than version 1, whose MAE is 0.0" in failures()
    assert live() == "1"
    for text in caplog.text, Path("models/m/2.html").read_text():
        assert "Version 2 failed its checks, so it stays a candidate" in text
        assert failures() in text
        assert "sensorserve promote m 2" in text

    train(reactor())  # The live version was fitted to these very rows.
    assert live() == "3"
    assert "candidate" not in Path("models/m/3.html").read_text()
    command(re.search("`sensorserve (promote .*)`", caplog.text)[1])
    assert live() == "2"


@pytest.mark.usefixtures("live_version")
def test_each_lost_safeguard_is_named_and_the_advised_promotion_works(caplog):
    Path("models").rename("my models")
    train(reactor(150).drop(columns="Temp"), "--models 'my models'", timed=False)
    for words in (
        "It cannot be compared with version 1. rows.csv has no column 'Temp'",
        "Give --missing -999.",
        "Give --missing Ratio=-1.",
        "It has no period",
        "It lacks sensor checks",
        "trained with --where 'Feed > 50'",
    ):
        assert words in caplog.text
    assert sensorserve.load("m", "my models").version == "1"
    command(re.search("`sensorserve (promote .*)`", caplog.text)[1])
    assert sensorserve.load("m", "my models").version == "2"


@pytest.mark.usefixtures("empty_folder")
def test_a_first_version_of_noise_can_be_evaluated_but_does_not_serve():
    frame = reactor(300)
    train(frame.assign(Purity=np.random.default_rng(1).permutation(frame["Purity"])))
    for attempt in live, lambda: command("predict m rows.csv"):
        with pytest.raises(SensorserveError, match="no better than always predicting the mean"):
            attempt()
    evaluation = json.loads(command("evaluate m rows.csv --json"))
    assert (evaluation["version"], evaluation["outputs"]["Purity"]["rows"]) == ("1", 300)


def stepped(share, size):
    frame = reactor(2 * ROWS)
    frame.iloc[int(share * len(frame)) :, 3] += size
    return frame


def moved():
    frame = reactor(start=2 * ROWS)
    return frame.assign(Temp=frame["Temp"] + 30, Purity=frame["Purity"] + 20)


def late_ratio():
    """The folds cannot learn Ratio's gain, and the served model can."""
    frame = reactor(start=2 * ROWS)
    early = frame.index[: ROWS * 2 // 3]
    frame.loc[early, "Purity"] -= 4 * (frame.loc[early, "Ratio"] - 2)
    frame.loc[early, "Ratio"] = 2
    return frame


def case(name, *values, quick=False):
    return pytest.param(*values, id=name, marks=[] if quick else full)


@pytest.mark.usefixtures("live_version")
@pytest.mark.parametrize(
    "frame",
    [
        case("later rows", reactor(start=2 * ROWS)),
        case("a step that the live version has not seen", stepped(0.7, 2), quick=True),
        case("a late step", stepped(0.97, 2)),
        case("a step that beats the mean", stepped(0.45, 8)),
        case("a sensor with a new zero", reactor(start=2 * ROWS).eval("Temp = Temp + 10")),
        case("a plant that moves", pd.concat([reactor(start=ROWS), moved()])),
        case("columns in another order", reactor(start=2 * ROWS).iloc[:, ::-1], quick=True),
        case("an input that starts to move", late_ratio()),
        case("declared sentinels", spoilt("Temp", -999, every=20)),
    ],
)
def test_a_sound_retrain_goes_live(frame):
    train(frame)
    assert (failures(), live()) == ("", "2")


@full
@pytest.mark.usefixtures("empty_folder")
def test_a_change_that_the_live_version_was_fitted_to_does_not_count_against_a_retrain():
    frame = late_ratio()
    for seed in 0, 1:
        printed = train(frame, f"--seed {seed}")
    old, held_out = re.search(r"an MAE of (\S+) on .* or (\S+) when", printed).groups()
    assert float(held_out) > 1.5 * float(old)
    assert live() == "2"


@full
@pytest.mark.usefixtures("live_version")
@pytest.mark.parametrize(
    ("frame", "flags"),
    [
        case("a wild target", spoilt("Purity", -9999, every=12), f"{FLAGS} --missing none"),
        case("a shutdown", with_shutdown(), "--missing none --keep-stopped"),
        case("a forgotten sentinel", spoilt("Temp", -999), "--missing none"),
    ],
)
def test_a_spoilt_retrain_is_clearly_worse(frame, flags):
    train(frame, flags)
    assert "clearly worse than version 1, whose MAE is 0.0" in failures()
    assert live() == "1"


LATER = reactor(start=2 * ROWS)


@pytest.mark.usefixtures("live_version")
@pytest.mark.parametrize(
    ("frame", "words"),
    [
        case("Fahrenheit", LATER.eval("Temp = 1.8 * Temp + 32"), "Temp may be in another unit"),
        case("a fraction", LATER.eval("Purity = Purity / 100"), "Purity may be in", quick=True),
        case("swapped tags", LATER.assign(Feed=LATER.Temp, Temp=LATER.Feed), "or be another tag"),
        case("a late clock", LATER.assign(Purity=LATER.Purity.shift(5)), "neither version fits"),
    ],
)
def test_beating_the_live_version_on_a_wrong_export_is_not_enough(frame, words):
    train(frame)
    assert words in failures()
    assert live() == "1"


@pytest.mark.usefixtures("live_version")
def test_a_saved_version_keeps_the_sentinels_that_callers_send_unless_it_names_its_own():
    example = torch.tensor(LATER.iloc[:50, :3].to_numpy(), dtype=torch.float32)
    names = {"name": "m", "inputs": ["Feed", "Temp", "Ratio"], "outputs": ["Purity"]}
    sensorserve.save(torch.nn.Linear(3, 1), example, **names)
    card = read_card(Path("models/m/2.safetensors"))
    assert (live(), *map(card.sentinels_of, card.inputs)) == ("2", [-999], [-999], [-999, -1])
    sensorserve.save(torch.nn.Linear(3, 1), example, **names, missing=[])
    card = read_card(Path("models/m/3.safetensors"))
    assert not any(map(card.sentinels_of, card.inputs))


@full
@pytest.mark.usefixtures("empty_folder")
def test_one_hard_target_among_several_is_no_failure():
    train(reactor().assign(Haze=np.random.default_rng(1).normal(size=ROWS)), "--target Haze")
    assert live() == "1"


@full
@pytest.mark.usefixtures("empty_folder")
def test_the_live_version_is_scored_with_its_own_delay_and_average():
    frame = reactor(3000)
    lab = frame.pop("Purity").rolling(10).mean().shift(20).iloc[40::15]
    lab.to_csv("lab.csv")
    train(frame, "--lab lab.csv --lab-delay 20m --average 10m")
    train(frame, "--lab lab.csv")
    assert "clearly worse than version 1, whose MAE is 0.0" in failures()
    train(frame, "--lab lab.csv --lab-delay 20m --average 10m")
    assert live() == "3"
