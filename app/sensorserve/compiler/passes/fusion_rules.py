"""Says which calls can join a row program, and gives the expression for each.

A row is a tensor's last few dimensions, flattened. So a reshape changes nothing, and an op along
the last dimension fits a row program if that dimension is the whole row.

A rule takes the program's RowValues, the call and the call's arguments. It returns the result's
Value, or raises NotRowWiseError.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

from torch import Tensor

from sensorserve.compiler.graph import Node, Shape
from sensorserve.ops.activations import activation_code
from sensorserve.ops.program import expressions
from sensorserve.ops.program.expressions import Value, activate, encode
from sensorserve.ops.program.steps import MAX_SLOTS

_Rule = Callable[..., Value]
RULES: dict[str, _Rule] = {}


class NotRowWiseError(Exception):
    """This call cannot join the program."""


def require(condition: object) -> None:
    """Rejects the call unless the condition holds."""
    if not condition:
        raise NotRowWiseError


def shape_of(operand: Any) -> Shape:
    """Returns a tensor operand's shape, and rejects the call for any other operand."""
    require(isinstance(operand, Node | Tensor) and operand.shape is not None)
    return tuple(operand.shape)


def _width_of(sizes: Shape) -> int:
    """Returns how many values these sizes hold, which must be fixed and fit a program."""
    require(None not in sizes)
    width = math.prod(cast(tuple[int, ...], sizes))
    require(1 <= width <= MAX_SLOTS)
    return width


@dataclass
class RowValues:
    """Maps a graph's tensors to a program's values. `inputs` come from outside the program."""

    values: dict[Node, Value]
    inputs: list[Node]

    def copy(self) -> "RowValues":
        """Returns a copy to try a call on."""
        return RowValues(dict(self.values), list(self.inputs))

    def value_of(self, x: Any, first_dim: int = -1) -> Value:
        """Returns the value of x, whose row must be its dimensions from `first_dim` on."""
        require(isinstance(x, Node))
        width = _width_of(shape_of(x)[first_dim:])
        if x not in self.values:
            self.values[x] = expressions.new_input(width)
            self.inputs.append(x)
        require(self.values[x].width == width)
        return self.values[x]

    def any_value_of(self, x: Any) -> Value:
        """Returns the value of x, whatever its row is."""
        return self.values[x] if isinstance(x, Node) and x in self.values else self.value_of(x)

    def broadcast(self, shape: Shape, operands: Sequence[Any]) -> list[Any]:
        """Returns each operand of an elementwise call, as wide as the row of its result.

        A tensor that is computed becomes a Value, and a constant one has a number for each column.
        """
        for dims in (*range(1, len(shape) + 1), 0):
            trial = self.copy()
            try:
                values = [trial._broadcast_operand(x, shape, len(shape) - dims) for x in operands]
            except NotRowWiseError:
                continue
            self.values, self.inputs = trial.values, trial.inputs
            return values
        raise NotRowWiseError

    def _broadcast_operand(self, operand: Any, shape: Shape, leading: int) -> Any:
        if operand is None or type(operand) in (int, float):
            return operand
        sizes = shape_of(operand)
        sizes, row = (1,) * (len(shape) - len(sizes)) + sizes, shape[leading:]
        width = _width_of(row)
        if isinstance(operand, Tensor):
            require(set(sizes[:leading]) <= {1} and not operand.is_complex())
            constant: Any = operand
            return constant.reshape(sizes[leading:]).expand(row).reshape(-1).double()
        require(sizes[:leading] == shape[:leading] and len(operand.shape) >= len(row))
        x = self.value_of(operand, len(operand.shape) - len(row))
        repeat = width // x.width
        if repeat == 1:
            return x
        kept = [a == b for a, b in zip(sizes[leading:], row, strict=True) if b != 1]
        if kept == sorted(kept, reverse=True):
            return expressions.encode(x, repeat=repeat)
        require(kept == sorted(kept))
        return expressions.concatenate([x] * repeat)


def _rule(*names: str) -> Callable[[_Rule], _Rule]:
    def add(rule: _Rule) -> _Rule:
        RULES.update({f"aten.{name}": rule for name in names})
        return rule

    return add


def _require_constants(*values: Any) -> None:
    require(not any(isinstance(value, Node) for value in values))


