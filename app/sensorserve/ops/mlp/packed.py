"""`packed_mlp`: the same kernels, with all parameters in one tensor, which is cheaper to pass.

It is private. `compile_for_inference` puts it in the place of `fused_mlp`.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from sensorserve.ops.arguments import check_like, check_shape
from sensorserve.ops.mlp import reference
from sensorserve.ops.mlp.arguments import check_layers
from sensorserve.ops.mlp.fused import FUSED_MLP_BACKWARD
from sensorserve.ops.registry import Op


def pack(weights: Sequence[Tensor], biases: Sequence[Tensor]) -> tuple[Tensor, list[int]]:
    """Returns all the parameters as one flat tensor, and the widths of the input and each layer."""
    flat = [tensor.reshape(-1) for layer in zip(weights, biases, strict=True) for tensor in layer]
    return torch.cat(flat), [weights[0].shape[1], *(weight.shape[0] for weight in weights)]


def _unpack(parameters: Tensor, widths: Sequence[int]) -> tuple[list[Tensor], list[Tensor]]:
    shapes = [(outputs, inputs) for inputs, outputs in pairwise(widths)]
    sizes = [size for outputs, inputs in shapes for size in (outputs * inputs, outputs)]
    check_shape(parameters, "parameters", [sum(sizes)])
    parts = parameters.split(sizes)
    weights = [part.reshape(shape) for part, shape in zip(parts[::2], shapes, strict=True)]
    return weights, list(parts[1::2])


def packed_reference(
    x: Tensor, parameters: Tensor, widths: Sequence[int], code: int, activate_input: bool
) -> Tensor:
    return reference.forward(x, *_unpack(parameters, widths), code, activate_input)


def _fake(x: Tensor, parameters: Tensor, widths: list[int], *_: Any) -> Tensor:
    check_like(parameters, "parameters", x, "x")
    if x.dim() and x.shape[-1] != widths[0]:
        raise RuntimeError(f"x must have shape [..., {widths[0]}], not {list(x.shape)}")
    check_layers(x, *_unpack(parameters, widths))
    return x.new_empty((*x.shape[:-1], widths[-1]))


def _backward(
    _: Sequence[bool], grad: Tensor, x: Tensor, parameters: Tensor, widths: list[int], *options: Any
) -> tuple[Tensor, Tensor]:
    *layers, x_grad = FUSED_MLP_BACKWARD(grad, x, *_unpack(parameters, widths), *options, True)
    return x_grad, pack(layers[::2], layers[1::2])[0]


PACKED_MLP: Op[Tensor] = Op(
    "packed_mlp(Tensor x, Tensor parameters, int[] widths, int activation, bool activate_input)"
    " -> Tensor",
    fake=_fake,
    reference=packed_reference,
    backward=_backward,
)
