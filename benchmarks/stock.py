"""The peers' form of our model."""

from torch import nn

from sensorserve.model import SensorRegressor
from sensorserve.model.regressor import linear_layers


def stock_layers(model: SensorRegressor) -> nn.Sequential:
    """The same layers and parameters, run by PyTorch's own kernels."""
    layers = [module for layer in linear_layers(model) for module in (layer, model.activation)]
    return nn.Sequential(*layers[:-1])
