"""Measures how far a result is from its reference."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from sensorserve.ops.record import Maker, Sample


def error(result: Tensor, expected: Tensor) -> float:
    """The largest |result - expected| / (1 + |expected|).

    It is infinite for another shape, and where the two disagree about a NaN or an infinity.
    """
    if result.shape != expected.shape:
        return math.inf
    if result.numel() == 0:
        return 0.0
    result, expected = widen(result), widen(expected)
    same = (result == expected) | (result.isnan() & expected.isnan())
    errors = (result - expected).abs() / (1 + expected.abs())
    return errors.nan_to_num(nan=math.inf, posinf=math.inf).masked_fill(same, 0).max().item()


def widen(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", torch.float64)


def with_gradients(sample: Sample) -> Sample:
    return sample.map(lambda tensor: tensor.detach().requires_grad_())


def upstream(output: Tensor) -> Tensor:
    """A seeded gradient for an output. Every dtype holds its values exactly."""
    values = Maker("cpu", torch.bfloat16, seed=1)(*output.shape)
    return values.masked_fill(values.abs() < 2**-6, 1).to(output)


def gradients(function: Callable[..., Tensor], sample: Sample) -> tuple[Tensor, ...]:
    """The gradient of each of the sample's tensors, under `upstream`."""
    sample = with_gradients(sample)
    output = sample.call(function)
    return torch.autograd.grad(output, sample.tensors(), upstream(output))
