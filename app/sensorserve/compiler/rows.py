"""How a run of calls sees its tensors: each as the same number of rows, of some width.

A row is a tensor's last few dimensions, flattened. So a reshape changes nothing, and an op along
the last dimension fits a row program if that dimension is the whole row.
"""

from collections.abc import Sequence
from math import prod
from typing import Any, cast

from torch import Tensor

from sensorserve.compiler.graph import Node, Shape
from sensorserve.ops.program import expressions
from sensorserve.ops.program.expressions import Value
from sensorserve.ops.program.steps import MAX_SLOTS


class NotRowWiseError(Exception):
    """This call cannot join the program."""


def require(condition: object) -> None:
    if not condition:
        raise NotRowWiseError


def shape_of(operand: Any) -> Shape:
    require(isinstance(operand, Node | Tensor) and operand.shape is not None)
    return tuple(operand.shape)


def width_of(sizes: Shape) -> int:
    """Returns how many values these sizes hold, which must be fixed and fit a program."""
    require(None not in sizes)
    width = prod(cast(tuple[int, ...], sizes))
    require(1 <= width <= MAX_SLOTS)
    return width


class Rows:
    """The values that a program has for its tensors. `inputs` are those that come from outside."""

    def __init__(self, values: dict[Node, Value], inputs: list[Node]) -> None:
        self.values, self.inputs = values, inputs

    def copy(self) -> "Rows":
        return Rows(dict(self.values), list(self.inputs))

    def of(self, x: Any, first_dim: int = -1) -> Value:
        """Returns the value of x, whose row must be its dimensions from `first_dim` on."""
        require(isinstance(x, Node))
        width = width_of(shape_of(x)[first_dim:])
        if x not in self.values:
            self.values[x] = expressions.new_input(width)
            self.inputs.append(x)
        require(self.values[x].width == width)
        return self.values[x]

    def any_of(self, x: Any) -> Value:
        """Returns the value of x, whatever its row is."""
        return self.values[x] if isinstance(x, Node) and x in self.values else self.of(x)

    def broadcast(self, shape: Shape, operands: Sequence[Any]) -> list[Any]:
        """Returns each operand of an elementwise call, as wide as the row of its result.

        A tensor that is computed becomes a Value, and a constant one has a number for each column.
        """
        for dims in (*range(1, len(shape) + 1), 0):
            trial = self.copy()
            try:
                found = [trial._stretched(each, shape, len(shape) - dims) for each in operands]
            except NotRowWiseError:
                continue
            self.values, self.inputs = trial.values, trial.inputs
            return found
        raise NotRowWiseError

    def _stretched(self, operand: Any, shape: Shape, leading: int) -> Any:
        if operand is None or type(operand) in (int, float):
            return operand
        own = shape_of(operand)
        own, row = (1,) * (len(shape) - len(own)) + own, shape[leading:]
        width = width_of(row)
        if isinstance(operand, Tensor):
            require(set(own[:leading]) <= {1} and not operand.is_complex())
            return (
                operand.reshape(cast(Any, own[leading:]))
                .expand(cast(Any, row))
                .reshape(-1)
                .double()
            )
        require(own[:leading] == shape[:leading] and len(operand.shape) >= len(row))
        x = self.of(operand, len(operand.shape) - len(row))
        repeat = width // x.width
        if repeat == 1:
            return x
        kept = [mine == size for mine, size in zip(own[leading:], row, strict=True) if size != 1]
        if kept == sorted(kept, reverse=True):
            return expressions.encode(x, repeat=repeat)
        require(kept == sorted(kept))
        return expressions.concatenate([x] * repeat)
