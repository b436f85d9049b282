"""Sensor checks, controls, the prediction log and its report, through a real server."""

import csv
import json
import signal
from datetime import UTC, datetime, timedelta

import numpy as np
import polars as pl
import pytest
from msgspec.structs import replace

import sensorserve
from sensorserve.client import InvalidRequestError
from sensorserve.model.format.file import Model
from sensorserve.registry.folder import add_version
from tests.support.browser import fits_its_width, open_page
from tests.support.models import small_model
from tests.support.server import SENSORSERVE, Raw, Server, eventually, run
from tests.support.unit import INPUTS, USUAL, record, simulate, trained, write_models

START, UNIT = datetime(2025, 1, 1, tzinfo=UTC), "/models/unit"


@pytest.fixture(scope="module")
def server(tmp_path_factory, device):
    folder = write_models(tmp_path_factory.mktemp("plant"))
    add_version(folder / "models", "old", small_model())
    delayed = replace(trained().card, lab_delay=1200, average=240)
    add_version(folder / "models", "delayed", Model(trained().network, delayed))
    with Server(folder, "--default-model", "unit") as server:
        assert server.get(f"{UNIT}/predictions").json() == {"records": [], "next": None}
        yield server


def ask(server, features=USUAL, route="/predict", **fields):
    return server.post(route, json={"features": features} | fields).json()


def observe(server, asset, time, route=UNIT, **fields):
    body = {"asset": asset, "time": time.isoformat(), "measured": {"y": 73}} | fields
    return server.post(f"{route}/observations", json=body)


def store(server, records, route=UNIT):
    return server.post(f"{route}/predictions", json={"records": records})


def minute(number):
    return START + timedelta(minutes=number)


def test_a_faulty_reading_is_named_and_its_estimate_is_used(server):
    faulty, gap = [50, 34, 150, 15], [50, None, 150, 15]
    found, missing = (
        ask(server, faulty, check_sensors=True, intervals=True),
        ask(server, gap, intervals=True),
    )
    assert found.pop("flags") == [{"row": 0, "input": "fuel", "code": "inconsistent"}]
    assert found == {key: value for key, value in missing.items() if key != "flags"}
    assert ask(server, faulty)["quality"] == ["good"]
    assert ask(server, [USUAL] * 30, check_sensors=True)["flags"] == []
    assert ask(server, [USUAL] * 30, check_sensors=True, history=[])["quality"][-1] == "bad"


def test_a_model_without_limits_says_so(server):
    (fault,) = ask(server, [1, 2], "/models/old/predict", check_sensors=True)["detail"]
    assert (fault["loc"], "has no limits" in fault["msg"]) == (["body", "check_sensors"], True)
    assert server.get("/models/old").json()["sensor_checks"] is None
    assert server.get(UNIT).json()["sensor_checks"]["inconsistent"] == INPUTS[:3]
    with (
        sensorserve.Client(server.url) as client,
        pytest.raises(InvalidRequestError, match="no limits"),
    ):
        client.predict([1, 2], "old", check_sensors=True)


@pytest.mark.parametrize("name", ["unit", "lagged"])
def test_requests_frames_and_files_are_checked_alike(server, name):
    rows = simulate(120, 5)[0]
    rows[30:60, 3], rows[80, 0], rows[100:, 2] = rows[29, 3], 95, rows[100:, 2] + 40
    answer = ask(server, rows.tolist(), f"/models/{name}/predict", check_sensors=True, history=[])
    assert {"frozen", "spike", "inconsistent"} <= {flag["code"] for flag in answer["flags"]}
    frame = pl.DataFrame(rows, schema=INPUTS)
    local = sensorserve.load(name, server.folder / "models").predict(frame, check_sensors=True)
    with sensorserve.Client(server.url) as client:
        client.conversations._proxy_bytes = 2400  # So each part needs the rows before it.
        assert client.predict(frame, name, check_sensors=True).equals(local)
    assert local["quality"].to_list() == answer["quality"]
    np.testing.assert_array_equal(local["y"], np.float32(answer["predictions"])[:, 0])
    frame.write_csv(server.folder / "rows.csv")
    flags = ("--url", server.url) if name == "lagged" else ()
    printed = run(
        *SENSORSERVE, "predict", name, "rows.csv", "--check-sensors", *flags, cwd=server.folder
    )
    written = csv.DictReader(printed.stdout.splitlines())
    assert [row["flags"] or None for row in written] == local["flags"].to_list()


