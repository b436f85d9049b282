"""Scaled dot-product attention."""

import math
from typing import Any

import torch
from torch import Tensor

from sensorserve.ops import autocast
from sensorserve.ops.arguments import check_like, check_shape
from sensorserve.ops.registry import Op


def attention(
    q: Tensor, k: Tensor, v: Tensor, *, is_causal: bool = False, scale: float | None = None
) -> Tensor:
    """Computes softmax(scale * q k^T) v, without ever storing all the scores.

    q is [..., queries, depth], k [..., keys, depth] and v [..., keys, any]. The leading dimensions
    broadcast. `scale` defaults to depth^-0.5. With `is_causal`, query i sees keys 0 to i.
    """
    q, k, v = autocast.narrow(q, k, v)
    if min(q.dim(), k.dim(), v.dim()) >= 2 and not q.shape[:-2] == k.shape[:-2] == v.shape[:-2]:
        q, k, v = _broadcast(q, k, v)
    return _ATTENTION(q, k, v, scale, is_causal)[0]


def _broadcast(*tensors: Tensor) -> list[Tensor]:
    count = max(tensor.dim() for tensor in tensors) - 2
    shapes = [[1] * (count + 2 - t.dim()) + list(t.shape[:-2]) for t in tensors]
    leading = [next((s[d] for s in shapes if s[d] != 1), 1) for d in range(count)]
    for name, shape in zip("qkv", shapes, strict=True):
        if any(size not in (1, wanted) for size, wanted in zip(shape, leading, strict=True)):
            raise RuntimeError(
                f"{name} has leading dimensions {shape}, which do not broadcast to {leading}"
            )
    return [tensor.expand(*leading, -1, -1) for tensor in tensors]


def _fake(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    if q.dim() < 2 or q.shape[-1] == 0:
        raise RuntimeError(
            f"q must have shape [..., queries, depth] with depth at least 1, not {list(q.shape)}"
        )
    for name, tensor in (("k", k), ("v", v)):
        check_like(tensor, name, q, "q")
        if tensor.dim() != q.dim():
            raise RuntimeError(f"{name} must have as many dimensions as q")
    check_shape(k, "k", [*q.shape[:-2], k.shape[-2], q.shape[-1]])
    check_shape(v, "v", [*k.shape[:-1], v.shape[-1]])
    lse = q.new_empty(q.shape[:-1], dtype=torch.promote_types(q.dtype, torch.float32))
    return q.new_empty((*q.shape[:-1], v.shape[-1])), lse


def _scale(q: Tensor, scale: float | None) -> float:
    return q.shape[-1] ** -0.5 if scale is None else scale


def _weights(q: Tensor, k: Tensor, scale: float | None, causal: bool) -> tuple[Tensor, Tensor]:
    # The TorchScript exporter to ONNX knows neither `mT` nor `isneginf`.
    scores = q @ k.transpose(-2, -1) * _scale(q, scale)
    if causal:
        future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(1)
        scores = scores.masked_fill(future, -math.inf)
    fully_masked = (scores == -math.inf).all(-1, keepdim=True)  # Such a query gets zeros, not NaN.
    weights = scores.masked_fill(fully_masked, 0).softmax(-1).masked_fill(fully_masked, 0)
    return weights, scores.logsumexp(-1)


def _reference(q: Tensor, k: Tensor, v: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    weights, lse = _weights(q, k, *options)
    return weights @ v, lse


def _reference_gradients(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, _: Tensor, __: Tensor, *options: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the gradients of q, k and v.

    It ignores the saved output and log-sum-exp, so that autograd can differentiate it again.
    """
    weights, d_weights = _weights(q, k, *options)[0], grad @ v.mT
    centred = d_weights - (weights * d_weights).sum(-1, keepdim=True)
    d_scores = weights * centred * _scale(q, options[0])
    return d_scores @ k, d_scores.mT @ q, weights.mT @ grad


_ATTENTION_BACKWARD: Op[tuple[Tensor, Tensor, Tensor]] = Op(
    "attention_backward(Tensor grad, Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, "
    "float? scale, bool causal) -> (Tensor, Tensor, Tensor)",
    fake=lambda grad, q, k, v, *_: tuple(tensor.new_empty(tensor.shape) for tensor in (q, k, v)),
    reference=_reference_gradients,
)
_ATTENTION: Op[tuple[Tensor, Tensor]] = Op(
    "attention(Tensor q, Tensor k, Tensor v, float? scale, bool causal) -> (Tensor, Tensor)",
    fake=_fake,
    reference=_reference,
    keep=lambda results, q, k, v, *options: ((q, k, v, *results), options),
    backward=lambda _, grad, *saved: _ATTENTION_BACKWARD(grad, *saved),
)
