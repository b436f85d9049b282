"""The long export and lab file of docs/training.md, through the real commands."""

import json
import re
import shlex

import pytest

from sensorserve.model.format.file import read_card
from tests.cli.test_files import QUICK, rows_of, sensorserve
from tests.support.needs import ROOT

FILES = "examples/kiln.csv.gz", "--lab", "examples/kiln-lab.csv"


@pytest.fixture(scope="module")
def folder(tmp_path_factory, device):
    folder = tmp_path_factory.mktemp("kiln")
    (folder / "examples").symlink_to(ROOT / "examples")
    page = (ROOT / "docs/training.md").read_text().replace("\\\n", "")
    command = shlex.split(re.search("sensorserve (train examples/kiln.*)", page)[1])
    done = sensorserve(folder, *command, *QUICK, "--activation", "silu", "--steps", 300)
    (folder / "printed").write_text(done.stdout)
    return folder


def test_train_and_its_report_say_what_was_matched_and_removed(folder):
    matched = re.search("^Matched.*", (ROOT / "docs/training.md").read_text(), re.M)[0]
    assert matched in (folder / "printed").read_text()
    report = (folder / "models/kiln/1.html").read_text()
    assert all(words in report for words in ("lab samples", "removed 260 rows", "bad quality"))


def test_sensor_limits_come_from_the_raw_process_rows(folder):
    card = read_card(folder / "models/kiln/1.safetensors")
    assert (card.window, card.average) == (10, 600)
    assert all(card.sensors.steps)  # The 111 samples alone are too few for any limit.
    assert all(card.sensors.repeats)
    rows = rows_of(sensorserve(folder, "predict", "kiln", FILES[0], "--check-sensors").stdout)
    flagged = [row for row in rows if re.search("spike|frozen|inconsistent", row["flags"])]
    assert len(flagged) < 0.05 * len(rows)  # Limits from means would be too tight for raw rows.


@pytest.mark.full
def test_the_right_delay_explains_the_results_and_no_delay_does_not(folder):
    def r2(*flags):
        words = "evaluate", "kiln", *FILES, "--where", "Feed > 50", "--json", *flags
        return json.loads(sensorserve(folder, *words).stdout)["outputs"]["FreeLime"]["r2"]

    assert r2("--lab-delay", "20m", "--average", "10m") == r2() > 0.95
    assert r2("--lab-delay=0", "--average=0", "--exclude-period", "2025-03-19..2025-03-19") < 0.5


def test_inspect_and_predict_take_the_same_grid(folder):
    found = json.loads(sensorserve(folder, "inspect", FILES[0], "--every", "1h", "--json").stdout)
    hourly = "--every", "1h", "--average", "0"
    rows = rows_of(sensorserve(folder, "predict", "kiln", FILES[0], *hourly).stdout)
    time = found["time"]
    assert (time["period"], time["gaps"], time["duplicates"]) == (3600, 1, 0)
    assert (len(rows), rows[0]["Time"], rows[-1]["Time"]) == (
        found["rows"],
        time["first"],
        time["last"],
    )


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (FILES[::2], "give --lab examples/kiln-lab.csv"),
        ((FILES[0], "--average", "10m"), "it needs --lab"),
        ((*FILES, "--lab-delay", "20"), "not a length of time"),
        ((*FILES, "--lab-flags", "--delimiter , --header-line 9999"), "inside --lab-flags"),
        ((*FILES, "--ignore", "Fule"), "the nearest is 'Fuel'"),
    ],
    ids=["no-lab-flag", "average-alone", "no-unit", "the-labs-own-flags", "misspelt"],
)
def test_a_mistake_is_named(folder, flags, words):
    done = sensorserve(folder, "train", *flags, "--target", "FreeLime", "--name", "m", check=False)
    assert done.returncode
    assert words in done.stderr
