"""The autocast rules. Like PyTorch's, they leave float64 alone."""

from typing import Any

import torch
from torch import Tensor

from sensorserve.torch_internals import any_autocast_enabled


def narrow(first: Tensor, *rest: Tensor | None) -> tuple[Any, ...]:
    """Casts a matrix product's tensors to autocast's 16-bit dtype, if autocast is on."""
    if not _is_enabled_for(first):
        return (first, *rest)
    return _cast((first, *rest), torch.get_autocast_dtype(first.device.type))


def widen(first: Tensor, *rest: Tensor | None) -> tuple[Any, ...]:
    """Casts the tensors of a reduction or a loss to float32, if autocast is on."""
    return _cast((first, *rest), torch.float32) if _is_enabled_for(first) else (first, *rest)


def _is_enabled_for(tensor: Tensor) -> bool:
    if not any_autocast_enabled():  # A tenth of the cost of what follows.
        return False
    return not tensor.is_meta and torch.is_autocast_enabled(tensor.device.type)


def _cast(tensors: tuple[Tensor | None, ...], dtype: torch.dtype) -> tuple[Any, ...]:
    eligible = (torch.float32, torch.float16, torch.bfloat16)
    return tuple(t.to(dtype) if t is not None and t.dtype in eligible else t for t in tensors)
