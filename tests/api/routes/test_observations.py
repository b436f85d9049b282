"""Lab values through a real server on SQLite. Each test has assets of its own."""

import json
import random
import shutil
import socket
from datetime import UTC, datetime, timedelta

import numpy as np
import psutil
import pytest

from sensorserve.common import bundle
from sensorserve.model.format.file import read_model
from sensorserve.registry.folder import add_version
from sensorserve.tables.reshape.concat import combine
from sensorserve.training.data.dataset import make_dataset
from tests.support.browser import fits_its_width, open_page, plotted
from tests.support.needs import ROOT, need_data
from tests.support.server import INPUTS, READING, SENSORSERVE, Raw, Server, eventually, run
from tests.tables.helpers import read_file

ROUTE, START = "/models/turbine/observations", datetime(2014, 1, 1, tzinfo=UTC)


@pytest.fixture(scope="module")
def server(tmp_path_factory, device):
    folder = tmp_path_factory.mktemp("labs")
    shutil.copytree(bundle.MODELS / "turbine", folder / "models/turbine")
    with Server(folder) as server:
        assert server.get(ROUTE).json() == {"observations": [], "next": None}
        assert not (folder / "sensorserve.db").exists()
        yield server


def observe(server, asset, hour, features=READING, **measured):
    time = (START + timedelta(hours=hour)).isoformat()
    body = {"features": features, "measured": measured, "time": time}
    return server.post(ROUTE, json=body | {"asset": asset, "id": f"{asset}/{hour}"})


def ask(server, asset, rows=READING):
    return server.post(
        "/predict", json={"features": rows, "asset": asset, "intervals": True}
    ).json()


def drift(server, asset):
    return server.get("/models/turbine/drift", params={"asset": asset}).json()["assets"][asset]


def years(*numbers):
    paths = [need_data(f"turbine/gt_{year}.csv") for year in numbers]
    return paths, np.vstack([np.loadtxt(path, delimiter=",", skiprows=1) for path in paths])


def test_an_offset_applies_at_once_to_its_asset_alone(server):
    before = ask(server, "a")
    ((co, nox),) = before["predictions"]
    receipt = observe(server, "a", 0, NOX=nox - 5).json()
    after, offset = ask(server, "a"), receipt["offsets"]["NOX"]
    assert (receipt["applied"], -5 < offset < -0.5) == (True, True)
    assert after["raw"] == before["predictions"]
    assert after["predictions"][0] == pytest.approx([co, nox + offset])
    assert after["lower"][0][1] == pytest.approx(before["lower"][0][1] + offset)
    assert ask(server, None) == {key: value for key, value in before.items() if key != "note"}
    assert ask(server, "b")["predictions"] == before["predictions"]
    assert ask(server, "a", [None] * 9)["predictions"] == [[None, None]]
    tensor = {"name": "features", "datatype": "FP64", "shape": [1, 9], "data": READING}
    body = {"inputs": [tensor], "parameters": {"asset": "a"}}
    outputs = server.post("/v2/models/turbine/infer", json=body).json()["outputs"]
    assert [outputs[0]["data"]] == after["predictions"]
    assert server.metric("drift_offset", asset="a", output="NOX") == offset


def test_an_empty_asset_is_as_if_none_were_named(server):
    receipt = observe(server, "", 0, NOX=66).json()
    try:
        assert (receipt["asset"], ask(server, "")) == ("default", ask(server, None))
        assert "raw" in ask(server, "")
        for route in (ROUTE, f"{ROUTE}.csv", "/models/turbine/drift"):
            assert server.get(f"{route}?asset=").text == server.get(route).raise_for_status().text
    finally:
        server.client.delete(f"{ROUTE}/{receipt['id']}").raise_for_status()


def test_from_and_to_choose_a_period(server):
    for hour in range(4):
        observe(server, "period", hour, NOX=70)
    period = {"asset": "period", "from": "2014-01-01T02:00+01:00", "to": "2014-01-01 03:00"}
    listed = server.get(ROUTE, params=period).json()["observations"]
    assert [each["id"] for each in listed] == ["period/2", "period/1"]
    assert server.get(f"{ROUTE}.csv", params=period).text.count("period/") == 2
    for wrong in ("2014", "yesterday", ""):
        response = server.get(ROUTE, params={"from": wrong})
        assert (response.status_code, "ISO 8601" in response.text) == (422, True)


