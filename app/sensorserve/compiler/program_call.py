"""A row program with its constants packed, as something that a graph can call."""

from typing import Any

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
from sensorserve.extension.host_code import ProgramKernel
from sensorserve.ops.program.op import ROW_PROGRAM, compute_dtype
from sensorserve.ops.program.steps import Program


class ProgramCall:
    """Calls `row_program`. For plain float32 rows on the CPU it calls the kernel itself, since at
    one row the dispatcher takes several times as long as the work.
    """

    __name__ = "row_program"

    def __init__(self, program: Program, dtype: torch.dtype, device: torch.device) -> None:
        self._like = dtype, device
        constants = program.constants.to(device, compute_dtype(dtype))
        self.program, self.kernel = program._replace(constants=constants), None
        if dtype == torch.float32 and device.type == "cpu" and (path := extension.load("cpu").path):
            self.kernel = ProgramKernel(path, constants.numpy(), program.steps, program.inputs)

    def __call__(self, x: Tensor) -> Tensor:
        kernel = self.kernel
        if kernel is None or is_dynamo_compiling() or not _is_plain(x):
            return self._dispatch(x)
        shape = x.shape
        if len(shape) == 2 and shape[1] == kernel.inputs:
            rows = shape[0]
            y = torch.empty(rows, kernel.outputs, dtype=torch.float32)
        elif shape and shape[-1] == kernel.inputs:
            rows, y = shape.numel() // kernel.inputs, x.new_empty((*shape[:-1], kernel.outputs))
        else:
            return self._dispatch(x)
        x = x.contiguous()
        if not kernel.run(kernel.address, rows, x.data_ptr(), y.data_ptr()):
            raise MemoryError
        return y

    def _dispatch(self, x: Tensor) -> Tensor:
        if x.dtype != self._like[0]:
            raise RuntimeError(f"the dtype of x must be {self._like[0]}, not {x.dtype}")
        return ROW_PROGRAM(x, *self.program)

    def __reduce__(self) -> tuple[Any, ...]:
        return ProgramCall, (self.program, *self._like)


def _is_plain(x: Tensor) -> bool:
    """Returns whether x is ordinary float32 memory, and nothing is tracing or transforming it."""
    return (
        type(x) is Tensor
        and x.dtype is torch.float32
        and x.is_cpu
        and x.layout is torch.strided
        and not (
            x.requires_grad
            or x.is_neg()
            or _has_torch_function_unary(x)
            or _len_torch_dispatch_stack()
            or _is_tracing()
            or _are_functorch_transforms_active()
            or forward_ad._current_level >= 0
        )
    )
