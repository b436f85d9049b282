"""Defines `logsumexp`, `softmax` and `layer_norm`, whose kernels work on the last dimension."""

import operator
from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from sensorserve.ops import autocast
from sensorserve.ops.arguments import check_floating, check_like, check_shape
from sensorserve.ops.registry import Op


def logsumexp(x: Tensor, dim: int | Sequence[int], keepdim: bool = False) -> Tensor:
    """Returns log(sum(exp(x))) over one dimension or several, without overflow."""
    (x,) = autocast.widen(x)
    dims = [_wrap_dim(x, d) for d in (dim if isinstance(dim, (tuple, list)) else [dim])]
    if not dims or len(set(dims)) < len(dims):
        raise RuntimeError(f"dim must name at least one dimension, and none twice, not {dim}")
    if dims == [x.dim() - 1] and not keepdim:
        return LOGSUMEXP(x)
    if x.dim() == 0:
        return LOGSUMEXP(x.reshape(1))
    kept = [d for d in range(x.dim()) if d not in dims]
    shape = [*(x.shape[d] for d in kept), prod([x.shape[d] for d in dims])]
    result = LOGSUMEXP(x.permute(*kept, *sorted(dims)).reshape(shape))
    if keepdim:
        return result.reshape([1 if d in dims else x.shape[d] for d in range(x.dim())])
    return result


def softmax(x: Tensor, dim: int = -1) -> Tensor:
    """Returns exp(x) / sum(exp(x)) over one dimension, without overflow."""
    (x,) = autocast.widen(x)
    dim = _wrap_dim(x, dim)
    if dim == x.dim() - 1:
        return SOFTMAX(x)
    if x.dim() == 0:
        return SOFTMAX(x.reshape(1)).reshape(())
    return SOFTMAX(x.transpose(dim, -1)).transpose(dim, -1).contiguous()


def layer_norm(
    x: Tensor, *, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """Normalises the last dimension to mean 0 and variance 1, then applies weight and bias."""
    return LAYER_NORM(*autocast.widen(x, weight, bias), eps)


def _wrap_dim(x: Tensor, dim: Any) -> int:
    count, dim = max(x.dim(), 1), operator.index(dim)  # A plain int, even while tracing.
    if not -count <= dim < count:
        raise IndexError(f"dim must be between {-count} and {count - 1}, not {dim}")
    return int(dim % count)


def _fake_like(x: Tensor) -> Tensor:
    check_floating(x, "x")
    if x.dim() == 0:
        raise RuntimeError("x must have at least one dimension")
    return x.new_empty(x.shape)


_LOGSUMEXP_BACKWARD: Op[Tensor] = Op(
    "logsumexp_backward(Tensor grad, Tensor x) -> Tensor",
    fake=lambda _, x: _fake_like(x),
    reference=lambda grad, x: grad[..., None] * (x - x.logsumexp(-1, keepdim=True)).exp(),
)
LOGSUMEXP: Op[Tensor] = Op(
    "logsumexp(Tensor x) -> Tensor",
    fake=lambda x: _fake_like(x).new_empty(x.shape[:-1]),
    reference=lambda x: x.logsumexp(-1),
    backward=lambda _, grad, x: (_LOGSUMEXP_BACKWARD(grad, x),),
)

_SOFTMAX_BACKWARD: Op[Tensor] = Op(
    "softmax_backward(Tensor grad, Tensor y) -> Tensor",
    fake=lambda _, y: _fake_like(y),
    reference=lambda grad, y: y * (grad - (grad * y).sum(-1, keepdim=True)),
)
SOFTMAX: Op[Tensor] = Op(
    "softmax(Tensor x) -> Tensor",
    fake=_fake_like,
    reference=lambda x: x.softmax(-1),
    keep=lambda y, _: ((y,), ()),
    backward=lambda _, grad, y: (_SOFTMAX_BACKWARD(grad, y),),
)


def _layer_norm_fake(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    result = _fake_like(x)
    for name, tensor in (("weight", weight), ("bias", bias)):
        if tensor is not None:
            check_like(tensor, name, x, "x")
            check_shape(tensor, name, x.shape[-1:])
    return result


def _layer_norm_reference(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    y = functional.layer_norm(x, x.shape[-1:], eps=eps)
    y = y if weight is None else y * weight
    return y if bias is None else y + bias


def _layer_norm_gradients(
    grad: Tensor, x: Tensor, weight: Tensor | None, eps: float, for_parameters: bool
) -> list[Tensor]:
    """Returns the gradient of x, followed by those of the weight and bias if `for_parameters`."""
    centred = x - x.mean(-1, keepdim=True)
    inverse_std = torch.rsqrt(centred.square().mean(-1, keepdim=True) + eps)
    normalised = centred * inverse_std
    scaled = grad if weight is None else grad * weight
    projection = (scaled * normalised).mean(-1, keepdim=True)
    x_grad = (scaled - scaled.mean(-1, keepdim=True) - normalised * projection) * inverse_std
    if not for_parameters:
        return [x_grad]
    shape = prod(x.shape[:-1]), x.shape[-1]
    return [x_grad, (grad * normalised).reshape(shape).sum(0), grad.reshape(shape).sum(0)]


def _layer_norm_backward_fake(
    grad: Tensor, x: Tensor, weight: Tensor | None, eps: float, for_parameters: bool
) -> list[Tensor]:
    return [_fake_like(x), *(x.new_empty(x.shape[-1:]) for _ in range(2 if for_parameters else 0))]


def _layer_norm_backward(
    needs: Sequence[bool], grad: Tensor, x: Tensor, weight: Any, bias: Any, eps: float
) -> tuple[Tensor | None, ...]:
    grads = _LAYER_NORM_BACKWARD(grad, x, weight, eps, needs[1] or needs[2])
    return tuple(grads[i] if needs[i] else None for i in range(3))


_LAYER_NORM_BACKWARD: Op[list[Tensor]] = Op(
    "layer_norm_backward(Tensor grad, Tensor x, Tensor? weight, float eps, bool for_parameters)"
    " -> Tensor[]",
    fake=_layer_norm_backward_fake,
    reference=_layer_norm_gradients,
)
LAYER_NORM: Op[Tensor] = Op(
    "layer_norm(Tensor x, Tensor? weight, Tensor? bias, float eps) -> Tensor",
    fake=_layer_norm_fake,
    reference=_layer_norm_reference,
    backward=_layer_norm_backward,
)
