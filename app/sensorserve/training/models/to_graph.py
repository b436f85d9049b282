"""Writes a fitted model as a graph, which the compiler turns into one row program."""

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
from sensorserve.ops.program.steps import MAX_SLOTS
from sensorserve.training.models.blend import Ensemble, Fitted

aten = torch.ops.aten
_SAMPLES = 32
_ENDS = (0.0, -FLOAT32_MAX), (1.0, FLOAT32_MAX)
MOST_COLUMNS = 256  # That the networks read.
_MOST_ENCODED, _LAYER_SLOTS = 1024, 400


def most_bins(columns: int, read: int) -> int:
    """Returns the finest encoding of `read` of the columns that still leaves one row program."""
    return min(_MOST_ENCODED, (MAX_SLOTS - _LAYER_SLOTS - columns) // 2 - read) // read


class _Calls(list[Node]):
    def __call__(self, op: Any, *args: Any) -> Node:
        self.append(Node(op, args))
        return self[-1]

    def linear(self, x: Node, weight: Tensor, bias: Tensor | None = None) -> Node:
        own = weight.T.clone(memory_format=torch.contiguous_format)
        return self(aten.linear.default, x, own, None if bias is None else bias.clone())


def as_regressor(model: Fitted) -> SensorRegressor:
    """For one network with no encoding, no history and no linear model beside it."""
    assert model.ensemble is not None
    (layers,), recipe = model.ensemble.members, model.ensemble.recipe
    _, sensors, outputs = model.linear.weight.shape
    first = torch.zeros(sensors, recipe.hidden_features)
    first[model.ensemble.sensors] = layers[0][0]
    network = SensorRegressor(
        sensors, recipe.hidden_features, outputs, recipe.hidden_layers, recipe.activation
    ).requires_grad_(False)
    for layer, (weight, bias) in zip(
        linear_layers(network), [(first, layers[0][1]), *layers[1:]], strict=True
    ):
        layer.weight[:], layer.bias[:] = weight.T, bias
    return network


def as_network(model: Fitted, edges: list[int]) -> Network:
    """Its samples' outputs are from the training code, so that every load checks the graph."""
    call, given, window = _Calls(), Node(), edges[-1]
    spans = [(window - far, window - near) for near, far in pairwise(edges)]
    x = given
    if window > 1:
        boxes = [call(aten.mean.dim, call(aten.slice.Tensor, x, 1, *span), [1]) for span in spans]
        x = call(aten.cat.default, boxes, 1)
    weight, bias = torch.from_numpy(model.linear.weight), torch.from_numpy(model.linear.bias)
    has_bypass = model.ensemble is None or bool(weight.any() or bias.any())
    parts = [call.linear(x, weight.flatten(0, 1), bias)] if has_bypass else []
    if model.ensemble is not None:
        shares = torch.as_tensor(model.shares) / len(model.ensemble.members)
        parts += _members(call, x, model.ensemble, shares, *weight.shape[:2])
    y, *others = parts
    for other in others:
        y = call(aten.add.Tensor, y, other)
    graph, sensors = Graph([given], list(call), [y]), weight.shape[1]
    samples = np.random.default_rng(0).standard_normal((_SAMPLES, window, sensors), np.float32)
    outputs = model(np.stack([samples[:, slice(*span)].mean(axis=1) for span in spans], axis=1))
    inputs = torch.from_numpy(samples).squeeze(1)
    measure_shapes(graph, inputs.shape[1:])
    return Network(graph, inputs, torch.from_numpy(outputs))


def _members(
    call: _Calls, x: Node, ensemble: Ensemble, shares: Tensor, boxes: int, sensors: int
) -> list[Node]:
    if len(ensemble.sensors) < sensors:  # A row program has no gather, and this product is exact.
        columns = torch.arange(boxes * sensors)
        chosen = columns.view(boxes, sensors)[:, ensemble.sensors].flatten()
        x = call.linear(x, (columns[:, None] == chosen).float())
    inputs, bins = ensemble.encoding.centres.shape
    order = torch.arange(inputs * (1 + bins))  # Of the first layer's inputs.
    if bins:  # Before its bins, each input has a ramp with no ends, which passes it on.
        order = torch.cat([order[:inputs, None], order[inputs:].view(inputs, bins)], 1).flatten()
        low, slope = ensemble.encoding.ramps()
        ramps = call(aten.sub.Tensor, call(aten.unsqueeze.default, x, 2), pad(low, (1, 0)))
        ramps = call(aten.mul.Tensor, ramps, pad(slope, (1, 0), value=1))
        ends = (pad(torch.full((bins,), end), (1, 0), value=far) for end, far in _ENDS)
        x = call(aten.flatten.using_ints, call(aten.clamp.Tensor, ramps, *ends), 1)
    answers, activation = [], getattr(aten, ensemble.recipe.activation).default
    for first, *hidden, (weight, bias) in ensemble.members:
        values = call(activation, call.linear(x, first[0][order], first[1]))
        for layer in hidden:
            values = call(activation, call.linear(values, *layer))
        answers.append(call.linear(values, weight * shares, bias * shares))
    return answers
