"""Describes the activations, `add` and the focal losses for the op table."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from sensorserve import ops
from sensorserve.ops.elementwise import GELU_TANH
from sensorserve.ops.opinfo.info import OpInfo, Sample, TensorMaker

_Function = Callable[..., Tensor]


def _activation_info(
    name: str, function: _Function, reference: _Function, *, triton: bool = False, **options: Any
) -> OpInfo:
    """Describes an activation. `options` are scalar arguments to try beside the defaults."""

    def samples(make: TensorMaker) -> Iterator[Sample]:
        for shape in ((83, 7), (), (1,), (3, 1031)):
            yield Sample(make(*shape, scale=4))
        yield Sample(make(5, 9, 6, scale=20).permute(2, 0, 1)[::2], **options)
        yield Sample(make(141001))  # Threads on a CPU.

    return OpInfo(
        name,
        function,
        reference,
        samples,
        lambda make: [Sample(make(2, 5, scale=2), **options)],
        lambda make, rows: Sample(make(rows, 256)),
        triton=triton,
    )


def _add_samples(make: TensorMaker) -> Iterator[Sample]:
    yield Sample(make(83, 7), make(7))
    yield Sample(make(3, 1031), make(3, 1031))
    yield Sample(make(), make(5))
    yield Sample(make(37, 1), make(1, 301))
    yield Sample(make(4, 1, 5, 1), make(3, 5, 7).flip(0))
    yield Sample(make(9, 40).t(), make(40, 9))
    yield Sample(make(2, 1, 2, 1, 2, 1, 2), make(3, 1, 3, 1, 3, 1))  # Too many to index directly.
    yield Sample(make(1100, 19), make(19))  # Its gradient's sum is taken in parts.
    yield Sample(make(140, 3, 2), make(140, 1, 2))  # Its gradient is many short sums.
    yield Sample(make(2, 0, 3), make(2, 1, 3))


def _focal_info(name: str, function: _Function, entropy: _Function, logits: bool) -> OpInfo:
    def reference(
        x: Tensor, targets: Tensor, gamma: float = 2.0, alpha: float = 0.25, reduction: str = "none"
    ) -> Tensor:
        miss = ((x.sigmoid() if logits else x) - targets).abs()
        alpha_t = (1 - alpha) + (2 * alpha - 1) * targets
        losses: Tensor = alpha_t * miss.pow(gamma) * entropy(x, targets, reduction="none")
        return losses if reduction == "none" else getattr(losses, reduction)()

    def sample(make: TensorMaker, *shape: int, **options: Any) -> Sample:
        x = make(*shape, scale=2)
        x = x if logits else x.sigmoid().clamp(0.01, 0.99)
        return Sample(x, (make(*shape) > 0).to(x.dtype), **options)

    def small(make: TensorMaker) -> Iterator[Sample]:
        yield sample(make, 2, 5)
        yield sample(make, 7, gamma=0.0, alpha=0.5, reduction="sum")
        yield sample(make, 2, 3, gamma=0.5, alpha=0.6, reduction="mean")

    def samples(make: TensorMaker) -> Iterator[Sample]:
        yield sample(make, 83, 7)
        yield sample(make, 1031, gamma=3.5, alpha=0.9)
        yield sample(make, 9001, reduction="mean")
        yield from small(make)

    def batch(make: TensorMaker, rows: int) -> Sample:
        return sample(make, rows, 256)

    return OpInfo(
        name, function, reference, samples, small, batch, differentiable=1, autocast="widen"
    )


OP_INFOS = (
    _activation_info("relu", ops.relu, functional.relu, triton=True),
    _activation_info("elu", ops.elu, functional.elu, triton=True, alpha=0.3),
    _activation_info("silu", ops.silu, functional.silu, triton=True),
    _activation_info("sigmoid", ops.sigmoid, torch.sigmoid),
    _activation_info("tanh", ops.tanh, torch.tanh),
    _activation_info("gelu", ops.gelu, functional.gelu),
    _activation_info("gelu_tanh", lambda x: ops.gelu(x, "tanh"), GELU_TANH.reference),
    OpInfo(
        "add",
        ops.add,
        torch.add,
        _add_samples,
        lambda make: [Sample(make(2, 3), make(2, 3)), Sample(make(2, 1, 3), make(4, 1))],
        lambda make, rows: Sample(make(rows, 256), make(rows, 256)),
    ),
    _focal_info("focal_loss", ops.focal_loss, functional.binary_cross_entropy, logits=False),
    _focal_info(
        "focal_loss_with_logits",
        ops.focal_loss_with_logits,
        functional.binary_cross_entropy_with_logits,
        logits=True,
    ),
)
