"""Adds a linear model to a network, inside the network's own layers.

For ReLU and SiLU, f(v) - f(-v) = v. So two spare units in each layer carry a value through
unchanged, and the sum is still a plain SensorRegressor that the fused kernel runs.
"""

import torch

from sensorserve.model import SensorRegressor
from sensorserve.model.regressor import linear_layers
from sensorserve.training.scaled import Linear


def can_graft(activation: str, width: int, outputs: int) -> bool:
    return activation in ("relu", "silu") and width >= 4 * outputs


def graft(network: SensorRegressor, linear: Linear, activation: str) -> SensorRegressor:
    """Returns one network that computes network(x) + linear(x).

    Each hidden layer gains two units for each output.
    """
    first, *middle, last = linear_layers(network)
    weight, bias = torch.from_numpy(linear.weight), torch.from_numpy(linear.bias)
    read = torch.cat([torch.eye(len(bias)), -torch.eye(len(bias))], dim=1)
    carry, spare = torch.cat([read, -read]), torch.zeros(2 * len(bias))
    layers = [
        (torch.cat([first.weight, weight, -weight]), torch.cat([first.bias, spare])),
        *((torch.block_diag(m.weight, carry), torch.cat([m.bias, spare])) for m in middle),
        (torch.cat([last.weight, read], dim=1), last.bias + bias),
    ]
    width = first.out_features + len(spare)
    joined = SensorRegressor(first.in_features, width, len(bias), len(middle) + 1, activation)
    joined.requires_grad_(False)
    for layer, values in zip(linear_layers(joined), layers, strict=True):
        layer.weight[:], layer.bias[:] = values
    return joined
