"""Argument checks for tracing and for the references. csrc/ops makes the same ones."""

from collections.abc import Sequence

import torch
from torch import Tensor

FLOATING = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


def check_floating(tensor: Tensor | None, name: str) -> None:
    if tensor is None:
        raise RuntimeError(f"{name} must be a tensor")
    if tensor.dtype not in FLOATING:
        raise RuntimeError(
            f"{name} must be float32, float64, float16 or bfloat16, not {tensor.dtype}"
        )


def check_like(tensor: Tensor, name: str, lead: Tensor, lead_name: str) -> None:
    """Checks that `tensor` has the dtype and device of `lead`."""
    check_floating(lead, lead_name)
    check_floating(tensor, name)
    if tensor.dtype != lead.dtype:
        raise RuntimeError(
            f"{name} must have the dtype of {lead_name}, {lead.dtype}, not {tensor.dtype}"
        )
    if tensor.device != lead.device:
        raise RuntimeError(f"{name} must be on the same device as {lead_name}")


def check_shape(tensor: Tensor, name: str, shape: Sequence[int]) -> None:
    if tensor.shape != tuple(shape):
        raise RuntimeError(f"{name} must have shape {list(shape)}, not {list(tensor.shape)}")
