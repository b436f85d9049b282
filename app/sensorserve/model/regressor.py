"""The network."""

from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from sensorserve.ops import fused_mlp
from sensorserve.ops.activations import ACTIVATIONS, activation_code


class SensorRegressor(nn.Module):
    """A multilayer perceptron that runs as one fused kernel call.

    Its children are `input`, `activation`, `hidden` (only with more than one hidden layer) and
    `output`. If one of them has a hook or was replaced, it runs them one by one instead.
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
        layers = linear_layers(self)
        activation = activation_name(self.activation)
        if activation is not None and _fusable(layers, self.activation):
            weights, biases = [each.weight for each in layers], [each.bias for each in layers]
            return fused_mlp(x, weights, biases, activation)
        y: Tensor = layers[0](x)
        for layer in layers[1:]:
            y = layer(self.activation(y))
        return y


def linear_layers(model: SensorRegressor) -> list[nn.Linear]:
    return [model.input, *getattr(model, "hidden", ()), model.output]


def activation_name(module: nn.Module) -> str | None:
    """The kernels' name for what this module computes, if they have one."""
    for activation in ACTIVATIONS:
        if type(module) is activation.module and getattr(module, "alpha", 1.0) == 1.0:
            return activation.name
    return None


def _fusable(layers: list[nn.Linear], activation: nn.Module) -> bool:
    """Whether skipping the children's own calls would go unnoticed."""
    if (
        torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    ):
        return False
    for child in (*layers, activation):
        if (
            child._forward_hooks
            or child._forward_pre_hooks
            or child._backward_hooks
            or child._backward_pre_hooks
        ):
            return False
    return all(type(layer) is nn.Linear and layer.bias is not None for layer in layers)
