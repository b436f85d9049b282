"""The activations that the fused kernels know: their ops, and their plain PyTorch forms."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from sensorserve.ops import elementwise


@dataclass(frozen=True)
class Activation:
    name: str
    module: Callable[[], nn.Module]
    function: Callable[[Tensor], Tensor]
    native: Callable[[Tensor], Tensor]
    # (gradient of the output, input) -> gradient of the input: in plain PyTorch, and on our kernel.
    backward: Callable[[Tensor, Tensor], Tensor]
    native_backward: Callable[[Tensor, Tensor], Tensor]


# In the order of Activations in csrc/math/activation.h. The schemas take the position, because the
# stable ABI leaks string arguments.
ACTIVATIONS = (
    Activation(
        "relu",
        nn.ReLU,
        functional.relu,
        elementwise.RELU,
        elementwise.relu_gradient,
        elementwise.RELU_BACKWARD,
    ),
    Activation(
        "elu",
        nn.ELU,
        functional.elu,
        lambda x: elementwise.ELU(x, 1.0),
        elementwise.elu_gradient,
        lambda grad, x: elementwise.ELU_BACKWARD(grad, x, 1.0),
    ),
    Activation(
        "silu",
        nn.SiLU,
        functional.silu,
        elementwise.SILU,
        elementwise.silu_gradient,
        elementwise.SILU_BACKWARD,
    ),
    Activation(
        "sigmoid",
        nn.Sigmoid,
        torch.sigmoid,
        elementwise.SIGMOID,
        elementwise.sigmoid_gradient,
        elementwise.SIGMOID_BACKWARD,
    ),
    Activation(
        "tanh",
        nn.Tanh,
        torch.tanh,
        elementwise.TANH,
        elementwise.tanh_gradient,
        elementwise.TANH_BACKWARD,
    ),
    Activation(
        "gelu",
        nn.GELU,
        functional.gelu,
        elementwise.GELU,
        elementwise.gelu_gradient,
        elementwise.GELU_BACKWARD,
    ),
    Activation(
        "gelu_tanh",
        partial(nn.GELU, "tanh"),
        elementwise.plain_gelu_tanh,
        elementwise.GELU_TANH,
        elementwise.gelu_tanh_gradient,
        elementwise.GELU_TANH_BACKWARD,
    ),
)
NAMES = tuple(activation.name for activation in ACTIVATIONS)
NO_ACTIVATION = -1


def activation_code(name: str) -> int:
    if name not in NAMES:
        raise ValueError(f"activation must be one of {', '.join(NAMES)}, not {name!r}")
    return NAMES.index(name)


_NAMES = {activation.module: activation.name for activation in ACTIVATIONS}


def activation_name(module: nn.Module) -> str | None:
    """Returns the kernels' name for this activation module, or None if they do not support it."""
    if type(module) is nn.ELU and module.alpha != 1.0:
        return None
    if type(module) is nn.GELU and module.approximate != "none":
        return "gelu_tanh" if module.approximate == "tanh" else None
    return _NAMES.get(type(module))
