"""Lists the activations that the fused kernels support."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from sensorserve.ops import elementwise
from sensorserve.ops.registry import Op


@dataclass(frozen=True)
class Activation:
    """Holds one activation as a module, as plain PyTorch functions, and as our (native) ops."""

    name: str
    module: Callable[[], nn.Module]
    function: Callable[[Tensor], Tensor]
    native: Callable[[Tensor], Tensor]
    # (gradient of the output, input) -> gradient of the input: in plain PyTorch, and on our kernel.
    backward: Callable[[Tensor, Tensor], Tensor]
    native_backward: Callable[[Tensor, Tensor], Tensor]


def _from_ops(name: str, module: Any, forward: Op[Tensor], backward: Op[Tensor]) -> Activation:
    return Activation(name, module, forward.reference, forward, backward.reference, backward)


_TANH_GELU = partial(nn.GELU, "tanh")
# In the order of Activations in csrc/math/activation.h. The schemas take the position, because the
# stable ABI leaks string arguments.
ACTIVATIONS = (
    _from_ops("relu", nn.ReLU, elementwise.RELU, elementwise.RELU_BACKWARD),
    replace(
        _from_ops("elu", nn.ELU, elementwise.ELU, elementwise.ELU_BACKWARD),
        native=lambda x: elementwise.ELU(x, 1.0),
        native_backward=lambda grad, x: elementwise.ELU_BACKWARD(grad, x, 1.0),
    ),
    _from_ops("silu", nn.SiLU, elementwise.SILU, elementwise.SILU_BACKWARD),
    _from_ops("sigmoid", nn.Sigmoid, elementwise.SIGMOID, elementwise.SIGMOID_BACKWARD),
    _from_ops("tanh", nn.Tanh, elementwise.TANH, elementwise.TANH_BACKWARD),
    _from_ops("gelu", nn.GELU, elementwise.GELU, elementwise.GELU_BACKWARD),
    _from_ops("gelu_tanh", _TANH_GELU, elementwise.GELU_TANH, elementwise.GELU_TANH_BACKWARD),
)
NAMES = tuple(activation.name for activation in ACTIVATIONS)
NO_ACTIVATION = -1
_NAME_BY_MODULE = {activation.module: activation.name for activation in ACTIVATIONS}


def activation_code(name: str) -> int:
    """Returns the integer by which the kernels know this activation."""
    if name not in NAMES:
        raise ValueError(f"activation must be one of {', '.join(NAMES)}, not {name!r}")
    return NAMES.index(name)


def activation_name(module: nn.Module) -> str | None:
    """Returns the kernels' name for this activation module, or None if they do not support it."""
    if type(module) is nn.ELU and module.alpha != 1.0:
        return None
    if type(module) is nn.GELU and module.approximate != "none":
        return "gelu_tanh" if module.approximate == "tanh" else None
    return _NAME_BY_MODULE.get(type(module))
