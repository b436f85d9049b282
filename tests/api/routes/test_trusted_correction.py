"""Through a real server, `quality` is not good while the correction is in doubt."""

import sqlite3
from contextlib import closing
from datetime import timedelta

import numpy as np
import pandas as pd
import pytest
from msgspec.structs import replace

import sensorserve
from sensorserve.feedback.storage.observations import ObservationStore
from sensorserve.model.format.file import Model
from sensorserve.registry.folder import add_version
from tests.support.server import Server, eventually
from tests.support.unit import INPUTS, START, USUAL, observations, record, simulate, trained

UNIT = "/models/unit"


def worn_unit(folder):
    """Makes a model, and a database in which the unit gives 10 more than it."""
    add_version(folder / "models", "unit", trained())
    (folder / "stored").mkdir()
    readings, truth = simulate(100, 3)
    store = ObservationStore(f"sqlite:///{folder}/stored/labs.db")
    for sample in observations(readings, truth + 10):
        store.add("unit", sample, 9)
    with closing(sqlite3.connect(folder / "stored/labs.db")) as database:
        database.execute("VACUUM INTO ?", (str(folder / "labs.db"),))
    return folder


@pytest.fixture(scope="module")
def server(tmp_path_factory, device):
    folder = worn_unit(tmp_path_factory.mktemp("trust"))
    with Server(folder, "--database", "volume/labs.db", "--default-model", "unit") as server:
        server.before_mounting = ask(server, "a"), ask(server, [None, "b"], [USUAL] * 2)
        server.health_before = server.get("/health").json()
        (folder / "mount").mkdir()
        (folder / "labs.db").rename(folder / "mount/labs.db")
        (folder / "mount").rename(folder / "volume")
        eventually(lambda: server.get("/health").json()["database"])
        yield server


def ask(server, asset, features=USUAL, **fields):
    return server.post("/predict", json={"features": features, "asset": asset} | fields).json()


def observe(server, asset, hour, y, **fields):
    time = (START + timedelta(hours=hour)).isoformat()
    body = {"asset": asset, "time": time, "measured": {"y": y}} | fields
    return server.post(f"{UNIT}/observations", json=body).json()


def control(server, asset, **fields):
    return server.client.patch(f"{UNIT}/correction", json={"asset": asset} | fields)


def drift(server, asset):
    return server.get(f"{UNIT}/drift").json()["assets"][asset]


def assert_uncorrected(answer, rows=1):
    assert answer["quality"] == ["uncertain"] * rows
    assert answer["flags"] == [
        {"row": i, "input": None, "code": "uncorrected"} for i in range(rows)
    ]
    assert (
        answer["note"] == "The lab values cannot be loaded just now, so no correction is applied."
    )


def test_a_worker_that_starts_without_its_database_says_so_until_it_comes(server):
    one, fleet = server.before_mounting
    assert_uncorrected(one)
    assert_uncorrected(fleet, 2)
    assert "are flagged uncorrected" in server.health_before["reason"]
    now = ask(server, "a")
    assert (now["quality"], ask(server, "other")["quality"]) == (["good"], ["good"])
    assert now["predictions"][0][0] == pytest.approx(one["predictions"][0][0] + 10, abs=2)


@pytest.mark.full
def test_a_worker_that_starts_while_the_database_is_locked_says_so(tmp_path, device):
    with closing(sqlite3.connect(worn_unit(tmp_path) / "labs.db")) as database:
        database.execute("BEGIN EXCLUSIVE")
        with Server(tmp_path, "--database", "labs.db", "--default-model", "unit") as server:
            assert_uncorrected(ask(server, "a"))
            database.rollback()
            assert eventually(lambda: "raw" in ask(server, "a"))
            assert ask(server, "a")["quality"] == ["good"]


def test_zeros_from_an_analyser_that_is_off_wait_for_an_operator(server):
    for asset in ("off", "real"):
        for hour in range(13):
            receipt = observe(server, asset, hour, 70 * (hour < 10), features=USUAL)
    assert "until an operator confirms it" in receipt["reason"]
    held = ask(server, "off")
    assert held["predictions"][0][0] == pytest.approx(70, abs=1)
    assert (held["quality"], held["flags"][0]["code"]) == (["uncertain"], "drift")
    assert "3 lab values of about 0" in held["note"]
    assert (
        drift(server, "off")["alarm"],
        server.metric("drift_alarm", asset="off", output="y"),
    ) == (True, 1)
    with sensorserve.Client(server.url) as client:
        frame = client.predict(pd.DataFrame([USUAL], columns=INPUTS), asset="off")
    assert (frame.quality.tolist(), frame["flags"].tolist()) == (["uncertain"], ["drift"])
    assert observe(server, "off", 13, 70, features=USUAL)["applied"]
    assert control(server, "off", confirm_step=True).status_code == 409

    assert control(server, "real", confirm_step="z").status_code == 409
    assert control(server, "real", confirm_step="Y").status_code == 422
    (step,) = control(server, "real", confirm_step=True).json()["confirmed_steps"]
    now = ask(server, "real")
    assert (step["values"], now["quality"]) == (3, ["good"])
    assert now["predictions"][0][0] == pytest.approx(0, abs=1)
    control(server, "real", confirm_step=None)
    assert ask(server, "real")["quality"] == ["uncertain"]


def test_one_undo_undoes_one_reset(server):
    first, second = ((START + timedelta(day)).isoformat().replace("+00:00", "Z") for day in (1, 2))
    for time in (first, second, second):
        control(server, "resets", reset=time)
    undone = [control(server, "resets", undo_reset=True) for _ in range(3)]
    assert [each.json()["reset"] for each in undone[:2]] == [first, None]
    assert undone[2].status_code == 409


def test_each_version_judges_the_stored_samples_by_its_own_limits(server):
    readings, truth = simulate(400, 4)
    readings[:, 1] += 4 * (np.arange(400) >= 100)
    flagged = {"quality": "uncertain", "flags": [{"input": "fuel", "code": "inconsistent"}]}
    times = [START + timedelta(minutes=i) for i in range(400)]
    records = [record("shift", t, row) for t, row in zip(times, readings.tolist(), strict=True)]
    records[100:] = [each | flagged for each in records[100:]]
    server.post(f"{UNIT}/predictions", json={"records": records}).raise_for_status()
    rows = [i for i in range(110, 400, 6) if abs(readings[i, 0] - 50) < 12]

    def send(some):
        return [observe(server, "shift", i / 60, truth[i, 0])["applied"] for i in some]

    assert send(rows[:4]) == [False] * 4
    card = trained().card
    inputs = [replace(c, mean=c.mean + 4) if c.name == "fuel" else c for c in card.inputs]
    add_version(
        server.folder / "models", "unit", Model(trained().network, replace(card, inputs=inputs))
    )
    eventually(lambda: ask(server, "shift")["version"] == "2")
    assert drift(server, "shift")["outputs"]["y"]["applied"] == 4
    send(rows[4:10])
    assert drift(server, "shift")["sensor_change"] is None

    (server.folder / "models/unit/2.safetensors").unlink()
    eventually(lambda: ask(server, "shift")["version"] == "1")
    found = drift(server, "shift")
    assert (found["sensor_change"]["sensors"], found["alarm"]) == (["fuel"], True)
    assert found["outputs"]["y"]["applied"] == 10
    assert server.metric("sensor_change", asset="shift", input="fuel") == 1
    assert ask(server, "shift", readings[rows[-1]].tolist(), check_sensors=True)["flags"] == []
