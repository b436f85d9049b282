"""From an export to predictions, through the real commands."""

import csv
import io
import json
import re
import shlex
import signal
import subprocess

import numpy as np
import pytest

from tests.support.browser import fits_its_width, open_page
from tests.support.needs import ROOT, need_data
from tests.support.server import SENSORSERVE, Server, run

HOSTILE = "=1+1<img src=x onerror=alert(1)>[bold]$\\x$"
QUICK = ["--noise", 0, "--weight-decay", 0.01, "--hidden-features", 32, "--hidden-layers", 2]


def sensorserve(folder, *words, **options):
    return run(*SENSORSERVE, *words, cwd=folder, **options)


def rows_of(text):
    return list(csv.DictReader(io.StringIO(text)))


@pytest.fixture(scope="module")
def folder(tmp_path_factory, device):
    """The example, with a hostile name for O2, and a model of it."""
    folder = tmp_path_factory.mktemp("plant")
    for name in ("boiler.csv", "boiler-later.csv"):
        (folder / name).write_text((ROOT / "examples" / name).read_text().replace("O2", HOSTILE))
    flags = ["--target", "NOX", "--name", "boiler", "--missing", "-999", "--description", HOSTILE]
    done = sensorserve(folder, "train", "boiler.csv", *flags, *QUICK, "--activation", "silu")
    (folder / "printed").write_text(done.stdout)
    return folder


@pytest.fixture(scope="module")
def scored(folder):
    return sensorserve(folder, "predict", "boiler", "boiler-later.csv").stdout


@pytest.fixture(scope="module")
def server(folder):
    with Server(folder, env={"SENSORSERVE_MAX_ROWS": 64}) as server:
        yield server


def test_inspect(folder):
    found = json.loads(sensorserve(folder, "inspect", "boiler.csv", "--json").stdout)
    columns = {column["name"]: column for column in found["columns"]}
    assert found["rows"] == 1200
    assert columns[HOSTILE]["missing"] == (folder / "boiler.csv").read_text().count("Bad Input")
    assert (columns["NOX"]["unit"], columns["Humidity"]["likely_sentinels"]) == ("mg/m³", [-999])
    assert HOSTILE in sensorserve(folder, "inspect", "boiler.csv").stdout


def test_train_says_what_it_did(folder):
    printed = (folder / "printed").read_text()
    assert "Left out 'Time': a timestamp." in printed
    assert "Chose 2 x 32 silu" in printed
    ours, linear, mean = map(float, re.findall(r"NOX +(?:\w+ )+ +([\d.]+)", printed))
    assert ours < linear / 2 < linear < mean
    assert sorted(p.name for p in (folder / "models/boiler").iterdir()) == [
        ".1.used",
        "1.html",
        "1.safetensors",
    ]


def test_the_report_stands_alone_and_keeps_text_as_text(folder):
    with open_page((folder / "models/boiler/1.html").as_uri(), width=380) as page:
        assert page.evaluate("[...document.images].map(i => i.naturalWidth > 0)") == [True] * 4
        assert page.get_by_role("cell", name=HOSTILE).count() == 1
        assert fits_its_width(page)


def test_predict_keeps_rows_and_timestamps(folder, scored):
    rows = rows_of(scored)
    source = [
        line.split(",") for line in (folder / "boiler-later.csv").read_text().splitlines()[3:]
    ]
    assert list(rows[0]) == ["Time", "NOX", "NOX_lower", "NOX_upper", "quality", "flags"]
    assert [row["Time"] for row in rows] == [cells[0] for cells in source]
    for row, cells in zip(rows, source, strict=True):
        assert ("Humidity: missing" in row["flags"]) == ("-999" in cells)
        assert (f"{HOSTILE}: missing" in row["flags"]) == ("Bad Input" in cells)
        assert (row["quality"] == "good") == (not row["flags"])
    assert {row["flags"][:2] for row in rows if HOSTILE in row["flags"]} == {"'="}

    found = json.loads(
        sensorserve(folder, "evaluate", "boiler", "boiler-later.csv", "--json").stdout
    )
    truth = np.array([float(cells[-1]) for cells in source])
    value, low, high = np.array([[*row.values()][1:4] for row in rows], float).T
    misses = value - truth
    assert found["outputs"]["NOX"] == pytest.approx(
        {
            "rows": 300,
            "mae": np.abs(misses).mean(),
            "rmse": np.sqrt(np.square(misses).mean()),
            "bias": misses.mean(),
            "r2": 1 - np.square(misses).mean() / truth.var(),
            "coverage": ((low <= truth) & (truth <= high)).mean(),
        },
        abs=1e-4,
    )


