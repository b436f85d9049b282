"""What must hold for every op, derived from its record."""

import pytest
import torch

from sensorserve.diagnostics.checks import check_forward, check_gradients
from sensorserve.diagnostics.compare import gradients, upstream, with_gradients
from sensorserve.ops.records import OPS
from sensorserve.ops.records.record import Maker
from tests.support.ops import Calls, assert_close, misaligned, registered_ops, same_bits, strided

pytestmark = pytest.mark.parametrize("record", OPS.values(), ids=OPS)


def small_samples(record, device, dtype=torch.float32):
    return list(record.gradient_samples(Maker(device, dtype)))


def test_forward_matches_float64(record, backend):
    check = check_forward(record, backend.device)
    assert check.passed, check.reason


def test_gradients_match_and_pass_gradcheck(record, backend):
    check = check_gradients(record, backend.device)
    assert check.passed, check.reason


@pytest.mark.parametrize("layout", [strided, misaligned])
def test_layout_changes_no_bit(record, backend, layout):
    sample = next(iter(record.samples(Maker(backend.device, torch.float32))))
    assert same_bits(sample.map(layout).call(record.function), sample.call(record.function))


def test_an_empty_batch(record, backend):
    for sample in small_samples(record, backend.device):
        first, *others = sample.tensors()
        empty = sample.with_tensors([first[:0], *others])
        assert empty.call(record.function).shape == empty.call(record.reference).shape
        for gradient, tensor in zip(
            gradients(record.function, empty), empty.tensors(), strict=True
        ):
            assert torch.equal(gradient, torch.zeros_like(tensor))


def test_a_gradient_with_stride_zero(record, backend):
    for sample in map(with_gradients, small_samples(record, backend.device)):
        output = sample.call(record.function)
        summed = torch.autograd.grad(output.sum(), sample.tensors(), retain_graph=True)
        dense = torch.autograd.grad(output, sample.tensors(), torch.ones_like(output))
        for a, b in zip(summed, dense, strict=True):
            assert_close(a, b, record.tolerances[torch.float32])


def test_second_derivatives(record, device):
    for sample in map(with_gradients, small_samples(record, device, torch.float64)):
        assert torch.autograd.gradgradcheck(
            lambda *tensors, sample=sample: sample.with_tensors(tensors).call(record.function),
            sample.tensors(),
        )


def test_opcheck(record, device):
    sample = with_gradients(small_samples(record, device)[-1].map(strided))
    with Calls() as calls:
        sample.call(record.function)
    assert [op for op, _ in calls.seen] == [registered_ops()[record.name]]
    assert set(torch.library.opcheck(*calls.seen[0]).values()) == {"SUCCESS"}


def test_inductor_compiles_forward_and_backward(record, device):
    sample = with_gradients(small_samples(record, device)[-1])
    torch.compiler.reset()
    compiled = torch.compile(lambda *a, **k: record.function(*a, **k), fullgraph=True, dynamic=True)
    output = sample.call(compiled)
    tolerance = record.tolerances[torch.float32]
    assert_close(output, sample.call(record.reference), tolerance)
    found = torch.autograd.grad(output, sample.tensors(), upstream(output))
    for a, b in zip(found, gradients(record.reference, sample), strict=True):
        assert_close(a, b, tolerance)


@pytest.mark.gpu
def test_runs_on_the_current_stream_and_in_a_cuda_graph(record, device):
    sample = record.benchmark(Maker(device, torch.float32))
    expected = sample.call(record.function)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(
        graph
    ):  # It captures a side stream, so a launch elsewhere is not replayed.
        output = sample.call(record.function)
    output.fill_(torch.nan)
    graph.replay()
    assert same_bits(output, expected)


@pytest.mark.gpu
def test_runs_on_the_tensors_device(record, device):
    if torch.cuda.device_count() < 2:
        pytest.skip("it needs two GPUs")
    check = check_forward(record, "cuda:1")
    assert check.passed, check.reason
    assert torch.cuda.current_device() == 0
