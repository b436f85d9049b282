"""Defines the op `plan`, which is private."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, cast

import torch
from torch import Tensor

from sensorserve.ops.arguments import check_floating
from sensorserve.ops.plan.reference import Reference
from sensorserve.ops.registry import Op

_prepared = lru_cache(maxsize=32)(Reference)


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """Returns the dtype that the constants must have, for rows of this one."""
    return torch.promote_types(dtype, torch.float32)


def reference(x: Tensor, constants: Tensor, code: Sequence[int]) -> Tensor:
    """Computes `plan` in plain PyTorch."""
    return _prepared(tuple(map(int, code)))(x, constants)


def _fake(x: Tensor, constants: Tensor, code: list[int]) -> Tensor:
    check_floating(x, "x")
    inputs, outputs = code[:2]
    if x.dim() == 0 or x.shape[-1] != inputs:
        raise RuntimeError(f"x must have shape [..., {inputs}], not {list(x.shape)}")
    if constants.dtype != compute_dtype(x.dtype):
        raise RuntimeError(f"constants must have the dtype of x, {x.dtype}, not {constants.dtype}")
    if constants.device != x.device:
        raise RuntimeError("constants must be on the same device as x")
    return x.new_empty((*x.shape[:-1], outputs))


def _backward(
    needs: Sequence[bool], grad: Tensor, x: Tensor, constants: Tensor, *rest: Any
) -> tuple[Tensor | None, ...]:
    """Differentiates the reference. Plans are for inference, so they have no backward kernel."""
    wide, forward = x.to(constants.dtype).contiguous(), cast(Any, reference)
    fixed = [] if needs[1] else [constants.contiguous()]
    with torch.autocast(x.device.type, enabled=False):
        varied = [wide] if fixed else [wide, constants.contiguous()]
        vjp: Any = torch.func.vjp(lambda *tensors: forward(*tensors, *fixed, *rest), *varied)[1]
        x_grad, *others = vjp(grad.to(constants.dtype), create_graph=True)
    return x_grad.to(x.dtype), *others


PLAN: Op[Tensor] = Op(
    "plan(Tensor x, Tensor constants, int[] code) -> Tensor",
    fake=_fake,
    reference=reference,
    backward=_backward,
)