def test_a_service_scores_a_file_to_the_same_bytes(folder, scored, server):
    words = "predict", "boiler", folder / "boiler-later.csv", "--url", server.url
    assert sensorserve(ROOT, *words, env={"NO_PROXY": "*"}).stdout == scored
    refused = sensorserve(ROOT, *words, "--version", 7, env={"NO_PROXY": "*"}, check=False)
    assert "answered 404: boiler has no version '7'" in refused.stderr


def test_the_service_remembers_sentinels_and_widens_for_a_gap(server):
    rows = [[70, 4, 8, 165, 78], [70, 4, 8, 165, -999.0], [70, 4, 8, 165, None], [None] * 5]
    rows.append([70, None, 8, 165, 78])
    answer = server.post("/predict", json={"features": rows, "intervals": True}).json()
    assert answer["quality"] == ["good", "uncertain", "uncertain", "bad", "uncertain"]
    assert answer["predictions"][1] == answer["predictions"][2]
    assert answer["lower"][3] == answer["upper"][3] == [None]
    assert answer["lower"][4] < answer["lower"][0] < answer["predictions"][0] < answer["upper"][0]
    assert "lower" not in server.predict(rows).json()


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("inspect absent.csv", "cannot be read: No such file"),
        ("inspect boiler.csv --encoding nope", "--encoding"),
        ("inspect boiler.csv --unit Lode=MW", "the nearest is 'Load'"),
        ("train boiler.csv boiler.csv --target NOX --name m", "given twice"),
        (
            "train boiler.csv --target NOX --name m --missing -999 --models boiler.csv",
            "not a writable folder",
        ),
        ("predict kiln boiler.csv", "The models are boiler"),
    ],
    ids=["no-file", "encoding", "misspelt", "file-twice", "unwritable", "no-model"],
)
def test_a_mistake_gets_its_cause(folder, words, cause):
    done = sensorserve(folder, *words.split(), check=False)
    assert (done.returncode != 0, done.stdout) == (True, "")
    assert cause in done.stderr
    assert "Traceback" not in done.stderr


def test_an_interrupted_run_writes_nothing(folder):
    words = ["train", "boiler.csv", "--target", "NOX", "--name", "cut", "--steps", "1000000"]
    words += ["--missing", "-999"]
    with subprocess.Popen(
        [*SENSORSERVE, *words],
        cwd=folder,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            next(line for line in process.stderr if "Searching" in line)
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 130
        finally:
            process.kill()
    assert not (folder / "models/cut").exists()


def test_the_shipped_model_on_the_later_years(tmp_path):
    years = [need_data(f"turbine/gt_{year}.csv") for year in (2014, 2015)]
    found = json.loads(sensorserve(tmp_path, "evaluate", "turbine", *years, "--json").stdout)
    assert found["rows"] == 14542
    assert found["outputs"]["CO"]["mae"] <= 0.89
    assert found["outputs"]["NOX"]["mae"] <= 10.3


@pytest.mark.full
def test_the_manuals_walk_through(tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    opening = (ROOT / "docs/training.md").read_text().split("```")[1]
    commands = re.findall(r"^sensorserve (.* examples/.*)", opening, re.M)
    *_, evaluated, predicted = (
        sensorserve(tmp_path, *shlex.split(command.partition(">")[0])).stdout
        for command in commands
    )
    assert float(re.search(r"NOX +model +300 +([\d.]+)", evaluated)[1]) < 2
    assert len(rows_of(predicted)) == 300
