"""Gives the calls that were not fused their fastest form, which is often one of our own ops."""

from typing import Any

import torch
from torch import Tensor, nn

from sensorserve.compiler.graph import Node
from sensorserve.ops.arguments import FLOATING
from sensorserve.ops.attention import attention
from sensorserve.ops.elementwise import ELU, GELU, GELU_TANH, SIGMOID, SILU
from sensorserve.ops.matmul import BMM
from sensorserve.ops.normalization import LAYER_NORM, SOFTMAX
from sensorserve.ops.plugins import plugin_of
from sensorserve.ops.registry import Op

_ACTIVATIONS = {"aten.silu": SILU, "aten.sigmoid": SIGMOID}
_ATTENTION = "aten.scaled_dot_product_attention"
_RECURRENT = {
    f"aten.{mode.lower()}.input": mode for mode in ("GRU", "LSTM", "RNN_TANH", "RNN_RELU")
}


def to_library(call: Node) -> Node:
    """Returns the call on our op if that is faster than PyTorch's, or else unchanged."""
    if str(call.op) in _RECURRENT:
        return _with_flat_weights(call)
    if call.dtype not in FLOATING or not call.shape or not call.args:
        return call
    name, (x, *rest) = call.name, call.arguments()
    if getattr(x, "dtype", None) != call.dtype:
        return call
    if name in _ACTIVATIONS:
        return call.becomes(_ACTIVATIONS[name], x)
    if name == "aten.gelu":
        return call.becomes(GELU if rest == ["none"] else GELU_TANH, x)
    if name == "aten.elu" and rest[1:] == [1, 1]:
        return call.becomes(ELU, x, rest[0])
    if name == "aten.softmax" and rest[0] in (-1, len(call.shape) - 1):
        return call.becomes(SOFTMAX, x)
    if name == "aten.layer_norm" and len(rest[0]) == 1 and _same_dtype(call, *rest[1:3]):
        return call.becomes(LAYER_NORM, x, *rest[1:4])
    if name == _ATTENTION and call.device and call.device.type == "cpu":
        return to_own_product(call)
    return call


def _with_flat_weights(call: Node) -> Node:
    """Lays a recurrent layer's weights out for cuDNN, which else copies them in every call."""
    x, state, weights, has_biases, layers, dropout, train, both_ways, *rest = call.arguments()
    if not all(isinstance(w, Tensor) and w.device.type != "cpu" for w in weights):
        return call
    mode = _RECURRENT[str(call.op)]
    width = len(weights[0]) // {"LSTM": 4, "GRU": 3}.get(mode, 1)
    projected = weights[1].shape[1] % width  # An LSTM's projection is narrower than its state.
    layer = nn.RNNBase(
        *(mode, weights[0].shape[1], width, layers, has_biases),
        bidirectional=both_ways,
        proj_size=projected,
        device="meta",
    ).requires_grad_(False)
    copies = zip(layer.state_dict(), map(torch.clone, weights), strict=True)
    layer.load_state_dict(dict(copies), assign=True)
    layer.flatten_parameters()
    flat = [weight.detach() for weight in layer.parameters()]
    return call.becomes(
        call.op, x, state, flat, has_biases, layers, dropout, train, both_ways, *rest
    )


def to_own_product(call: Node) -> Node:
    """Returns a `bmm` or attention call on our op. On a GPU, autotuning decides whether it wins."""
    if call.name == "aten.bmm" and call.dtype in FLOATING:
        return call.becomes(BMM, *call.arguments())
    if call.name == _ATTENTION:
        q, k, v, mask, dropout, causal, scale, grouped = call.arguments()
        if mask is None and not dropout and not grouped:
            return call.becomes(attention, q, k, v, is_causal=causal, scale=scale)
    return call


def op_name(call: Node) -> str:
    """Returns the name that the diagnostics know the op by, or else PyTorch's."""
    if plugin := plugin_of(call.op):
        return plugin.info.name
    if call.op in (torch.reshape, torch.cat, torch.narrow, torch.movedim, torch.Tensor.to):
        return f"aten.{call.name}"
    name = str(call.op.overload.overloadpacket) if isinstance(call.op, Op) else call.name
    return name.removeprefix("sensorserve.")


def _same_dtype(call: Node, *tensors: Any) -> bool:
    return all(tensor is None or tensor.dtype == call.dtype for tensor in tensors)
