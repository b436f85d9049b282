"""Chooses between the C++/CUDA kernels and the Triton ones."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

import torch
from torch import Tensor

_selected: Any = None  # The module of Triton ops, inside `use_backend("triton")`.


@contextmanager
def use_backend(name: Literal["native", "triton"]) -> Iterator[None]:
    """Inside `use_backend("triton")`, ReLU, ELU, SiLU and `linear_act` run Triton kernels.

    That applies to CUDA tensors other than float64 ones. The choice holds for the whole process.
    """
    global _selected
    if name not in ("native", "triton"):
        raise ValueError(f"name must be 'native' or 'triton', not {name!r}")
    previous = _selected
    _selected = load_triton() if name == "triton" else None
    try:
        yield
    finally:
        _selected = previous


def load_triton() -> Any:
    """Imports and returns the module of Triton ops."""
    try:
        return importlib.import_module("sensorserve.ops.triton.functions")
    except ModuleNotFoundError as error:
        raise ImportError("The Triton back end needs the triton package") from error


def triton_for(x: Tensor) -> Any:
    """Returns the Triton ops if they are chosen and take this tensor, and otherwise None."""
    if _selected is None or x.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        return None
    return _selected if x.is_cuda or _selected.INTERPRETED else None
