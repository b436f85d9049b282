"""Binary focal loss."""

import torch
from torch import Tensor
from torch.nn import functional

from sensorserve.ops import autocast
from sensorserve.ops.arguments import check_shape
from sensorserve.ops.elementwise import define_formula
from sensorserve.ops.registry import Op
from sensorserve.ops.sums import total


def focal_loss(
    probabilities: Tensor,
    targets: Tensor,
    *,
    gamma: float = 2.0,
    alpha: float = 0.25,
    reduction: str = "none",
) -> Tensor:
    """alpha_t * (1 - p_t)^gamma * BCE, with alpha_t = alpha for target 1 and 1 - alpha for 0.

    Targets are 0 or 1, in any dtype, and get no gradient. Logarithms are clamped at -100.
    `reduction` is "none", "mean" or "sum".
    """
    return _loss(FOCAL_LOSS, probabilities, targets, gamma, alpha, reduction)


def focal_loss_with_logits(
    logits: Tensor,
    targets: Tensor,
    *,
    gamma: float = 2.0,
    alpha: float = 0.25,
    reduction: str = "none",
) -> Tensor:
    """`focal_loss` of sigmoid(logits), accurate for logits of any size."""
    return _loss(FOCAL_LOSS_WITH_LOGITS, logits, targets, gamma, alpha, reduction)


def _loss(
    op: Op[Tensor], x: Tensor, targets: Tensor, gamma: float, alpha: float, reduction: str
) -> Tensor:
    if reduction not in ("none", "mean", "sum"):
        raise ValueError(f"reduction must be 'none', 'mean' or 'sum', not {reduction!r}")
    if not gamma >= 0:
        raise ValueError(f"gamma must be at least 0, not {gamma}")
    if not 0 <= alpha <= 1:
        raise ValueError(f"alpha must be between 0 and 1, not {alpha}")
    check_shape(targets, "targets", x.shape)
    (x,) = autocast.widen(x)
    losses = op(x, targets.detach().to(x.dtype), gamma, alpha)
    return losses if reduction == "none" else total(losses, mean=reduction == "mean")


def _alpha_t(targets: Tensor, alpha: float) -> Tensor:
    return (1 - alpha) + (2 * alpha - 1) * targets


def from_probabilities(x: Tensor, targets: Tensor, gamma: float, alpha: float) -> Tensor:
    entropy = functional.binary_cross_entropy(x, targets, reduction="none")
    return _alpha_t(targets, alpha) * (x - targets).abs().pow(gamma) * entropy


def from_logits(x: Tensor, targets: Tensor, gamma: float, alpha: float) -> Tensor:
    entropy = functional.binary_cross_entropy_with_logits(x, targets, reduction="none")
    miss = (x * (1 - 2 * targets)).sigmoid()
    return _alpha_t(targets, alpha) * miss.pow(gamma) * entropy


def _probability_gradient(
    grad: Tensor, x: Tensor, targets: Tensor, gamma: float, alpha: float
) -> Tensor:
    p, q = torch.where(targets == 1, x, 1 - x), (x - targets).abs()
    log_p = -functional.binary_cross_entropy(x, targets, reduction="none")
    log_p_over_q = torch.where(q == 0, -1, log_p / q)
    log_slope = torch.where(log_p <= -100, 0, 1 / p.clamp(min=1e-12))
    slope = _alpha_t(targets, alpha) * q.pow(gamma) * (gamma * log_p_over_q - log_slope)
    return grad * slope * (2 * targets - 1)


def _logit_gradient(grad: Tensor, x: Tensor, targets: Tensor, gamma: float, alpha: float) -> Tensor:
    sign = 1 - 2 * targets
    p, q, entropy = (-sign * x).sigmoid(), (sign * x).sigmoid(), -functional.logsigmoid(-sign * x)
    return grad * sign * _alpha_t(targets, alpha) * q.pow(gamma) * (gamma * p * entropy + q)


_SCALARS = ["gamma", "alpha"]
FOCAL_LOSS, _ = define_formula(
    "focal_loss", ["probabilities", "targets"], _SCALARS, from_probabilities, _probability_gradient
)
FOCAL_LOSS_WITH_LOGITS, _ = define_formula(
    "focal_loss_with_logits", ["logits", "targets"], _SCALARS, from_logits, _logit_gradient
)