def test_contributions_add_up_to_the_corrected_prediction(server):
    observe(server, "why", datetime.now(UTC), features=USUAL)
    found = ask(server, [[60, 30, 180, 15], [None] * 4], explain=True, asset="why", baseline=USUAL)
    assert found["baseline"] == pytest.approx(ask(server, asset="why")["predictions"][0])
    own = found["contributions"][0][0]
    assert found["baseline"][0] + sum(own) == pytest.approx(found["predictions"][0][0], abs=1e-3)
    assert (own[3], "raw" in found, found["contributions"][1][0]) == (0, True, [None] * 4)
    for fields in (
        {"baseline": USUAL},
        {"explain": True, "baseline": [1]},
        {"explain": True, "baseline": ["a"] * 4},
    ):
        assert ask(server, **fields)["detail"][0]["loc"][:2] == ["body", "baseline"]


def test_an_operator_limits_freezes_and_resets(server):
    def control(**fields):
        return server.client.patch(f"{UNIT}/correction", json={"asset": "held"} | fields)

    def correction():
        found = ask(server, asset="held")
        return found["predictions"][0][0] - found.get("raw", found["predictions"])[0][0]

    observe(server, "held", minute(0), features=USUAL)
    free = correction()
    control(limits={"y": 0.5})
    assert control(limits={"z": 9}).json()["limits"] == {"y": 0.5, "z": 9}
    assert (free > 1, correction()) == (True, pytest.approx(0.5, abs=1e-4))
    assert server.get(f"{UNIT}/drift").json()["assets"]["held"]["outputs"]["y"]["limited"]
    assert control(limits=None, frozen=True).json()["frozen"]
    assert (
        "frozen"
        in observe(server, "held", minute(1), features=USUAL, measured={"y": 69}).json()["reason"]
    )
    assert correction() == free
    control(frozen=False)
    both = correction()
    control(reset=True)
    assert (both < free, correction()) == (True, 0)
    control(reset=None)
    assert correction() == both
    for wrong in (
        {"limits": {"Y": 1}},
        {"limits": {"y": -1}},
        {"stale_after": "3"},
        {"reset": "soon"},
        {"freeze": True},
    ):
        assert control(**wrong).status_code == 422
    assert (
        server.client.patch(f"{UNIT}/correction", json={}, headers={"Via": "x"}).status_code == 403
    )


def test_the_log_answers_what_was_served_when(server):
    records = [record(asset, minute(i), y=i) for i in range(10) for asset in ("r1", "r2")]
    assert store(server, records).json() == {"stored": 20, "duplicates": 0}
    assert store(server, [record("r1", minute(0), y=99)]).json() == {"stored": 0, "duplicates": 1}

    def listed(**query):
        page = server.get(f"{UNIT}/predictions", params=query).json()
        rest = listed(**query | {"after": page["next"]}) if page["next"] else []
        return [(each["asset"], each["predictions"]["y"]) for each in page["records"]] + rest

    period = {"from": minute(0).isoformat(), "to": minute(2).isoformat()}
    assert [each for each in listed(**period, limit=1) if each[0] in ("r1", "r2")] == [
        ("r2", 1),
        ("r1", 1),
        ("r2", 0),
        ("r1", 0),
    ]
    assert listed(asset="r1", every="4m", limit=2) == [("r1", 9), ("r1", 7), ("r1", 3)]
    assert {("r1", 9), ("r2", 9)} <= set(listed(latest=True))
    assert server.post(f"{UNIT}/predictions", json={}, headers={"Via": "x"}).status_code == 403


@pytest.mark.parametrize(
    ("change", "place"),
    [
        ({"quality": "fine"}, "quality"),
        ({"time": "2962-01-01T00:00:00Z"}, "time"),
        ({"predictions": {"Y": 1}}, "predictions"),
        ({"quality": "bad"}, "predictions"),
        ({"asset": "a\n"}, "asset"),
        ({"running": False}, "quality"),
        ({"time": (datetime.now(UTC) + timedelta(hours=2)).isoformat()}, "time"),
    ],
    ids=[
        "quality",
        "future",
        "output",
        "a value that is bad",
        "asset",
        "stopped but good",
        "local time",
    ],
)
def test_a_bad_record_names_its_place_and_nothing_is_stored(server, change, place):
    response = store(server, [record("never", START), record("never", minute(1)) | change])
    assert response.json()["detail"][0]["loc"][:4] == ["body", "records", 1, place]
    assert server.get(f"{UNIT}/predictions?asset=never").json()["records"] == []


