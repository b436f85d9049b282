"""Lays an ONNX file's input tensors out as named columns."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from msgspec import structs
from onnx import GraphProto, TensorProto, ValueInfoProto

from sensorserve.convert import signature
from sensorserve.convert.matrix_module import split
from sensorserve.convert.onnx.rules.text import Text, Vocabularies
from sensorserve.convert.onnx.rules.values import DTYPES, Computed, call, cast, permute, reshape
from sensorserve.convert.signature import Part
from sensorserve.model.card import Column

_MAX_COLUMNS, _MAX_ROW_VALUES = 100_000, 2**20
# Where a file has the rows (0), the window (1) and the columns (2).
_TIME_FIRST, _COLUMNS_FIRST = (1, 0, 2), (0, 2, 1)


@dataclass(frozen=True)
class InputTensor:
    """Describes one of the file's inputs."""

    name: str
    dtype: torch.dtype | None  # None is text.
    sizes: list[int]  # Without the rows, and with the columns last.
    takes_batches: bool  # Otherwise it is fixed at one row.
    order: Sequence[int]  # The file's order of the rows and those sizes.
    is_state: bool

    @property
    def shape(self) -> list[int]:
        """Its shape in a request, without the rows. A state's layers are side by side."""
        return [math.prod(self.sizes)] if self.is_state else self.sizes


def input_tensors(graph: GraphProto, window: int | None, named: int) -> list[InputTensor]:
    """Returns the inputs that are not weights. `named` is how many columns the user has named."""
    weights, states = {tensor.name for tensor in graph.initializer}, _first_states(graph)
    values = [value for value in graph.input if value.name not in weights]
    width = named * (len(values) == 1)
    others = (_sizes(value) for value in values if value.name not in states)
    is_usual = any(len(s) == 3 and s[0] in (None, 1) and s[1] in (None, window) for s in others)
    tensors = []
    for value in values:
        is_state = value.name in states
        order = _order(_sizes(value), None if is_usual else window, is_state=is_state)
        tensors.append(_input_tensor(value, order, window, width, is_state=is_state))
    if window and not any(tensor.shape[:1] == [window] for tensor in tensors):
        raise ValueError(f"--window is {window}, but none of its inputs has a window of that size")
    if not 0 < sum([1, *tensor.shape][-1] for tensor in tensors) <= _MAX_COLUMNS:
        raise ValueError(f"it must have 1 to {_MAX_COLUMNS:,} input columns")
    return tensors


def _sizes(value: ValueInfoProto) -> list[int | None]:
    return [d.dim_value if d.dim_value > 0 else None for d in value.type.tensor_type.shape.dim]


def _first_states(graph: GraphProto) -> set[str]:
    """Returns the tensors of [layers, rows, size] from which recurrent layers start."""
    names: set[str] = set()
    for node in reversed(graph.node):
        if node.op_type in ("LSTM", "GRU", "RNN"):
            if not any(a.name == "layout" and a.i for a in node.attribute):
                names.update(node.input[5:7])
        elif node.op_type == "Slice" and names.intersection(node.output):
            names.update(node.input[:1])
    return names


def _order(sizes: list[int | None], window: int | None, *, is_state: bool) -> Sequence[int]:
    """Returns where an input has its rows. They are first unless a state or the window says no."""
    if len(sizes) == 3:
        first, second, third = sizes
        if is_state and first and second in (None, 1):
            return _TIME_FIRST
        if window and window > 1:
            if first == window and second in (None, 1):
                return _TIME_FIRST
            if second not in (None, window) and third in (None, window):
                return _COLUMNS_FIRST
            if first is None and second == 1:
                return _TIME_FIRST
    return range(len(sizes))


def _input_tensor(
    value: ValueInfoProto, order: Sequence[int], window: int | None, width: int, *, is_state: bool
) -> InputTensor:
    kind, sizes = value.type.tensor_type, _sizes(value)
    shown = ", ".join(
        str(n or d.dim_param or "?") for n, d in zip(sizes, kind.shape.dim, strict=True)
    )
    subject = f"its input {value.name[:80]!r} is [{shown[:200]}]"
    if len(sizes) not in (1, 2, 3) or not kind.elem_type:
        raise ValueError(f"{subject}, and must be [rows], [rows, inputs] or [rows, window, inputs]")
    rows, *shape = (sizes[axis] for axis in order)  # Each order is its own inverse.
    if rows not in (None, 1):
        is_over_time = len(shape) == 2 and shape[0] in (None, 1)
        raise ValueError(
            f"{subject}, so its batch is fixed at {rows} rows, or the rows are not first. Export "
            "it with the rows first, and their number open or fixed at 1"
            + f". If time is first, give --window {rows}"
            * is_over_time
        )
    if len(shape) == 1:  # As a padding mask has, beside a window.
        shape[0] = shape[0] or width or window
    elif shape:
        shape = [shape[0] or window, shape[1] or width]
    if len(shape) == 2 and not shape[0]:
        raise ValueError(f"{subject}, with a window of any length. Give the length with --window")
    if len(shape) == 2 and width == shape[0] != shape[1]:
        raise ValueError(
            f"{subject}, and {width} inputs are named. If time is last, give its length with "
            "--window"
        )
    if not all(shape):
        raise ValueError(f"{subject}, with any number of columns. Name each one with --input")
    if math.prod(known := [size or 0 for size in shape]) > _MAX_ROW_VALUES:
        raise ValueError(f"{subject}, which is over {_MAX_ROW_VALUES:,} values for each row")
    dtype = None if kind.elem_type == TensorProto.STRING else DTYPES[kind.elem_type]
    return InputTensor(value.name, dtype, known, rows is None, order, is_state)