def test_a_client_that_half_closes_gets_its_receipt(server):
    body = json.dumps({"features": READING, "measured": {"CO": 1}, "asset": "half"})
    head = f"POST {ROUTE} HTTP/1.1\r\nContent-Length: {len(body)}\r\n\r\n"
    connection = Raw(server, (head + body).encode())
    connection.socket.shutdown(socket.SHUT_WR)
    assert json.loads(connection.answer()[2])["applied"]


def test_order_repeats_and_withdrawal(server):
    values = list(enumerate(np.random.default_rng(0).normal(64, 3, 12).tolist()))
    for hour, value in values:
        observe(server, "in order", hour, NOX=value)
    for hour, value in random.Random(0).sample(values * 2, 24):
        observe(server, "shuffled", hour, NOX=value).raise_for_status()
    assert drift(server, "shuffled") == drift(server, "in order")
    assert observe(server, "shuffled", 0, NOX=values[0][1]).json()["duplicate"]
    assert observe(server, "shuffled", 0, NOX=50).status_code == 409
    observe(server, "shuffled", 5.5, NOX=80)
    assert drift(server, "shuffled") != drift(server, "in order")
    assert server.client.delete(f"{ROUTE}/shuffled/5.5").json()["measured"] == {"NOX": 80}
    assert server.client.delete(f"{ROUTE}/shuffled/5.5").status_code == 404
    assert drift(server, "shuffled") == drift(server, "in order")

    query = {"asset": "shuffled", "limit": 8}
    first = server.get(ROUTE, params=query).json()
    rest = server.get(ROUTE, params=query | {"after": first["next"]}).json()
    listed = [each["measured"]["NOX"] for each in first["observations"] + rest["observations"]]
    assert (listed, rest["next"]) == ([value for _, value in reversed(values)], None)


@pytest.mark.parametrize("slipped", [702.0, 7.02])
def test_a_slipped_decimal_point_is_stored_but_not_applied(server, slipped):
    receipt = observe(server, asset := f"slip {slipped}", 0, NOX=slipped).json()
    assert not receipt["applied"]
    assert "decimal point" in receipt["reason"]
    assert "raw" not in ask(server, asset)
    (stored,) = server.get(ROUTE, params={"asset": asset}).json()["observations"]
    assert (stored["measured"], list(stored["not_applied"])) == ({"NOX": slipped}, ["NOX"])
    for wanted in (False, True):
        exported = server.get(f"{ROUTE}.csv", params={"asset": asset, "implausible": wanted}).text
        assert exported.endswith(f",{slipped}\r\n") == wanted


def test_samples_from_a_stopped_turbine_are_stored_but_not_applied(server):
    for hour in range(3):
        receipt = observe(
            server, "stopped", hour, [15, 1013, 80, 0, 0, 30, 30, 0, 1], NOX=0.5
        ).json()
        assert "TEY was flagged out_of_range" in receipt["reason"]
    assert ask(server, "stopped")["predictions"] == ask(server, None)["predictions"]
    assert server.get(f"{ROUTE}.csv?asset=stopped&implausible=true").text.count(",0.5\r\n") == 3


@pytest.mark.parametrize("time", ["2014-01-01T00:00Z", None])
def test_one_sample_sent_three_times_is_no_step(server, time):
    body = {"features": READING, "measured": {"NOX": 705}, "time": time, "asset": "thrice"}
    assert not any(server.post(ROUTE, json=body).json()["applied"] for _ in range(3))
    assert "raw" not in ask(server, "thrice")


def test_an_old_offset_and_a_mistyped_asset_are_not_silent(server):
    observe(server, "unit-7", 0, NOX=68)
    assert "stale" in ask(server, "unit-7")["note"]
    found = drift(server, "unit-7")
    assert (found["alarm"], found["outputs"]["NOX"]["stale"]) == (True, True)
    assert server.metric("drift_alarm", asset="unit-7") == 1
    server.post(ROUTE, json={"features": READING, "measured": {"NOX": 68}, "asset": "unit-7"})
    assert ("note" in ask(server, "unit-7"), drift(server, "unit-7")["alarm"]) == (False, False)
    assert "'unit7' has no applied lab values" in ask(server, "unit7")["note"]
    assert "'unit7'" in server.get("/models/turbine/drift?asset=unit7").json()["note"]


