"""Argument checks for tracing and for the reference. csrc/ops/mlp.cpp makes the same ones."""

from collections.abc import Sequence

import torch
from torch import Tensor

# One call's limits, as in csrc/math/mlp.h.
MAX_LAYERS = 16
MAX_WIDTH = 1024


def check_layers(x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor]) -> None:
    if x.dtype not in (torch.float32, torch.float64):
        raise RuntimeError(f"x must be float32 or float64, not {x.dtype}")
    if x.dim() < 1:
        raise RuntimeError("x must have at least one dimension")
    if not weights:
        raise RuntimeError("weights must hold at least one layer")
    if len(biases) != len(weights):
        raise RuntimeError(
            f"biases must hold one tensor for each of the {len(weights)} weights, not {len(biases)}"
        )
    inputs = x.shape[-1]
    for i, (weight, bias) in enumerate(zip(weights, biases, strict=True)):
        check_like_x(weight, x, f"weights[{i}]")
        check_like_x(bias, x, f"biases[{i}]")
        if weight.dim() != 2 or weight.shape[1] != inputs:
            raise RuntimeError(
                f"weights[{i}] must have shape [outputs, {inputs}] to follow "
                f"{'the layer before' if i else 'x'}, not {list(weight.shape)}"
            )
        if weight.numel() == 0:
            raise RuntimeError("x and weights must be at least 1 wide")
        inputs = weight.shape[0]
        if bias.shape != (inputs,):
            raise RuntimeError(f"biases[{i}] must have shape [{inputs}], not {list(bias.shape)}")


def check_like_x(tensor: Tensor | None, x: Tensor, name: str) -> None:
    if tensor is None:
        raise RuntimeError(f"{name} must be a tensor")
    if tensor.dtype != x.dtype:
        raise RuntimeError(f"{name} must have the dtype of x, {x.dtype}, not {tensor.dtype}")
    if tensor.device != x.device:
        raise RuntimeError(f"{name} must be on the same device as x")
