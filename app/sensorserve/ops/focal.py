"""Binary focal loss."""

import torch
from torch import Tensor
from torch.nn import functional

from sensorserve.ops import autocast
from sensorserve.ops.arguments import check_shape
from sensorserve.ops.elementwise import define_formula
from sensorserve.ops.registry import Op
from sensorserve.ops.sums import reduce_all


def focal_loss(
    probabilities: Tensor,
    targets: Tensor,
    *,
    gamma: float = 2.0,
    alpha: float = 0.25,
    reduction: str = "none",
) -> Tensor:
    """Returns the binary focal loss, alpha_t * (1 - p_t)^gamma * binary cross-entropy.

    For target 1, p_t is the probability and alpha_t is alpha; for target 0, each is 1 minus that.
    Targets are 0 or 1, in any dtype, and get no gradient. Logarithms are clamped at -100.
    `reduction` is "none", "mean" or "sum".
    """
    return _loss(_FOCAL_LOSS, probabilities, targets, gamma, alpha, reduction)


def focal_loss_with_logits(
    logits: Tensor,
    targets: Tensor,
    *,
    gamma: float = 2.0,
    alpha: float = 0.25,
    reduction: str = "none",
) -> Tensor:
    """Returns the `focal_loss` of sigmoid(logits), accurately for logits of any size."""
    return _loss(_FOCAL_LOSS_WITH_LOGITS, logits, targets, gamma, alpha, reduction)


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
    return losses if reduction == "none" else reduce_all(losses, mean=reduction == "mean")


def _weight(log_q: Tensor, targets: Tensor, gamma: float, alpha: float) -> Tensor:
    """Returns alpha_t * q^gamma. Unlike pow, exp keeps derivatives finite where q is 0."""
    alpha_t = targets * alpha + (1 - targets) * (1 - alpha)
    alpha_t = alpha_t.masked_fill((targets != 0) & (targets != 1), torch.nan)
    return alpha_t * (gamma * log_q).exp() if gamma else alpha_t


def _log_one_minus(x: Tensor) -> Tensor:
    """Returns log(1 - x), with derivative 0 where it is -inf."""
    return x.masked_fill(x == 1, 0).neg().log1p().masked_fill(x == 1, -torch.inf)


def _log(x: Tensor) -> Tensor:
    return x.masked_fill(x == 0, 1).log().masked_fill(x == 0, -torch.inf)


def _log_probabilities(x: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Returns log p, clamped at -100, and log(1 - p), where p is the target class's probability."""
    x = x.masked_fill((x < 0) | (x > 1), torch.nan)
    log_x, log_complement = _log(x), _log_one_minus(x)
    log_p = torch.where(targets == 1, log_x, log_complement).clamp(min=-100)
    return log_p, torch.where(targets == 1, log_complement, log_x)


def _from_probabilities(x: Tensor, targets: Tensor, *scalars: float) -> Tensor:
    log_p, log_q = _log_probabilities(x, targets)
    return _weight(log_q, targets, *scalars) * -log_p


def _probability_gradient(grad: Tensor, x: Tensor, targets: Tensor, *scalars: float) -> Tensor:
    log_p, log_q = _log_probabilities(x, targets)
    p, q = torch.where(targets == 1, x, 1 - x), torch.where(targets == 1, 1 - x, x)
    log_p_over_q = (log_p / q.masked_fill(q == 0, 1)).masked_fill(q == 0, -1)
    log_slope = p.clamp(min=1e-12).reciprocal().masked_fill(log_p <= -100, 0)
    slope = _weight(log_q, targets, *scalars) * (scalars[0] * log_p_over_q - log_slope)
    return grad * slope * (2 * targets - 1)


def _from_logits(x: Tensor, targets: Tensor, *scalars: float) -> Tensor:
    z = x * (1 - 2 * targets)  # The logit of q.
    return _weight(functional.logsigmoid(z), targets, *scalars) * -functional.logsigmoid(-z)


def _logit_gradient(grad: Tensor, x: Tensor, targets: Tensor, *scalars: float) -> Tensor:
    z = x * (1 - 2 * targets)
    log_p, log_q = functional.logsigmoid(-z), functional.logsigmoid(z)
    slope = _weight(log_q, targets, *scalars) * (log_q.exp() - scalars[0] * log_p.exp() * log_p)
    return grad * slope * (1 - 2 * targets)


_SCALARS = ["gamma", "alpha"]
_FOCAL_LOSS, _ = define_formula(
    "focal_loss", ["probabilities", "targets"], _SCALARS, _from_probabilities, _probability_gradient
)
_FOCAL_LOSS_WITH_LOGITS, _ = define_formula(
    "focal_loss_with_logits", ["logits", "targets"], _SCALARS, _from_logits, _logit_gradient
)
