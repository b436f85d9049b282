"""Tells the ops whether Triton is chosen. It is apart from `backend`, which imports the ops."""

from typing import Any

import torch
from torch import Tensor

chosen: Any = None  # The module of Triton ops, inside `use_backend("triton")`.


def triton_for(x: Tensor) -> Any:
    """Returns the Triton ops if they are chosen and take this tensor, and otherwise None."""
    if chosen is None or x.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        return None
    return chosen if x.is_cuda or chosen.INTERPRETED else None
