"""Rewrites a graph so that each kind of layer has one form, in PyTorch's own ops."""

import operator
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from sensorserve.compiler.graph import Graph, Node, leaves
from sensorserve.compiler.passes.op_families import named
from sensorserve.compiler.passes.value_range import Ranges
from sensorserve.ops.activations import NAMES, NO_ACTIVATION

aten = torch.ops.aten

# Each takes a call and then its arguments, and returns its replacement or None.
_Rule = Callable[..., Any]
_RULES: dict[str, _Rule] = {}


def simplify(graph: Graph) -> Graph:
    """Returns the graph in canonical form, without dropout and redundant copies."""

    def rewrite(call: Node) -> Any:
        rule = _RULES.get(call.name)
        replacement = rule(call, *call.arguments()) if rule else None
        return call if replacement is None else replacement

    return _without_copies(graph.rewritten(rewrite))


def _without_copies(graph: Graph) -> Graph:
    """Drops each copy of a fresh result that nothing else reads, which is what dropout leaves."""
    readers = Counter(source for call in graph.calls for source in call.sources())
    readers.update(leaf for leaf in leaves(graph.outputs) if isinstance(leaf, Node))
    redundant = iter([_is_redundant_copy(call, readers) for call in graph.calls])
    return graph.rewritten(lambda call: call.args[0] if next(redundant) else call)


def _is_redundant_copy(call: Node, readers: Counter[Node]) -> bool:
    if call.name != "aten.clone" or not isinstance(source := call.args[0], Node):
        return False
    return readers[source] == 1 and not getattr(source.op, "is_view", True)


def _rule(*names: str) -> Callable[[_Rule], _Rule]:
    def add(rule: _Rule) -> _Rule:
        _RULES.update(dict.fromkeys(names, rule))
        return rule

    return add


def _activated(x: Node, name: str) -> Node:
    if name == "gelu_tanh":
        return x.becomes(aten.gelu.default, x, approximate="tanh")
    return x.becomes(getattr(aten, name).default, x)


@_rule(*(f"sensorserve.{name}" for name in NAMES))
def _sensorserve_activation(call: Node, x: Node, *alpha: float) -> Node:
    if alpha:
        return call.becomes(aten.elu.default, x, *alpha)
    return _activated(x, call.name.removeprefix("sensorserve."))


@_rule("sensorserve.linear_act")
def _linear_act(call: Node, x: Any, weight: Any, bias: Any, code: int) -> Node:
    y = call.becomes(aten.linear.default, x, weight, bias)
    return y if code == NO_ACTIVATION else _activated(y, NAMES[code])


@_rule("sensorserve.fused_mlp")
def _fused_mlp(
    call: Node, x: Any, weights: Any, biases: Any, code: int, activate_first: bool
) -> Any:
    if call.sources() != [x]:  # Its weights are computed, so it stays one kernel call.
        return None
    for i, (weight, bias) in enumerate(zip(weights, biases, strict=True)):
        x = _activated(x, NAMES[code]) if i or activate_first else x
        x = call.becomes(aten.linear.default, x, weight, bias)
        x.shape = call.shape and (*call.shape[:-1], len(weight))
    return x


@_rule("sensorserve.layer_norm")
def _sensorserve_layer_norm(call: Node, x: Any, weight: Any, bias: Any, eps: float) -> Node | None:
    if not call.shape or call.shape[-1] is None:
        return None
    return call.becomes(aten.layer_norm.default, x, [call.shape[-1]], weight, bias, eps)


_RULES |= {
    "sensorserve.add": lambda call, x, y: call.becomes(aten.add.Tensor, x, y),
    "sensorserve.bmm": lambda call, a, b: call.becomes(aten.bmm.default, a, b),
    "sensorserve.softmax": lambda call, x: call.becomes(aten.softmax.int, x, -1),
    "sensorserve.logsumexp": lambda call, x: call.becomes(aten.logsumexp.default, x, [-1]),
    "aten._softmax": lambda call, x, dim, widen: (
        None if widen else call.becomes(aten.softmax.int, x, dim)
    ),
}


