"""A model's life, through the real commands, while two workers answer."""

import json
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import httpx
import numpy as np
import pytest

import sensorserve as package
from sensorserve.registry.folder import add_version
from tests.cli.test_files import QUICK, sensorserve
from tests.support.browser import open_page
from tests.support.models import small_model
from tests.support.needs import ROOT
from tests.support.server import Server, eventually

EXPORT, LATER = ROOT / "examples/boiler.csv", ROOT / "examples/boiler-later.csv"
TRAIN = ["train", EXPORT, "--target", "NOX", "--name", "boiler", *QUICK, "--activation", "silu"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory, device):
    folder = tmp_path_factory.mktemp("release")
    sensorserve(folder, *TRAIN, "--missing", -999, "--steps", 1000)
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with Server(folder, "--workers", 2) as server:
        yield server


@pytest.mark.full
def test_stage_shadow_compare_promote_and_roll_back_under_load(folder, server):
    first = package.load("boiler", folder / "models")
    row = [*server.get("/models/boiler").json()["example"]["features"][0].values()]
    answers, stop = [], Event()

    def ask():
        # A new connection each time, so that both workers answer.
        with httpx.Client(headers={"Connection": "close"}, trust_env=False) as http:
            while not stop.wait(0.02):
                found = http.post(f"{server.url}/predict", json={"features": row})
                answers.append(found.raise_for_status().json())

    def settles_on(version):
        start = len(answers)
        eventually(lambda: [a["version"] for a in answers[start:][-40:]] == [version] * 40, 30)

    def release():
        return server.get("/models/boiler").json()["release"]

    assert release() is None
    with ThreadPoolExecutor(2) as pool:
        asking = [pool.submit(ask) for _ in range(2)]
        try:
            staged = sensorserve(folder, *TRAIN, "--missing", "none", "--stage", "--steps", 20)
            assert "clearly worse than version 1" in staged.stderr
            assert "--missing -999" in staged.stderr
            second = package.load("boiler", folder / "models", 2)
            assert server.predict(row, "/models/boiler/versions/2/predict").json()["version"] == "2"

            sensorserve(folder, "shadow", "boiler", 2)
            eventually(lambda: (release()["shadow"] or {"rows": {}})["rows"].get("scored", 0) > 40)
            ours, theirs = (float(each.predict(row)[0, 0]) for each in (first, second))
            lab = {"features": row, "measured": {"NOX": ours + 0.5}, "asset": "east"}
            server.post("/models/boiler/observations", json=lab).raise_for_status()
            shadow = release()["shadow"]
            assert shadow["disagreement"]["NOX"].pop("share_different") is None
            assert shadow["disagreement"]["NOX"] == pytest.approx(
                {"mean": theirs - ours}
                | dict.fromkeys(("mean_absolute", "rms", "largest"), abs(theirs - ours)),
                0.3,
            )
            errors = [shadow["lab"]["NOX"][f"{role}_raw_mae"] for role in ("live", "shadow")]
            assert errors == pytest.approx([0.5, abs(ours + 0.5 - theirs)])
            assert server.metric("shadow_lab_mae", role="live", corrected="false") == errors[0]
            assert server.metric("shadow_rows_total", shadow="2", result="scored") > 40
            with open_page(f"{server.url}/#models") as page:
                page.get_by_text("Version 2 shadows it").wait_for()

            compared = sensorserve(folder, "compare", "boiler", 1, 2, LATER, "--json").stdout
            assert json.loads(compared)["outputs"]["NOX"]["better"] == "1"
            assert {answer["version"] for answer in answers} == {"1"}

            sensorserve(folder, "promote", "boiler", 2)
            settles_on("2")
            assert release()["shadow"] is None
            assert "version 1 is live" in sensorserve(folder, "rollback", "boiler").stdout
            settles_on("1")
        finally:
            stop.set()
            for each in asking:
                each.result()
    named = {(a["version"], float(np.float32(a["predictions"][0][0]))) for a in answers}
    assert named == {("1", ours), ("2", theirs)}
    assert [(change["action"], change["version"]) for change in release()["log"]] == [
        *[("start", "1"), ("stage", "2"), ("shadow", "2"), ("promote", "2"), ("rollback", "1")]
    ]
    assert (release()["live"], release()["candidates"]) == ("1", ["2"])
    assert server.predict([1]).status_code == 422
    for version, extra in ("1", 0), ("2", 1):
        served = extra + sum(answer["version"] == version for answer in answers)
        assert server.metric("model_requests_total", version=version, status="200") == served
        assert server.metric("model_request_seconds_count", version=version) == served + 1 - extra
    assert server.metric("model_requests_total", model="boiler", version="1", status="422") == 1


def test_an_idle_version_answers_by_number_with_its_offsets(tmp_path, device):
    with Server(tmp_path) as server:
        for seed in range(4):
            add_version(tmp_path / "models", "pump", small_model(seed=seed))
        eventually(lambda: server.get("/models/pump").json().get("version") == "4")
        lab = {"features": [10, 10], "measured": {"y": 500}}
        server.post("/models/pump/observations", json=lab).raise_for_status()
        answer = server.predict([10, 10], "/models/pump/versions/1/predict").json()
        assert server.predict([10, 10], "/models/pump/versions/9/predict").status_code == 404
    first = package.load("pump", tmp_path / "models", 1)
    assert np.float32(answer["raw"]) == first.predict([10, 10])
    assert answer["predictions"] == [[pytest.approx(500)]]
