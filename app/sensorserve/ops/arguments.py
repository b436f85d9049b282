"""Checks the ops' arguments for tracing and for the references, as csrc/ops does for kernels."""

from collections.abc import Sequence

import torch
from torch import Tensor

FLOATING = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


def check_floating(tensor: Tensor | None, name: str) -> None:
    """Checks that the argument is a tensor of a supported floating-point dtype."""
    if tensor is None:
        raise RuntimeError(f"{name} must be a tensor")
    if tensor.dtype not in FLOATING:
        raise RuntimeError(
            f"{name} must be float32, float64, float16 or bfloat16, not {tensor.dtype}"
        )


def check_like(tensor: Tensor, name: str, other: Tensor, other_name: str) -> None:
    """Checks that `tensor` has the dtype and device of `other`."""
    check_floating(other, other_name)
    check_floating(tensor, name)
    if tensor.dtype != other.dtype:
        raise RuntimeError(
            f"{name} must have the dtype of {other_name}, {other.dtype}, not {tensor.dtype}"
        )
    if tensor.device != other.device:
        raise RuntimeError(f"{name} must be on the same device as {other_name}")


def check_shape(tensor: Tensor, name: str, shape: Sequence[int]) -> None:
    """Checks that the tensor has exactly this shape."""
    if tensor.shape != tuple(shape):
        raise RuntimeError(f"{name} must have shape {list(shape)}, not {list(tensor.shape)}")
