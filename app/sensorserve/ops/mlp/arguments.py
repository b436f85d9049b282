"""Checks `fused_mlp`'s arguments for tracing and the reference, as csrc/ops/mlp.cpp does."""

from collections.abc import Sequence

from torch import Tensor

from sensorserve.ops.arguments import check_floating, check_like, check_shape

# One call's limits, as in csrc/ops/mlp.cpp.
MAX_LAYERS = 16
MAX_WIDTH = 1024


def check_layers(x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor]) -> None:
    """Checks that each layer fits the one before it, in shape, dtype and device."""
    check_floating(x, "x")
    if x.dim() < 1:
        raise RuntimeError("x must have at least one dimension")
    if not weights:
        raise RuntimeError("weights must hold at least one layer")
    if len(biases) != len(weights):
        raise RuntimeError(
            f"biases must hold one tensor for each of the {len(weights)} weights, not {len(biases)}"
        )
    inputs = x.shape[-1]
    for i, (weight, bias) in enumerate(zip(weights, biases, strict=True)):
        check_like(weight, f"weights[{i}]", x, "x")
        check_like(bias, f"biases[{i}]", x, "x")
        if weight.dim() != 2 or weight.shape[1] != inputs:
            raise RuntimeError(
                f"weights[{i}] must have shape [outputs, {inputs}] to follow "
                f"{'the layer before' if i else 'x'}, not {list(weight.shape)}"
            )
        if weight.numel() == 0:
            raise RuntimeError("x and weights must be at least 1 wide")
        inputs = weight.shape[0]
        check_shape(bias, f"biases[{i}]", [inputs])
