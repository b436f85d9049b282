"""Gives the shapes of a recurrent layer's results at once.

PyTorch finds them by going through every time step, which takes minutes for a long window. So while
a module is traced, an op of our own stands in for each such layer.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sensorserve.compiler.graph import Node

_NAMES = "gru", "lstm", "rnn_tanh", "rnn_relu"
_LAYERS = tuple(getattr(torch.ops.aten, name).input for name in _NAMES)
_KINDS = {
    op: kind for kind, name in enumerate(_NAMES) for op in (getattr(torch, name), _LAYERS[kind])
}

_library = torch.library.Library("sensorserve_trace", "DEF")
_library.define(
    "recurrent(int kind, Tensor x, Tensor[] states, Tensor[] weights, bool has_biases, "
    "int layers, float dropout, bool train, bool bidirectional, bool batch_first) -> Tensor[]"
)
_STAND_IN = torch.ops.sensorserve_trace.recurrent.default


def _arguments(kind: int, x: Any, states: Any, *rest: Any) -> tuple[Any, ...]:
    return x, states if _NAMES[kind] == "lstm" else states[0], *rest


def _run(kind: int, *arguments: Any) -> list[Tensor]:
    return [*_LAYERS[kind](*_arguments(kind, *arguments))]


def _empty_results(kind: int, x: Tensor, states: list[Tensor], *rest: Any) -> list[Tensor]:
    """Takes one time step, which checks the arguments. The times are outermost in memory."""
    time = 1 if rest[-1] else 0
    y, *last = _run(kind, x.narrow(time, 0, 1), states, *rest)
    y = y.new_empty(x.shape[time], x.shape[1 - time], y.shape[2]).transpose(0, time)
    return [y, *(state.new_empty(state.shape) for state in last)]


_library.impl(_STAND_IN, _run, "CompositeExplicitAutograd")
torch.library.register_fake(_STAND_IN, _empty_results, lib=_library)


def traceable(function: Callable[..., Any], args: Any, kwargs: Any) -> Callable[..., Any]:
    """Returns what to trace in the place of a function that gets these arguments."""
    is_padded = (
        len(args) == 9 and not kwargs and isinstance(args[3], bool)
    )  # Not a packed sequence.
    if is_padded and function in _KINDS and not (args[5] and args[6]):  # Dropout is to be refused.
        kind = _KINDS[function]

        def stand_in(x: Tensor, states: Any, *rest: Any) -> tuple[Tensor, ...]:
            return tuple(_STAND_IN(kind, x, states if _NAMES[kind] == "lstm" else [states], *rest))

        return stand_in
    return function


def restored(call: Node) -> Node:
    """Returns the call with PyTorch's own layer in the place of the stand-in."""
    return (
        call.becomes(_LAYERS[call.args[0]], *_arguments(*call.args))
        if call.op is _STAND_IN
        else call
    )
