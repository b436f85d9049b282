"""The commands on files whose clock is a counter, or is named like the model's output."""

import polars as pl
import pytest
import torch

import sensorserve
from tests.support.commands import command, printed_rows
from tests.support.modules import Function


@pytest.fixture(scope="module")
def folder(tmp_path_factory, device):
    """`life` predicts `cycles` as the digits of its window, newest first."""
    folder = tmp_path_factory.mktemp("clocks")
    digits = Function(lambda x: x[:, 0] + 10 * x[:, 1] + 100 * x[:, 2])
    sensorserve.save(digits, torch.randn(9, 3, 1), "life", folder / "models", "a", "cycles")
    return folder


@pytest.fixture(autouse=True)
def in_the_folder(folder, monkeypatch):
    monkeypatch.chdir(folder)


def good_predictions(columns, flags=""):
    pl.DataFrame(columns).write_csv("rows.csv")
    rows = printed_rows(f"predict life rows.csv {flags}")
    return [float(row["cycles"]) for row in rows if row["quality"] == "good"]


@pytest.mark.parametrize("flags", ["", "--asset-column engine"], ids=["one", "fleet"])
def test_the_remaining_life_does_not_reverse_the_rows(flags):
    columns = {"engine": "A", "cycles": [567, 456, 345, 234], "a": [5, 4, 3, 2]}
    assert good_predictions(columns, flags) == [345, 234]
    scores = command(f"evaluate life rows.csv {flags}").splitlines()
    model = next(line.split() for line in scores if line.startswith("cycles"))
    assert model[1:4] == ["model", "2", "0"]  # Two rows, with no error.


def test_one_engines_cycles_break_at_a_gap_and_at_a_restart():
    assert good_predictions({"cycle_no": [1, 2, 3, 50, 51], "a": [1, 2, 3, 4, 5]}) == [321]
    restarted = {"cycle": [1, 2, 3, 4, 1, 2, 3], "a": [1, 2, 3, 4, 5, 6, 7]}
    assert good_predictions(restarted, "--one-asset") == [321, 432, 765]


def test_a_prediction_keeps_its_name_beside_a_copied_column():
    pl.DataFrame({"quality": "A", "a": [1, 2, 3]}).write_csv("rows.csv")
    last = printed_rows("predict life rows.csv --asset-column quality")[-1]
    assert (last["quality_"], last["quality"]) == ("A", "good")
