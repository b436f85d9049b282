"""Calls one row program from a graph, bypassing the dispatcher where it can."""

from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import has_torch_function_unary

from sensorserve import extension, torch_internals
from sensorserve.extension.bindings.host_code import ProgramKernel
from sensorserve.extension.bindings.tensor_code import DirectCall, dense_strides, direct_call
from sensorserve.ops.program.op import ROW_PROGRAM, compute_dtype
from sensorserve.ops.program.steps import Program

Sizes = tuple[int, ...]


class ProgramCall:
    """Calls `row_program`, without gradients.

    It takes [..., inputs] to [..., outputs] or, given both shapes, [rows, *row_shape] to
    [rows, *result_shape].

    At one row the dispatcher takes many times as long as the work. So for ordinary float32 memory
    on the CPU, which nothing is tracing or transforming, this calls the kernel itself.
    """

    __name__ = "row_program"

    def __init__(
        self,
        program: Program,
        dtype: torch.dtype,
        device: torch.device,
        row_shape: Sizes | None = None,
        result_shape: Sizes | None = None,
    ) -> None:
        self.dtype, self.device = dtype, device
        self.row_shape = None if row_shape is None else tuple(row_shape)
        self.result_shape = (program.outputs,) if result_shape is None else tuple(result_shape)
        if self.row_shape is None:
            fits = result_shape is None
        else:
            fits = prod(self.row_shape) == program.inputs
        if not fits or prod(self.result_shape) != program.outputs:
            raise ValueError("the shapes do not fit the program's inputs and outputs")
        constants = program.constants.to(device, compute_dtype(dtype))
        self.program, self.kernel = program._replace(constants=constants), None
        # A builtin function for tensors like the last one. It returns None for any other.
        self.direct: DirectCall = _decline
        if dtype == torch.float32 and device.type == "cpu" and (path := extension.load("cpu").path):
            positions = prod((self.row_shape or ())[:-1])
            self.kernel = ProgramKernel(
                path, constants.numpy(), program.steps, program.inputs, positions
            )

    def __call__(self, x: Tensor) -> Tensor:
        """Runs the program on x."""
        if self.kernel is None or is_dynamo_compiling():
            return self._dispatch(x)
        if (y := self.direct(x)) is None and _is_plain(x):
            y = self._run_with_new_layout(self.kernel, x)
        return self._dispatch(x) if y is None else y

    def _run_with_new_layout(self, kernel: ProgramKernel, x: Tensor) -> Tensor | None:
        row = tuple(x.shape[1:])
        if x.dim() and row == self.row_shape:
            result_shape = self.result_shape
        elif self.row_shape is None and row[-1:] == (kernel.inputs,):
            result_shape = (*row[:-1], kernel.outputs)
        else:
            return None
        if x.stride() != (strides := dense_strides(row)):
            x = x.detach().contiguous().as_strided(x.shape, strides)
            if (y := self.direct(x)) is not None:
                return y
        direct = self.direct = direct_call(kernel, x, result_shape)
        return direct(x)

    def _dispatch(self, x: Tensor) -> Tensor:
        if self.row_shape is not None and (not x.dim() or x.shape[1:] != self.row_shape):
            raise wrong_shape(x, self.row_shape)
        if x.dtype != self.dtype:
            raise RuntimeError(f"the dtype of x must be {self.dtype}, not {x.dtype}")
        x = x.detach() if x.requires_grad else x
        if self.row_shape is None:
            return ROW_PROGRAM(x, *self.program)
        x = x if len(self.row_shape) == 1 else x.reshape(x.shape[0], self.program.inputs)
        y = ROW_PROGRAM(x, *self.program)
        return y if len(self.result_shape) == 1 else y.reshape(y.shape[0], *self.result_shape)

    def __reduce__(self) -> tuple[Any, ...]:
        shapes = () if self.row_shape is None else (self.row_shape, self.result_shape)
        return ProgramCall, (self.program, self.dtype, self.device, *shapes)


def wrong_shape(x: Tensor, row_shape: tuple[int | None, ...]) -> RuntimeError:
    """Returns the error for an input whose rows do not have this shape."""
    sizes = "".join(f", {size}" for size in row_shape)
    return RuntimeError(f"x must have shape [rows{sizes}], not {list(x.shape)}")


def _decline(x: Tensor) -> None:
    return None


def _is_plain(x: Tensor) -> bool:
    return (
        not (torch_internals.is_recording() or torch_internals.in_transform())
        and type(x) is Tensor
        and (x.dtype, x.device.type, x.layout) == (torch.float32, "cpu", torch.strided)
        and not (x.is_nested or torch_internals.is_lazy(x) or has_torch_function_unary(x))
    )
