"""Defines SensorRegressor, the network that is trained and served."""

from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.nn.modules import module as torch_module

from sensorserve.ops import fused_mlp
from sensorserve.ops.activations import ACTIVATIONS, activation_code, activation_name


class SensorRegressor(nn.Module):
    """A multilayer perceptron that runs as one fused kernel call.

    Its children are `input`, `activation`, `hidden` (only with more than one hidden layer) and
    `output`. If one of them has a hook, or it or its `forward` was replaced, it runs them one by
    one instead. So it does for `torch.jit` and `fx.symbolic_trace`, whose results then need only
    PyTorch.
    """

    def __init__(
        self,
        in_features: int = 4,
        hidden_features: int = 8,
        out_features: int = 2,
        hidden_layers: int = 1,
        activation: str = "relu",
    ) -> None:
        super().__init__()
        sizes = {
            "in_features": in_features,
            "hidden_features": hidden_features,
            "out_features": out_features,
            "hidden_layers": hidden_layers,
        }
        for name, size in sizes.items():
            if size < 1:
                raise ValueError(f"{name} must be at least 1, not {size}")
        self.input = nn.Linear(in_features, hidden_features)
        self.activation = ACTIVATIONS[activation_code(activation)].module()
        if hidden_layers > 1:
            self.hidden = nn.ModuleList(
                nn.Linear(hidden_features, hidden_features) for _ in range(hidden_layers - 1)
            )
        self.output = nn.Linear(hidden_features, out_features)

    def forward(self, x: Tensor) -> Tensor:
        # TorchScript compiles this method, and skips only a block under this very condition.
        if not torch.jit.is_scripting():  # type: ignore[attr-defined]
            traced = isinstance(x, fx.Proxy) or torch._C._get_tracing_state()
            network = None if traced else _fused_arguments(self._modules)
            if network is not None:
                return fused_mlp(x, *network)
        x = self.input(x)
        if hasattr(self, "hidden"):
            for layer in self.hidden:
                x = layer(self.activation(x))
        y: Tensor = self.output(self.activation(x))
        return y


def linear_layers(model: SensorRegressor) -> list[nn.Linear]:
    return [model.input, *getattr(model, "hidden", ()), model.output]


def _fused_arguments(children: dict[str, Any]) -> tuple[list[Tensor], list[Tensor], str] | None:
    """Returns the arguments for fused_mlp, or None if a child is customised or unsupported.

    It reads the modules' dictionaries, since their attribute lookups would outlast the kernel.
    """
    activation = children["activation"]
    name = activation_name(activation)
    if (
        name is None
        or _is_customised(activation)
        or torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    ):
        return None
    hidden = children["hidden"]._modules.values() if "hidden" in children else ()
    weights, biases = [], []
    for layer in (children["input"], *hidden, children["output"]):
        weight, bias = layer._parameters.get("weight"), layer._parameters.get("bias")
        if type(layer) is not nn.Linear or weight is None or bias is None or _is_customised(layer):
            return None
        weights.append(weight)
        biases.append(bias)
    return weights, biases, name


def _is_customised(module: nn.Module) -> bool:
    """Returns whether the module has a hook, or a `forward` of its own."""
    return bool(
        "forward" in module.__dict__
        or module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
    )
