"""Runs a network on a CPU tensor in one builtin function. See csrc/host/network.cpp."""

import ctypes
from collections.abc import Callable, Sequence
from ctypes import c_char_p, c_int64, c_uint32, c_void_p, py_object
from functools import cache
from math import prod

import torch
from torch import Tensor

from sensorserve import torch_internals
from sensorserve.extension.bindings.host_code import PlanKernel, builtin, c_struct

DirectCall = Callable[[Tensor], Tensor | None]


def direct_call(kernel: PlanKernel, x: Tensor, result_shape: tuple[int, ...]) -> DirectCall:
    """Returns a function from tensors like x, of any length, to [length, *result_shape].

    x must be ordinary float32 memory, and nothing may be tracing. The function returns None for a
    tensor of another type, dtype, layout or set of dispatch keys, and under a trace.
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

    objects = guard.check, *torch_internals.UNGUARDED_STATE, torch_internals.empty_strided_cpu
    held = (*objects, layout_for, [None])  # In the order of TensorSetup's fields.
    setup = c_struct(ctypes.addressof(kernel.network), _describe_tensor(), rows, *map(id, held), -1)
    setup.points_into = kernel.network, held
    run: DirectCall = builtin(kernel.library, "run_tensor", (ctypes.addressof(setup), setup))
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
