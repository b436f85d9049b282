"""Builds the expressions that `assemble` turns into a row program.

They are symbolic and immutable: building one computes nothing.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from sensorserve.ops.activations import NO_ACTIVATION
from sensorserve.ops.program.steps import StepKind

_PerColumn = Tensor | float  # One number for each of a value's columns, or one for all.


@dataclass(frozen=True, eq=False)
class Expression:
    """Stands for one step's result. A COPY concatenates its sources, or with none is an input."""

    kind: StepKind
    sources: tuple["Value", ...]
    width: int
    constants: tuple[Tensor, ...] = ()
    activation: int = NO_ACTIVATION
    order: int = field(default_factory=itertools.count().__next__)


@dataclass(frozen=True)
class Value:
    """Stands for a range of an expression's columns."""

    expression: Expression
    first: int
    width: int

    def columns(self, first: int, end: int) -> "Value":
        """Returns the columns from `first` up to, but not including, `end`."""
        return Value(self.expression, self.first + first, end - first)


def new_input(width: int) -> Value:
    """Returns a new input of the program."""
    return _value(StepKind.COPY, (), width)


def linear(x: Value, weight: Tensor, bias: Tensor | None) -> Value:
    """Returns x weight^T + bias."""
    constants = weight.detach().to("cpu", torch.float64), _row(bias, len(weight), 0)
    return _value(StepKind.LINEAR, (x,), len(weight), constants)


def activate(x: Value, activation: int) -> Value:
    """Applies the activation that has this code."""
    return Value(Expression(StepKind.COPY, (x,), x.width, (), activation), 0, x.width)


def encode(
    x: Value,
    *,
    repeat: int = 1,
    shift: _PerColumn | None = None,
    scale: _PerColumn | None = None,
    offset: _PerColumn | None = None,
    low: _PerColumn | None = None,
    high: _PerColumn | None = None,
) -> Value:
    """Repeats each column, and then gives clamp((x + shift) * scale + offset, low, high).

    That is a piecewise-linear encoding. -0 is the default, since adding it keeps -0.
    """
    width = x.width * repeat
    pairs = (shift, -0.0), (scale, 1), (offset, -0.0), (low, -math.inf), (high, math.inf)
    constants = tuple(_row(given, width, default) for given, default in pairs)
    return _value(StepKind.ENCODE, (x,), width, constants)


def add(x: Value, y: Value) -> Value:
    """Returns x + y, for values of one width."""
    return _value(StepKind.ADD, (x, y), x.width)


def multiply(x: Value, y: Value) -> Value:
    """Returns x * y, for values of one width."""
    return _value(StepKind.MULTIPLY, (x, y), x.width)


def concatenate(parts: Sequence[Value]) -> Value:
    """Returns the parts side by side."""
    width = sum(part.width for part in parts)
    return parts[0] if len(parts) == 1 else _value(StepKind.COPY, tuple(parts), width)


def mean(x: Value, members: int) -> Value:
    """Returns the mean of the `members` equal parts of x."""
    return _value(StepKind.MEAN, (x,), x.width // members)


def layer_norm(x: Value, weight: Tensor | None, bias: Tensor | None, eps: float) -> Value:
    """Normalises x over its columns, then applies the weight and the bias."""
    constants = _row(weight, x.width, 1), _row(bias, x.width, 0), _row(eps, 1, 0)
    return _value(StepKind.LAYER_NORM, (x,), x.width, constants)


def softmax(x: Value) -> Value:
    """Returns the softmax of x over its columns."""
    return _value(StepKind.SOFTMAX, (x,), x.width)


def _value(
    kind: StepKind, sources: tuple[Value, ...], width: int, constants: tuple[Tensor, ...] = ()
) -> Value:
    return Value(Expression(kind, sources, width, constants), 0, width)


def _row(constant: _PerColumn | None, width: int, default: float) -> Tensor:
    constant = default if constant is None else constant
    row = torch.as_tensor(constant, dtype=torch.float64, device="cpu")
    return row.detach().flatten().expand(width)
