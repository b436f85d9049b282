"""Replaces the calls that were not fused by our own ops, where those are faster."""

from typing import Any

import torch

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


def to_library(call: Node) -> Node:
    """Returns the call on our op if that is faster than PyTorch's, or else unchanged."""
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
