"""A model over time, from the example files to the service."""

import hashlib
import json
import re

import numpy as np
import pytest

from sensorserve.model.format.file import read_card
from sensorserve.tables.reshape.concat import combine, readings_for
from tests.cli.test_files import QUICK, rows_of, sensorserve
from tests.support.browser import fits_its_width, open_page
from tests.support.needs import ROOT
from tests.support.server import Server
from tests.tables.helpers import read_file

EXPORT, LAB = ROOT / "examples/kiln.csv.gz", ROOT / "examples/kiln-lab.csv"


@pytest.fixture(scope="module")
def folder(tmp_path_factory, device):
    folder = tmp_path_factory.mktemp("lags")
    flags = "--target", "FreeLime", "--name", "kiln", "--where", "Feed > 50", "--lags", "auto"
    done = sensorserve(folder, "train", EXPORT, "--lab", LAB, *flags, *QUICK, "--steps", 100)
    (folder / "printed").write_text(done.stdout)
    return folder


def test_it_finds_the_delay_and_says_what_it_costs(folder):
    printed = (folder / "printed").read_text()
    assert "32 rows (32m) before it" in printed
    assert re.search(r"served in one fused call, which took \d+ µs", printed)
    ours, _, mean = map(float, re.findall(r"FreeLime +(?:\w+ )+ +([\d.]+)", printed))
    assert ours < mean / 2
    with open_page((folder / "models/kiln/1.html").as_uri(), width=380) as page:
        assert page.get_by_role("img", name="Response to a step").count() >= 3
        assert page.get_by_text(hashlib.sha256(LAB.read_bytes()).hexdigest()).count() == 1
        assert fits_its_width(page)


def test_the_service_gives_the_files_answers_and_the_provenance(folder):
    card = read_card(folder / "models/kiln/1.safetensors")
    readings = readings_for(combine([read_file(EXPORT)]).table, card.inputs)
    rows = json.loads(json.dumps(readings[100:140].tolist()).replace("NaN", "null"))
    scored = rows_of(sensorserve(folder, "predict", "kiln", EXPORT).stdout)[132:140]
    with Server(folder, "--default-model", "kiln") as server:
        info = server.get("/models/kiln").json()
        body = {"history": rows[:32], "features": rows[32:], "intervals": True}
        answer = server.post("/predict", json=body).json()
        hourly = "predict", "kiln", EXPORT, "--every", "1h", "--url", server.url
        assert "Give --every 1m" in sensorserve(folder, *hourly, check=False).stderr
    for field, column in (("predictions", "FreeLime"), ("upper", "FreeLime_upper")):
        assert np.float32(answer[field]).ravel().tolist() == [np.float32(r[column]) for r in scored]
    origin = info["provenance"]
    assert (info["window"], info["period"], origin["filters"]) == (33, 60, ["--where 'Feed > 50'"])
    assert [each["name"] for each in origin["files"]] == [EXPORT.name, LAB.name]
    assert origin["command"].startswith("sensorserve train ")
    assert origin["first"].startswith("2025-03-17")


@pytest.mark.full
def test_compare_aligns_a_window_with_single_rows_and_minds_the_labs_delay(folder):
    rows = EXPORT, "--lab", LAB, "--where", "Feed > 50"
    delayed = "--target", "FreeLime", "--name", "kiln", "--lab-delay", "20m", "--stage"
    sensorserve(folder, "train", *rows, *delayed, "--time-budget", 1)
    done = sensorserve(folder, "compare", "kiln", 1, 2, *rows, "--json")
    found = json.loads(done.stdout)["outputs"]["FreeLime"]
    alone = json.loads(sensorserve(folder, "evaluate", "kiln", *rows, "--json").stdout)
    assert found["first"] == pytest.approx(alone["outputs"]["FreeLime"])
    assert found["unanswered"] == [11, 0]
    assert "Version 2 is scored with --lab-delay 20m" in done.stderr
