"""Whole-number outputs are exact, but for near ties, and lend no tolerance to other outputs."""

import numpy as np
import pytest
import torch

from sensorserve.compiler.graph import Graph, Node
from sensorserve.compiler.runtime.compiled import Interpreter
from sensorserve.inference.loading.verify import WrongAnswerError, verify
from sensorserve.model.format.network import Network, measure_shapes

aten = torch.ops.aten
SCORES = torch.randn(20, 3, generator=torch.Generator().manual_seed(0))


def network_of(build, inputs):
    """`build(call, x)` returns the output columns, which are joined in float64."""
    x, calls = Node(), []

    def call(op, *args, **kwargs):
        calls.append(Node(op, args, kwargs))
        return calls[-1]

    columns = [call(aten._to_copy.default, y, dtype=torch.float64) for y in build(call, x)]
    graph = Graph([x], calls, [call(aten.cat.default, columns, 1)])
    measure_shapes(graph, inputs)
    return Network(graph, inputs, Interpreter(graph)(inputs)[0])


def runner(network, spoil=lambda x, y: y):
    return lambda x: spoil(x, network.run_reference(torch.from_numpy(x)).numpy())


def classifier(call, x):
    """Gives the class, and a small number that depends on it."""
    scores = call(aten.linear.default, x, torch.eye(3), torch.tensor([0, 0, 1e-8]))
    best = call(aten.argmax.default, scores, 1, True)
    return best, call(aten.mul.Tensor, call(aten.add.Tensor, best, 1), 1.1e-6)


@pytest.fixture(scope="module")
def tied():
    """In its first row, float32 gives class 0, and float64 class 2."""
    network = network_of(classifier, torch.cat([torch.tensor([[1.0, 0, 1]]), SCORES]))
    assert (network.outputs[0, 0], network.run_in_float64(network.inputs)[0, 0]) == (0, 2)
    return network


def test_either_side_of_a_near_tie_is_right(tied):
    assert verify(tied, runner(tied)) < 1e-6
    assert verify(tied, lambda x: tied.run_in_float64(torch.from_numpy(x)).numpy()) < 1e-6


def test_a_tie_that_only_the_compiled_model_breaks_otherwise_is_right():
    network = network_of(classifier, torch.cat([torch.tensor([[1.0, 0, 1 + 2**-23]]), SCORES]))
    assert network.outputs[0, 0] == network.run_in_float64(network.inputs)[0, 0] == 2
    other_side = runner(network, lambda x, y: np.where(x[:, 1:2] == 0, [0, 1.1e-6], y))
    assert verify(network, other_side) < 1e-6


@pytest.mark.parametrize(
    "spoil",
    [
        lambda x, y: y + (x[:, :1] == SCORES[7, 0].item()) * [1, 0],
        lambda x, y: y * [1, 1.001],
        lambda x, y: y * [np.nan, 1],
    ],
    ids=["one clear row's class", "a small output", "NaN"],
)
def test_a_near_tie_excuses_nothing_else(tied, spoil):
    with pytest.raises(WrongAnswerError, match="differs from float64"):
        verify(tied, runner(tied, spoil))


def serial_number(call, x):
    serial = call(aten._to_copy.default, call(aten.slice.Tensor, x, 1, 0, 1), dtype=torch.int64)
    reading = call(aten._to_copy.default, call(aten.slice.Tensor, x, 1, 1, 2), dtype=torch.float32)
    return call(aten.add.Tensor, serial, 2), call(aten.mul.Tensor, reading, 1e-6)


SERIALS = torch.stack([20_000_000 + torch.arange(20.0, dtype=torch.float64), SCORES[:, 0]], 1)


def test_a_large_whole_number_is_exact_and_lends_no_tolerance():
    network = network_of(serial_number, SERIALS)
    assert verify(network, runner(network)) < 1e-6
    with pytest.raises(WrongAnswerError, match="output 1 is 20000003, and should be 20000002"):
        verify(network, runner(network, lambda x, y: y + np.array([1, 0])))
    with pytest.raises(WrongAnswerError, match="of its largest output"):
        verify(network, runner(network, lambda x, y: y * [1, 1.001]))


def test_a_graph_that_rounds_what_its_module_kept_exact_is_refused():
    def rounding(call, x):
        return serial_number(call, call(aten._to_copy.default, x, dtype=torch.float32))

    exact = network_of(serial_number, SERIALS).outputs
    network = Network(network_of(rounding, SERIALS).reference, SERIALS, exact)
    with pytest.raises(WrongAnswerError, match="differs from the original module"):
        verify(network, runner(network))
