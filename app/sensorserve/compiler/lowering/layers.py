"""Rules for the layers that multiply by a matrix: linear, convolutional, recurrent, attention."""

import math
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from sensorserve.compiler.lowering.rules import (
    MAX_VALUES,
    Context,
    is_computed,
    require,
    require_constants,
    rule,
)
from sensorserve.compiler.passes.op_families import einsum_letters, named
from sensorserve.ops.plan.expressions import SHORT_RUN, Ids, breaks, numbers
from sensorserve.ops.plan.forests import add_forest
from sensorserve.ops.plan.functions import Cell
from sensorserve.ops.plan.steps import Reduction
from sensorserve.ops.trees.forest import Forest
from sensorserve.ops.trees.op import NAME as TREES

_MAX_STEPS = 128  # For one call, which takes a step for each group, head or series within a row.
_CELLS = {"rnn_tanh": Cell.RNN_TANH, "rnn_relu": Cell.RNN_RELU, "gru": Cell.GRU, "lstm": Cell.LSTM}


@rule("linear")
def _linear(c: Context, x: Ids, weight: Any, bias: Any) -> Ids:
    require_constants(weight, bias)
    require(weight.dim() == 2 and (bias is None or bias.shape == weight.shape[:1]))
    require(x.size // x.shape[-1] * len(weight) <= MAX_VALUES)
    return c.plan.linear(x, weight, bias)


@rule("matmul bmm mm")
def _product(c: Context, a: Any, b: Any) -> Ids:
    require(is_computed(a) or is_computed(b))
    dropped = (-2,) * (a.ndim == 1) + (-1,) * (b.ndim == 1)
    a, b = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
    if not is_computed(a):  # Then the constant is the weight of a linear layer.
        y = _products(c, b.swapaxes(-1, -2), a.swapaxes(-1, -2)).swapaxes(-1, -2)
        return y.squeeze(dropped)
    return _products(c, a, b).squeeze(dropped)


@rule("baddbmm")
def _added_product(c: Context, start: Any, a: Any, b: Any, beta: float, alpha: float) -> Ids:
    require(beta == 1)
    return c.plan.dot(start, [(_product(c, a, b), alpha)])


@rule("einsum")
def _einsum(c: Context, equation: str, operands: list[Any], path: Any) -> Ids:
    """Arranges two operands as batches of matrices, and multiplies them."""
    a, b = (x if is_computed(x) else numbers(x) for x in operands)
    (in_a, in_b), result = einsum_letters(equation, [a.ndim, b.ndim])
    batch, left, right = (
        [letter for letter in result if (letter in in_a, letter in in_b) == membership]
        for membership in ((True, True), (True, False), (False, True))
    )
    summed = [letter for letter in in_a if letter not in result]

    def matrices(x: Any, letters: str, *groups: list[str]) -> Any:
        order = [letter for group in (batch, *groups) for letter in group]
        require(sorted(order) == sorted(letters))
        x = x.transpose([letters.index(letter) for letter in order])
        return x.reshape(
            *x.shape[: len(batch)], math.prod(x.shape[len(batch) :][: len(groups[0])]), -1
        )

    sizes = dict(zip(in_a + in_b, a.shape + b.shape, strict=True))
    require(all(a.shape[in_a.index(letter)] == sizes[letter] for letter in summed))
    y = _product(c, matrices(a, in_a, left, summed), matrices(b, in_b, summed, right))
    y = y.reshape((*y.shape[:-2], *(sizes[letter] for letter in left + right)))
    return np.transpose(y, [(batch + left + right).index(letter) for letter in result])


def _products(c: Context, a: Ids, b: Any) -> Ids:
    """Adds a step for each of b's matrices."""
    b = b if is_computed(b) else numbers(b)
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = np.broadcast_to(a, batch + a.shape[-2:]), b[(None,) * (len(batch) + 2 - b.ndim)]
    require(math.prod(b.shape[:-2]) <= _MAX_STEPS)
    y = np.empty((*a.shape[:-1], b.shape[-1]), np.int64)
    for index in np.ndindex(b.shape[:-2]):
        part = tuple(
            i if size > 1 else slice(None) for i, size in zip(index, b.shape, strict=False)
        )
        matrix = b[index]
        y[part] = (
            c.plan.product(a[part], matrix) if is_computed(b) else c.plan.linear(a[part], matrix.T)
        )
    return y


@rule("conv1d conv2d convolution conv_transpose1d")
def _convolution(c: Context, x: Ids, weight: Any, bias: Any, *_: Any) -> Ids:
    """Gives a linear layer each position's taps, with the channels last."""
    require_constants(weight, bias)
    args, weight = named(c.call), numbers(weight)
    (outputs, inputs, *taps), groups = weight.shape, args["groups"]
    require(x.ndim == weight.ndim)
    if args.get("transposed", c.name == "conv_transpose1d"):
        return _transposed(c, x, weight, bias)
    strides, dilations = (np.broadcast_to(args[key], len(taps)) for key in ("stride", "dilation"))
    reach = dilations * (np.array(taps) - 1)
    if isinstance(padding := args["padding"], str):
        before, after = (reach // 2, reach - reach // 2) if padding == "same" else (0 * reach,) * 2
    else:
        before = after = np.broadcast_to(padding, len(taps))
    x = np.moveaxis(x, 1, -1)
    if breaks(x).any(axis=tuple(range(x.ndim - 1))).sum() * SHORT_RUN >= x.shape[-1] > 1:
        x = c.plan.dense(x)
    edges = [(0, 0), *zip(before, after, strict=True), (0, 0)]
    x = np.pad(x, edges, constant_values=c.plan.ids(0.0))
    if x.shape[-1] < SHORT_RUN and dilations[-1] == 1 < taps[-1] and breaks(x.ravel()).any():
        x = c.plan.dense(x)  # Then neighbouring taps are one vector.
    x = sliding_window_view(x, tuple(reach + 1), range(1, x.ndim - 1))  # type: ignore[call-overload]
    picked = [slice(None, None, step) for step in (1, *strides, 1, *dilations)]
    x = np.moveaxis(x[tuple(picked)], 1 + len(taps), -1)  # [batch, *positions, *taps, channels]
    require(x.size <= 4 * MAX_VALUES)
    x = x.reshape(*x.shape[: 1 + len(taps)], -1, groups, inputs)
    weight = weight.reshape(groups, outputs // groups, inputs, -1).swapaxes(2, 3)
    bias = (np.zeros(outputs) if bias is None else numbers(bias)).reshape(groups, -1)
    if inputs == 1 and groups > outputs // groups:
        parts = [_depthwise(c, x[..., 0], weight[:, i, :, 0], b) for i, b in enumerate(bias.T)]
        y = np.stack(parts, -1)
    else:
        require(groups <= _MAX_STEPS)
        vectors = (x[..., i, :].reshape(*x.shape[:-3], -1) for i in range(groups))
        layers = zip(vectors, weight.reshape(groups, outputs // groups, -1), bias, strict=True)
        y = np.stack([c.plan.linear(*layer) for layer in layers], -2)
    return np.moveaxis(y.reshape(*y.shape[:-2], outputs), -1, 1)


def _transposed(c: Context, x: Ids, weight: Any, bias: Any) -> Ids:
    """Gives each position's share of the later ones by a linear layer, and adds up the overlaps."""
    args, (inputs, outputs, taps), length = named(c.call), weight.shape, (c.call.shape or ())[-1]
    require(args["groups"] == 1 and length and len(x) * taps * length * outputs <= 4 * MAX_VALUES)
    stride, padding, dilation = (np.ravel(args[k])[0] for k in ("stride", "padding", "dilation"))
    shares = c.plan.linear(x.swapaxes(1, 2), weight.T.reshape(-1, inputs))
    shares = shares.reshape(len(x), -1, taps, outputs)
    times = np.arange(x.shape[2])[:, None] * stride + np.arange(taps) * dilation - padding
    source, tap = np.nonzero((times >= 0) & (times < length))
    terms = np.full((len(x), length or 0, taps, outputs), c.plan.ids(0.0))
    terms[:, times[source, tap], tap] = shares[:, source, tap]
    most = max(1, (terms >= 0).sum(2).max())
    y = c.plan.reduce(np.sort(terms, 2)[:, :, -most:], 2, Reduction.SUM)  # Zeros are sorted first.
    return (y if bias is None else c.plan.encode(y, shift=bias)).swapaxes(1, 2)


def _depthwise(c: Context, x: Ids, weight: Any, bias: Any) -> Ids:
    """Takes x as [..., taps, channels] and the weight as [channels, taps]."""
    return c.plan.dot(bias, [(x[..., tap, :], weight[:, tap]) for tap in range(x.shape[-2])])


@rule("gru lstm rnn_tanh rnn_relu")
def _recurrent(c: Context, x: Any, start: Any, parameters: list[Any], *_: Any) -> tuple[Ids, ...]:
    args = named(c.call)
    require("input" in args and not (args["train"] and args["dropout"]))
    require_constants(*parameters)
    directions, each = 2 if args["bidirectional"] else 1, 4 if args["has_biases"] else 2
    require(len(parameters) == args["num_layers"] * directions * each)  # No projections.
    x = c.plan.ids(x) if args["batch_first"] else c.plan.ids(x).swapaxes(0, 1)
    states, size, last = _states(c, start, len(x)), parameters[1].shape[1], []
    require(len(x) * len(states) <= _MAX_STEPS and x.shape[1] * len(parameters[0]) <= MAX_VALUES)
    for layer in range(args["num_layers"]):
        outputs = []
        for direction in range(directions):
            number, order = layer * directions + direction, slice(None, None, 1 - 2 * direction)
            y = _scans(c, x[:, order], states[number], *parameters[number * each :][:each])
            outputs.append(y[:, order, :size])
            last.append(y[:, -1])
        x = np.concatenate(outputs, -1)
    y = x if args["batch_first"] else x.swapaxes(0, 1)
    return y, *np.split(np.stack(last), last[0].shape[-1] // size, -1)


@rule("gru_cell lstm_cell rnn_tanh_cell rnn_relu_cell")
def _cell(c: Context, x: Any, start: Any, *parameters: Any) -> Any:
    require_constants(*parameters)
    require(x.ndim == 2)
    computed = [
        state for state in (start if c.name == "lstm_cell" else [start]) if is_computed(state)
    ]
    batch = max(len(each) for each in (x, *computed))
    require(len(x) == batch <= _MAX_STEPS)
    y = _scans(c, c.plan.ids(x)[:, None], _states(c, start, batch), *parameters)[:, 0]
    return tuple(np.split(y, 2, -1)) if c.name == "lstm_cell" else y


def _states(c: Context, start: Any, batch: int) -> Ids:
    """Returns the first states as [..., batch, state], with h and c side by side."""
    parts = [c.plan.ids(part) for part in (start if isinstance(start, list | tuple) else [start])]
    return np.concatenate(
        [np.broadcast_to(p, (*p.shape[:-2], batch, p.shape[-1])) for p in parts], -1
    )


def _scans(c: Context, x: Ids, starts: Ids, weight: Any, recurrent: Any, *biases: Any) -> Ids:
    """Returns the states after each time of [batch, times, inputs]."""
    bias, recurrent_bias = biases or (None, None)
    gates, cell, states = c.plan.linear(x, weight, bias), _CELLS[c.name.removesuffix("_cell")], []
    for series, start in zip(gates, starts, strict=True):
        is_zero = (start < 0).all() and not c.plan.values(start).any()
        states.append(
            c.plan.scan(cell, series, recurrent, recurrent_bias, None if is_zero else start)
        )
    return np.stack(states)


@rule("scaled_dot_product_attention")
def _attention(
    c: Context,
    q: Any,
    k: Any,
    v: Any,
    mask: Any,
    dropout: float,
    causal: bool,
    scale: Any,
    gqa: bool,
) -> Ids:
    require(not dropout and not (causal and mask is not None))
    if gqa:
        k, v = (np.repeat(c.plan.ids(x), q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    queries, keys = q.shape[-2], k.shape[-2]
    batch = np.broadcast_shapes(*(x.shape[:-2] for x in (q, k, v, mask) if x is not None))
    visible = np.minimum(np.arange(queries) + 1, keys) if causal else np.full(queries, keys)

    def by_time(x: Any, times: int) -> Any:
        """Returns [times, heads, depth]."""
        x = np.broadcast_to(x, (*batch, times, x.shape[-1]))
        return x.reshape(-1, *x.shape[-2:]).swapaxes(0, 1)

    if mask is not None:
        is_boolean = named(c.call)["attn_mask"].dtype == torch.bool
        if is_computed(mask):
            mask = c.plan.map("where", mask, 0.0, -math.inf) if is_boolean else mask
        else:
            mask = np.where(numbers(mask), 0, -math.inf) if is_boolean else numbers(mask)
        require(math.prod(batch) * queries * keys <= 4 * MAX_VALUES)
        mask = by_time(np.broadcast_to(mask, (*mask.shape[:-2], queries, keys)), queries)
        mask = mask[:, :1] if (mask == mask[:, :1]).all() else mask
        if not is_computed(
            mask
        ):  # Keys that it hides at the end, as a causal one does, are skipped.
            visible = keys - (mask != -math.inf).any(1)[:, ::-1].argmax(1)
            matters = np.where(np.arange(keys) < visible[:, None, None], mask, 0).any()
            mask = c.plan.ids(mask) if matters else None
    q, k, v = (by_time(c.plan.ids(x), x.shape[-2]) for x in (q, k, v))
    y = c.plan.attention(q, k, v, q.shape[-1] ** -0.5 if scale is None else scale, visible, mask)
    return y.swapaxes(0, 1).reshape(*batch, queries, -1)


@rule(TREES, exact=True)
def _tree_ensemble(c: Context, x: Ids, *tensors: Any) -> Ids:
    require_constants(*tensors)
    return add_forest(c.plan, x, Forest(*tensors))
