"""Helps `torch.export` through the Python in a module's `forward`, which it cannot see."""

import contextlib
import dis
import sys
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import traceback as fx_traceback
from torch.overrides import TorchFunctionMode

from sensorserve.compiler.graph import leaves, map_leaves
from sensorserve.compiler.origin import Line, calling_frame
from sensorserve.compiler.recurrent_shapes import traceable
from sensorserve.torch_internals import export_paused, is_fake, traced_value

# The message of an assertion that always holds, and that marks a tensor whose values Python read.
VALUES_WERE_READ = "sensorserve: Python read this tensor's values"

_READS = {"__bool__", "__float__", "__index__", "__int__", "item", "numpy", "tolist"}
_TRACED_NUMBERS = torch.SymInt, torch.SymFloat, torch.SymBool


class InputReadError(Exception):
    """A module's Python asked for values that come from its input."""


class Watched(nn.Module):
    """Calls a module on `example` for the tracer, and tells each call its line of the user's code.

    Python gets a constant's values when it asks, as in `if self.mask.any()`. An `assert` on the
    input, an `if` that only raises, or one for negative indices becomes an assertion in the graph.
    """

    def __init__(self, module: nn.Module, example: Tensor) -> None:
        super().__init__()
        self.module = module
        # The tracer puts its own tensors in the place of any that it finds among the attributes.
        real = [example, *module.parameters(), *module.buffers()]
        self._real: Callable[[], list[Tensor]] = lambda: real

    def forward(self, x: Tensor) -> Any:
        """Returns the module's result."""
        traced = [x, *self.module.parameters(), *self.module.buffers()]
        watcher = _Watcher(sys._getframe(), _Values(traced, self._real()))
        with fx_traceback.preserve_node_meta(), watcher:
            return self.module(x)


@contextlib.contextmanager
def symbolic_len(namespaces: Iterable[dict[str, Any]]) -> Iterator[None]:
    """Makes `len(x)` in these globals give a traced size, as `torch.fx.wrap("len")` does.

    The built-in one must return an int, which would fix the number of rows.
    """
    shadowed = [names for names in namespaces if names.setdefault("len", _len) is _len]
    try:
        yield
    finally:
        for names in shadowed:
            names.pop("len", None)


def _len(value: Any) -> Any:
    return value.shape[0] if isinstance(value, Tensor) and value.dim() else len(value)


class _Values:
    """Works out the values of traced tensors, by making each call on real ones as well."""

    def __init__(self, traced: list[Tensor], real: list[Tensor]) -> None:
        """Takes the input and then the weights, as the tracer has them and as they are."""
        with export_paused():
            # It keeps each traced tensor alive, so that no other gets its id.
            self._real = {id(a): (a, b.clone()) for a, b in zip(traced, real, strict=True)}
        self._varying = {id(traced[0])}

    def is_constant(self, x: Any) -> bool:
        """Returns whether a tensor seems not to depend on the input, writes to views aside."""
        return id(x) not in self._varying and (id(x) in self._real or not is_fake(x))

    def of(self, x: Any) -> Any:
        """Returns a leaf's real value, or raises KeyError. Call it with the export paused."""
        if isinstance(x, _TRACED_NUMBERS):
            return traced_value(x)
        if isinstance(x, Tensor) and id(x) not in self._real and not is_fake(x):
            self._real[id(x)] = x, x.clone()
        return self._real[id(x)][1] if isinstance(x, Tensor) else x

    def follow(self, func: Callable[..., Any], args: Any, kwargs: Any, result: Any) -> None:
        """Makes a call that has just been traced."""
        results = list(leaves(args[0] if func.__name__ == "__setitem__" else result))
        if not any(isinstance(y, Tensor) for y in results):
            return
        given = list(leaves((args, kwargs)))
        varies = any(isinstance(x, _TRACED_NUMBERS) or id(x) in self._varying for x in given)
        try:
            with export_paused():
                real_args, real_kwargs = map_leaves(self.of, (args, kwargs))
                real = func(*real_args, **real_kwargs)
        except Exception:  # Its values stay unknown, which matters only if Python asks for them.
            for y in results:
                self._real.pop(id(y), None)
            return
        for y, value in zip(results, leaves(real_args[0] if real is None else real), strict=False):
            if isinstance(y, Tensor):
                self._real[id(y)] = y, value
                self._varying.update([id(y)] * varies)


