"""Runs a kernel on CPU tensors in one builtin function. See csrc/host/tensor_access.h."""

import ctypes
from collections.abc import Callable, Sequence
from ctypes import c_char_p, c_int, c_int64, c_uint32, c_void_p, py_object
from functools import cache
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.overrides import has_torch_function_unary

from sensorserve import torch_internals
from sensorserve.extension.bindings.host_code import PlanKernel, builtin, c_function, c_struct

DirectCall = Callable[..., Tensor | None]


def decline(*tensors: Tensor) -> None:
    """Is the direct call that takes no tensor."""


def is_plain(x: object, dtype: torch.dtype = torch.float32) -> bool:
    """Returns whether x is ordinary memory of this type, which nothing traces or transforms."""
    return (
        type(x) is Tensor
        and x.is_cpu
        and (x.dtype, x.layout) == (dtype, torch.strided)
        and not (torch_internals.is_recording() or torch_internals.in_transform())
        and not (x.is_nested or torch_internals.is_lazy(x) or has_torch_function_unary(x))
    )


def direct_call(kernel: PlanKernel, x: Tensor, result_shape: tuple[int, ...]) -> DirectCall:
    """Returns a function from tensors like x, of any length, to [length, *result_shape].

    x must be ordinary memory of the kernel's type, and nothing may be tracing. The function returns
    None for a tensor of another type, dtype, layout or set of dispatch keys, and under a trace.
    """
    row = x.shape[1:]
    rows = prod(row) // kernel.inputs
    if (prod(row), prod(result_shape)) != (rows * kernel.inputs, rows * kernel.outputs):
        raise ValueError("the shapes do not fit the network's inputs and outputs")
    guard = torch_internals.TensorGuards(
        x, dynamic_dims_sizes=[[None, *row]], dynamic_dims_strides=[[*dense_strides(row)]]
    )
    strides = dense_strides(result_shape)

    def layout_for(length: int) -> tuple[object, ...]:
        return (length, *result_shape), strides, torch.float32

    fields = ctypes.addressof(kernel.network), rows, id(layout_for), id(last := [None]), -1
    return _bound(kernel.library, "run_tensor", guard, fields, (kernel.network, layout_for, last))


def formula_call(path: str, name: str, tensors: Sequence[Tensor]) -> DirectCall:
    """Returns a function that applies a formula to tensors like these plain ones, of any sizes.

    It returns None unless they are dense and of one shape. See csrc/ops/map_direct.cpp.
    """
    library, free = ctypes.CDLL(path), [[None] * x.dim() for x in tensors]
    formula = c_function(library, "find_formula", c_int, c_char_p)(name.encode())
    if formula < 0 or len({x.dim() for x in tensors}) > 1:
        return decline
    guard = torch_internals.TensorGuards(
        *tensors, dynamic_dims_sizes=free, dynamic_dims_strides=free
    )
    held = torch.float32, torch_internals.has_function_mode, torch_internals.is_profiling
    return _bound(library, "run_formula", guard, (formula, len(tensors), *map(id, held)), held)


def _bound(
    library: ctypes.CDLL, name: str, guard: Any, fields: Sequence[int], held: object
) -> DirectCall:
    """Returns a builtin whose setup is a TensorAccess, then `fields` that point into `held`."""
    access = guard.check, *torch_internals.UNGUARDED_STATE, torch_internals.empty_strided_cpu
    setup = c_struct(_describe_tensor(), *map(id, access), *fields)
    setup.points_into = access, held
    run: DirectCall = builtin(library, name, (ctypes.addressof(setup), setup))
    return run


def dense_strides(later_sizes: Sequence[int]) -> tuple[int, ...]:
    """Returns the strides of a contiguous tensor with these sizes after its first."""
    return tuple(prod(later_sizes[i:]) for i in range(len(later_sizes) + 1))


@cache
def _describe_tensor() -> int:
    """Returns the address of `dltensor_from_py_object_no_sync`, in DLPack's C exchange API."""
    pointer_in = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    api = pointer_in(Tensor.__dlpack_c_exchange_api__, b"dlpack_exchange_api")
    if (major := c_uint32.from_address(api).value) != 1:
        raise RuntimeError(f"torch has DLPack {major}, and sensorserve needs DLPack 1")
    return int((c_int64 * 6).from_address(api)[5])
