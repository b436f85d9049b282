"""Splits the matrix of inputs into a module's arguments, and joins its results into a matrix."""

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import Any, Self

import torch
from torch import Tensor, nn

from sensorserve.convert.nested import rebuilt, value_at
from sensorserve.convert.signature import Part, window_of

aten = torch.ops.aten

Call = Callable[..., Any]  # Takes an op and its arguments. It runs the op, or adds it to a graph.


def split(
    x: Any,
    dtype: torch.dtype,
    parts: Sequence[Part],
    call: Call,
    floats: torch.dtype = torch.float32,
) -> list[Any]:
    """Turns the matrix of inputs, which is of this dtype, into each part's tensor."""
    window, tensors = window_of(parts), []
    ends = list(accumulate([part.spec.columns for part in parts]))
    for part, end in zip(parts, ends, strict=True):
        steps, shape, y = part.spec.time_steps, [part.spec.columns], x
        if steps == 1 < window:
            y = call(aten.select.int, y, 1, -1)
        elif window > 1:
            shape = [steps, *shape]
            y = y if steps == window else call(aten.slice.Tensor, y, 1, window - steps, window)
        if len(parts) > 1:
            y = call(aten.slice.Tensor, y, len(shape), end - part.spec.columns, end)
            y = call(aten.contiguous.default, y)
        if (wanted := floats if part.dtype.is_floating_point else part.dtype) != dtype:
            y = call(aten._to_copy.default, y, dtype=wanted)
        same = shape == part.spec.shape
        tensors.append(y if same else call(aten.reshape.default, y, [-1, *part.spec.shape]))
    return tensors


def join(results: Sequence[Any], parts: Sequence[Part], dtype: torch.dtype, call: Call) -> Any:
    """Turns each part's tensor into the matrix of outputs, of this dtype."""
    blocks = []
    for y, part in zip(results, parts, strict=True):
        if y.dtype != dtype:
            y = call(aten._to_copy.default, y, dtype=dtype)
        is_matrix = len(part.spec.shape) == 1
        blocks.append(y if is_matrix else call(aten.reshape.default, y, [-1, part.spec.columns]))
    return blocks[0] if len(blocks) == 1 else call(aten.cat.default, blocks, 1)


def _run(op: Any, *args: Any, **kwargs: Any) -> Any:
    return op(*args, **kwargs)


class MatrixModule(nn.Module):
    """Calls a module on the matrix of inputs, and returns the matrix of outputs.

    `example` has the structure of the module's arguments, and those that are not tensors.
    """

    def __init__(self, module: Any, example: Any, inputs: list[Part], unpack: bool) -> None:
        """With `unpack`, the items of `example` are the arguments. Otherwise it is the only one."""
        super().__init__()
        self.module, self.inputs, self._unpack = module, inputs, unpack
        self.outputs: list[Part] = []  # They are known only once it has been called.
        self.output_dtype = self._floats = torch.float32
        self._arguments = rebuilt(example, lambda _, v: None if isinstance(v, Tensor) else v)

    def double(self) -> Self:
        """Converts the weights, and from then on the module's arguments, to float64."""
        self._floats = torch.float64
        return super().double()

    def result(self, x: Tensor) -> Any:
        """Returns the module's own result."""
        tensors = split(x, x.dtype, self.inputs, _run, self._floats)
        by_path = {part.path: tensor for part, tensor in zip(self.inputs, tensors, strict=True)}
        given = rebuilt(self._arguments, by_path.get)
        if not self._unpack:
            return self.module(given)
        return self.module(**given) if isinstance(given, Mapping) else self.module(*given)

    def forward(self, x: Tensor) -> Tensor:
        """Returns [rows, outputs]."""
        result = self.result(x)
        tensors = [value_at(result, part.path) for part in self.outputs]
        return join(tensors, self.outputs, self.output_dtype, _run)  # type: ignore[no-any-return]
