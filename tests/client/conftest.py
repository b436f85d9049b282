import pytest
import torch

import sensorserve
from sensorserve.registry.folder import add_version
from tests.support.server import Server
from tests.support.typed import save_mill, save_pump
from tests.support.unit import trained


class Mean(torch.nn.Module):
    def forward(self, windows):
        return windows.mean(dim=1)


class MeanByEngine(torch.nn.Module):
    def forward(self, engines, windows):
        return windows.mean(dim=1) + 1000 * engines


@pytest.fixture(scope="package")
def fleet_server(tmp_path_factory, device):
    """Serves `pump`, `mill`, `unit`, and `mean` and `by_engine`, which average the last 3 of `a`.

    `by_engine` adds 1,000 for the engine B. `life` is `mean` with the output `cycles`. A
    request may have 300 rows.
    """
    models = (folder := tmp_path_factory.mktemp("fleet")) / "models"
    save_pump(models)
    save_mill(models)
    add_version(models, "unit", trained())
    windows, engines = torch.randn(5, 3, 1), torch.tensor([[0], [1], [0], [1], [1]])
    sensorserve.save(Mean(), windows, "mean", models, ["a"], ["y"])
    sensorserve.save(Mean(), windows, "life", models, ["a"], ["cycles"])
    inputs = [sensorserve.Category("engine", ["A", "B"])], ["a"]
    sensorserve.save(MeanByEngine(), (engines, windows), "by_engine", models, inputs, ["y"])
    with Server(folder, env={"SENSORSERVE_MAX_ROWS": 300}) as server:
        yield server


@pytest.fixture(scope="package")
def fleet_models(fleet_server):
    folder = fleet_server.folder / "models"
    return {path.name: sensorserve.load(path.name, folder) for path in folder.glob("[!.]*/")}


@pytest.fixture(scope="package")
def fleet_client(fleet_server):
    with sensorserve.Client(fleet_server.url) as client:
        yield client


@pytest.fixture
def both(fleet_models, fleet_client):
    """Predicts with `load` and with `Client`, which must give the same bits or the same error."""

    def predict(rows, model, **options):
        try:
            local = fleet_models[model].predict(rows, **options)
        except ValueError as error:
            with pytest.raises(type(error)) as caught:
                fleet_client.predict(rows, model, **options)
            cause = str(error)
            assert str(caught.value).endswith(cause)
            raise
        remote = fleet_client.predict(rows, model, **options)
        if hasattr(local, "equals"):
            assert local.equals(remote)
        else:
            assert (local.dtype, repr(local.tolist())) == (remote.dtype, repr(remote.tolist()))
        return local

    return predict
