"""A reactor whose set point is logged only on change, and its lab values, through the commands."""

import json
import logging

import numpy as np
import pytest
from sensorserve.cli.main import app
from typer.testing import CliRunner

from sensorserve.model.format.file import read_card
from tests.cli.test_files import QUICK
from tests.tables.helpers import at, csv, long

ROWS = 1500


def sensorserve(*words):
    done = CliRunner().invoke(app, [*map(str, words)], catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.stdout


def train(*files):
    sensorserve("train", *files, "--target", "Purity", "--name", "r", *QUICK, "--time-budget", 2)


@pytest.fixture
def reactor(tmp_path, monkeypatch, caplog, device):
    monkeypatch.chdir(tmp_path)
    caplog.set_level(logging.INFO)
    random, t = np.random.default_rng(0), np.arange(ROWS)
    feed = 100 + 10 * np.sin(t / 37) + random.normal(0, 0.3, ROWS)
    levels = np.repeat(random.permuted(np.tile([1, 1.5, 2, 2.5, 3], 2)), 150)
    ratio = np.convolve(np.pad(levels, (11, 0), "edge"), np.ones(12) / 12, "valid")
    purity = 50 + 0.2 * (feed - 100) + 4 * (ratio - 2) + random.normal(0, 0.1, ROWS)
    return {"Feed": feed.round(3), "Ratio": ratio.round(3), "Purity": purity.round(3)}


def export(reactor, minutes):
    changed = np.diff(reactor["Ratio"], prepend=0) != 0
    rows = ((tag, m, reactor[tag][m]) for m in minutes for tag in reactor)
    return long(
        *(row for row in rows if row[0] != "Ratio" or changed[row[1]] or row[1] == minutes[0])
    )


def test_a_set_point_in_ramps_is_a_steady_input(reactor, tmp_path, caplog):
    (tmp_path / "all.csv").write_text(export(reactor, range(ROWS)))
    (tmp_path / "still.csv").write_text(export(reactor, range(320, 440)))
    train("all.csv")
    assert "holds until the next: 'Ratio'." in caplog.text
    card = read_card(tmp_path / "models/r/1.safetensors")
    assert {column.name: column.steady for column in card.inputs} == {"Feed": False, "Ratio": True}
    scores = json.loads(sensorserve("evaluate", "r", "still.csv", "--json"))
    assert scores["outputs"]["Purity"]["mae"] < 0.3


def test_lab_values_beside_an_untimed_file_leave_the_sensor_checks(reactor, tmp_path):
    rows = [*zip(*reactor.values(), strict=True)]
    samples = ([f"{at(m)}+00:00", "", f"S{m}", *rows[m]] for m in range(0, ROWS, 60))
    (tmp_path / "plant.csv").write_text(csv([reactor, *rows]))
    (tmp_path / "observations.csv").write_text(csv([["time", "asset", "id", *reactor], *samples]))
    train("plant.csv", "observations.csv")
    limits = read_card(tmp_path / "models/r/1.safetensors").sensors
    assert limits.repeats[0] < 10
    assert limits.steps[0] < 1.5
