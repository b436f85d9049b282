"""Categories and whole numbers in lab values, the prediction log and its report."""

import csv
import json
import shutil
from datetime import UTC, datetime, timedelta

import pytest
import torch
from msgspec.structs import replace

import sensorserve
from sensorserve.cli.report import report
from sensorserve.model.card import Margins
from sensorserve.model.format.file import Model, read_model
from sensorserve.registry.folder import add_version
from tests.support.needs import ROOT
from tests.support.server import Server, eventually
from tests.support.typed import KINDS, WINDOW, save_mill, save_pump

START, ODD = datetime(2025, 1, 1, tzinfo=UTC), KINDS[2]
BIG = 2**53 - 3


class Grade(torch.nn.Module):
    def forward(self, x):
        return x.argmax(1)


@pytest.fixture(scope="module")
def server(tmp_path_factory, device):
    folder = tmp_path_factory.mktemp("typed")
    models, mill = folder / "models", read_model(save_mill(folder / "plain"))
    margins = Margins([2, 0], [[3, 0], [3, 0]])
    for name in ("mill", "growing"):
        add_version(models, name, Model(mill.network, replace(mill.card, margins=margins)))
    save_pump(models)
    sensorserve.save(Grade(), torch.eye(3), "grade", models, [*"abc"], ["grade"])
    (models / "released").mkdir()
    frozen = ROOT / "tests/fixtures/model-format-2-argmax.safetensors"  # The same module.
    shutil.copy(frozen, models / "released/1.safetensors")
    with Server(folder) as server:
        yield server


def at(minutes):
    return (START + timedelta(minutes=minutes)).isoformat()


def observe(server, model, asset, features, minutes=0, **measured):
    body = {"asset": asset, "features": features, "measured": measured, "time": at(minutes)}
    return server.post(f"/models/{model}/observations", json=body)


def predict(server, model, asset, features, **options):
    body = {"asset": asset, "features": features, **options}
    return server.post(f"/models/{model}/predict", json=body).raise_for_status().json()


def drift(server, model, asset):
    return server.get(f"/models/{model}/drift", params={"asset": asset}).json()["assets"][asset]


def exported(server, model, asset):
    text = server.get(f"/models/{model}/observations.csv", params={"asset": asset}).text
    return [row[3:] for row in csv.reader(text.splitlines())][1:]


@pytest.mark.parametrize("model", ["grade", "released"])
def test_lab_values_do_not_move_a_class(server, model):
    for i in range(8):
        receipt = observe(server, model, "a", [5 + i, 1, 0], 60 * i, grade=2 * (i % 2)).json()
        assert (receipt["applied"], "never corrected" in receipt["reason"]) == (False, True)
    answer = predict(server, model, "a", [5, 1, 0])
    assert (answer["predictions"], "raw" in answer) == ([[0]], False)
    grade = drift(server, model, "a")["outputs"]["grade"]
    assert (grade["share_right"], grade["compared"], grade["offset"]) == (0.5, 8, 0)
    assert (grade["alarm"], grade["mae"]) == (False, None)


def test_a_number_is_corrected_and_the_category_beside_it_is_not(server):
    for i in range(60):  # The model gives about 12 and calm.
        load, state = 2 + i / 100, "rough" if i % 2 else "calm"
        observe(server, "mill", "worn", [load, "mill"], 60 * i, wear=load + 11, state=state)
    answer = predict(server, "mill", "worn", [2, "mill"], intervals=True)
    assert answer["raw"] == [[12, "calm"]]
    assert answer["predictions"] == [[pytest.approx(13, abs=1e-3), "calm"]]
    (lower, no_lower), (upper, no_upper) = answer["lower"][0], answer["upper"][0]
    assert (no_lower, no_upper) == (None, None)
    assert 0 <= upper - lower < 1  # The lab values narrowed it from 4.
    state = drift(server, "mill", "worn")["outputs"]["state"]
    assert (state["share_right"], state["compared"], state["alarm"]) == (0.5, 50, False)
    server.client.patch("/models/mill/correction", json={"asset": "worn", "reset": at(60 * 59)})
    assert drift(server, "mill", "worn")["outputs"]["state"]["compared"] == 1


def test_text_and_whole_numbers_come_back_as_they_were_sent(server):
    features = {"flow": 1.5, "head": 2.0, "kind": ODD, "starts": BIG, "vibration": 0.5}
    history = [[1, 2, "fan", 7, 0]] * (WINDOW - 1)
    measured = {"wear": 0.25, "state": "rough", "next": BIG + 1}
    body = {"asset": "exact", "id": "exact", "features": features, "measured": measured}
    route = "/models/pump/observations"
    receipt, again = (server.post(route, json=body | {"history": history}).json() for _ in "ab")
    assert (receipt["not_applied"].keys(), again["duplicate"]) == ({"state", "next"}, True)
    assert drift(server, "pump", "exact")["outputs"]["next"]["share_right"] == 1
    assert exported(server, "pump", "exact") == [
        ["1.5", "2.0", f"'{ODD}", str(BIG), "0.5", "0.25", "rough", str(BIG + 1)]
    ]
    (listed,) = server.get(route, params={"asset": "exact"}).json()["observations"]
    server.client.delete(f"{route}/exact")
    (withdrawn,) = server.get(f"{route}?asset=exact&withdrawn=true").json()["observations"]
    for stored in (receipt, listed, withdrawn):
        for field in ("features", "measured"):
            assert json.dumps(stored[field], sort_keys=True) == json.dumps(
                body[field], sort_keys=True
            )


