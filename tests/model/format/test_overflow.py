"""A reading so large that a square overflows float32 makes its row bad, never silently wrong."""

import numpy as np
import pytest
import torch
from msgspec.structs import replace
from torch import nn
from torch.nn import functional

import sensorserve
from sensorserve.inference.backends.runners import CpuRunner
from sensorserve.inference.loading.prepare import compile_and_check
from sensorserve.inference.predictor import Predictor
from sensorserve.inference.result import BAD, GOOD
from sensorserve.model.card import ModelCard, plain_columns
from sensorserve.model.format.file import read_model
from sensorserve.model.format.network import Network
from sensorserve.model.format.overflow import with_overflow_limits
from tests.support.graphs import unguarded_graphs

LAYERS = nn.ModuleDict({"first": nn.Linear(3, 8)})
NORMALISING = {
    "layer norm": lambda h: functional.layer_norm(h, [8]),
    "group norm": lambda h: functional.group_norm(h, 2),
    "instance norm": lambda h: functional.instance_norm(h.view(-1, 2, 4)).flatten(1),
    "RMS norm": lambda h: functional.rms_norm(h, [8], eps=1e-6),
    "normalize": functional.normalize,
    "std": lambda h: h / h.var(1, keepdim=True).sqrt(),
    "by hand": lambda h: h / h.pow(2).mean(1, keepdim=True).sqrt(),
    "of squares": lambda h: functional.layer_norm(h * h, [8]),
    "after a large gain": lambda h: functional.layer_norm(h * 1e9, [8]),
}
CASES = {
    **{name: lambda x, layers, f=f: f(layers.first(x)) for name, f in NORMALISING.items()},
    "logarithms": lambda x, layers: functional.layer_norm(layers.first((x.abs() + 1).log()), [8]),
}
SAMPLES = torch.randn(8, 3, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def graphs():
    return unguarded_graphs(CASES, SAMPLES, LAYERS)


def answers(graph, readings):
    """Returns the served result, and float64's values."""
    network = Network(graph, SAMPLES, torch.empty(len(SAMPLES), 8))
    inputs = [replace(column, typical=0.0) for column in plain_columns("x", 3)]
    card = with_overflow_limits(ModelCard(inputs=inputs, outputs=plain_columns("y", 8)), network)
    exact = network.run_in_float64(torch.from_numpy(readings)).numpy()
    return Predictor(card, CpuRunner(graph))(readings), exact


def one_large_reading(sizes):
    return np.concatenate([0.5 + sign * size * np.eye(3) for size in sizes for sign in (1, -1)])


@pytest.mark.parametrize("name", NORMALISING)
def test_a_row_is_bad_or_has_the_value_of_float64(graphs, name):
    readings = one_large_reading([*10.0 ** np.arange(38), 9.9e37])
    result, exact = answers(graphs[name], readings)
    served = result.quality != BAD
    np.testing.assert_allclose(result.predictions[served], exact[served], rtol=1e-3, atol=1e-3)
    assert served[np.abs(readings).max(1) < 1.1e7].all()


def test_a_network_that_takes_logarithms_first_serves_any_reading(graphs):
    result, exact = answers(graphs["logarithms"], one_large_reading([1e20, 9.9e37]))
    assert (result.quality == GOOD).all()
    np.testing.assert_allclose(result.predictions, exact, atol=1e-4)


@pytest.mark.parametrize("size", [1, pytest.param(1e17, marks=pytest.mark.full)])
def test_a_saved_layer_norm_marks_the_row_that_would_overflow(tmp_path, size):
    module = nn.Sequential(nn.Linear(3, 8), nn.LayerNorm(8), nn.Linear(8, 1))
    path = sensorserve.save(module, SAMPLES * size, "m", tmp_path)
    predictor = compile_and_check("m", 1, read_model(path)).predictor
    result = predictor(np.array([[value, 1, 2] for value in (1e12, 1e21, 1e30, -9.9e37)]))
    assert result.quality.tolist() == [GOOD, BAD, BAD, BAD]