def test_a_lab_value_needs_only_its_time_asset_and_value(server):
    stopped = {"running": False, "quality": "bad", "predictions": {}}
    frozen = {"quality": "uncertain", "flags": [{"input": "air", "code": "frozen"}]}
    store(server, [record("lab", minute(i)) | own for i, own in enumerate([{}, stopped, frozen])])
    receipt = observe(server, "lab", minute(0.9), id="lab-1").json()
    assert (receipt["applied"], [*receipt["features"].values()]) == (True, USUAL)
    assert observe(server, "lab", minute(0.9), id="lab-1").json()["duplicate"]
    assert "the unit was stopped" in observe(server, "lab", minute(1)).json()["reason"]
    assert "air was flagged frozen" in observe(server, "lab", minute(2)).json()["reason"]
    for asset, time in ("lab", minute(-1)), ("lab", minute(60)), ("Lab", minute(0)):
        assert (
            "No prediction is recorded" in observe(server, asset, time).json()["detail"][0]["msg"]
        )

    with sensorserve.Client(server.url) as client:
        client.withdraw("lab-1", reason="wrong bottle")
        assert "raw" not in ask(server, asset="lab")
        assert observe(server, "lab", minute(0.9), id="lab-1").status_code == 409
        assert client.observe(None, {"y": 72}, asset="lab", time=minute(0.9), id="lab-1")["applied"]
    (kept,) = server.get(f"{UNIT}/observations?asset=lab&withdrawn=true").json()["observations"]
    assert (kept["measured"], kept["withdrawn"]["reason"]) == ({"y": 73}, "wrong bottle")


def test_a_model_over_time_gets_its_history_from_the_log(server):
    rows, route = simulate(6)[0].tolist(), "/models/lagged"
    times = [START + timedelta(seconds=i / 4) for i in (0, 1, 4, 5, 6, 7)]
    store(
        server,
        [record("w", t, row) | {"period": 0.25} for t, row in zip(times, rows, strict=True)],
        route,
    )
    assert "3 rows of history" in observe(server, "w", times[4], route).json()["reason"]
    truth = ask(server, rows[5], f"{route}/predict", history=rows[2:5])["predictions"][0][0]
    receipt = observe(server, "w", times[5], route, measured={"y": truth}).json()
    assert (receipt["history_rows"], receipt["offsets"]["y"]) == (3, pytest.approx(0, abs=1e-4))


@pytest.mark.parametrize(
    ("periods", "stopped", "history"),
    [
        ([0, 1.4, 2, 3], None, 3),
        ([0, 1, 4, 5], None, 1),
        ([0, 1, 1.1, 2.1], None, 1),
        ([0, 1, 2, 3], 1, 1),
    ],
    ids=["jitter", "a gap", "an early record", "a stop"],
)
def test_a_history_is_the_last_run_of_consecutive_records(
    server, request, periods, stopped, history
):
    asset, route = request.node.callspec.id, "/models/lagged"
    times = [START + timedelta(seconds=count / 4) for count in periods]
    records = [record(asset, time) | {"period": 0.25} for time in times]
    if stopped is not None:
        records[stopped] |= {"running": False, "quality": "bad", "predictions": {}}
    store(server, records, route).raise_for_status()
    assert observe(server, asset, times[-1], route).json()["history_rows"] == history


def test_a_labs_delay_and_averaging_are_those_of_training(server):
    route = "/models/delayed"
    store(server, [record("d", minute(i), [*USUAL[:3], 10 + i / 4], y=i) for i in range(30)], route)
    assert observe(server, "d", minute(29), route).json()["features"]["air"] == 10 + 7.5 / 4
    assert "under half" in observe(server, "d", minute(20), route).json()["reason"]
    observe(server, "d", minute(28), route, features=USUAL)
    printed = run(*SENSORSERVE, "report", "delayed", "--json", cwd=server.folder).stdout
    pairs = json.loads(printed)["assets"]["d"]["outputs"]["y"]["pairs"]
    assert [pair["predicted"] for pair in pairs] == [0, 8, 9]  # As published, not averaged again.


