import pytest
import torch

import sensorserve
from sensorserve.stream.plant import read_plant
from tests.support.plant import SMALL_PLANT
from tests.support.server import Server
from tests.support.typed import save_pump
from tests.support.unit import INPUTS, write_models


class MeanOfAir(torch.nn.Module):
    def forward(self, windows):
        return windows[:, :, 3:].mean(dim=1)


@pytest.fixture(scope="package")
def server(tmp_path_factory, device):
    """Serves `unit`, `lagged`, `pump`, and `mean`, the mean of the last 8 readings of `air`."""
    folder = write_models(tmp_path_factory.mktemp("stream"))
    example = 1000 * torch.randn(5, 8, 4)  # `save` learns its limits from this.
    sensorserve.save(MeanOfAir(), example, "mean", folder / "models", INPUTS, ["y"])
    save_pump(folder / "models", period="250ms")
    with Server(folder) as server:
        yield server


@pytest.fixture
def small_plant(tmp_path):
    (tmp_path / "plant.toml").write_text(SMALL_PLANT)
    return read_plant(tmp_path / "plant.toml")
