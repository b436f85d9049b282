"""Helpers for tests of ops."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import sensorserve.ops.opinfo.table  # noqa: F401 (defines every op)
from sensorserve.diagnostics.compare import error


class Calls(TorchDispatchMode):
    """Records the calls to our ops."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "sensorserve":
            self.seen.append((func.overloadpacket.default, args))
        return func(*args, **(kwargs or {}))


def registered_ops():
    """Those with kernels. `tree_ensemble` gets to its own only as a step of a plan."""
    prefix = "sensorserve::"
    names = [
        n for n in torch._C._dispatch_get_all_op_names() if n.startswith(prefix) and "." not in n
    ]
    short = sorted(name.removeprefix(prefix) for name in names)
    return {
        name: getattr(torch.ops.sensorserve, name).default
        for name in short
        if name != "tree_ensemble"
    }


def assert_close(result, expected, tolerance):
    assert error(result, expected) <= tolerance, f"\n{result}\nis not\n{expected}"


def same_bits(a, b):
    return a.shape == b.shape and torch.equal(
        a.contiguous().flatten().view(torch.uint8), b.contiguous().flatten().view(torch.uint8)
    )


def assert_values(result, expected, tolerance=1e-6):
    expected = torch.tensor(expected, dtype=result.dtype, device=result.device)
    torch.testing.assert_close(result, expected, rtol=tolerance, atol=tolerance, equal_nan=True)


def with_gradient(function, values, device, *args, **kwargs):
    """The result for a tensor of `values`, and the gradient of its sum."""
    x = torch.tensor(values, dtype=torch.float32, device=device, requires_grad=True)
    result = function(x, *args, **kwargs)
    return result.detach(), torch.autograd.grad(result.sum(), x)[0]


def strided(tensor):
    """The same values, with gaps, and with the first dimension innermost."""
    order = list(reversed(range(tensor.dim())))
    spaced = tensor.new_zeros((*reversed(tensor.shape), 2))[..., 0].permute(order)
    return spaced.copy_(tensor)


def misaligned(tensor):
    """The same values, contiguous, one element into their storage."""
    return tensor.new_zeros(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)
