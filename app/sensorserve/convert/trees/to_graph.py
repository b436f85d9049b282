"""Builds the graph of an ensemble: its trees, its link function and a classifier's labels."""

import math
from collections.abc import Callable
from typing import Any

import torch

from sensorserve.compiler.graph import Graph, Node
from sensorserve.convert.trees.source import Source
from sensorserve.ops.trees.op import TREE_ENSEMBLE

aten = torch.ops.aten


def graph_of(source: Source) -> Graph:
    """Returns a graph of float32 values, or of each target's probabilities and then its class."""
    ensemble, x = source.ensemble, Node()
    if ensemble.link not in _LINKS:
        raise ValueError(f"its link function, {ensemble.link}, is not supported")
    readings = x
    if source.missing is not None:
        is_missing = _call(aten.eq.Scalar, x, source.missing)
        readings = _call(aten.masked_fill.Scalar, x, is_missing, math.nan)
    sums = []
    for forest in map(ensemble.forest, range(len(ensemble.base_scores))):
        total, trees = _call(TREE_ENSEMBLE, readings, *forest), float(len(forest.roots))
        sums.append(_call(aten.div.Tensor, total, trees) if ensemble.is_mean else total)
    y = _joined(sums)
    y = y if ensemble.slope == 1 else _call(aten.mul.Tensor, y, float(ensemble.slope))
    y = _LINKS[ensemble.link](y)
    y = _call(aten.add.Tensor, y, source.offset) if source.offset else y
    dtype = getattr(torch, ensemble.dtype.name)
    if source.classes:
        y = _with_classes(y, ensemble.base_scores.size, [*map(len, source.classes)], dtype)
    y = y if dtype == torch.float32 else _cast(y, torch.float32)
    return Graph.leading_to(y, x)


def _with_classes(y: Node, width: int, class_counts: list[int], dtype: torch.dtype) -> Node:
    """Adds each target's class. A target with one column has its second class's probability."""
    share, columns = width // len(class_counts), []
    for target, count in enumerate(class_counts):
        first = target * share
        p = _call(aten.slice.Tensor, y, 1, first, first + min(share, count))
        p = _joined([_call(aten.rsub.Scalar, p, 1.0), p]) if share < count else p
        columns += [p, _cast(_call(aten.argmax.default, p, 1, True), dtype)]
    return _joined(columns)


def _call(op: Any, *args: Any) -> Node:
    return Node(op, args)


def _cast(x: Node, dtype: torch.dtype) -> Node:
    return Node(aten._to_copy.default, (x,), {"dtype": dtype})


def _joined(columns: list[Node]) -> Node:
    return _call(aten.cat.default, columns, 1) if columns[1:] else columns[0]


def _sigmoid(y: Node) -> Node:
    return _call(aten.sigmoid.default, y)


def _isolation_score(depth: Node) -> Node:
    power = _call(aten.exp.default, _call(aten.mul.Tensor, depth, -math.log(2)))
    return _call(aten.neg.default, power)


_LINKS: dict[str, Callable[[Node], Node]] = {
    "identity": lambda y: y,
    "identity_multiclass": lambda y: y,
    "sigmoid": _sigmoid,
    "multiclass_ova": _sigmoid,
    "softmax": lambda y: _call(aten.softmax.int, y, 1),
    "exponential": lambda y: _call(aten.exp.default, y),
    "logarithm_one_plus_exp": lambda y: _call(aten.softplus.default, y),
    "signed_square": lambda y: _call(aten.mul.Tensor, y, _call(aten.abs.default, y)),
    "hinge": lambda y: _call(aten.relu.default, _call(aten.sign.default, y)),
    "exponential_standard_ratio": _isolation_score,
}
