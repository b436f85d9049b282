"""Converts a fitted model to the network that is stored, which compiles to one fused call."""

from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from sensorserve.compiler.graph import Graph, Node
from sensorserve.model.card import FLOAT32_MAX
from sensorserve.model.format.network import Network, measure_shapes
from sensorserve.model.regressor import SensorRegressor, linear_layers
from sensorserve.training.models.blend import BlendedModel, Ensemble

aten = torch.ops.aten
MAX_MLP_FEATURES = 256  # The most that the MLPs read, before the encoding.
_MAX_ENCODED, _LAYER_SLOTS = 1024, 400
_SLOTS = 3000  # For a row. With more, a tile leaves the shared memory of the smallest GPU.
_SAMPLE_ROWS = 32


def max_bins(features: int, mlp_features: int) -> int:
    """Returns the most bins for each feature of the MLPs that keep a row within `_SLOTS`."""
    free_slots = (_SLOTS - _LAYER_SLOTS - features) // 2 - mlp_features
    return min(_MAX_ENCODED, free_slots) // mlp_features


def to_regressor(model: BlendedModel) -> Network:
    """Converts a model that is one MLP on one row, with no encoding, to a SensorRegressor."""
    ((ensemble, _),), (_, sensors, outputs) = model.ensembles, model.linear.weight.shape
    params, (((first_weight, first_bias), *other_layers),) = ensemble.params, ensemble.members
    all_sensors_weight = torch.zeros(sensors, params.hidden_features)
    all_sensors_weight[ensemble.sensors] = first_weight
    regressor = SensorRegressor(
        sensors, params.hidden_features, outputs, params.hidden_layers, params.activation
    ).requires_grad_(False)
    layers = (all_sensors_weight, first_bias), *other_layers
    for layer, (weight, bias) in zip(linear_layers(regressor), layers, strict=True):
        layer.weight[:], layer.bias[:] = weight.T, bias
    return Network.from_regressor(regressor)


class _GraphBuilder(list[Node]):
    def __call__(self, op: Any, *args: Any) -> Node:
        self.append(Node(op, args))
        return self[-1]

    def linear(self, x: Node, weight: Tensor, bias: Tensor | None = None) -> Node:
        transposed = weight.T.clone(memory_format=torch.contiguous_format)
        return self(aten.linear.default, x, transposed, None if bias is None else bias.clone())


def to_graph(model: BlendedModel, lag_edges: list[int]) -> Network:
    """Builds the graph. Its sample outputs come from `model`, so every load checks this code."""
    call, readings, window = _GraphBuilder(), Node(), lag_edges[-1]
    spans = [(window - far, window - near) for near, far in pairwise(lag_edges)]
    x = readings
    if window > 1:
        means = [call(aten.mean.dim, call(aten.slice.Tensor, x, 1, *span), [1]) for span in spans]
        x = call(aten.cat.default, means, 1)
    weight, bias = torch.from_numpy(model.linear.weight), torch.from_numpy(model.linear.bias)
    terms = [call.linear(x, weight.flatten(0, 1), bias)]
    for ensemble, shares in model.ensembles:
        terms += _add_members(call, x, ensemble, torch.from_numpy(shares), *weight.shape[:2])
    y = terms[0]
    for term in terms[1:]:
        y = call(aten.add.Tensor, y, term)
    graph, sensors = Graph([readings], list(call), [y]), weight.shape[1]
    samples = np.random.default_rng(0).standard_normal((_SAMPLE_ROWS, window, sensors), np.float32)
    outputs = model(np.stack([samples[:, slice(*span)].mean(axis=1) for span in spans], axis=1))
    inputs = torch.from_numpy(samples).squeeze(1)
    measure_shapes(graph, inputs)
    return Network(graph, inputs, torch.from_numpy(outputs))


def _add_members(
    call: _GraphBuilder, x: Node, ensemble: Ensemble, shares: Tensor, groups: int, sensors: int
) -> list[Node]:
    """Adds the encoding and each MLP to the graph, and returns the MLPs' weighted outputs."""
    if len(ensemble.sensors) < sensors:  # This product is exact.
        columns = torch.arange(groups * sensors)
        chosen = columns.view(groups, sensors)[:, ensemble.sensors].flatten()
        x = call.linear(x, (columns[:, None] == chosen).float())
    inputs, bins = ensemble.encoding.centres.shape
    order = torch.arange(inputs * (1 + bins))  # Of the first layer's inputs.
    if ensemble.bounds is not None:
        lowest, highest = torch.from_numpy(ensemble.bounds).flatten(1)
        x = call(aten.clamp.Tensor, x, lowest.clone(), highest.clone())
    outputs = []
    if ensemble.skip is not None:
        outputs.append(call.linear(x, torch.from_numpy(ensemble.skip) * shares))
    if bins:  # Before its bins, each input has an unclamped ramp, which passes it on unchanged.
        order = torch.cat([order[:inputs, None], order[inputs:].view(inputs, bins)], 1).flatten()
        low, slope = ensemble.encoding.ramps()
        ramps = call(aten.sub.Tensor, call(aten.unsqueeze.default, x, 2), pad(low, (1, 0)))
        ramps = call(aten.mul.Tensor, ramps, pad(slope, (1, 0), value=1))
        lower = pad(torch.zeros(bins), (1, 0), value=-FLOAT32_MAX)
        upper = pad(torch.ones(bins), (1, 0), value=FLOAT32_MAX)
        x = call(aten.flatten.using_ints, call(aten.clamp.Tensor, ramps, lower, upper), 1)
    activation = getattr(aten, ensemble.params.activation).default
    shares = shares / len(ensemble.members)
    for first, *hidden, (weight, bias) in ensemble.members:
        values = call(activation, call.linear(x, first[0][order], first[1]))
        for layer in hidden:
            values = call(activation, call.linear(values, *layer))
        outputs.append(call.linear(values, weight * shares, bias * shares))
    return outputs
