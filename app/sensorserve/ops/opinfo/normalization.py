"""Describes `logsumexp`, `softmax` and `layer_norm` for the op table."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from sensorserve import ops
from sensorserve.ops.opinfo.info import OpInfo, Sample, TensorMaker

# Ragged, narrower than a vector, one value, and long enough for a whole CUDA block.
_SHAPES = ((19, 83), (5, 2, 3), (4, 1), (3, 4133))


def _softmax_samples(make: TensorMaker) -> Iterator[Sample]:
    for shape in _SHAPES:
        yield Sample(make(*shape, scale=3), -1)
    yield Sample(make(9, 33, scale=100), 1)
    yield Sample(make(7, 35, 3), 1)
    yield Sample(make(), 0)


def _logsumexp_samples(make: TensorMaker) -> Iterator[Sample]:
    yield from _softmax_samples(make)
    yield Sample(make(3, 4, 5, 6), (2, 0), keepdim=True)
    yield Sample(make(3, 4, 5), (0, 1, -1))


def _layer_norm(x: Tensor, **options: Any) -> Tensor:
    return functional.layer_norm(x, x.shape[-1:], **options)


def _affine_sample(make: TensorMaker, *shape: int) -> Sample:
    return Sample(make(*shape), weight=make(shape[-1]), bias=make(shape[-1]))


def _layer_norm_samples(make: TensorMaker) -> Iterator[Sample]:
    for shape in _SHAPES:
        yield _affine_sample(make, *shape)
    yield Sample(make(9, 33) + 100)
    yield Sample(make(40), weight=make(40), eps=0.1)
    yield Sample(make(2, 40), bias=make(40))


OP_INFOS = (
    OpInfo(
        "logsumexp",
        ops.logsumexp,
        torch.logsumexp,
        _logsumexp_samples,
        lambda make: [Sample(make(2, 5), 1), Sample(make(2, 3, 2), (0, 2), keepdim=True)],
        lambda make, rows: Sample(make(rows, 256), -1),
        autocast="widen",
    ),
    OpInfo(
        "softmax",
        ops.softmax,
        torch.softmax,
        _softmax_samples,
        lambda make: [Sample(make(2, 5), 1), Sample(make(3, 2), 0)],
        lambda make, rows: Sample(make(rows, 256), -1),
        autocast="widen",
    ),
    OpInfo(
        "layer_norm",
        ops.layer_norm,
        _layer_norm,
        _layer_norm_samples,
        lambda make: [Sample(make(2, 5), eps=0.1), _affine_sample(make, 3, 4)],
        lambda make, rows: _affine_sample(make, rows, 256),
        autocast="widen",
    ),
)
