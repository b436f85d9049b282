"""What `sensorserve train` publishes, through the real command."""

from datetime import UTC, datetime, timedelta

import numpy as np
import pytest
import safetensors

from sensorserve.model import SensorRegressor
from sensorserve.model.format.file import read_card, read_model
from tests.support.needs import ROOT
from tests.support.server import SENSORSERVE, Server, run

SHAPE = "--hidden-features", 32, "--hidden-layers", 2


def test_the_card_carries_the_recipe(tmp_path, device):
    run(
        *(*SENSORSERVE, "train", ROOT / "examples/kiln.csv.gz", "--name", "kiln"),
        *("--lab", ROOT / "examples/kiln-lab.csv", "--target", "FreeLime"),
        *("--input", "Feed", "--input", "Fuel", "--missing", -999, "--description", "Kiln 1"),
        *("--lab-delay", "20m", "--average", "10m", "--time-zone", "Europe/Berlin"),
        *("--where", "Feed > 50", "--where", "FreeLime < 9"),  # On an input, and on the target.
        *("--where", "O2 > 0", "--where", "Fuel > 0 and O2 < 99"),  # O2 is no input.
        *("--time-budget", 1),
        cwd=tmp_path,
    )
    card = read_card(path := tmp_path / "models/kiln/1.safetensors")
    assert (card.period, card.lab_delay, card.average) == (60, 1200, 600)
    assert (card.time_zone, card.running_when) == ("Europe/Berlin", ["Feed > 50", "Fuel > 0"])
    assert (card.description, card.missing_values) == ("Kiln 1", [-999])
    assert sum(flag.startswith("--where") for flag in card.provenance.filters) == 4
    with safetensors.safe_open(path, "pt") as file:
        assert file.metadata()["sensorserve.format_version"] == "3"


@pytest.mark.full
def test_a_plain_regressor_is_corrected_by_operating_point(tmp_path, device):
    a, b, noise = np.random.default_rng(0).normal(size=(3, 1000))
    table = np.column_stack([a, b, 3 * a + b + noise])
    np.savetxt(tmp_path / "plant.csv", table, "%.4f", ",", header="a,b,y", comments="")
    flags = "--target", "y", "--name", "m", *SHAPE, "--activation", "silu", "--steps", 300
    run(*SENSORSERVE, "train", "plant.csv", *flags, cwd=tmp_path)
    model = read_model(tmp_path / "models/m/1.safetensors")
    SensorRegressor(2, 32, 1, 2, "silu").load_state_dict(model.network.regressor.state_dict())
    assert len(model.card.correction) == 1

    points, shifts = [[-2, 0], [2, 0]], [-1, 1]  # No single offset can follow both.
    with Server(tmp_path, "--default-model", "m") as server:
        raw = np.ravel(server.predict(points).json()["predictions"])
        for day in range(20):
            time = datetime(2025, 1, 1, tzinfo=UTC) + timedelta(days=day)
            lab_value = {
                "features": points[day % 2],
                "measured": {"y": raw[day % 2] + shifts[day % 2]},
                "time": time.isoformat(),
            }
            assert server.post("/models/m/observations", json=lab_value).json()["applied"]
        corrected = np.ravel(server.predict(points).json()["predictions"])
    np.testing.assert_allclose(corrected - raw, shifts, atol=0.5)