@pytest.mark.parametrize(
    ("change", "place", "words"),
    [
        ({"measured": {"NOx": 60}}, ["measured", "NOx"], "nearest is 'NOX'"),
        ({"measured": {"NOX": "60"}}, ["measured", "NOX"], "valid number"),
        ({"measured": {"NOX": float("nan")}}, ["measured", "NOX"], "finite"),
        ({"measured": {}}, ["measured"], "at least 1"),
        ({"features": READING[1:]}, ["features"], "9 readings"),
        ({"features": [READING, READING]}, ["features", 0], "not a list"),
        ({"time": "05/01/2026"}, ["time"], "ISO 8601"),
        ({"time": "2962-01-05T06:00:00Z"}, ["time"], "over a day from now"),
        ({"asset": "a\0"}, ["asset"], "pattern"),
        ({"id": "\ud800"}, ["id"], "string"),
        ({"id": "x" * 129}, ["id"], "128"),
        ({"assets": "a"}, ["assets"], "nearest is 'asset'"),
    ],
)
def test_a_bad_observation_names_the_place(server, change, place, words):
    body = json.dumps({"features": READING, "measured": {"NOX": 60}} | change)
    (fault,) = server.post(ROUTE, content=body).json()["detail"]
    assert fault["loc"] == ["body", *place]
    assert words in fault["msg"]


def test_the_manuals_example(server):
    body = (ROOT / "docs/lab-values.md").read_text().split("-d '")[1].split("'")[0]
    assert server.post(ROUTE, content=body).json()["applied"]


def test_writing_and_withdrawing_are_guarded(server):
    for method, route in (("POST", ROUTE), ("DELETE", f"{ROUTE}/a/0")):
        assert server.client.request(method, route, headers={"Via": "1.1 x"}).status_code == 403


@pytest.mark.full
def test_the_backtest_on_the_later_years(tmp_path):
    words = "evaluate", "turbine", *years(2014, 2015)[0], "--lab-every", 24, "--lab-delay", 4
    found = json.loads(run(*SENSORSERVE, *words, "--json", cwd=tmp_path).stdout)
    for name, limit in (("CO", 0.72), ("NOX", 3.9)):
        assert found["outputs"][name]["mae"] <= limit
        assert 0.85 <= found["outputs"][name]["coverage"] <= 0.95
    assert found["lab"]["NOX"]["first_alarm_row"]


@pytest.mark.full
def test_the_later_years_over_http(server):
    paths, table = years(2014, 2015)
    answers = [ask(server, "replay", table[:4, :9].tolist())]
    for row in range(0, len(table) - 4, 24):
        *features, co, nox = table[row].tolist()
        observe(server, "replay", row, features, CO=co, NOX=nox).raise_for_status()
        answers.append(ask(server, "replay", table[row + 4 : row + 28, :9].tolist()))
    value, low, high = (
        np.vstack([a[key] for a in answers]) for key in ("predictions", "lower", "upper")
    )
    errors = np.abs(value - table[:, 9:]).mean(axis=0)
    covered = ((low <= table[:, 9:]) & (table[:, 9:] <= high)).mean(axis=0)
    assert (errors <= [0.72, 3.9]).all()
    assert ((covered >= 0.85) & (covered <= 0.95)).all()
    assert "older than the latest 500" in observe(server, "replay", -1, NOX=60).json()["reason"]
    server.client.delete(f"{ROUTE}/replay/-1")
    assert drift(server, "replay")["outputs"]["NOX"]["alarm"]
    assert server.metric("drift_alarm", asset="replay", output="NOX") == 1

    flags = "--lab-every", 24, "--lab-delay", 4, "--json"
    found = json.loads(
        run(*SENSORSERVE, "evaluate", "turbine", *paths, *flags, cwd=server.folder).stdout
    )
    assert [score["mae"] for score in found["outputs"].values()] == pytest.approx(errors, rel=1e-4)
    assert found["lab"]["NOX"]["last_lab_value"]["mae"] == pytest.approx(5.58, abs=0.01)

    (export := server.folder / "export.csv").write_bytes(
        server.get(f"{ROUTE}.csv?asset=replay&implausible=true").content
    )
    data = make_dataset(combine([read_file(export)]), ["CO", "NOX"], [])
    assert [(c.name, c.unit) for c in data.inputs][:2] == [("AT", "°C"), ("AP", "mbar")]
    np.testing.assert_array_equal(np.hstack([data.readings, data.truth]), table[:-4:24])


@pytest.mark.full
def test_the_alarm_stays_quiet_on_the_training_years_shuffled(tmp_path):
    rows = np.random.default_rng(0).permutation(years(2011, 2012, 2013)[1])
    np.savetxt(
        tmp_path / "a.csv", rows, "%.9g", ",", header=",".join([*INPUTS, "CO", "NOX"]), comments=""
    )
    words = "evaluate", "turbine", "a.csv", "--lab-every", 24, "--lab-delay", 4
    printed = run(*SENSORSERVE, *words, cwd=tmp_path).stdout
    assert printed.count("925 lab values") == printed.count("; no alarm.") == 2


