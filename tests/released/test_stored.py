"""What a release stored still opens whole, and gives the answers that the release gave.

`fixtures/stored-fed73d2` was written by that commit, from simulated data. It has a model folder,
a database, and in `answers.json` what that commit said about them. An answer may gain fields.
Only one call stores anything, and no other looks at its asset.
"""

import json
import shutil

import numpy as np
import pytest
from typer.testing import CliRunner

import sensorserve
from sensorserve.cli import app
from tests.support.needs import ROOT
from tests.support.server import Server

STORED = ROOT / "tests/fixtures/stored-fed73d2"
ANSWERS = json.loads((STORED / "answers.json").read_text())


def as_the_kiln_is_called_now(case):
    """It was sent means, and now takes the ten rows that it averages. Equal rows are their mean."""
    if "kiln" in (case["answer"].get("name"), case.get("name")):
        case["answer"]["window"] = 10
    if "kiln" in (case["answer"].get("model"), case.get("name")):
        for fields, key in (case.get("body", {}), "features"), (case.get("arguments", {}), "rows"):
            if isinstance(fields.get(key), list):
                fields[key] = [[row] * 10 for row in fields[key]]


for _case in (*ANSWERS["http"].values(), *ANSWERS["load"].values()):
    as_the_kiln_is_called_now(_case)


def as_the_kiln_was_published(figures):
    """That release published the record of 00:11, but scored the mean of it and nine others."""
    figures["pairs"][0] |= {"predicted": 1.6589701, "lower": 1.6104509, "upper": 1.7074894}
    error = 1.6589701 - figures["pairs"][0]["measured"]
    figures |= {"mae": abs(error), "rmse": abs(error), "bias": error}


as_the_kiln_was_published(
    ANSWERS["command"]["kiln-report"]["answer"]["assets"]["kiln-1"]["outputs"]["FreeLime"]
)

# That release left out the 152 hours before the first record, and their 19 lab values.
_boiler = ANSWERS["command"]["boiler-report"]["answer"]["assets"]["unit-1"]
_boiler["availability"], _boiler["outputs"]["NOX"]["unmatched"] = 6 / (39 + 152), 19


def differences(found, expected, place="answer"):
    """Numbers may differ as they do between CPUs."""
    if isinstance(expected, dict) and isinstance(found, dict):
        for key, inner in expected.items():
            yield from differences(found.get(key, "(absent)"), inner, f"{place}.{key}")
    elif isinstance(expected, list) and isinstance(found, list) and len(found) == len(expected):
        for index, pair in enumerate(zip(found, expected, strict=True)):
            yield from differences(*pair, f"{place}[{index}]")
    elif found != (
        pytest.approx(expected, rel=2e-5, abs=2e-4) if isinstance(expected, float) else expected
    ):
        yield f"{place} is {found!r}, and was {expected!r}"


@pytest.fixture(scope="module")
def server(tmp_path_factory, device):
    folder = tmp_path_factory.mktemp("stored")
    shutil.copytree(STORED, folder, dirs_exist_ok=True)
    flags = "--device", device, "--database", "plant.db", "--default-model", "boiler"
    with Server(folder, *flags, env={"SENSORSERVE_RECORD_DAYS": 36500}) as server:
        yield server


def each(kind):
    return pytest.mark.parametrize("case", [*ANSWERS[kind].values()], ids=list(ANSWERS[kind]))


@each("http")
def test_the_service(server, case):
    response = server.client.request(*case["call"].split(), json=case.get("body"))
    assert response.status_code == 200, response.text
    assert list(differences(response.json(), case["answer"])) == []


@each("load")
def test_load(server, case):
    model = sensorserve.load(case["name"], server.folder / "models", case["version"])
    found = {key: getattr(model, key) for key in ("version", "inputs", "outputs", "window")}
    found["result"] = np.array(model.predict(**case["arguments"])).tolist()
    assert list(differences(found, case["answer"])) == []


@each("command")
def test_the_commands(server, case, monkeypatch):
    monkeypatch.chdir(server.folder)
    # That release read a time without a zone as UTC. This is the changelog's step to keep that.
    done = CliRunner().invoke(
        app, case["words"], env={"SENSORSERVE_TIME_ZONE": "UTC"}, catch_exceptions=False
    )
    assert done.exit_code == 0, done.output
    assert list(differences(json.loads(done.stdout), case["answer"])) == []
