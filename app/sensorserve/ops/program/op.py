"""Defines `row_program`, and the same steps in plain PyTorch. The op is private."""

from collections.abc import Iterable, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import functional

from sensorserve.ops.activations import ACTIVATIONS, NO_ACTIVATION
from sensorserve.ops.arguments import check_floating, check_shape
from sensorserve.ops.program.steps import Step, StepKind, read_steps, unpack
from sensorserve.ops.registry import Op


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """Returns the dtype that the constants must have, for rows of this one."""
    return torch.promote_types(dtype, torch.float32)


def reference(x: Tensor, constants: Tensor, steps: Sequence[int], inputs: int) -> Tensor:
    """Computes `row_program` in plain PyTorch."""
    return run_unpacked(x, unpack(constants, steps), inputs)


def run_unpacked(x: Tensor, steps: Iterable[tuple[Step, list[Tensor]]], inputs: int) -> Tensor:
    """Runs steps from `unpack` in plain PyTorch."""
    written = [(0, inputs, x)]  # Each result, with its first slot and its width.
    for step, constants in steps:
        y = _compute(step, written, constants)
        if step.activation != NO_ACTIVATION:
            y = ACTIVATIONS[step.activation].function(y)
        written.append((step.target, step.width, y))
    return written[-1][2]


def _read(written: list[tuple[int, int, Tensor]], first: int, count: int) -> Tensor:
    """Returns what was last written to these slots."""
    for index in reversed(range(len(written))):
        start, width, values = written[index]
        low, high = max(first, start), min(first + count, start + width)
        if low < high:
            parts = [values if high - low == width else values[..., low - start : high - start]]
            if first < low:
                parts.insert(0, _read(written[:index], first, low - first))
            if high < first + count:
                parts.append(_read(written[:index], high, first + count - high))
            return torch.cat(parts, -1) if len(parts) > 1 else parts[0]
    raise RuntimeError(f"slot {first} is read before it is written")


def _compute(step: Step, written: list[tuple[int, int, Tensor]], constants: list[Tensor]) -> Tensor:
    x = _read(written, step.source, step.inputs)
    if step.kind == StepKind.LINEAR:
        return functional.linear(x, constants[0], constants[1])
    if step.kind == StepKind.ENCODE:
        shift, scale, offset, low, high = constants
        repeated = x.repeat_interleave(step.width // step.inputs, -1)
        return ((repeated + shift) * scale + offset).clamp(low, high)
    if step.kind == StepKind.ADD:
        return x + _read(written, step.other, step.inputs)
    if step.kind == StepKind.MULTIPLY:
        return x * _read(written, step.other, step.inputs)
    if step.kind == StepKind.MEAN:
        return torch.unflatten(x, -1, (step.inputs // step.width, step.width)).mean(-2)
    if step.kind == StepKind.LAYER_NORM:
        weight, bias, eps = constants
        centred = x - x.mean(-1, keepdim=True)
        return centred * (centred.square().mean(-1, keepdim=True) + eps).rsqrt() * weight + bias
    return x.softmax(-1) if step.kind == StepKind.SOFTMAX else x.clone()


def _fake(x: Tensor, constants: Tensor, steps: list[int], inputs: int) -> Tensor:
    check_floating(x, "x")
    if x.dim() == 0 or x.shape[-1] != inputs:
        raise RuntimeError(f"x must have shape [..., {inputs}], not {list(x.shape)}")
    if constants.dtype != compute_dtype(x.dtype):
        raise RuntimeError(f"constants must have the dtype of x, {x.dtype}, not {constants.dtype}")
    if constants.device != x.device:
        raise RuntimeError("constants must be on the same device as x")
    check_shape(constants, "constants", [sum(map(Step.constant_count, read_steps(steps)))])
    return x.new_empty((*x.shape[:-1], steps[-1]))


def _backward(
    needs: Sequence[bool], grad: Tensor, x: Tensor, constants: Tensor, *rest: Any
) -> tuple[Tensor | None, ...]:
    """Differentiates the reference. Programs are for inference, so they have no backward kernel."""
    wide, forward = x.to(constants.dtype).contiguous(), cast(Any, reference)
    fixed = [] if needs[1] else [constants.contiguous()]
    with torch.autocast(x.device.type, enabled=False):
        varied = [wide] if fixed else [wide, constants.contiguous()]
        vjp: Any = torch.func.vjp(lambda *tensors: forward(*tensors, *fixed, *rest), *varied)[1]
        x_grad, *others = vjp(grad.to(constants.dtype), create_graph=True)
    return x_grad.to(x.dtype), *others


ROW_PROGRAM: Op[Tensor] = Op(
    "row_program(Tensor x, Tensor constants, int[] steps, int inputs) -> Tensor",
    fake=_fake,
    reference=reference,
    backward=_backward,
)