@_rule("reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "clone", "contiguous", "alias")
def _reshape(rows: RowValues, call: Node, x: Any, *_: Any) -> Value:
    return rows.any_value_of(x)


@_rule("linear")
def _linear(rows: RowValues, call: Node, x: Any, weight: Any, bias: Any) -> Value:
    _require_constants(weight, bias)
    require(weight.dim() == 2 and (bias is None or bias.shape == weight.shape[:1]))
    _width_of(shape_of(weight)[:1])
    return expressions.linear(rows.value_of(x), weight, bias)


@_rule("relu", "silu", "sigmoid", "tanh")
def _activation(rows: RowValues, call: Node, x: Any) -> Value:
    return activate(rows.any_value_of(x), activation_code(call.name.removeprefix("aten.")))


@_rule("gelu")
def _gelu(rows: RowValues, call: Node, x: Any, approximate: str) -> Value:
    name = "gelu" if approximate == "none" else "gelu_tanh"
    return activate(rows.any_value_of(x), activation_code(name))


@_rule("elu")
def _elu(rows: RowValues, call: Node, x: Any, alpha: Any, scale: Any, input_scale: Any) -> Value:
    require(scale == input_scale == 1)
    value, elu = rows.any_value_of(x), activation_code("elu")
    if alpha == 1:
        return activate(value, elu)
    _require_constants(alpha)
    negative = encode(activate(encode(value, high=0), elu), scale=alpha)
    return expressions.add(encode(value, low=0), negative)


@_rule("leaky_relu", "prelu")
def _leaky_relu(rows: RowValues, call: Node, x: Any, slope: Any) -> Value:
    _require_constants(slope)
    if isinstance(slope, Tensor):  # One for each channel, which is dimension 1.
        slope = slope.reshape(-1, *[1] * (len(shape_of(x)) - 2))
    value, slope = rows.broadcast(shape_of(call), (x, slope))
    return expressions.add(encode(value, low=0), encode(encode(value, high=0), scale=slope))


@_rule("glu")
def _glu(rows: RowValues, call: Node, x: Any, dim: int) -> Value:
    value = rows.value_of(x, dim)
    gate = activate(value.columns(value.width // 2, value.width), activation_code("sigmoid"))
    return expressions.multiply(value.columns(0, value.width // 2), gate)


@_rule("clamp", "clip", "hardtanh", "clamp_min", "clamp_max", "relu6")
def _clamp(rows: RowValues, call: Node, x: Any, *limits: Any) -> Value:
    missing = {"aten.clamp_min": (*limits, None), "aten.clamp_max": (None, *limits)}
    limits = missing.get(call.name, limits or (0, 6))
    _require_constants(*limits)
    value, low, high = rows.broadcast(shape_of(call), (x, *limits))
    for limit in (low, high):  # A NaN limit makes PyTorch's result NaN.
        require(not (limit.isnan().any() if isinstance(limit, Tensor) else math.isnan(limit or 0)))
    require(isinstance(value, Value))
    return encode(value, low=low, high=high)


@_rule("neg")
def _negate(rows: RowValues, call: Node, x: Any) -> Value:
    return encode(rows.any_value_of(x), scale=-1)


@_rule("add", "sub", "rsub")
def _add(rows: RowValues, call: Node, x: Any, y: Any, alpha: Any) -> Value:
    _require_constants(alpha)
    x, y = rows.broadcast(shape_of(call), (y, x) if call.name == "aten.rsub" else (x, y))
    factor = alpha if call.name == "aten.add" else -alpha
    if not isinstance(y, Value):
        return encode(x, shift=y * factor)
    y = y if factor == 1 else encode(y, scale=factor)
    return expressions.add(x, y) if isinstance(x, Value) else encode(y, shift=x)


@_rule("mul")
def _multiply(rows: RowValues, call: Node, *operands: Any) -> Value:
    x, y = rows.broadcast(shape_of(call), operands)
    if isinstance(x, Value) and isinstance(y, Value):
        return expressions.multiply(x, y)
    return encode(x, scale=y) if isinstance(x, Value) else encode(y, scale=x)


@_rule("div")
def _divide(rows: RowValues, call: Node, x: Any, divisor: Any, rounding: Any = None) -> Value:
    _require_constants(divisor)
    require(rounding is None)
    x, divisor = rows.broadcast(shape_of(call), (x, divisor))
    ordinary = (abs(divisor) > 1e-30) & (abs(divisor) < 1e30)  # So that float32 holds its inverse.
    require(ordinary.all() if isinstance(ordinary, Tensor) else ordinary)
    return encode(x, scale=1 / divisor)


@_rule("layer_norm")
def _layer_norm(
    rows: RowValues, call: Node, x: Any, sizes: Any, weight: Any, bias: Any, eps: Any, *_: Any
) -> Value:
    _require_constants(weight, bias, eps)
    return expressions.layer_norm(rows.value_of(x, -len(sizes)), weight, bias, eps)


@_rule("softmax")
def _softmax(rows: RowValues, call: Node, x: Any, dim: int, dtype: Any) -> Value:
    value = rows.value_of(x, dim)
    require(shape_of(x)[dim:][:1] == (value.width,))
    return expressions.softmax(value)


@_rule("mean", "sum")
def _mean(rows: RowValues, call: Node, x: Any, *options: Any) -> Value:
    require(len(options) == 3 and len(options[0] or ()) == 1 and shape_of(x))
    (dim,) = options[0]
    value, members = rows.value_of(x, dim), _width_of(shape_of(x)[dim:][:1])
    mean = expressions.mean(value, members)
    return mean if call.name == "aten.mean" else encode(mean, scale=members)


@_rule("slice")
def _slice(rows: RowValues, call: Node, x: Any, dim: int, start: Any, end: Any, step: Any) -> Value:
    _require_constants(start, end, step)
    value, size = rows.value_of(x, dim), _width_of(shape_of(x)[dim:][:1])
    chosen, stride = range(size)[start:end:step], value.width // size
    require(chosen and chosen.step == 1)
    return value.columns(chosen.start * stride, chosen.stop * stride)


@_rule("select")
def _select(rows: RowValues, call: Node, x: Any, dim: int, index: Any) -> Value:
    _require_constants(index)
    return _slice(rows, call, x, dim, index, index + 1 or None, 1)


@_rule("cat", "concat", "concatenate")
def _concatenate(rows: RowValues, call: Node, parts: Any, dim: int) -> Value:
    require(isinstance(parts, list | tuple))
    return expressions.concatenate([rows.value_of(part, dim) for part in parts])


@_rule("stack")
def _stack(rows: RowValues, call: Node, parts: Any, dim: int) -> Value:
    return _concatenate(rows, call, parts, dim % len(shape_of(call)))
