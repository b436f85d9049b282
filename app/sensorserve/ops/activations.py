"""The activations that the fused kernels know, and their plain PyTorch forms."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional


@dataclass(frozen=True)
class Activation:
    name: str
    module: type[nn.Module]
    function: Callable[[Tensor], Tensor]
    # (gradient of the output, input) -> gradient of the input. It is itself differentiable.
    backward: Callable[[Tensor, Tensor], Tensor]


def _relu_backward(grad: Tensor, x: Tensor) -> Tensor:
    return torch.where(x <= 0, 0, grad)


def _elu_backward(grad: Tensor, x: Tensor) -> Tensor:
    return grad * x.clamp(max=0).exp()


def _silu_backward(grad: Tensor, x: Tensor) -> Tensor:
    sigmoid = x.sigmoid()
    return grad * sigmoid * (1 + x * (1 - sigmoid))


# In the order of Activation in csrc/math/activation.h. The schemas take the position, because the
# stable ABI leaks string arguments.
ACTIVATIONS = (
    Activation("relu", nn.ReLU, functional.relu, _relu_backward),
    Activation("elu", nn.ELU, functional.elu, _elu_backward),
    Activation("silu", nn.SiLU, functional.silu, _silu_backward),
)
NAMES = tuple(activation.name for activation in ACTIVATIONS)


def activation_code(name: str) -> int:
    if name not in NAMES:
        raise ValueError(f"activation must be one of {', '.join(NAMES)}, not {name!r}")
    return NAMES.index(name)
