"""Defines the matrix products `bmm` and `linear_act`."""

from collections.abc import Callable, Sequence
from itertools import compress
from math import prod

import torch
from torch import Tensor
from torch.nn import functional

from sensorserve.ops import autocast
from sensorserve.ops.activations import ACTIVATIONS, NO_ACTIVATION, activation_code
from sensorserve.ops.arguments import check_like, check_shape
from sensorserve.ops.backend import triton_for
from sensorserve.ops.registry import Op
from sensorserve.torch_internals import jit_tracing_state


def bmm(a: Tensor, b: Tensor) -> Tensor:
    """Multiplies batches of matrices: [batches, m, k] by [batches, k, n]."""
    return BMM(*autocast.narrow(a, b))


def linear_act(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str) -> Tensor:
    """Computes activation(x weight^T + bias).

    `activation` is any that `fused_mlp` takes. It is one kernel, or two where the backward pass
    will need the activation's input.
    """
    x, weight, bias = autocast.narrow(x, weight, bias)
    triton = triton_for(x)
    if triton is not None:
        return triton.linear_act(x, weight, bias, activation)  # type: ignore[no-any-return]
    code = activation_code(activation)
    if torch.is_grad_enabled() and _saves_preactivation(x, weight, bias):
        return ACTIVATIONS[code].native(LINEAR_ACT(x, weight, bias, NO_ACTIVATION))
    return LINEAR_ACT(x, weight, bias, code)


def _saves_preactivation(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Returns whether to save the activation's input, so that backward need not recompute it.

    16 bits would round it. An exported graph must not depend on whether its example has gradients.
    """
    if not isinstance(x, Tensor) or torch.compiler.is_exporting() or jit_tracing_state():
        return False
    needed = x.requires_grad or weight.requires_grad or (bias is not None and bias.requires_grad)
    return needed and x.dtype in (torch.float32, torch.float64)


def _bmm_fake(a: Tensor, b: Tensor) -> Tensor:
    check_like(b, "b", a, "a")
    if a.dim() != 3:
        raise RuntimeError(f"a must have shape [batches, m, k], not {list(a.shape)}")
    batches, m, k = a.shape
    if b.dim() != 3 or b.shape[:2] != (batches, k):
        raise RuntimeError(f"b must have shape [{batches}, {k}, n], not {list(b.shape)}")
    return a.new_empty((batches, m, b.shape[2]))


BMM: Op[Tensor] = Op(
    "bmm(Tensor a, Tensor b) -> Tensor",
    fake=_bmm_fake,
    reference=torch.bmm,
    backward=lambda needs, grad, a, b: (
        BMM(grad, b.mT) if needs[0] else None,
        BMM(a.mT, grad) if needs[1] else None,
    ),
)


def check_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    """Checks the dtypes, devices and shapes of a linear layer's arguments."""
    check_like(weight, "weight", x, "x")
    if x.dim() == 0 or x.shape[-1] == 0:
        raise RuntimeError("x must be at least 1 wide")
    if weight.dim() != 2 or weight.shape[1] != x.shape[-1]:
        raise RuntimeError(
            f"weight must have shape [outputs, {x.shape[-1]}], not {list(weight.shape)}"
        )
    if bias is not None:
        check_like(bias, "bias", x, "x")
        check_shape(bias, "bias", weight.shape[:1])


def _linear_fake(x: Tensor, weight: Tensor, bias: Tensor | None, code: int) -> Tensor:
    check_linear(x, weight, bias)
    return x.new_empty((*x.shape[:-1], weight.shape[0]))


def linear_reference(x: Tensor, weight: Tensor, bias: Tensor | None, code: int) -> Tensor:
    """Computes `linear_act` in plain PyTorch."""
    y = functional.linear(x, weight, bias)
    return y if code == NO_ACTIVATION else ACTIVATIONS[code].function(y)


def _linear_backward(
    needs: Sequence[bool], grad: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, code: int
) -> tuple[Tensor | None, ...]:
    if code != NO_ACTIVATION:  # The forward pass did not keep the activation's input.
        grad = ACTIVATIONS[code].native_backward(grad, LINEAR_ACT(x, weight, bias, NO_ACTIVATION))
    grads = iter(_LINEAR_BACKWARD(grad, x, weight, *needs[:3]))
    return tuple(next(grads) if needed else None for needed in needs[:3])


def _linear_gradients(grad: Tensor, x: Tensor, weight: Tensor, *wanted: bool) -> list[Tensor]:
    """Returns those gradients of x, the weight and the bias that are wanted."""
    rows, (outputs, inputs) = prod(x.shape[:-1]), weight.shape
    grad_rows = grad.reshape(rows, outputs)
    formulas: tuple[Callable[[], Tensor], ...] = (
        lambda: (grad_rows @ weight).reshape(x.shape),
        lambda: grad_rows.t() @ x.reshape(rows, inputs),
        lambda: grad_rows.sum(0),
    )
    return [formula() for formula in compress(formulas, wanted)]


def _linear_backward_fake(grad: Tensor, x: Tensor, weight: Tensor, *wanted: bool) -> list[Tensor]:
    shapes = x.shape, weight.shape, weight.shape[:1]
    return [x.new_empty(shape) for shape in compress(shapes, wanted)]


_LINEAR_BACKWARD: Op[list[Tensor]] = Op(
    "linear_backward(Tensor grad, Tensor x, Tensor weight, bool for_x, bool for_weight, "
    "bool for_bias) -> Tensor[]",
    fake=_linear_backward_fake,
    reference=_linear_gradients,
)
LINEAR_ACT: Op[Tensor] = Op(
    "linear_act(Tensor x, Tensor weight, Tensor? bias, int activation) -> Tensor",
    fake=_linear_fake,
    reference=linear_reference,
    backward=_linear_backward,
)
