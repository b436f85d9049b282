"""Builds the expressions that `assemble` turns into a plan.

Each value of one row has a number, its id, and a tensor is an array of ids. A slice, a transpose or
padding only rearranges the array. Building an expression computes nothing.
"""

import math
from array import array
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from sensorserve.common.arrays import Float64Array
from sensorserve.ops.activations import NO_ACTIVATION
from sensorserve.ops.plan.functions import FUNCTION_NAMES, Cell
from sensorserve.ops.plan.steps import Reduction, StepKind

Ids = NDArray[np.int64]  # A constant's id is negative.
Value = Ids | Float64Array | Tensor | float  # All but the first are constants.
SHORT_RUN = 4  # Vectors that are shorter cost more to address than to copy.
_FAN_IN = 32  # A longer sum is taken in levels, which keeps its rounding error small.


@dataclass(frozen=True, eq=False)
class Expression:
    """Stands for one step. `ids` is its result, as [positions, width]."""

    kind: StepKind
    ids: Ids
    operands: tuple[Ids, ...]  # Each is [positions, length].
    function: int = 0
    size: int = 0
    whole: tuple[Ids, ...] = ()  # Operands that every position reads all of, as [count, length].
    constants: tuple[Float64Array, ...] = ()
    table: NDArray[Any] | None = None  # Numbers for each position or, with one row, for them all.

    def at(self, positions: NDArray[Any]) -> "Expression":
        """Returns the expression for only these positions."""
        table = self.table if self.table is None or len(self.table) == 1 else self.table[positions]
        operands = tuple(operand[positions] for operand in self.operands)
        return replace(self, ids=self.ids[positions], operands=operands, table=table)

    def sources(self) -> list[Ids]:
        """Returns the ids that it reads, without the constants'."""
        return [operand[operand >= 0] for operand in (*self.operands, *self.whole)]


def numbers(constant: Any) -> Float64Array:
    """Returns a constant as an array."""
    if isinstance(constant, Tensor):
        constant = constant.detach().cpu().double().numpy()
    return np.asarray(constant, np.float64)


def breaks(ids: Ids) -> NDArray[np.bool_]:
    """Returns where each next value along the last axis does not lie beside the one before."""
    before, after = ids[..., :-1], ids[..., 1:]
    return np.where(before < 0, after >= 0, after != before + 1)