@_rule("aten.dropout", "aten.feature_dropout", "aten.alpha_dropout", "aten.feature_alpha_dropout")
def _dropout(call: Node, x: Any, probability: float, training: bool) -> Node | None:
    return None if training and probability else call.becomes(aten.clone.default, x)


@_rule("aten.view", "aten._unsafe_view")
def _view(call: Node, x: Any, shape: Any) -> Node | None:
    """Replaces view by reshape, since compiling may change its argument's strides."""
    return call.becomes(aten.reshape.default, x, shape) if isinstance(shape, list | tuple) else None


@_rule("aten.slice")
def _whole_slice(call: Node, x: Any, dim: int, start: Any, end: Any, step: Any) -> Any:
    return x if start in (None, 0) and end in (None, 2**63 - 1) and step == 1 else None


@_rule("aten.slice_scatter")
def _whole_write(call: Node, x: Any, source: Any, *place: Any) -> Any:
    is_whole = _whole_slice(call, x, *place) is x and source.dtype == call.dtype
    return call.becomes(aten.clone.default, source) if is_whole else None


@_rule("aten.cat", "aten.concat", "aten.concatenate")
def _one_part(call: Node, parts: Any, dim: Any) -> Node | None:
    return call.becomes(aten.clone.default, parts[0]) if len(parts) == 1 else None


@_rule("aten.view_as_complex")
def _view_as_complex(call: Node, x: Node) -> Node:
    """Replaces the view, which depends on its argument's strides, by a copy."""
    parts = (replace(x.becomes(aten.select.int, x, -1, i), shape=call.shape) for i in (0, 1))
    return call.becomes(aten.complex.default, *parts)


@_rule("aten.empty", "aten.empty_like", "aten.new_empty")
def _empty(call: Node, *_: Any) -> Node:
    """Replaces a tensor that is to be filled in by zeros, so that no stale memory is an answer."""
    zeros = getattr(aten, call.name.removeprefix("aten.").replace("empty", "zeros")).default
    options = {key: value for key, value in call.kwargs.items() if key != "memory_format"}
    return call.becomes(zeros, *call.args, **options)


_RULES |= {  # These views only set a flag, which our kernels would not see.
    "aten._conj": lambda call, x: call.becomes(aten.conj_physical.default, x),
    "aten._neg_view": lambda call, x: call.becomes(aten.neg.default, x),
}


@_rule("aten.mm", "aten.matmul")
def _product(call: Node, x: Any, matrix: Any, bias: Any = None) -> Node | None:
    if isinstance(matrix, Tensor) and matrix.dim() == 2 and matrix.is_floating_point():
        return call.becomes(aten.linear.default, x, matrix.t(), bias)
    return None


@_rule("aten.addmm")
def _addmm(call: Node, bias: Any, x: Any, matrix: Any, beta: float, alpha: float) -> Any:
    plain = beta == alpha == 1 and isinstance(bias, Tensor) and isinstance(matrix, Tensor)
    return _product(call, x, matrix, bias) if plain and bias.shape == matrix.shape[1:] else None


@_rule("aten.mean", "aten.sum")
def _ensemble(call: Node, x: Any, *options: Any) -> Node | None:
    """Turns a mean or a sum over stacked ensemble members into one within each row."""
    if not isinstance(x, Node) or x.name != "aten.stack" or len(options) != 3:
        return None
    (members, dim), (dims, keep, dtype) = x.arguments(), options
    if not x.shape or not call.shape or (width := call.shape[-1]) is None or keep or dtype:
        return None
    if [axis % len(x.shape) for axis in dims or ()] != [dim % len(x.shape)]:
        return None
    joined = x.becomes(aten.cat.default, members, -1)
    joined.shape = (*call.shape[:-1], len(members) * width)
    split = joined.becomes(aten.unflatten.int, joined, -1, [len(members), width])
    split.shape = (*call.shape[:-1], len(members), width)
    return call.becomes(call.op, split, [-2])


