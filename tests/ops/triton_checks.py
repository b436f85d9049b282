"""Checks the Triton ops in a process of their own: `triton_checks.py DEVICE`.

Triton decides whether to interpret a kernel as it is defined, so the tests cannot switch in place.
"""

import sys

import pytest
import torch

from sensorserve import ops
from sensorserve.diagnostics.checks import check_forward, compare_gradients
from sensorserve.diagnostics.compare import gradients, widen
from sensorserve.extension.tf32 import has_tf32
from sensorserve.ops.activations import ACTIVATIONS
from sensorserve.ops.opinfo.info import GRADIENT_TOLERANCES, TOLERANCES, TensorMaker
from sensorserve.ops.opinfo.mlp import network
from sensorserve.ops.opinfo.plans import packed
from sensorserve.ops.opinfo.table import OPS
from sensorserve.ops.plan.op import reference
from sensorserve.ops.plan.steps import Plan
from tests.support.ops import assert_close, assert_values


def check(info, device):
    # The interpreter does not round bfloat16 as a GPU does.
    dtypes = [torch.float32, torch.float16, *([torch.bfloat16] if device == "cuda" else [])]
    sample = info.batch(TensorMaker(device, torch.float32), 3)
    with torch.profiler.profile(acc_events=True) as profile:
        sample.call(info.function)
    assert any(event.name.startswith("sensorserve_triton::") for event in profile.events())
    for compare, limits in ((check_forward, TOLERANCES), (compare_gradients, GRADIENT_TOLERANCES)):
        result = compare(info, device, {dtype: limits[dtype] for dtype in dtypes})
        assert result.passed, f"{info.name}: {result.reason}"
    empty = info.batch(TensorMaker(device, torch.float32), 0)
    assert not any(gradient.any() for gradient in gradients(info, info.function, empty))
    if device == "cuda":
        compiled = torch.compile(lambda *a: info.function(*a), fullgraph=True, dynamic=True)
        found, expected = (gradients(info, each, sample) for each in (compiled, info.reference))
        for a, b in zip(found, expected, strict=True):
            assert_close(a, b, 1e-4)


def check_mlp(device):
    from sensorserve.ops.triton.mlp import FusedMlp

    make = TensorMaker(device, torch.float32)
    shapes = [(9, 64, 64, 2), (1, 1, 1), (17, 40, 5, 33, 19)]
    for i, activation in enumerate(ACTIVATIONS):
        sample = packed(network(make, 1 + 23 * i, shapes[i % 3], activation.name))
        x, *plan = sample.args
        assert_close(FusedMlp(Plan(*plan))(x), sample.map(widen).call(reference), 1e-5)


def main(device):
    records = [info for info in OPS.values() if info.triton]
    with ops.use_backend("triton"):
        for info in records:
            check(info, device)
        x = torch.tensor([torch.nan, -1e-8, -200, 200], device=device, requires_grad=True)
        assert_values(ops.relu(x).detach(), [torch.nan, 0, 0, 200], 0)
        assert_values(ops.silu(x).detach(), [torch.nan, 0, 0, 200])
        assert ops.elu(x)[1] == x[1]
        assert "triton" in type(ops.relu(x).grad_fn).__name__
        (first,) = torch.autograd.grad(ops.silu(x).sum(), x, create_graph=True)
        with pytest.raises(RuntimeError, match="no second derivatives"):
            first.sum().backward()
    assert "triton" not in type(ops.relu(x).grad_fn).__name__
    if device == "cpu" or has_tf32(torch.device(device)):  # The service tries it nowhere else.
        check_mlp(device)
    print(*(info.name for info in records), "mlp")


if __name__ == "__main__":
    main(sys.argv[1])