class Builder:
    """Collects expressions. Each method returns the ids of its result."""

    def __init__(self) -> None:
        self.expressions: list[Expression] = []
        self.id_count = 0
        self._constants = array("d")  # It grows without being copied each time.
        self._starts: list[int] = []  # Of each result's ids, and the width of its vectors.
        self._widths: list[int] = []

    def input(self, *shape: int) -> Ids:
        """Returns a new input of the plan."""
        return self._new(math.prod(shape[:-1]), shape[-1]).reshape(shape)

    def ids(self, value: Value) -> Ids:
        """Returns the value's ids. Within a constant, equal numbers have equal ids."""
        if isinstance(value, np.ndarray) and value.dtype == np.int64:
            return cast(Ids, value)
        values = numbers(value)
        bits, places = np.unique(values.reshape(-1).view(np.int64), return_inverse=True)
        first = len(self._constants)
        self._constants.frombytes(bits.tobytes())
        return np.asarray(~(first + places)).reshape(values.shape)

    def values(self, ids: Ids) -> Float64Array:
        """Returns the numbers of constants."""
        return np.asarray(np.frombuffer(self._constants)[~ids])

    def dense(self, x: Ids) -> Ids:
        """Copies x, so that its values lie in order."""
        return self._along_last(StepKind.COPY, x, x.shape[-1])

    def map(self, function: str, *arguments: Value) -> Ids:
        """Applies one of FUNCTIONS, with broadcasting."""
        operands = [self.ids(argument) for argument in arguments]
        return self._elementwise(StepKind.MAP, operands, FUNCTION_NAMES.index(function))

    def encode(
        self,
        x: Ids,
        *,
        shift: Any = -0.0,  # Adding -0 keeps -0.
        scale: Any = 1,
        offset: Any = -0.0,
        low: Any = -math.inf,
        high: Any = math.inf,
    ) -> Ids:
        """Returns clamp((x + shift) * scale + offset, low, high), for constants that broadcast."""
        constants = [numbers(constant) for constant in (shift, scale, offset, low, high)]
        return self._elementwise(StepKind.ENCODE, [x], tables=constants)

    def dot(self, start: Value, pairs: Sequence[tuple[Value, Value]]) -> Ids:
        """Returns start plus the product of each pair, elementwise."""
        y = self.ids(start)
        for first in range(0, len(pairs), _FAN_IN):
            factors = [self.ids(x) for pair in pairs[first : first + _FAN_IN] for x in pair]
            y = self._elementwise(StepKind.DOT, [y, *factors])
        return y

    def reduce(self, x: Ids, axis: int, how: Reduction, divisor: int = 1) -> Ids:
        """Returns the sum, over `divisor`, or the maximum along an axis."""
        x = np.moveaxis(x, axis, -1)
        count = x.shape[-1]
        if count >= 2 * SHORT_RUN and self._is_one_vector(x):
            return self._along_last(StepKind.FOLD, x, 1, function=how, size=divisor)[..., 0]
        if count > _FAN_IN:
            whole = count - count % _FAN_IN
            parts = [self.reduce(x[..., :whole].reshape(*x.shape[:-1], -1, _FAN_IN), -1, how)]
            parts += [self.reduce(x[..., whole:], -1, how)[..., None]] if whole < count else []
            return self.reduce(np.concatenate(parts, -1), -1, how, divisor)
        if count == divisor == 1:
            return x[..., 0]
        members = [x[..., i] for i in range(count)]
        return self._elementwise(StepKind.REDUCE, members, how, divisor)

    def linear(self, x: Ids, weight: Any, bias: Any = None) -> Ids:
        """Returns x weight^T + bias. It takes the inputs in the order in which they lie."""
        weight = numbers(weight)
        bias = np.zeros(len(weight)) if bias is None else numbers(bias)
        vectors = x.reshape(-1, x.shape[-1])
        order = np.argsort(vectors[(vectors >= 0).sum(1).argmax()], kind="stable")
        if breaks(vectors[:, order]).any(0).sum() < breaks(vectors).any(0).sum():
            x, weight = x[..., order], weight[:, order]
        options: Any = {"function": NO_ACTIVATION, "size": x.shape[-1], "constants": (weight, bias)}
        return self._along_last(StepKind.LINEAR, x, len(weight), **options)

    def layer_norm(self, x: Ids, weight: Any, bias: Any, eps: float) -> Ids:
        """Normalises x along its last axis, and then applies the weight and the bias."""
        pairs, width = ((weight, 1), (bias, 0)), x.shape[-1]
        affine = [np.full(width, v) if c is None else numbers(c).ravel() for c, v in pairs]
        constants = *map(numbers, affine), numbers([eps])
        return self._along_last(StepKind.LAYER_NORM, x, width, constants=constants)

    def softmax(self, x: Ids) -> Ids:
        """Returns the softmax along the last axis."""
        return self._along_last(StepKind.SOFTMAX, x, x.shape[-1])

    def gather(self, table: Ids, index: Ids) -> Ids:
        """Returns table[index], for a table of [entries, width]."""
        whole = (table.reshape(1, -1),)
        return self._along_last(StepKind.GATHER, index[..., None], table.shape[1], whole=whole)

    def product(self, a: Ids, b: Ids) -> Ids:
        """Returns a b, for a matrix b."""
        by_columns = breaks(b.T).mean() < breaks(b).mean() if min(b.shape) > 1 else len(b) > 1
        options: Any = {"function": int(by_columns), "whole": (b.T if by_columns else b,)}
        return self._along_last(StepKind.PRODUCT, a, b.shape[1], **options)

    def attention(
        self, q: Ids, k: Ids, v: Ids, scale: float, visible: Ids, mask: Ids | None = None
    ) -> Ids:
        """Attends from q to k and v, each [times, heads, depth].

        Query i sees the first visible[i] keys. The mask is added to the scores, and is
        [queries, keys] or [queries, heads, keys].
        """
        queries, heads = q.shape[:2]
        operands = tuple(x.reshape(queries, -1) for x in (q, mask) if x is not None)
        whole = k.reshape(len(k), -1), v.reshape(len(v), -1)
        y = self._new(queries, whole[1].shape[1])
        rest = whole, (numbers([scale]),), visible[:, None]
        self.expressions.append(Expression(StepKind.ATTENTION, y, operands, 0, heads, *rest))
        return y.reshape(queries, heads, -1)

    def scan(self, cell: Cell, x: Ids, weight: Any, bias: Any, state: Ids | None) -> Ids:
        """Returns the state after each of x's times: h, and in an LSTM then c.

        x is [times, gates], with the input's weights applied. The state starts as zeros if None.
        """
        weight = numbers(weight)
        constants = weight, np.zeros(len(weight)) if bias is None else numbers(bias)
        size, whole = weight.shape[1], (x,) if state is None else (x, state[None])
        y = self._new(len(x), 2 * size if cell == Cell.LSTM else size)
        self.expressions.append(Expression(StepKind.SCAN, y, (), cell, size, whole, constants))
        return y

    def trees(
        self, x: Ids, tables: Sequence[Float64Array], width: int, depth: int, swept_rows: int
    ) -> Ids:
        """Returns a forest's sums, from the tables that forests.py packs."""
        options: Any = {"function": swept_rows, "size": depth, "constants": tuple(tables)}
        return self._along_last(StepKind.TREES, x, width, **options)

    def _new(self, positions: int, width: int) -> Ids:
        first = self.id_count + 1  # The gap keeps two results from seeming to lie side by side.
        self.id_count = first + positions * width
        self._starts.append(first)
        self._widths.append(width)
        return np.arange(first, self.id_count).reshape(positions, width)

    def _source_width(self, x: Ids) -> int:
        """Returns the width of the vectors in which x was written."""
        return self._widths[bisect_right(self._starts, x.max()) - 1]

    def _is_one_vector(self, x: Ids) -> bool:
        return x.shape[-1] <= self._source_width(x) and not breaks(x).any()

    def _along_last(self, kind: StepKind, x: Ids, width: int, **options: Any) -> Ids:
        vectors = x.reshape(-1, x.shape[-1])
        y = self._new(len(vectors), width)
        self.expressions.append(Expression(kind, y, (vectors,), **options))
        return y.reshape(*x.shape[:-1], width)

    def _elementwise(
        self,
        kind: StepKind,
        operands: Sequence[Ids],
        function: int = 0,
        size: int = 0,
        tables: Sequence[Float64Array] = (),
    ) -> Ids:
        """Adds an expression whose vectors are those of its largest operand."""
        shape = reduce(np.broadcast_shapes, (x.shape for x in (*operands, *tables)))
        main = max(operands, key=lambda x: int((x >= 0).sum()))
        order, width = self._vectors_of(np.broadcast_to(main, shape))

        def vectors(x: NDArray[Any]) -> NDArray[Any]:
            return np.broadcast_to(x, shape).transpose(order).reshape(-1, width)

        y, table = self._new(math.prod(shape) // width, width), None
        if tables:
            parts = [vectors(constant) for constant in tables]
            alike = all((part == part[0]).all() for part in parts)
            table = np.stack([part[:1] if alike else part for part in parts], 1)
        rearranged = tuple(map(vectors, operands))
        self.expressions.append(Expression(kind, y, rearranged, function, size, table=table))
        return y.reshape([shape[axis] for axis in order]).transpose(np.argsort(order))

    def _vectors_of(self, x: Ids) -> tuple[list[int], int]:
        """Returns x's axes from the outermost to the innermost, and the width of its vectors."""
        axes = [axis for axis, size in enumerate(x.shape) if size > 1]
        strides = {axis: _usual_stride(x, axis) for axis in axes}
        if all(strides.values()):
            axes.sort(key=lambda axis: -strides[axis])
        order = [axis for axis in range(x.ndim) if axis not in strides] + axes
        if not axes or strides[axes[-1]] > 1:
            return order, 1
        inner, source, in_order = x.shape[axes[-1]], self._source_width(x), x.transpose(order)
        widths = [math.prod(x.shape[axis] for axis in axes[i:]) for i in range(len(axes))]
        for width in (source, *(width for width in widths if width <= source)):
            run = inner if width == 1 else width
            if x.size % run == 0 and not breaks(in_order.reshape(-1, run)).any():
                return order, width
        return order, inner


def _usual_stride(x: Ids, axis: int) -> int:
    """Returns the median distance between neighbours along the axis, where neither is padding."""
    x = np.moveaxis(x, axis, 0)
    distances = np.abs(x[1:] - x[:-1])[(x[1:] >= 0) & (x[:-1] >= 0)]
    return (
        int(np.partition(distances, middle := (len(distances) - 1) // 2)[middle])
        if len(distances)
        else 0
    )