class _Watcher(TorchFunctionMode):
    def __init__(self, outermost: FrameType, values: _Values) -> None:
        super().__init__()
        self._outermost, self._values = outermost, values
        self._negative: dict[int, Tensor] = {}  # Each `indices < 0`, and each `any` of one.

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = func.__name__, kwargs or {}
        if torch.compiler.is_dynamo_compiling():  # As it is within torch.cond.
            return func(*args, **kwargs)
        frame = calling_frame(self._outermost)
        trace = Line(frame.f_code, frame.f_lineno).as_stack_trace() if frame else "no line"
        fx_traceback.set_stack_trace([trace])
        if name == "equal" and args[0].shape == args[1].shape:
            name, args = "__bool__", [self._call(torch.all, self._call(torch.eq, *args))]
        if name in _READS and self._values.is_constant(args[0]):
            return self._read(args[0], lambda values: getattr(values, name)(**kwargs))
        if name == "__bool__":
            return self._assert(args[0], sys._getframe(1))
        if name == "take_along_dim":
            func = _take_along_dim
        if name in ("numpy", "__array__") and is_fake(args[0]):
            raise InputReadError
        if name == "__getitem__":
            indices = args[1] if isinstance(args[1], tuple) else (args[1],)
            if any(map(self._is_constant_mask, indices)):
                args = args[0], tuple(part for index in indices for part in self._positions(index))
        return self._call(func, *args, **kwargs)

    def _call(self, func: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = traceable(func, args, kwargs)(*args, **kwargs)
        self._values.follow(func, args, kwargs, result)
        if _finds_negative_indices(func, args) or (
            func.__name__ == "any" and args and id(args[0]) in self._negative
        ):
            self._negative[id(result)] = result
        return result

    def _read(self, x: Tensor, read: Callable[[Tensor], Any]) -> Any:
        """Returns read(x's values). If x is no constant after all, its mark outlasts folding."""
        torch.ops.aten._assert_async.msg(x.sum() * 0 != 1, VALUES_WERE_READ)
        with export_paused():
            return read(self._values.of(x))

    def _assert(self, condition: Tensor, frame: FrameType) -> bool:
        """Returns the condition's value for the example, which every input must then give."""
        with export_paused():
            value = bool(self._values.of(condition))
        is_for_negative_indices = id(condition) in self._negative and not value
        if not (is_for_negative_indices or _raises_otherwise(frame, value)):
            raise InputReadError
        holds = condition if value else condition.logical_not()
        torch.ops.aten._assert_async.msg(holds, "The module's own check of its input failed")
        return value

    def _is_constant_mask(self, index: Any) -> bool:
        is_mask = isinstance(index, Tensor) and index.dtype == torch.bool and index.dim() > 0
        return is_mask and self._values.is_constant(index)

    def _positions(self, index: Any) -> list[Any]:
        """Returns a mask as the positions that it picks, which makes the result's shape known."""
        if not self._is_constant_mask(index):
            return [index]
        positions = self._read(index, lambda mask: mask.nonzero().t().tolist())
        return [self._call(torch.tensor, part, dtype=torch.long) for part in positions]


def _finds_negative_indices(func: Callable[..., Any], args: Any) -> bool:
    if func.__name__ not in ("lt", "__lt__") or len(args) != 2 or type(args[1]) is not int:
        return False
    return args[1] == 0 and not args[0].is_floating_point()


def _take_along_dim(input: Tensor, indices: Tensor, dim: int | None = None) -> Tensor:
    """Computes PyTorch's function of this name, whose own trace fixes every size."""
    if dim is None:
        return input.flatten()[indices.flatten()]
    sizes = list(torch.broadcast_shapes(*(x.narrow(dim, 0, 1).shape for x in (input, indices))))
    sizes[dim] = -1
    indices = torch.where(indices < 0, indices + input.shape[dim], indices)
    return input.expand(sizes).gather(dim, indices.expand(sizes))


def _raises_otherwise(frame: FrameType, value: bool) -> bool:
    """Returns whether the frame is at a branch, and every path through its other arm raises."""
    code = list(dis.get_instructions(frame.f_code))
    places = {step.offset: place for place, step in enumerate(code)}
    first = max(place for offset, place in places.items() if offset <= frame.f_lasti)
    while code[first].opname in ("TO_BOOL", "EXTENDED_ARG"):
        first += 1
    if not (branch := code[first]).opname.startswith("POP_JUMP"):
        return False
    waiting = [first + 1 if branch.opname.endswith("TRUE") == value else places[branch.argval]]
    seen = set()
    while waiting:
        step = code[place := waiting.pop()]
        if step.opname.startswith(("RETURN", "YIELD")):
            return False
        if place not in seen and step.opname not in ("RAISE_VARARGS", "RERAISE"):
            seen.add(place)
            waiting += [places[step.argval]] if step.opcode in dis.hasjrel else []
            waiting += [] if step.opname.startswith(("JUMP_FOR", "JUMP_BACK")) else [place + 1]
    return True
