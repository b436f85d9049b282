"""Calls one row program from a graph, bypassing the dispatcher where it can."""

import struct
from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import has_torch_function_unary

from sensorserve import extension, torch_internals
from sensorserve.extension.bindings.host_code import ProgramKernel
from sensorserve.ops.program.op import ROW_PROGRAM, compute_dtype
from sensorserve.ops.program.steps import Program
from sensorserve.torch_internals import empty_strided_cpu, in_functorch, is_recording

_pack = struct.Struct("4q").pack  # For ProgramKernel.run.
_FLOAT32 = torch.float32


class ProgramCall:
    """Calls `row_program`, without gradients.

    At one row the dispatcher takes many times as long as the work. So for ordinary float32 memory
    on the CPU, which nothing is tracing or transforming, this calls the kernel itself.
    """

    __name__ = "row_program"

    def __init__(self, program: Program, dtype: torch.dtype, device: torch.device) -> None:
        self._placement, self._layout = (dtype, device), _Layout(lambda _: False, (), (), 0)
        constants = program.constants.to(device, compute_dtype(dtype))
        self.program, self.kernel = program._replace(constants=constants), None
        if dtype == torch.float32 and device.type == "cpu" and (path := extension.load("cpu").path):
            self.kernel = ProgramKernel(path, constants.numpy(), program.steps, program.inputs)

    def __call__(self, x: Tensor) -> Tensor:
        """Runs the program on x, which is [..., inputs]."""
        kernel = self.kernel
        if kernel is None or is_dynamo_compiling() or is_recording() or in_functorch():
            return self._dispatch(x)
        has_last_layout, sizes, strides, item_rows = self._layout
        if not has_last_layout(x):
            if not _is_plain(x) or x.dim() < 2 or x.shape[-1] != kernel.inputs:
                return self._dispatch(x)
            x = x.contiguous()
            _, sizes, strides, item_rows = self._layout = _Layout.of(x, kernel.outputs)
        count = x.shape[0]
        y: Tensor = empty_strided_cpu((count, *sizes), strides, _FLOAT32)
        if not kernel.run(_pack(kernel.address, count * item_rows, x.data_ptr(), y.data_ptr())):
            raise MemoryError
        return y

    def _dispatch(self, x: Tensor) -> Tensor:
        if x.dtype != self._placement[0]:
            raise RuntimeError(f"the dtype of x must be {self._placement[0]}, not {x.dtype}")
        return ROW_PROGRAM(x.detach() if x.requires_grad else x, *self.program)

    def __reduce__(self) -> tuple[Any, ...]:
        return ProgramCall, (self.program, *self._placement)


class _Layout(NamedTuple):
    """Caches the result's layout for inputs that differ only in their first size."""

    # It compares the type, dtype, dispatch keys, sizes and strides in one call.
    matches: Callable[[Tensor], bool]
    sizes: tuple[int, ...]  # Of the result, after the first.
    strides: tuple[int, ...]
    item_rows: int  # The program's rows in x[i].

    @staticmethod
    def of(x: Tensor, outputs: int) -> "_Layout":
        row, sizes = x.shape[1:], (*x.shape[1:-1], outputs)
        guard = torch_internals.TensorGuards(
            x, dynamic_dims_sizes=[[None, *row]], dynamic_dims_strides=[list(_strides(row))]
        )
        return _Layout(guard.check, sizes, _strides(sizes), prod(sizes[:-1]))


def _strides(later_sizes: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(prod(later_sizes[i:]) for i in range(len(later_sizes) + 1))


def _is_plain(x: Tensor) -> bool:
    return (
        type(x) is Tensor
        and (x.dtype, x.device.type, x.layout) == (_FLOAT32, "cpu", torch.strided)
        and not torch_internals.is_lazy(x)
        and not (has_torch_function_unary(x) or torch_internals.in_transform())
    )
