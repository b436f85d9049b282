"""Defines the private sums behind reduced losses and the gradients of broadcast inputs."""

from collections.abc import Sequence
from math import prod

from torch import Tensor

from sensorserve.ops.arguments import check_floating
from sensorserve.ops.registry import Op


def reduce_all(x: Tensor, *, mean: bool) -> Tensor:
    """Returns the sum or the mean of every element."""
    return _SUM_MIDDLE(x.reshape(1, -1, 1), mean).reshape(())


def sum_to(x: Tensor, shape: Sequence[int]) -> Tensor:
    """Sums x down to `shape`, over the dimensions that broadcasting added or expanded."""
    added = x.dim() - len(shape)
    dims = [d for d in range(x.dim()) if d < added or (shape[d - added] == 1 and x.shape[d] != 1)]
    if not dims:
        return x
    first, end = dims[0], dims[0] + len(dims)
    x = x.movedim(dims, list(range(first, end)))  # A copy follows only if they were apart.
    sizes = prod(x.shape[:first]), prod(x.shape[first:end]), prod(x.shape[end:])
    return _SUM_MIDDLE(x.reshape(sizes), False).reshape(shape)


def _fake(x: Tensor, mean: bool) -> Tensor:
    check_floating(x, "x")
    outer, _, inner = x.shape
    return x.new_empty((outer, inner))


def _backward(_: Sequence[bool], grad: Tensor, length: int, mean: bool) -> tuple[Tensor]:
    return ((grad / length if mean else grad)[:, None].expand(-1, length, -1),)


_SUM_MIDDLE: Op[Tensor] = Op(
    "sum_middle(Tensor x, bool mean) -> Tensor",
    fake=_fake,
    reference=lambda x, mean: x.mean(1) if mean else x.sum(1),
    keep=lambda _, x, mean: ((), (x.shape[1], mean)),
    backward=_backward,
)
