"""Calls one plan from a graph, bypassing the dispatcher where it can."""

from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from sensorserve import extension
from sensorserve.extension.bindings.host_code import PlanKernel
from sensorserve.extension.bindings.tensor_code import (
    DirectCall,
    decline,
    dense_strides,
    direct_call,
    is_plain,
)
from sensorserve.ops.plan.op import PLAN, compute_dtype
from sensorserve.ops.plan.steps import Plan, StepKind, is_row_program

Sizes = tuple[int, ...]


class PlanCall:
    """Runs a plan from [rows, *row_shape] to [rows, *result_shape], without gradients.

    If both are flat, it also takes [..., inputs] to [..., outputs]. `shared` is the plan's form
    for consecutive windows.

    At one row the dispatcher takes many times as long as the work. So for ordinary float32 memory
    on the CPU, which nothing is tracing or transforming, this calls the kernel itself.
    """

    def __init__(
        self,
        plan: Plan,
        dtype: torch.dtype,
        device: torch.device,
        row_shape: Sizes,
        result_shape: Sizes,
        shared: Plan | None = None,
        narrow: bool = False,
    ) -> None:
        """With `narrow`, a float64 plan rounds its results to float32."""
        if (prod(row_shape), prod(result_shape)) != (plan.inputs, plan.outputs):
            raise ValueError("the shapes do not fit the plan's inputs and outputs")
        steps = plan.steps
        self.__name__ = "row_program" if is_row_program(steps) else "plan"
        self.has_trees = any(step.kind == StepKind.TREES for step in steps)
        self.dtype, self.row_shape, self.result_shape = dtype, row_shape, result_shape
        self._is_flat = len(row_shape) == len(result_shape) == 1
        self.plan = plan._replace(constants=plan.constants.to(device, compute_dtype(dtype)))
        shared = shared and shared._replace(constants=shared.constants.to(self.plan.constants))
        self._arguments = self.plan, dtype, device, row_shape, result_shape, shared, narrow
        self.kernel = None
        # A builtin function for tensors like the last one. It returns None for any other.
        self.direct: DirectCall = decline
        self._result_dtype = torch.float32 if narrow else dtype
        if (
            self._result_dtype == torch.float32
            and device.type == "cpu"
            and (path := extension.load("cpu").path)
        ):
            self.kernel = PlanKernel(path, *(form for form in (self.plan, shared) if form))

    def __call__(self, x: Tensor) -> Tensor:
        """Runs the plan on x."""
        if self.kernel is None or is_dynamo_compiling():
            return self._dispatch(x)
        if (y := self.direct(x)) is None and is_plain(x, self.dtype):
            y = self._run_with_new_layout(self.kernel, x)
        return self._dispatch(x) if y is None else y

    def _run_with_new_layout(self, kernel: PlanKernel, x: Tensor) -> Tensor | None:
        row = tuple(x.shape[1:])
        if x.dim() and row == self.row_shape:
            result_shape = self.result_shape
        elif self._is_flat and row[-1:] == (kernel.inputs,):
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
        if not self._is_flat and (not x.dim() or x.shape[1:] != self.row_shape):
            raise wrong_shape(x, self.row_shape)
        if x.dtype != self.dtype:
            raise RuntimeError(f"the dtype of x must be {self.dtype}, not {x.dtype}")
        x = x.detach() if x.requires_grad else x
        if self._is_flat:
            return PLAN(x, *self.plan).to(self._result_dtype)
        y = PLAN(x.reshape(x.shape[0], self.plan.inputs), *self.plan).to(self._result_dtype)
        return y.reshape(y.shape[0], *self.result_shape)

    def narrowed(self) -> "PlanCall":
        """Returns the same float64 call, with its results rounded to float32."""
        return PlanCall(*self._arguments[:5], narrow=True)

    def __reduce__(self) -> tuple[Any, ...]:
        return PlanCall, self._arguments


def wrong_shape(x: Tensor, row_shape: tuple[int | None, ...]) -> RuntimeError:
    """Returns the error for an input whose rows do not have this shape."""
    sizes = "".join(f", {size}" for size in row_shape)
    return RuntimeError(f"x must have shape [rows{sizes}], not {list(x.shape)}")
