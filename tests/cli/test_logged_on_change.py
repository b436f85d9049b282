"""A reactor whose set point is logged only on change, and its lab values, through the commands."""

import json

import numpy as np
import pytest
from typer.testing import CliRunner

from sensorserve.cli import app
from sensorserve.model.format.file import read_card
from tests.cli.test_files import QUICK
from tests.tables.helpers import at, csv, long

ROWS = 1500


def sensorserve(*words):
    done = CliRunner().invoke(app, [*map(str, words)], catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done


def train(*files, name="r"):
    flags = "--target", "Purity", "--name", name, "--time-budget", 2, "--steps", 300
    return sensorserve("train", *files, *flags, *QUICK, "--activation", "silu")


@pytest.fixture
def reactor(tmp_path, monkeypatch, device):
    monkeypatch.chdir(tmp_path)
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


def test_a_set_point_in_ramps_is_a_steady_input(reactor, tmp_path):
    (tmp_path / "all.csv").write_text(export(reactor, range(ROWS)))
    (tmp_path / "still.csv").write_text(export(reactor, range(320, 440)))
    assert "holds until the next: 'Ratio'." in sensorserve("inspect", "all.csv", "--json").stdout
    train("all.csv")
    assert "each value holds until the next" in (tmp_path / "models/r/1.html").read_text()
    card = read_card(tmp_path / "models/r/1.safetensors")
    assert {column.name: column.steady for column in card.inputs} == {"Feed": False, "Ratio": True}
    scores = json.loads(sensorserve("evaluate", "r", "still.csv", "--json").stdout)
    assert scores["outputs"]["Purity"]["mae"] < 0.3


@pytest.mark.full
def test_lab_values_beside_an_untimed_file_leave_the_sensor_checks(reactor, tmp_path):
    rows = [*zip(*reactor.values(), strict=True)]
    samples = ([f"{at(m)}+00:00", "", f"S{m}", *rows[m]] for m in range(0, ROWS, 60))
    (tmp_path / "plant.csv").write_text(csv([reactor, *rows]))
    (tmp_path / "observations.csv").write_text(csv([["time", "asset", "id", *reactor], *samples]))
    train("plant.csv", "observations.csv")
    train("plant.csv", name="alone")
    both, alone = (
        read_card(tmp_path / f"models/{n}/1.safetensors").sensors for n in ("r", "alone")
    )
    assert both.repeats == alone.repeats
    assert both.steps == pytest.approx(alone.steps, rel=0.05)
    assert None not in (both.repeats[0], both.steps[0])
