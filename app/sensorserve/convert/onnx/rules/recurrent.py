"""The rule for LSTM, GRU and RNN, each of which becomes PyTorch's own layer."""

import operator
from typing import Any, Literal

import torch
from torch import Tensor

from sensorserve.convert.onnx.rules.table import Context, rule
from sensorserve.convert.onnx.rules.values import (
    Computed,
    as_batch,
    aten,
    call,
    constant,
    from_batch,
    listed,
    past_layer,
    permute,
    require,
    reshape,
    row_count,
    with_rows,
)

_LAYERS = {  # By the op and its activations. The first of an op's is its default.
    ("LSTM", "sigmoid", "tanh", "tanh"): aten.lstm.input,
    ("GRU", "sigmoid", "tanh"): aten.gru.input,
    ("RNN", "tanh"): aten.rnn_tanh.input,
    ("RNN", "relu"): aten.rnn_relu.input,
}
_GATES = {"LSTM": [0, 2, 3, 1], "GRU": [1, 0, 2], "RNN": [0]}  # ONNX's, in PyTorch's order.


@rule("LSTM GRU RNN")
def _recurrent(
    c: Context,
    x: Any,
    weight: Any,
    recurrent: Any,
    bias: Any = None,
    lengths: Any = None,
    initial_h: Any = None,
    initial_c: Any = None,
    peepholes: Any = None,
    *,
    activations: Any = None,
    direction: Literal["forward", "reverse", "bidirectional"] = "forward",
    hidden_size: int = 0,
    input_forget: Literal[0] = 0,
    layout: Literal[0, 1] = 0,
    linear_before_reset: int = 0,
) -> Any:
    require(isinstance(x, Computed), "a constant input")
    require(c.op != "GRU" or linear_before_reset, "`linear_before_reset` = 0")
    require(not any(listed(peepholes, "P")), "peepholes")
    c.mark(x, "normal")
    x = x if layout else permute(x, [1, 0, 2])
    (batch, times, _), (directions, _, size) = x.shape, recurrent.shape
    require(set(listed(lengths, "sequence_lens")) <= {times}, "`sequence_lens` below the window")
    x = call(aten.flip.default, x, [-2]) if direction == "reverse" else x
    series, zeros = as_batch(x), torch.zeros(directions, 1, size, dtype=x.dtype)
    states = [
        _first_state(zeros if given is None else permute(given, [layout, 1 - layout, 2]), x, series)
        for given in [initial_h, initial_c][: 2 if c.op == "LSTM" else 1]
    ]
    results = call(
        _layer(c.op, listed(activations, "activations"), directions),
        series,
        states if c.op == "LSTM" else states[0],
        _parameters(c.op, constant(weight, "W"), constant(recurrent, "R"), constant(bias, "B")),
        *(bias is not None, 1, 0.0, False, directions == 2, True),
    )
    y, *last = (call(operator.getitem, past_layer(results), i) for i in range(1 + len(states)))
    y = reshape(y, [batch, times, directions, size])
    y = call(aten.flip.default, y, [-3]) if direction == "reverse" else y
    last = [from_batch(call(aten.transpose.int, state, 0, 1)) for state in last]
    if layout:
        return y, *last
    return permute(y, [1, 2, 0, 3]), *(permute(state, [1, 0, 2]) for state in last)


def _layer(op: str, activations: list[str], directions: int) -> Any:
    names = [name.lower() for name in activations]
    for (kind, *own), layer in _LAYERS.items():
        if kind == op and names in ([], own * directions):
            return layer
    return require(False, f"`activations` = {activations[:6]}")


def _parameters(op: str, weight: Tensor, recurrent: Tensor, bias: Tensor | None) -> list[Tensor]:
    """Returns each direction's weights and biases in turn, as PyTorch takes them."""
    tensors, order = [weight, recurrent, *(() if bias is None else bias.chunk(2, 1))], _GATES[op]
    return [
        tensor[direction].unflatten(0, (len(order), -1))[order].flatten(0, 1)
        for direction in range(len(weight))
        for tensor in tensors
    ]


def _first_state(state: Any, x: Computed, series: Computed) -> Any:
    """Turns [directions, batch, size] into the state of every row's series."""
    if isinstance(state, Tensor) and state.shape[1] == 1:
        return call(aten.expand.default, state, [len(state), row_count(series), state.shape[2]])
    by_series = as_batch(with_rows(permute(state, [1, 0, 2]), x)[0])
    return call(aten.transpose.int, by_series, 0, 1)
