"""A row program with its constants packed, as something that a graph can call."""

import struct
from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import (
    _are_functorch_transforms_active,
    _has_torch_function_unary,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from sensorserve import extension
from sensorserve.extension.bindings.host_code import ProgramKernel
from sensorserve.ops.modes import in_transform
from sensorserve.ops.program.op import ROW_PROGRAM, compute_dtype
from sensorserve.ops.program.steps import Program

_CALL = struct.Struct("4q").pack  # For ProgramKernel.run.
_FLOAT32 = torch.float32
_guards: Any = torch._C._dynamo.guards  # What torch.compile's own generated code calls.
_new_tensor = _guards._empty_strided_cpu


class ProgramCall:
    """Calls `row_program`, without gradients.

    At one row the dispatcher takes many times as long as the work. So for ordinary float32 memory
    on the CPU, which nothing is tracing or transforming, this calls the kernel itself.
    """

    __name__ = "row_program"

    def __init__(self, program: Program, dtype: torch.dtype, device: torch.device) -> None:
        self._like, self._last = (dtype, device), _Layout(lambda _: False, (), (), 0)
        constants = program.constants.to(device, compute_dtype(dtype))
        self.program, self.kernel = program._replace(constants=constants), None
        if dtype == torch.float32 and device.type == "cpu" and (path := extension.load("cpu").path):
            self.kernel = ProgramKernel(path, constants.numpy(), program.steps, program.inputs)

    def __call__(self, x: Tensor) -> Tensor:
        kernel = self.kernel
        if (
            kernel is None
            or is_dynamo_compiling()
            or _len_torch_dispatch_stack()
            or _is_tracing()
            or _are_functorch_transforms_active()
            or forward_ad._current_level >= 0
        ):
            return self._dispatch(x)
        is_like_the_last, sizes, strides, rows_each = self._last
        if not is_like_the_last(x):
            if not _is_plain(x) or x.dim() < 2 or x.shape[-1] != kernel.inputs:
                return self._dispatch(x)
            x = x.contiguous()
            _, sizes, strides, rows_each = self._last = _Layout.of(x, kernel.outputs)
        count = x.shape[0]
        y: Tensor = _new_tensor((count, *sizes), strides, _FLOAT32)
        if not kernel.run(_CALL(kernel.address, count * rows_each, x.data_ptr(), y.data_ptr())):
            raise MemoryError
        return y

    def _dispatch(self, x: Tensor) -> Tensor:
        if x.dtype != self._like[0]:
            raise RuntimeError(f"the dtype of x must be {self._like[0]}, not {x.dtype}")
        return ROW_PROGRAM(x.detach() if x.requires_grad else x, *self.program)

    def __reduce__(self) -> tuple[Any, ...]:
        return ProgramCall, (self.program, *self._like)


class _Layout(NamedTuple):
    """What holds for every x like one that was plain, whatever its first size."""

    # It compares the type, dtype, dispatch keys, sizes and strides in one call.
    matches: Callable[[Tensor], bool]
    sizes: tuple[int, ...]  # Of the result, after the first.
    strides: tuple[int, ...]
    rows_each: int

    @staticmethod
    def of(x: Tensor, outputs: int) -> "_Layout":
        row, sizes = x.shape[1:], (*x.shape[1:-1], outputs)
        guard = _guards.TensorGuards(
            x, dynamic_dims_sizes=[[None, *row]], dynamic_dims_strides=[list(_strides(row))]
        )
        return _Layout(guard.check, sizes, _strides(sizes), prod(sizes[:-1]))


def _strides(later_sizes: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(prod(later_sizes[i:]) for i in range(len(later_sizes) + 1))


def _is_plain(x: Tensor) -> bool:
    return (
        type(x) is Tensor
        and (x.dtype, x.device.type, x.layout) == (_FLOAT32, "cpu", torch.strided)
        and not (x.is_neg() or x._is_zerotensor() or torch._is_functional_tensor(x))
        and not (_has_torch_function_unary(x) or in_transform())
    )
