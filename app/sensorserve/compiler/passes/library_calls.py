"""Gives the calls that no row program took to our own kernels, where those are the faster."""

from typing import Any

import torch

from sensorserve.compiler.graph import Node
from sensorserve.ops.arguments import FLOATING
from sensorserve.ops.attention import attention
from sensorserve.ops.elementwise import ELU, GELU, GELU_TANH, SIGMOID, SILU
from sensorserve.ops.matmul import BMM
from sensorserve.ops.normalization import LAYER_NORM, SOFTMAX
from sensorserve.ops.plugins import plugin_of

_ACTIVATIONS = {"aten.silu": SILU, "aten.sigmoid": SIGMOID}
_ATTENTION = "aten.scaled_dot_product_attention"


def to_library(call: Node) -> Node:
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
    if name == "aten.layer_norm" and len(rest[0]) == 1 and _like(call, *rest[1:3]):
        return call.becomes(LAYER_NORM, x, *rest[1:4])
    if name == _ATTENTION and call.device and call.device.type == "cpu":
        return to_own_product(call)
    return call


def to_own_product(call: Node) -> Node:
    """Prefers our `bmm` and `attention`. On a GPU, only a measurement can justify that."""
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
        return plugin.record.name
    overload = getattr(call.op, "overload", None)
    if call.op in (torch.reshape, torch.cat, torch.narrow):
        return f"aten.{call.name}"
    return str(overload._opname) if overload else call.name.removeprefix("sensorserve.")


def _like(call: Node, *tensors: Any) -> bool:
    return all(each is None or each.dtype == call.dtype for each in tensors)
