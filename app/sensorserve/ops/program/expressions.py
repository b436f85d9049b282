"""Builds the expressions that `assemble` turns into a row program.

A Value stands for some numbers in each row. Making one computes nothing and changes nothing.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from sensorserve.ops.activations import NO_ACTIVATION
from sensorserve.ops.program.steps import Kind

PerColumn = Tensor | float  # One number for each of a value's columns, or one for all.


@dataclass(frozen=True, eq=False)
class Expression:
    """One step's result. A copy joins its sources, and one without sources is an input."""

    kind: Kind
    sources: tuple["Value", ...]
    width: int
    constants: tuple[Tensor, ...] = ()
    activation: int = NO_ACTIVATION
    order: int = field(default_factory=itertools.count().__next__)


@dataclass(frozen=True)
class Value:
    """Some neighbouring columns of an expression."""

    expression: Expression
    first: int
    width: int

    def columns(self, first: int, end: int) -> "Value":
        return Value(self.expression, self.first + first, end - first)


def new_input(width: int) -> Value:
    return _value(Kind.COPY, (), width)


def linear(x: Value, weight: Tensor, bias: Tensor | None) -> Value:
    """Returns x weight^T + bias."""
    constants = weight.detach().to("cpu", torch.float64), _row(bias, len(weight), 0)
    return _value(Kind.LINEAR, (x,), len(weight), constants)


def activate(x: Value, activation: int) -> Value:
    return Value(Expression(Kind.COPY, (x,), x.width, (), activation), 0, x.width)


def encode(
    x: Value,
    *,
    repeat: int = 1,
    shift: PerColumn | None = None,
    scale: PerColumn | None = None,
    offset: PerColumn | None = None,
    low: PerColumn | None = None,
    high: PerColumn | None = None,
) -> Value:
    """Repeats each column, and then gives clamp((x + shift) * scale + offset, low, high).

    With all of these it is a piecewise-linear encoding. Adding -0 changes no number, not even -0.
    """
    width = x.width * repeat
    given = (shift, -0.0), (scale, 1), (offset, -0.0), (low, -math.inf), (high, math.inf)
    return _value(Kind.ENCODE, (x,), width, tuple(_row(c, width, usual) for c, usual in given))


def add(x: Value, y: Value) -> Value:
    return _value(Kind.ADD, (x, y), x.width)


def multiply(x: Value, y: Value) -> Value:
    return _value(Kind.MULTIPLY, (x, y), x.width)


def concatenate(parts: Sequence[Value]) -> Value:
    width = sum(part.width for part in parts)
    return parts[0] if len(parts) == 1 else _value(Kind.COPY, tuple(parts), width)


def mean(x: Value, members: int) -> Value:
    """Returns the mean of the `members` equal parts of x."""
    return _value(Kind.MEAN, (x,), x.width // members)


def layer_norm(x: Value, weight: Tensor | None, bias: Tensor | None, eps: float) -> Value:
    constants = _row(weight, x.width, 1), _row(bias, x.width, 0), _row(eps, 1, 0)
    return _value(Kind.LAYER_NORM, (x,), x.width, constants)


def softmax(x: Value) -> Value:
    return _value(Kind.SOFTMAX, (x,), x.width)


def _value(
    kind: Kind, sources: tuple[Value, ...], width: int, constants: tuple[Tensor, ...] = ()
) -> Value:
    return Value(Expression(kind, sources, width, constants), 0, width)


def _row(given: PerColumn | None, width: int, usual: float) -> Tensor:
    if isinstance(given, Tensor):
        return given.detach().to("cpu", torch.float64).flatten().expand(width)
    return torch.full(
        (width,), usual if given is None else given, dtype=torch.float64, device="cpu"
    )