ROW = [1, 2, "fan", 3, 4]
REFUSED = {
    "an unknown label": (ROW, {"state": "wild"}, "must be one of 'calm', 'rough'"),
    "an index for a label": (ROW, {"state": 1}, "must be one of"),
    "no label": (ROW, {"state": None}, "must be one of"),
    "a list for a label": (ROW, {"state": ["calm"]}, "must be one of"),
    "text for a number": (ROW, {"wear": "1"}, "valid number"),
    "true for a number": (ROW, {"wear": True}, "valid number"),
    "a fraction of a whole number": (ROW, {"next": 1.5}, "holds whole numbers"),
    "a whole number that is rounded": (ROW, {"next": 2**53 + 1}, "holds whole numbers"),
    "a fraction in the readings": ([1, 2, "fan", 3.5, 4], {"wear": 1}, "holds whole numbers"),
    "text in the readings": (["1", 2, "fan", 3, 4], {"wear": 1}, "must be a number"),
}


@pytest.mark.parametrize(("row", "measured", "cause"), REFUSED.values(), ids=REFUSED)
def test_what_a_column_cannot_hold_is_refused(server, row, measured, cause):
    answer = observe(server, "pump", "refused", row, **measured)
    assert (answer.status_code, cause in answer.json()["detail"][0]["msg"]) == (422, True)


def test_a_discrete_output_takes_no_limit(server):
    for output, status in ("state", 422), ("next", 422), ("wear", 200):
        body = {"asset": "limited", "limits": {output: 1}}
        assert server.client.patch("/models/pump/correction", json=body).status_code == status


def test_an_unknown_label_in_the_history_is_stored_and_not_applied(server):
    history = [[1, 2, "a, b, \ud800", 3, 4]] * (WINDOW - 1)
    body = {"asset": "commas", "features": [1, 2, 1, 3, 4], "measured": {"wear": 1}}
    route, content = "/models/pump/observations", json.dumps(body | {"history": history})
    receipt = server.post(route, content=content).json()
    assert (receipt["history_rows"], receipt["features"]["kind"]) == (WINDOW - 1, "1")
    assert "does not know '1' as a label of kind" in receipt["reason"]


def test_a_later_version_reads_the_labels_by_their_text(server, tmp_path):
    known = observe(server, "growing", "a", [1, "mill"], wear=11.5).json()
    new = observe(server, "growing", "a", [1, "pump"], 60, wear=11.5).json()
    assert (known["applied"], new["applied"]) == (True, False)
    assert "does not know 'pump' as a label of kind" in new["reason"]
    assert [row[1] for row in exported(server, "growing", "a")] == ["mill", "pump"]
    later = read_model(save_mill(tmp_path, ["mill", "pump", ODD, "fan"]))
    add_version(server.folder / "models", "growing", later)
    eventually(lambda: server.get("/models/growing").json()["version"] == "2")
    residuals = drift(server, "growing", "a")["residuals"]["wear"]
    assert [value["residual"] for value in residuals] == [10.5, 0.5]


def record(asset, minute, **changes):
    features = {"flow": 1.0, "head": 2.0, "kind": ODD, "starts": BIG - minute, "vibration": 1.0}
    predictions = {"wear": 0.5, "state": "rough", "next": BIG - minute + 1}
    fields = {"asset": asset, "time": at(minute), "period": 60, "version": "1", "quality": "good"}
    return fields | {"features": features, "predictions": predictions} | changes


def log(server, *records):
    return server.post("/models/pump/predictions", json={"records": records})


def test_the_log_keeps_what_the_model_refused_and_refuses_what_it_cannot_give(server):
    readings = {"kind": 7, "starts": 1.5, "flow": 3}
    refused = record("odd", 0, features=readings, predictions={"state": None}, quality="bad")
    assert log(server, refused).status_code == 200
    (kept,) = server.get("/models/pump/predictions?asset=odd").json()["records"]
    assert json.dumps(kept["features"]) == '{"kind": "7", "starts": 1.5, "flow": 3.0}'
    for values in {"state": "wild"}, {"state": 0}, {"wear": "1"}, {"wear": 10**400}:
        assert log(server, record("odd", 1, predictions=values)).status_code == 422


def test_lab_values_take_text_from_the_log_and_are_reported(server, tmp_path, capsys):
    records = [record("logged", minute) for minute in range(8)]
    log(server, *records).raise_for_status()
    listed = server.get("/models/pump/predictions?asset=logged").json()["records"]
    for field in ("features", "predictions"):
        assert json.dumps(listed[0][field]) == json.dumps(records[-1][field])
    for minute, state in enumerate(["rough", "calm", "rough", "rough", "calm"], 3):
        measured = {"wear": 0.75, "state": state, "next": BIG - minute + 1}
        receipt = observe(server, "pump", "logged", None, minute, **measured).json()
        assert receipt["features"] == records[minute]["features"]
        assert (receipt["history_rows"], "wear" in receipt["not_applied"]) == (WINDOW - 1, False)
    server.client.delete(f"/models/pump/observations/{receipt['id']}")
    assert drift(server, "pump", "logged")["outputs"]["state"]["share_right"] == 0.75

    database, page = str(server.folder / "sensorserve.db"), tmp_path / "report.html"
    report("pump", "logged", database=database, out=page, as_json=True)
    outputs = json.loads(capsys.readouterr().out)["assets"]["logged"]["outputs"]
    figures = {k: (v["rows"], v["share_right"], v["mae"]) for k, v in outputs.items()}
    assert figures == {"wear": (4, None, 0.25), "state": (4, 0.75, None), "next": (4, 1, 0)}
    assert "<td>calm<td>rough<td>1" in page.read_text()
    report("pump", "logged", database=database)
    assert "75.0%" in capsys.readouterr().out
