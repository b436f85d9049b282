"""Measures how far a result is from its reference."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from sensorserve.ops.opinfo.info import OpInfo, Sample, TensorMaker


def error(result: Tensor, expected: Tensor, *, overall: bool = False) -> float:
    """Returns the largest |result - expected| / (1 + |expected|).

    With `overall`, every element's divisor uses the largest |expected|. The error is infinite if
    the shapes differ, or if the two disagree about a NaN, an infinity or a whole-number result.
    """
    if result.shape != expected.shape:
        return math.inf
    if result.numel() == 0:
        return 0.0
    if not result.is_floating_point() and not expected.is_floating_point():
        return 0.0 if (result.cpu() == expected.cpu()).all() else math.inf
    result, expected = widen(result).double(), widen(expected).double()
    same = (result == expected) | (result.isnan() & expected.isnan())
    size = expected.abs().nan_to_num(nan=0, posinf=0)
    errors = (result - expected).abs() / (1 + (size.max() if overall else size))
    return errors.nan_to_num(nan=math.inf, posinf=math.inf).masked_fill(same, 0).max().item()


def widen(tensor: Tensor) -> Tensor:
    """Returns the tensor detached, on the CPU, and in float64 if it is floating-point."""
    return tensor.detach().to("cpu", torch.float64 if tensor.is_floating_point() else None)


def with_gradients(op: OpInfo, sample: Sample) -> Sample:
    """Returns a copy of the sample whose differentiable inputs require gradients."""
    return sample.with_tensors(tensor.detach().requires_grad_() for tensor in op.inputs(sample))


def upstream(output: Tensor) -> Tensor:
    """Returns a seeded upstream gradient for `output`. Every dtype holds its values exactly."""
    values = TensorMaker("cpu", torch.bfloat16, seed=1)(*output.shape)
    return values.masked_fill(values.abs() < 2**-6, 1).to(output)


def gradients(op: OpInfo, function: Callable[..., Tensor], sample: Sample) -> tuple[Tensor, ...]:
    """Returns the gradient of each differentiable input, with `upstream` as the output's."""
    if op.differentiable == 0:
        return ()
    sample = with_gradients(op, sample)
    output = sample.call(function)
    return torch.autograd.grad(output, op.inputs(sample), upstream(output))
