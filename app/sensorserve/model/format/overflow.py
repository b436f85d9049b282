"""Finds how large a network's readings may be before a square overflows float32.

Such an overflow need not reach the outputs as infinity or NaN. A norm divides by it, and gives 0.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

from sensorserve.compiler.graph import Node, leaves
from sensorserve.compiler.passes.op_families import short_name
from sensorserve.model.card import FLOAT32_MAX, ModelCard
from sensorserve.model.format.allowed_ops import is_allowed
from sensorserve.model.format.network import Network

_NORMS = """
    group_norm layer_norm linalg_vector_norm native_group_norm rms_norm scaled_dot_product_attention
    std var var_mean _cdist_forward _native_batch_norm_legit
"""
_SQUARE_THEIR_ARGUMENT = frozenset(_NORMS.split())
_POWERS = frozenset(("cumprod", "pow", "prod", "square"))
_PRODUCTS = _POWERS | {"addcmul", "baddbmm", "bilinear", "bmm", "einsum", "matmul", "mul"}
_LARGEST_PRODUCT = 2.0**112  # It leaves room for a sum of 65,536 of them.
_STEP, _MARGIN = 2.0**8, 16  # The factor between the sizes tried; for signs that were not tried.
_ALWAYS_SERVED = 2.0**24


def with_overflow_limits(card: ModelCard, network: Network) -> ModelCard:
    """Returns the card with `max_scaled` for each input, if large readings can overflow unseen."""
    if all(column.typical is None for column in card.inputs):  # Training has bounded them.
        return card
    if not any(map(_may_hide_overflow, network.reference.calls)):
        return card
    sizes = network.inputs.double().nan_to_num().abs().flatten(0, -2).amax(0).clamp(min=1)
    varies = torch.tensor([column.labels is None for column in card.inputs])
    if (factor := _safe_factor(network, sizes, varies)) is None:
        return card
    limits = (sizes * factor).clamp(_ALWAYS_SERVED, FLOAT32_MAX).tolist()
    columns = zip(card.inputs, limits, strict=True)
    return replace(card, inputs=[replace(column, max_scaled=limit) for column, limit in columns])


def _may_hide_overflow(call: Node) -> bool:
    if short_name(call) in _PRODUCTS:  # One with a constant grows no faster than the readings.
        return len(call.sources()) > 1 or short_name(call) in _POWERS
    return short_name(call) in _SQUARE_THEIR_ARGUMENT or not is_allowed(call.op)


def _safe_factor(network: Network, sizes: Tensor, varies: Tensor) -> float | None:
    """Returns how many times the samples' sizes the readings may be, or None for any number."""
    x = network.inputs[torch.arange(6) % len(network.inputs)].double()
    noise = torch.randn(x.shape, generator=torch.Generator().manual_seed(0), dtype=x.dtype)
    signs, large = noise.sign(), noise.abs() > 0.67
    signs[0], signs[1], large[:2], large[4:] = 1, -1, True, ~large[2:4]
    usual, factor = _largest_products(network, x), _STEP
    while (sizes * factor).min() < FLOAT32_MAX * _STEP:
        readings = (signs * (1 + noise.abs() / 4) * sizes * factor).clamp(-FLOAT32_MAX, FLOAT32_MAX)
        products = _largest_products(network, readings.where(large & varies, x))
        # One that does not grow with the readings, such as a mask of the lowest float, is harmless.
        if any(y > max(_LARGEST_PRODUCT, 2 * usual.get(call, 0)) for call, y in products.items()):
            return max(factor / _STEP / _MARGIN, 2)
        factor *= _STEP
    return None


def _peak(y: Tensor) -> Tensor:
    """Returns the largest finite size. It copies the tensor only if some value is not finite."""
    peak = torch.maximum(y.amax(), -y.amin())
    return peak if peak.isfinite() else y.nan_to_num(0, 0, 0).abs_().max()


def _largest_products(network: Network, x: Tensor) -> dict[Node, float]:
    """Returns the largest finite product or square that each call forms, in float64."""
    largest: dict[Node, float] = {}

    def watched(call: Node, op: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            result = op(*args, **kwargs)
            values, power = (result, 1) if short_name(call) in _PRODUCTS else (args[:2], 2)
            floats = (y for y in leaves(values) if isinstance(y, Tensor) and y.is_floating_point())
            peaks = (_peak(y) ** power for y in floats if y.numel())
            largest[call] = max([largest.get(call, 0), *map(float, peaks)])
            return result

        return run if _may_hide_overflow(call) else op

    with contextlib.suppress(RuntimeError, IndexError, ValueError):  # A plug-in may refuse them.
        network.watch_in_float64(x, watched)
    return largest
