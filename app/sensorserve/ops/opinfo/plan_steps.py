"""Describes a plan's steps for the op table, each beside PyTorch's own layer.

A sample is x, a plan's two arguments, and then the layer's weights, which only the reference reads.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from sensorserve.ops.opinfo.info import OpInfo, Sample, TensorMaker
from sensorserve.ops.opinfo.plans import flops, run_plan
from sensorserve.ops.opinfo.random_plans import PlanMaker
from sensorserve.ops.opinfo.trees import TREE_INFO
from sensorserve.ops.plan.expressions import Ids
from sensorserve.ops.plan.functions import Cell
from sensorserve.ops.plan.steps import Reduction

_HEADS, _TAPS, _ENTRIES = 2, 3, 20
# Adds a layer of this width over `plan.x`, and returns its output and its weights.
_Layer = Callable[[PlanMaker, int], tuple[Ids, list[Tensor]]]


def _weights(plan: PlanMaker, *shapes: tuple[int, ...]) -> list[Tensor]:
    return [plan.make(*shape, scale=shapes[0][1] ** -0.5 / 2) for shape in shapes]


def _scan(plan: PlanMaker, width: int) -> tuple[Ids, list[Tensor]]:
    gates = 3 * width
    weights = _weights(plan, (gates, plan.x.shape[1]), (gates, width), (gates,), (gates,))
    y = plan.scan(Cell.GRU, plan.linear(plan.x, *weights[::2]), weights[1], weights[3], None)
    return y[-1], weights


def _gru(x: Tensor, *weights: Tensor) -> Tensor:
    start = x.new_zeros(1, x.shape[0], weights[1].shape[1])
    # cuDNN wants the weights in one piece of memory, and a training call if there is a gradient.
    parts = torch.split(torch.cat([w.flatten() for w in weights]), [w.numel() for w in weights])
    together = [part.view_as(weight) for part, weight in zip(parts, weights, strict=True)]
    return torch.gru(x, start, together, True, 1, 0.0, True, False, True)[1][0]


def _convolution(plan: PlanMaker, width: int) -> tuple[Ids, list[Tensor]]:
    weight, bias = _weights(plan, (width, plan.x.shape[1], _TAPS), (width,))
    x = np.pad(plan.x, ((1, 1), (0, 0)), constant_values=plan.ids(0.0))
    taps = x[np.arange(len(plan.x))[:, None] + np.arange(_TAPS)].reshape(len(plan.x), -1)
    return plan.linear(taps, weight.mT.flatten(1), bias), [weight, bias]


def _conv1d(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return functional.conv1d(x.mT, weight, bias, padding=1).mT


def _pooling(plan: PlanMaker, width: int) -> tuple[Ids, list[Tensor]]:
    largest = plan.reduce(plan.x.reshape(-1, 2, plan.x.shape[1]), 1, Reduction.MAXIMUM)
    return plan.reduce(largest, 0, Reduction.SUM, len(largest)), []


def _pools(x: Tensor) -> Tensor:
    return torch.unflatten(x, 1, (-1, 2)).amax(2).mean(1)


def _attention(plan: PlanMaker, width: int) -> tuple[Ids, list[Tensor]]:
    heads = plan.x.reshape(len(plan.x), _HEADS, -1)
    visible = np.arange(len(heads)) + 1
    return plan.attention(heads, heads[::-1], heads, heads.shape[2] ** -0.5, visible), []


def _gather(plan: PlanMaker, width: int) -> tuple[Ids, list[Tensor]]:
    (table,) = _weights(plan, (_ENTRIES, width))
    index = plan.encode(plan.map("floor", plan.x[:, 0]), shift=9, low=0, high=_ENTRIES - 1)
    return plan.map("mul", plan.gather(plan.ids(table), index), plan.x[:, 1:2]), [table]


def _embedding(x: Tensor, table: Tensor) -> Tensor:
    index = (x[..., 0].floor() + 9).clamp(0, _ENTRIES - 1).long()
    return functional.embedding(index, table) * x[..., 1:2]


def _causal_attention(x: Tensor) -> Tensor:
    heads = torch.unflatten(x, 2, (_HEADS, -1)).transpose(1, 2)
    y = functional.scaled_dot_product_attention(heads, heads.flip(2), heads, is_causal=True)
    return y.transpose(1, 2)


def _info(name: str, layer: _Layer, stock: Callable[..., Tensor], channels: int = 8) -> OpInfo:
    """Describes a layer over windows that are timed with this many channels."""

    def sample(make: TensorMaker, rows: int, times: int, channels: int, width: int) -> Sample:
        plan = PlanMaker(make, times, channels)
        output, weights = layer(plan, width)
        return Sample(*plan.sample(make(rows, plan.x.size), output).args, times, *weights)

    def reference(x: Tensor, constants: Tensor, code: Any, times: int, *weights: Tensor) -> Tensor:
        return stock(x.unflatten(1, (times, -1)), *weights).flatten(1)

    return OpInfo(
        name,
        lambda x, constants, code, *_: run_plan(x, constants, code),
        reference,
        lambda make: [sample(make, 7, 10, 8, 19)],
        lambda make: [sample(make, 1, 2, 2, 2)],
        lambda make, rows: sample(make, rows, 32, channels, 32),
        benchmark_rows=64,
        differentiable=1,
        inductor=name != "scan",
        flops=flops if name in ("scan", "convolution", "window_attention") else None,
    )


OP_INFOS = (
    _info("scan", _scan, _gru),
    _info("convolution", _convolution, _conv1d),
    _info("pooling", _pooling, _pools, channels=32),
    _info("window_attention", _attention, _causal_attention, channels=32),
    _info("gather", _gather, _embedding, channels=2),
    TREE_INFO,
)
