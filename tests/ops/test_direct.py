"""An elementwise op skips the dispatcher only where nothing could tell."""

import sys

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode

from sensorserve import ops
from tests.support.ops import Calls, same_bits

X, Y = torch.randn(2, 5, 7, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def after_a_plain_call():
    ops.add(X, Y), ops.tanh(X)


@pytest.mark.parametrize("name", ["relu", "silu", "sigmoid", "tanh", "gelu", "add"])
def test_a_plain_call_of_any_size_goes_straight_to_the_kernel(name):
    function, count, files = getattr(ops, name), 1 + (name == "add"), set()
    function(*[X] * count)
    for shape in (1, 1), (3, 50), (700, 300):
        arguments = torch.randn(count, *shape).unbind()
        sys.setprofile(lambda frame, *_: files.add(frame.f_code.co_filename))
        try:
            y = function(*arguments)
        finally:
            sys.setprofile(None)
        with Calls() as calls:
            assert same_bits(y, function(*arguments))
        assert len(calls.seen) == 1
    assert not any(file.endswith("registry.py") for file in files)


UNUSUAL = {
    "transposed": lambda y: y.t().contiguous().t(),
    "at an offset": lambda y: torch.cat([y, y])[5:],
    "one row": lambda y: y[:1],
    "repeated": lambda y: y[:1].expand(5, 7),
    "fewer dimensions": lambda y: y[0],
    "no dimension": lambda y: y[0, 0],
    "no rows": lambda y: y[None][:0],
    "negated lazily": torch._neg_view,
    "a parameter": torch.nn.Parameter,
    "needs gradients": lambda y: y.clone().requires_grad_(),
    "float64": torch.Tensor.double,
    "an inference tensor": torch.inference_mode()(torch.clone),
}


@pytest.mark.parametrize("name", UNUSUAL)
def test_an_unusual_tensor_gets_pytorchs_result(name):
    y = UNUSUAL[name](Y)
    for a, b in [(X, y), (X, y), (y, X), (y, X), (y, y), (y, y)]:
        found = ops.add(a, b)
        assert same_bits(found.detach(), (a + b).detach())
        assert found.requires_grad == y.requires_grad


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
def test_modes_tangents_and_the_profiler_see_the_op():
    seen = []

    class Watcher(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(str(function))
            return function(*args, **(kwargs or {}))

    with Watcher():
        ops.tanh(X)
    assert "sensorserve.tanh.default" in seen
    assert same_bits(make_fx(lambda x: ops.add(x, Y))(X * 0)(X), X + Y)
    with torch.profiler.profile(acc_events=True) as profile:
        ops.tanh(X)
    assert any("sensorserve::tanh" in event.name for event in profile.events())
    with forward_ad.dual_level():
        dual = ops.add(forward_ad.make_dual(X, Y), X)
        assert torch.equal(forward_ad.unpack_dual(dual).tangent, Y)
