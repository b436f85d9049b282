"""A row program with its constants packed, as something that a graph can call."""

import struct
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

_CALL = struct.Struct("4q").pack  # For ProgramKernel.run.
_FLOAT32 = torch.float32
_new_tensor = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]


class ProgramCall:
    """Calls `row_program`, without gradients.

    At one row the dispatcher takes many times as long as the work. So for ordinary float32 memory
    on the CPU, which nothing is tracing or transforming, this calls the kernel itself.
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
        if (
            kernel is None
            or is_dynamo_compiling()
            or _has_torch_function_unary(x)
            or type(x) is not Tensor
            or x.dtype is not _FLOAT32
            or not x.is_cpu
            or x.is_neg()
            or _len_torch_dispatch_stack()
            or _is_tracing()
            or _are_functorch_transforms_active()
            or forward_ad._current_level >= 0
            or not (shape := x.shape)
            or shape[-1] != kernel.inputs
        ):
            return self._dispatch(x)
        x, outputs = x.contiguous(), kernel.outputs
        if len(shape) == 2:
            rows = shape[0]
            y: Tensor = _new_tensor((rows, outputs), (outputs, 1), _FLOAT32)
        else:
            rows, y = shape.numel() // kernel.inputs, x.new_empty(*shape[:-1], outputs)
        if not kernel.run(_CALL(kernel.address, rows, x.data_ptr(), y.data_ptr())):
            raise MemoryError
        return y

    def _dispatch(self, x: Tensor) -> Tensor:
        if x.dtype != self._like[0]:
            raise RuntimeError(f"the dtype of x must be {self._like[0]}, not {x.dtype}")
        return ROW_PROGRAM(x.detach() if x.requires_grad else x, *self.program)

    def __reduce__(self) -> tuple[Any, ...]:
        return ProgramCall, (self.program, *self._like)
