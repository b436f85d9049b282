"""Describes `bmm`, `attention` and `linear_act` for the op table."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from sensorserve import ops
from sensorserve.ops.activations import NAMES, activation_code
from sensorserve.ops.matmul import linear_reference
from sensorserve.ops.opinfo.info import OpInfo, Sample, TensorMaker


def product(make: TensorMaker, batches: int, m: int, k: int, n: int) -> Sample:
    """Returns arguments for `bmm`, scaled so that the results stay near 1."""
    return Sample(make(batches, m, k), make(batches, k, n, scale=max(k, 1) ** -0.5))


def _bmm_samples(make: TensorMaker) -> Iterator[Sample]:
    for sizes in ((3, 23, 7, 37), (5, 8, 8, 8), (1, 1, 1, 1), (2, 3, 0, 4), (1, 125, 3, 259)):
        yield product(make, *sizes)
    yield product(make, 2, 3, 2100, 5)  # Taken in parts.
    yield product(make, 1, 13, 270, 128)
    yield Sample(make(2, 19, 67).mT, make(2, 33, 19, scale=0.2).mT)
    yield Sample(make(1, 5, 18)[..., ::2].expand(3, -1, -1), make(3, 9, 12)[..., ::3])


def _attention_sample(
    make: TensorMaker, leading: tuple[int, ...], *sizes: int, **options: Any
) -> Sample:
    queries, keys, depth, value_depth = sizes
    shapes = ((queries, depth), (keys, depth), (keys, value_depth))
    return Sample(*(make(*leading, *shape) for shape in shapes), **options)


def _attention_samples(make: TensorMaker) -> Iterator[Sample]:
    yield _attention_sample(make, (2,), 19, 23, 7, 5)
    yield _attention_sample(make, (), 70, 101, 5, 3, scale=0.9)
    yield _attention_sample(make, (1, 1), 131, 131, 3, 4, is_causal=True)
    yield _attention_sample(make, (2,), 9, 4, 67, 69, is_causal=True)
    yield _attention_sample(make, (), 3, 70, 1, 1, is_causal=True)
    yield Sample(make(2, 3, 5, 4), make(2, 1, 6, 4), make(6, 2))


def _linear_sample(
    make: TensorMaker, leading: tuple[int, ...], inputs: int, outputs: int, activation: str
) -> Sample:
    weight = make(outputs, inputs, scale=inputs**-0.5)
    return Sample(make(*leading, inputs), weight, make(outputs), activation)


def _linear_samples(make: TensorMaker) -> Iterator[Sample]:
    for activation in NAMES:
        yield _linear_sample(make, (23,), 9, 37, activation)
    yield _linear_sample(make, (), 261, 3, "elu")
    yield _linear_sample(make, (5, 25), 4, 259, "silu")
    yield Sample(make(3, 17), make(17, 5).t(), None, "silu")


def _linear_act(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str) -> Tensor:
    return linear_reference(x, weight, bias, activation_code(activation))


OP_INFOS = (
    OpInfo(
        "bmm",
        ops.bmm,
        torch.bmm,
        _bmm_samples,
        lambda make: [product(make, 2, 2, 3, 4)],
        lambda make, rows: product(make, rows, 100, 50, 100),
        benchmark_rows=16,
        flops=lambda sample: 2 * sample.args[0].numel() * sample.args[1].shape[-1],
        autocast="narrow",
    ),
    OpInfo(
        "attention",
        ops.attention,
        functional.scaled_dot_product_attention,
        _attention_samples,
        lambda make: [
            _attention_sample(make, (), 2, 3, 2, 3),
            _attention_sample(make, (2,), 3, 2, 2, 2, is_causal=True),
        ],
        lambda make, rows: _attention_sample(make, (rows, 4), 256, 256, 64, 64),
        benchmark_rows=8,
        flops=lambda sample: 4 * sample.args[0].numel() * sample.args[1].shape[-2],
        autocast="narrow",
    ),
    OpInfo(
        "linear_act",
        ops.linear_act,
        _linear_act,
        _linear_samples,
        lambda make: [_linear_sample(make, (2,), 3, 2, activation) for activation in NAMES[:3]],
        lambda make, rows: _linear_sample(make, (rows,), 256, 256, "silu"),
        autocast="narrow",
        triton=True,
        flops=lambda sample: 2 * sample.args[0].numel() * len(sample.args[1]),
    ),
)