def test_the_report(server):
    asset = "<img src=x>=1"
    states = (
        [{}] * 6
        + [{"running": False, "quality": "bad", "predictions": {}}] * 2
        + [{"quality": "bad", "predictions": {}}]
    )
    store(server, [record(asset, minute(i), y=70 + i) | own for i, own in enumerate(states)])
    for i, value in ((0, 69), (2, 73), (3, 70), (5, 71), (8, 70), (4, 700)):
        observe(server, asset, minute(i + 0.5), measured={"y": value}, id=f"report {i}")
    server.client.delete(f"{UNIT}/observations/report 4", params={"reason": "<b>typo"})
    words = (
        "report",
        "unit",
        "--asset",
        asset,
        "--from",
        "2024-01-01",
        "--to",
        minute(12).isoformat(),
    )
    printed = run(*SENSORSERVE, *words, "--json", "--out", "r.html", cwd=server.folder).stdout
    found = json.loads(printed)["assets"][asset]
    assert found["seconds"] == {
        "good": 360,
        "uncertain": 0,
        "bad": 60,
        "stopped": 120,
        "unrecorded": 180,
    }
    y, errors = found["outputs"]["y"], np.array([1, -1, 3, 4])
    assert (found["availability"], y["lab_values"], y["unmatched"]) == (0.6, 5, 1)
    assert (y["mae"], y["bias"], y["coverage"]) == (2.25, 1.75, 0.5)
    assert y["correlation"] == pytest.approx(np.corrcoef([69, 73, 70, 71], [70, 72, 73, 75])[0, 1])
    assert y["relative_accuracy"] == pytest.approx(
        (1.75 + 3.1824 * errors.std(ddof=1) / 2) / 70.75, 1e-4
    )
    with open_page((server.folder / "r.html").as_uri(), width=380) as page:
        assert (
            page.get_by_text("Availability: 60.0%").count()
            == page.get_by_text("<b>typo").count()
            == 1
        )
        assert (page.locator("img").count(), fits_its_width(page)) == (3, True)
    between = "--from", minute(0.5).isoformat(), "--to", minute(2.5).isoformat()
    assert "00:02        100.0%" in run(*SENSORSERVE, *words, *between, cwd=server.folder).stdout
    wrong = run(*SENSORSERVE, "report", "unit", "--asset", "typo", cwd=server.folder, check=False)
    assert (wrong.returncode, repr(asset) in wrong.stderr) == (1, True)


@pytest.mark.parametrize("model", ["unit", "lagged"])
def test_each_of_a_fleet_gets_the_bits_that_it_would_alone(server, model):
    (readings, truth), route = simulate(200, seed=5), f"/models/{model}"
    for asset, count, shift in ("fleet-few", 4, -1), ("fleet-many", 30, 1.5):
        for i in range(4, 4 + 5 * count, 5):
            sample = {"features": readings[i].tolist(), "history": readings[i - 3 : i].tolist()}
            sample |= {"measured": {"y": truth[i, 0] + shift}, "time": minute(60 * i).isoformat()}
            server.post(f"{route}/observations", json=sample | {"asset": asset}).raise_for_status()
    rows = readings.tolist()
    rows[163][1] = None
    assets = ["fleet-many", "fleet-none", "fleet-few", None] * 3
    items = [rows[160 + i] if model == "unit" else rows[157 + i : 161 + i] for i in range(12)]
    bodies = [{"features": [item], "asset": a} for item, a in zip(items, assets, strict=True)]
    bodies += [{"features": items[s], "asset": assets[s]} for s in (slice(None), slice(1, None, 2))]
    bodies = [json.dumps(body | {"intervals": True}) for body in bodies]

    def by_row(answer):
        raw = answer.get("raw", answer["predictions"])
        fields = (answer[key] for key in ("predictions", "lower", "upper", "quality"))
        return [*zip(*fields, raw, strict=True)]

    def assert_alike(answers):
        assert [row for answer in answers[:12] for row in by_row(answer)] == alone
        assert (by_row(answers[12]), by_row(answers[13])) == (alone, alone[1::2])

    in_turn = [server.post(f"{route}/predict", content=body).json() for body in bodies]
    alone = [row for answer in in_turn[:12] for row in by_row(answer)]
    assert [row[0] != row[-1] for row in alone] == [True, False] * 6
    assert_alike(in_turn)

    def alike_in_one_batch():
        connections = [Raw(server) for _ in bodies]
        calls = server.metric("batch_rows_count", model=model)
        head = f"POST {route}/predict HTTP/1.1\r\nHost: x\r\nContent-Length: "
        server.process.send_signal(signal.SIGSTOP)  # So that it finds them all waiting.
        try:
            for connection, body in zip(connections, bodies, strict=True):
                connection.send(f"{head}{len(body)}\r\n\r\n{body}".encode())
        finally:
            server.process.send_signal(signal.SIGCONT)
        assert_alike([json.loads(connection.answer()[2]) for connection in connections])
        return server.metric("batch_rows_count", model=model) == calls + 1

    eventually(alike_in_one_batch, 20)