@_rule("aten.index")
def _one_for_each_row(call: Node, x: Any, indices: list[Any]) -> Node | None:
    """Turns x[arange(rows), times] into a gather, if every one of the times is valid."""
    if len(indices) != 2 or not all(isinstance(node, Node) for node in (x, *indices)):
        return None
    (rows, times), (_, size, *rest) = indices, x.shape
    is_counting = rows.op is aten.arange.default and rows.shape == times.shape == (None,)
    if not is_counting or times.dtype != torch.int64 or None in (size, *rest):
        return None
    if not (span := Ranges()(times)).is_within(-size, size - 1):
        return None
    if span.low < 0:
        from_end = replace(times.becomes(aten.lt.Scalar, times, 0), dtype=torch.bool)
        wrapped = times.becomes(aten.add.Tensor, times, size)
        times = times.becomes(aten.where.self, from_end, wrapped, times)
        times = times.becomes(aten.clamp.default, times, 0, size - 1)  # It shows the new range.
    for op, sizes in (aten.reshape, [1] * len(rest)), (aten.expand, rest):
        times = replace(times.becomes(op.default, times, [-1, 1, *sizes]), shape=(None, 1, *sizes))
    picked = replace(call.becomes(aten.gather.default, x, 1, times), shape=times.shape)
    return call.becomes(aten.select.int, picked, 1, 0)


@_rule(operator.getitem.__name__)
def _getitem(call: Node, parent: Any, index: Any) -> Node | None:
    """Replaces an item of a call's several results by a call that gives only that item."""
    if not isinstance(parent, Node) or parent.op is None or type(index) is not int or index < 0:
        return None
    name, (x, *rest) = parent.name, parent.arguments() or [None]
    if name in ("aten.split", "aten.split_with_sizes") and not _is_computed(rest):
        sizes, dim = rest
        ends = [0, *accumulate([sizes] * (index + 1) if type(sizes) is int else sizes)]
        return call.becomes(aten.slice.Tensor, x, dim, ends[index], ends[index + 1])
    if name == "aten.unbind":
        return call.becomes(aten.select.int, x, rest[0], index)
    if name == "aten.var_mean":
        return _moment(call, parent, index)
    if index != 0:
        return None
    if name == "aten.native_layer_norm":
        return call.becomes(aten.layer_norm.default, x, *rest)
    if name == "aten.native_group_norm":  # It needs a contiguous argument, and group_norm does not.
        weight, bias, *_, groups, eps = rest
        if isinstance(x, Node) and x.shape and len(x.shape) > 1 and x.shape[1] == rest[3]:
            return call.becomes(aten.group_norm.default, x, groups, weight, bias, eps)
    if name == "aten._native_batch_norm_legit_no_training":
        return _batch_norm(call, x, *rest)
    if name == "sensorserve.attention":
        k, v, scale, causal = rest
        attend = aten.scaled_dot_product_attention.default
        return call.becomes(attend, x, k, v, is_causal=causal, scale=scale)
    return None


def _moment(call: Node, both: Node, index: int) -> Node:
    args = named(both)
    x, dims, keepdim = args["self"], args.get("dim"), args.get("keepdim", False)
    if index:
        return call.becomes(aten.mean.dim, x, dims, keepdim)
    correction = args["correction"] if "correction" in args else int(args["unbiased"])
    return call.becomes(aten.var.correction, x, dims, correction=correction, keepdim=keepdim)


def _batch_norm(call: Node, x: Any, *arguments: Any) -> Node | None:
    weight, bias, mean, variance, _, eps = arguments
    if _is_computed(arguments) or call.shape is None or mean.dtype != call.dtype:
        return None
    channels = (-1, *[1] * (len(call.shape) - 2))
    scale = (variance.double() + eps).rsqrt() * (1 if weight is None else weight.double())
    y = call.becomes(aten.sub.Tensor, x, mean.reshape(channels))
    y = call.becomes(aten.mul.Tensor, y, scale.to(mean.dtype).reshape(channels))
    return y if bias is None else call.becomes(aten.add.Tensor, y, bias.reshape(channels))


def _is_computed(arguments: Any) -> bool:
    return any(isinstance(leaf, Node) for leaf in leaves(arguments))
