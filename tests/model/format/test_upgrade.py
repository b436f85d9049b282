"""Files of formats 1 and 2 become the same models in format 3."""

from dataclasses import replace

import msgspec
import pytest
import safetensors
import torch

from sensorserve.model.card import ModelCard, SensorLimits
from sensorserve.model.format.file import encode_model, read_card, read_model
from sensorserve.model.format.upgrade import upgrade
from tests.support.needs import ROOT

FIXTURES = ROOT / "tests/fixtures"
STORED = FIXTURES / "stored-fed73d2/models"
OLD_FILES = sorted([*FIXTURES.glob("model-format-[12]*"), *STORED.glob("*/*.safetensors")])


def recipe(card):
    return card.period, card.average, card.lab_delay, card.time_zone, card.running_when


def upgraded(card):
    text = msgspec.json.encode(card).decode()
    metadata = upgrade({"sensorserve.format_version": "2", "sensorserve.card": text})
    return msgspec.json.decode(metadata["sensorserve.card"], type=ModelCard)


def format_of(path):
    with safetensors.safe_open(path, "pt") as file:
        return file.metadata()["sensorserve.format_version"]


@pytest.mark.parametrize("path", OLD_FILES, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_an_old_file_is_written_as_format_3_with_nothing_lost(tmp_path, path):
    old, copy = read_model(path), tmp_path / "1.safetensors"
    copy.write_bytes(encode_model(old))
    new = read_model(copy)
    assert (format_of(path) in "12", format_of(copy)) == (True, "3")
    assert new.card == old.card
    x = old.network.inputs
    assert torch.equal(new.network.run_reference(x), old.network.run_reference(x))


def test_the_recipe_comes_from_the_training_command():
    kiln = read_card(STORED / "kiln/1.safetensors")
    assert recipe(kiln)[1:] == (600, 1200, "Europe/Berlin", ["Feed > 50"])
    assert recipe(read_card(STORED / "lagged/1.safetensors")) == (3600, 0, 0, None, [])


ACCURACY = {"method": "", "rows": 1, "outputs": {}}


@pytest.mark.parametrize(
    ("fields", "verified"),
    [
        ({}, False),
        ({"verified": None, "accuracy": ACCURACY}, True),
        ({"verified": False, "accuracy": ACCURACY}, False),
        ({"verified": True}, True),
    ],
    ids=["imported", "trained", "calibrated", "saved"],
)
def test_verified_keeps_its_meaning(fields, verified):
    columns = [{"name": "a", "mean": 0, "scale": 1}]
    assert upgraded({"inputs": columns, "outputs": columns} | fields).verified is verified


@pytest.mark.parametrize(
    ("where", "kept"),
    [
        ("'`feed (t/h)` > 50'", ["`feed (t/h)` > 50"]),
        ("'FreeLime < 9'", []),
        ("'Feed > 50 and Mode == \"auto\"'", ["Feed > 50"]),
    ],
    ids=["an input by its header", "the target", "a column that is no input"],
)
def test_only_a_condition_on_the_inputs_is_a_running_condition(where, kept):
    card = read_card(STORED / "kiln/1.safetensors")
    command = (
        "sensorserve train --lab-flags '--time-zone UTC'"  # The lab's zone is not the model's.
    )
    provenance = replace(card.provenance, filters=[f"--where {where}"], command=command)
    card = upgraded(msgspec.structs.replace(card, provenance=provenance))
    assert (card.running_when, card.time_zone) == (kept, None)


@pytest.mark.parametrize(
    ("average", "period", "window"),
    [("10m", 60, 10), ("10m", 420, 2), ("8h", 1, 28_800), ("1m", 3600, 1), ("10m", None, 1)],
    ids=["whole", "uneven", "long", "within a period", "no period"],
)
def test_a_model_of_means_becomes_a_model_over_a_window(average, period, window):
    card = read_card(STORED / "kiln/1.safetensors")
    hour = msgspec.structs.replace(card.inputs[3], name="Hour", min=0, max=23)
    old = msgspec.structs.replace(
        card,
        inputs=[*card.inputs[:3], hour],
        window=1,
        average=0,
        period=period,
        sensors=SensorLimits([None] * 4, [None] * 4, [None, 0.5, None, None]),
        provenance=replace(card.provenance, filters=[f"--average {average}"]),
    )
    new = upgraded(old)
    assert (new.window, new.network_window) == (window, 1)
    assert [column.instant for column in new.inputs] == [False, False, False, True]
    assert new.sensors.residuals == [None, 0.5 * window**0.5, None, None]
