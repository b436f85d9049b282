"""Defines SensorRegressor, the network that is trained and served."""

import torch
from torch import Tensor, fx, nn

from sensorserve.ops import fused_mlp
from sensorserve.ops.activations import ACTIVATIONS, activation_code, activation_name
from sensorserve.torch_internals import children_of, jit_tracing_state, plain_parameters


class SensorRegressor(nn.Module):
    """A multilayer perceptron that runs as one fused kernel call.

    Its children are `input`, `activation`, `hidden` (only with more than one hidden layer) and
    `output`. If one of them has a hook, or it or its `forward` was replaced, it runs them one by
    one instead, as it does under `torch.jit` and `fx.symbolic_trace`, whose results then need only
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
        """Maps [..., in_features] to [..., out_features]."""
        # TorchScript compiles this method, and skips only a block under this very condition.
        if not torch.jit.is_scripting():  # type: ignore[attr-defined]
            traced = isinstance(x, fx.Proxy) or jit_tracing_state()
            network = None if traced else _fused_arguments(self)
            if network is not None:
                return fused_mlp(x, *network)
        x = self.input(x)
        if hasattr(self, "hidden"):
            for layer in self.hidden:
                x = layer(self.activation(x))
        y: Tensor = self.output(self.activation(x))
        return y


def linear_layers(model: SensorRegressor) -> list[nn.Linear]:
    """Returns the model's linear layers, from the input to the output."""
    return [model.input, *getattr(model, "hidden", ()), model.output]


def _fused_arguments(model: SensorRegressor) -> tuple[list[Tensor], list[Tensor], str] | None:
    """Returns the arguments for fused_mlp, or None if a child is customised or unsupported.

    It reads the modules' dictionaries, since attribute lookups would take longer than the kernel.
    """
    children = children_of(model)
    hidden = children_of(children["hidden"]).values() if "hidden" in children else ()
    layers = children["input"], *hidden, children["output"]
    name = activation_name(children["activation"])
    parameters = plain_parameters((*layers, children["activation"]))
    if name is None or parameters is None:
        return None
    weights, biases = [], []
    for i, layer in enumerate(layers):
        weight, bias = parameters[i].get("weight"), parameters[i].get("bias")
        if type(layer) is not nn.Linear or weight is None or bias is None:
            return None
        weights.append(weight)
        biases.append(bias)
    return weights, biases, name
