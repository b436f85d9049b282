"""A whole MLP in one Triton kernel, on tensor cores.

TF32x3 splits each float32 into two TF32 values and adds three products, which keeps nearly all of
its digits.
"""

import torch
import triton
from torch import Tensor
from torch.nn import functional

from sensorserve.ops.plan.steps import Plan, unpack_layer
from sensorserve.ops.triton.kernels import mlp_kernel

ROWS = 64


def _tile(size: int) -> int:
    return max(16, int(triton.next_power_of_2(size)))


class FusedMlp:
    """Runs a plan that is a chain of two or more linear steps, with one activation."""

    def __init__(self, plan: Plan) -> None:
        steps, layers = plan.steps, []
        for y, (length, (address,)), *_ in (step.operands for step in steps):
            layers.append(unpack_layer(plan.constants[~address:][:length], y.length))
        hidden = _tile(max(len(bias) for _, bias in layers[:-1]))
        sizes = [_tile(steps[0].size), *[hidden] * (len(steps) - 1), _tile(plan.outputs)]
        parts = []  # Each layer, padded with zeros: [inputs, outputs] weights, and then the bias.
        for (weight, bias), inputs, outputs in zip(layers, sizes, sizes[1:], strict=False):
            padding = 0, outputs - len(bias), 0, inputs - weight.shape[1]
            parts.append(functional.pad(weight.t(), padding).flatten())
            parts.append(functional.pad(bias, padding[:2]))
        self._constants, self._outputs = torch.cat(parts), plan.outputs
        self._shape = (
            *(plan.inputs, steps[0].size, plan.outputs),
            *(sizes[0], hidden, sizes[-1], len(steps), steps[0].function, ROWS),
        )

    def __call__(self, x: Tensor) -> Tensor:
        """Runs the network on x, which is [rows, inputs]."""
        y = x.new_empty(len(x), self._outputs)
        grid = (triton.cdiv(len(x), ROWS),)
        mlp_kernel[grid](x.contiguous(), self._constants, y, len(x), *self._shape)
        return y
