"""Chooses between the C++/CUDA kernels and the Triton ones."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

from sensorserve.ops import triton_switch


@contextmanager
def use_backend(name: Literal["native", "triton"]) -> Iterator[None]:
    """Inside `use_backend("triton")`, ReLU, ELU, SiLU and `linear_act` run Triton kernels.

    That applies to CUDA tensors other than float64 ones. The choice holds for the whole process.
    """
    if name not in ("native", "triton"):
        raise ValueError(f"name must be 'native' or 'triton', not {name!r}")
    before = triton_switch.chosen
    triton_switch.chosen = load_triton() if name == "triton" else None
    try:
        yield
    finally:
        triton_switch.chosen = before


def load_triton() -> Any:
    try:
        return importlib.import_module("sensorserve.ops.triton.functions")
    except ModuleNotFoundError as error:
        raise ImportError("The Triton back end needs the triton package") from error
