"""`packed_mlp`: the same kernels, with all parameters in one tensor, which is cheaper to pass.

It is private. `compile_for_inference` puts it in the place of `fused_mlp`.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from sensorserve.ops.mlp import reference
from sensorserve.ops.mlp.arguments import check_layers, check_like_x
from sensorserve.ops.registry import define, define_gradient


def pack(weights: Sequence[Tensor], biases: Sequence[Tensor]) -> tuple[Tensor, list[int]]:
    """The flat parameters, and the width of the input and of each layer."""
    flat = [tensor.reshape(-1) for layer in zip(weights, biases, strict=True) for tensor in layer]
    return torch.cat(flat), [weights[0].shape[1], *(weight.shape[0] for weight in weights)]


def _unpack(parameters: Tensor, widths: Sequence[int]) -> tuple[list[Tensor], list[Tensor]]:
    shapes = [(outputs, inputs) for inputs, outputs in pairwise(widths)]
    sizes = [size for outputs, inputs in shapes for size in (outputs * inputs, outputs)]
    if parameters.shape != (sum(sizes),):
        raise RuntimeError(
            f"parameters must have shape [{sum(sizes)}], not {list(parameters.shape)}"
        )
    parts = parameters.split(sizes)
    weights = [part.reshape(shape) for part, shape in zip(parts[::2], shapes, strict=True)]
    return weights, list(parts[1::2])


def packed_reference(
    x: Tensor, parameters: Tensor, widths: Sequence[int], code: int, activate_input: bool
) -> Tensor:
    return reference.forward(x, *_unpack(parameters, widths), code, activate_input)


def _fake(x: Tensor, parameters: Tensor, widths: list[int], *_: Any) -> Tensor:
    check_like_x(parameters, x, "parameters")
    if x.dim() and x.shape[-1] != widths[0]:
        raise RuntimeError(f"x must have shape [..., {widths[0]}], not {list(x.shape)}")
    check_layers(x, *_unpack(parameters, widths))
    return x.new_empty((*x.shape[:-1], widths[-1]))


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, parameters, ctx.widths, *ctx.options = inputs
    ctx.save_for_backward(x, parameters)


def _backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    x, parameters = ctx.saved_tensors
    x_grad, *layers = reference.backward(grad, x, *_unpack(parameters, ctx.widths), *ctx.options)
    return x_grad, pack(*layers)[0], None, None, None


PACKED_MLP = define(
    "packed_mlp(Tensor x, Tensor parameters, int[] widths, int activation, bool activate_input)"
    " -> Tensor",
    fake=_fake,
    reference=packed_reference,
)
define_gradient(PACKED_MLP, _backward, _setup_context)