def default_names(tensor: str, width: int, letter: str, *, is_alone: bool) -> list[str]:
    """Names a tensor's columns: one after the tensor, and several like x1 or like TENSOR_1."""
    if width == 1:
        return [tensor]
    return [f"{letter if is_alone else f'{tensor}_'}{i + 1}" for i in range(width)]


def check_names(parts: Mapping[str, Part], flag: str) -> None:
    """Refuses a column that was given the name of another tensor of one column."""
    alone = {name for name, part in parts.items() if len(part.columns) == 1}
    for name, part in parts.items():
        if other := next((c.name for c in part.columns if name != c.name in alone), None):
            raise ValueError(
                f"{flag} gives its tensor {name[:80]!r} the name of another, {other[:80]!r}. Give "
                f"the names in the file's order: {', '.join(parts)[:300]}"
            )


class Inputs:
    """Splits the matrix of readings into the file's input tensors."""

    def __init__(self, tensors: list[InputTensor], names: Any, vocabularies: Vocabularies) -> None:
        self.tensors, self._vocabularies = tensors, vocabularies
        self.parts = _parts(tensors, names)
        if names:
            check_names({t.name: p for t, p in zip(tensors, self.parts, strict=True)}, "--input")
        self.window = signature.window_of(self.parts)
        self._numbers = [  # Each text column's vocabulary starts with the labels that were given.
            [vocabularies.add(column.labels or ()) for column in part.columns if not tensor.dtype]
            for tensor, part in zip(tensors, self.parts, strict=True)
        ]
        self.has_doubles = any(tensor.dtype == torch.float64 for tensor in tensors)
        columns = [column for part in self.parts for column in part.columns]
        is_wide = self.has_doubles or any(column.type == "integer" for column in columns)
        row = [self.window] * (self.window > 1) + [len(columns)]
        if math.prod(row) > _MAX_ROW_VALUES:
            raise ValueError(f"its window times its columns is over {_MAX_ROW_VALUES:,}")
        self.matrix = Computed.input(row, torch.float64 if is_wide else torch.float32)

    def values(self) -> dict[str, Any]:
        """Returns each input as the file's nodes get it, for one row."""
        wide = split(self.matrix, self.matrix.dtype, self.parts, call, torch.float64)
        narrow = split(cast(self.matrix, torch.float32), torch.float32, self.parts, call)
        values: dict[str, Any] = {}
        for i, (tensor, numbers) in enumerate(zip(self.tensors, self._numbers, strict=True)):
            x = (narrow if tensor.dtype in (None, torch.float32) else wide)[i]
            values[tensor.name] = x = permute(reshape(x, [1, *tensor.sizes]), tensor.order)
            if numbers:
                vocabulary = torch.tensor(numbers).expand(1, *tensor.sizes)
                values[tensor.name] = Text(x, permute(vocabulary, tensor.order))
        return values

    def columns(self) -> list[Column]:
        """Returns the columns. Those of text have their labels once the file is translated."""
        columns: list[Column] = []
        for part, numbers in zip(self.parts, self._numbers, strict=True):
            labels = map(self._vocabularies.labels, numbers)
            columns += map(_category, part.columns, labels) if numbers else part.columns
        return columns


def _category(column: Column, labels: list[str]) -> Column:
    if not labels:
        raise ValueError(
            f"it compares the text {column.name!r} with no label. Give its labels with --input and "
            "--category"
        )
    return structs.replace(column, type="category", labels=labels)


def _parts(tensors: list[InputTensor], names: Any) -> list[Part]:
    example: Any = {
        tensor.name: torch.zeros(1, *tensor.shape, dtype=_as_sent(tensor.dtype))
        for tensor in tensors
    }
    if not names:
        windows = {tensor.shape[0] for tensor in tensors if len(tensor.shape) == 2}
        names = []
        for tensor in tensors:
            is_per_step = tensor.dtype != torch.float32 and [*windows] == tensor.shape
            width = 1 if is_per_step else [1, *tensor.shape][-1]
            names += default_names(tensor.name, width, "x", is_alone=len(tensors) == 1)
    if len(tensors) == 1:
        return signature.input_parts(example[tensors[0].name], names)
    return signature.input_parts(example, signature.names_by_tensor(example, names))


def _as_sent(dtype: torch.dtype | None) -> torch.dtype:
    """Returns the type that gives the right kind of column. The matrix itself may be wider."""
    return torch.float32 if dtype is None or dtype.is_floating_point else dtype
