"""The network that a fitted model is stored as."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from sensorserve.inference.backends.runners import CpuRunner
from sensorserve.inference.loading.verify import verify
from sensorserve.training.data.lag_features import lag_group_edges
from sensorserve.training.models.blend import BlendedModel, Ensemble, blend
from sensorserve.training.models.mlp import (
    Encoding,
    Hyperparameters,
    initial_parameters,
    unpack_layers,
)
from sensorserve.training.models.ridge import LinearModel
from sensorserve.training.models.to_graph import max_bins, to_graph, to_regressor


@pytest.mark.parametrize(
    ("lags", "sensors", "read"),
    [(0, 4, 4), (0, 2000, 256), (0, 2000, 16), (0, 400, 128), (32, 5, 4), (128, 11, 11)],
)
def test_the_largest_models_are_one_row_program(lags, sensors, read):
    random, edges = np.random.default_rng(0), lag_group_edges(lags, sensors)
    groups = len(edges) - 1
    columns, bins = groups * read, max_bins(groups * sensors, groups * read)
    params = Hyperparameters(
        sensors=read, hidden_features=128, hidden_layers=3, bins=bins, on_residuals=True
    )
    encoding = Encoding(random.standard_normal((999, columns), np.float32), bins)
    size = len(initial_parameters(params, columns, 2, random))
    weights = torch.from_numpy(random.standard_normal((4, size), np.float32) / 12)
    members = [unpack_layers(each, params, encoding, 2) for each in weights]
    linear = LinearModel(
        random.standard_normal((len(edges) - 1, sensors, 2), np.float32) / 50, np.ones(2, "f")
    )
    bounds = np.stack([np.full((groups, read), limit, "f") for limit in (-1, 1.5)])
    best = Ensemble(params, np.arange(sensors - read, sensors), encoding, members, bounds)
    others = [replace(best, sensors=np.arange(read), members=[m]) for m in members]
    parts = [BlendedModel.of(each, linear) for each in (best, *others[:2])]
    network = to_graph(blend(parts, np.array([[1, 0.25], [0, 0.5], [0, 0.25]], "f")), edges)
    runner = CpuRunner(network.graph)
    assert verify(network, runner) < 1e-4
    assert runner.compiled.ops == ["row_program"]


@pytest.mark.parametrize(
    ("change", "share", "lags", "is_regressor"),
    [
        ({}, 1, 0, True),
        ({"sensors": 2}, 1, 0, True),
        ({}, 0.5, 0, False),
        ({}, 0, 0, False),
        ({}, 1, 2, False),
        ({"on_residuals": True}, 1, 0, False),
        ({"bins": 4}, 1, 0, False),
        ({"members": 2}, 1, 0, False),
    ],
    ids=["plain", "some-sensors", "blend", "linear", "lags", "on-residuals", "bins", "ensemble"],
)
def test_the_stored_network_gives_the_fitted_models_answers(change, share, lags, is_regressor):
    random, params = np.random.default_rng(0), Hyperparameters(**{"sensors": 3} | change)
    columns = (lags + 1) * params.sensors
    encoding = Encoding(random.standard_normal((99, columns), np.float32), params.bins)
    size = len(initial_parameters(params, columns, 2, random))
    weights = torch.from_numpy(random.standard_normal((params.members, size), np.float32) / 8)
    members = [unpack_layers(flat, params, encoding, 2) for flat in weights]
    linear = LinearModel(random.standard_normal((lags + 1, 3, 2), np.float32), np.ones(2, "f"))
    ensemble = Ensemble(params, np.arange(3 - params.sensors, 3), encoding, members)
    if not is_regressor:
        ensemble = replace(
            ensemble, bounds=np.sort(random.standard_normal((2, lags + 1, 3), "f"), 0)
        )
    parts = [BlendedModel(linear), BlendedModel.of(ensemble, linear)]
    model = blend(parts, np.array([[1 - share] * 2, [share] * 2], "f"))
    network = to_regressor(model) if is_regressor else to_graph(model, lag_group_edges(lags, 3))
    rows = network.inputs.reshape(-1, lags + 1, 3).flip(1).numpy()  # The latest row first.
    np.testing.assert_allclose(network.run_reference(network.inputs), model(rows), atol=1e-5)
