"""Describes `fused_mlp` for the op table."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

from torch import Tensor

from sensorserve.ops.activations import NAMES, activation_code
from sensorserve.ops.mlp.fused import FUSED_MLP, fused_mlp
from sensorserve.ops.opinfo.info import OpInfo, Sample, TensorMaker


def network(make: TensorMaker, rows: int, widths: Sequence[int], activation: str) -> Sample:
    """Returns arguments for `fused_mlp`, scaled so that values stay near 1 in every layer."""
    weights = [make(outputs, inputs, scale=inputs**-0.5) for inputs, outputs in pairwise(widths)]
    biases = [make(outputs, scale=0.5) for outputs in widths[1:]]
    return Sample(make(rows, widths[0]), weights, biases, activation)


def _reference(x: Tensor, weights: list[Tensor], biases: list[Tensor], activation: str) -> Any:
    return FUSED_MLP.reference(x, weights, biases, activation_code(activation), False)


def samples(make: TensorMaker) -> Iterator[Sample]:
    """Yields networks that reach every path through the kernels."""
    for activation in NAMES:
        yield network(make, 83, (9, 37, 19, 5), activation)
    for rows in (1, 2, 3, 7, 15, 23):
        yield network(make, rows, (7, 35, 3), "silu")
    yield network(make, 5, (1, 1), "relu")
    yield network(make, 33, (5,) * 17, "elu")
    yield network(make, 3, (1024, 3, 1024, 2), "silu")
    yield network(make, 70, (3, 131, 67), "elu")
    yield network(make, 8501, (4, 8, 2), "silu")  # Threads on a CPU, the tallest tile on a GPU.
    yield network(make, 1301, (2, 93, 2), "elu")  # Patches of 4 x 4 on an H100.
    yield network(make, 4301, (1, 97, 1), "silu")  # And of 8 x 8.


def gradient_samples(make: TensorMaker) -> Iterator[Sample]:
    """Yields networks that are small enough for gradcheck."""
    for activation in ("relu", "elu", "silu"):
        yield network(make, 3, (3, 5, 4, 2), activation)


def batch(make: TensorMaker, rows: int) -> Sample:
    """Returns a typical network with this many rows."""
    return network(make, rows, (9, 64, 64, 2), "silu")


OP_INFOS = (
    OpInfo(
        "fused_mlp",
        fused_mlp,
        _reference,
        samples,
        gradient_samples,
        batch,
        autocast="narrow",
        flops=lambda sample: 2 * len(sample.args[0]) * sum(map(Tensor.numel, sample.args[1])),
    ),
)