def test_an_assets_name_stays_text(server):
    asset = '=1+1"<img src=x onerror=alert(1)>&\\'
    for hour in range(40):
        observe(server, asset, hour, NOX=550 if hour == 9 else 55 + hour % 5)
    assert ",\"'=1+1" in server.get(f"{ROUTE}.csv", params={"asset": asset}).text
    (export := server.folder / "a.csv").write_bytes(
        server.get(f"{ROUTE}.csv", params={"asset": asset}).content
    )
    nox = read_file(export).find("NOX")
    assert (nox.unit, nox.values[7:11].to_list()) == ("mg/m³", [57, 58, None, 55])
    assert server.metric("drift_alarm", asset=asset) == 1
    with open_page(f"{server.url}/", width=360) as page:
        page.locator("#assets").get_by_role("link", name=asset).click()
        *_, dots, rings = plotted(page.locator("#drift-plots figure"))
        assert (len(dots), dots.count(None), rings.count(None)) == (40, 1, 39)
        assert f"{asset}: NOX: The last 39" in page.inner_text("#alarms")
        assert (page.locator("img").count(), fits_its_width(page)) == (0, True)


def test_a_new_version_has_its_offsets_from_its_first_answer(server):
    for hour in range(30):
        observe(server, "swap", hour, NOX=65)
    model = read_model(bundle.MODELS / "turbine/1.safetensors")
    model.network.regressor.output.bias.data[1] += 0.5
    path, before = add_version(server.folder / "models", "turbine", model), ask(server, "swap")
    after = eventually(lambda: (found := ask(server, "swap"))["version"] == "2" and found)
    path.unlink()
    assert after["raw"][0][1] > before["raw"][0][1] + 4
    assert [each["predictions"][0][1] for each in (before, after)] == pytest.approx(
        [65, 65], abs=0.1
    )
    eventually(lambda: ask(server, "swap") == before)


def test_a_withdrawn_value_is_restored_as_it_was(server):
    def withdraw():
        return server.client.delete(f"{ROUTE}/back/0").json()["withdrawn"]["time"]

    def restore(**fields):
        return server.post(f"{ROUTE}/restore", json={"id": "back/0"} | fields)

    observe(server, "back", 0, NOX=60)
    server.client.patch("/models/turbine/correction", json={"asset": "back", "frozen": True})
    listed, corrected = server.get(ROUTE, params={"asset": "back"}).json(), ask(server, "back")
    first = withdraw()
    observe(server, "back", 0, NOX=61)
    assert restore().status_code == 409
    withdraw()
    assert restore().json()["measured"] == {"NOX": 61}
    withdraw()
    assert [restore(withdrawn=first).json()] == listed["observations"]
    assert ask(server, "back") == corrected
    assert [restore(withdrawn=first).status_code, restore(id="none").status_code] == [404, 404]
    assert [restore(withdrawn="soon").status_code, restore(id="\0").status_code] == [422, 422]
    assert server.post(f"{ROUTE}/restore", json={}, headers={"Via": "x"}).status_code == 403


def test_a_full_disk_refuses_observations_and_nothing_else(server):
    observe(server, "full", 0, NOX=60)
    before, process = ask(server, "full"), psutil.Process(server.process.pid)
    limits = process.rlimit(psutil.RLIMIT_FSIZE)
    process.rlimit(psutil.RLIMIT_FSIZE, (1, limits[1]))
    try:
        assert observe(server, "full", 1, NOX=60).status_code == 503
        health = server.get("/health").json()
        assert (health["status"], health["database"], health["ready"]) == ("degraded", False, True)
        assert ask(server, "full") == before
    finally:
        process.rlimit(psutil.RLIMIT_FSIZE, limits)
    eventually(lambda: server.get("/health").json()["database"])
    assert observe(server, "full", 1, NOX=60).json()["applied"]


def test_an_acknowledged_observation_survives_kill_9(server):
    """Last, since it ends the server."""
    offsets = observe(server, "killed", 0, NOX=60).json()["offsets"]
    children = psutil.Process(server.process.pid).children()
    for process in (server.process, *children):
        process.kill()
    with Server(server.folder) as again:
        answer = ask(again, "killed")
    assert answer["predictions"][0][1] == pytest.approx(answer["raw"][0][1] + offsets["NOX"])
    assert offsets["NOX"] < 0
