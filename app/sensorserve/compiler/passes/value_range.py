"""Bounds the values in a graph's tensors, so that an index that cannot be wrong needs no guard."""

import math
import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sensorserve.compiler.graph import Node
from sensorserve.compiler.passes.op_families import MOVES, named, named_dims, short_name
from sensorserve.torch_internals import OpOverload

# Each value of the result is one of the first argument's.
_PICKS = MOVES | {"embedding", "expand", "flatten", "flip", "gather", "index", "index_select"}
_PICKS |= {"narrow", "repeat", "reshape", "roll", "select", "slice", "unflatten", "unfold"}
_GIVE_PLACES = {"cummax", "cummin", "max", "median", "min", "sort", "topk"}  # As second results.
_ARITHMETIC = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}


class Range(NamedTuple):
    """Holds every value of a tensor, or every one but NaN if `has_nan`."""

    low: float = -math.inf
    high: float = math.inf
    has_nan: bool = False

    def is_within(self, low: float, high: float) -> bool:
        """Returns whether all the values are numbers from low to high."""
        return not self.has_nan and low <= self.low and self.high <= high


def whole_range(dtype: torch.dtype | None) -> Range:
    """Returns all that a type can hold."""
    if dtype is None or dtype.is_floating_point or dtype.is_complex:
        return Range(has_nan=True)
    if dtype == torch.bool:
        return Range(0, 1)
    return Range(torch.iinfo(dtype).min, torch.iinfo(dtype).max)


class Ranges:
    """Works out ranges on demand. Asking in the graph's order keeps the recursion shallow."""

    def __init__(self) -> None:
        self._known: dict[Node, Range] = {}

    def __call__(self, value: Any) -> Range:
        """Returns the range of a node, a constant or a number."""
        if isinstance(value, Node):
            if value not in self._known:
                whole, derived = whole_range(value.dtype), self._derived(value)
                fits = derived and (whole.has_nan or derived.is_within(whole.low, whole.high))
                self._known[value] = derived if derived and fits else whole
            return self._known[value]
        if isinstance(value, Tensor) and value.numel() and not value.is_complex():
            return _spanning(value.min().item(), value.max().item())
        return _spanning(value) if isinstance(value, int | float) else whole_range(None)

    def _derived(self, call: Node) -> Range | None:
        if call.op is operator.getitem and isinstance(source := call.args[0], Node):
            gives_places = call.args[1] == 1 and short_name(source) in _GIVE_PLACES
            return _places(source) if gives_places else None
        if not isinstance(call.op, OpOverload) or call.dtype is None:
            return None
        name, args = short_name(call), named(call)
        x = next(iter(args.values()), None)
        if name in _PICKS:
            return self(x)
        if name in ("cat", "stack", "where", "masked_fill"):
            parts = args.get("tensors") or [args["self"], args.get("other", args.get("value"))]
            return _stored(self._union(parts), call.dtype)
        if name in ("clamp", "clip", "clamp_min", "clamp_max"):
            return _stored(self._clamped(x, args.get("min"), args.get("max")), call.dtype)
        if name == "nan_to_num" and not args["nan"]:
            values = self._union([x, 0])._replace(has_nan=False)
            return values if math.isfinite(values.high - values.low) else Range()
        if call.dtype.is_floating_point or call.dtype.is_complex:
            return None  # Their arithmetic rounds.
        return self._of_whole_numbers(call, name, x, args)

    def _of_whole_numbers(
        self, call: Node, name: str, x: Any, args: dict[str, Any]
    ) -> Range | None:
        if name == "_to_copy" and call.dtype != torch.bool:
            low, high, has_nan = self(x)
            is_finite = not has_nan and math.isfinite(low) and math.isfinite(high)
            return Range(int(low), int(high)) if is_finite else None
        if name in ("argmax", "argmin"):
            return _places(call)
        if name in ("bucketize", "searchsorted"):
            edges = args.get("boundaries", x)
            return Range(0, edges.shape[-1] or math.inf)
        if name == "remainder" and (divisor := self(args["other"])).low > 0:
            return Range(0, divisor.high - 1)
        if name in _ARITHMETIC and args.get("alpha", 1) == 1 and call.dtype != torch.bool:
            left, right = self(x), self(args["other"])
            return _spanning(*(_ARITHMETIC[name](a, b) for a in left[:2] for b in right[:2]))
        if name in ("sum", "cumsum") and x.dtype == torch.bool:
            return Range(0, _places(call).high + 1)
        return None

    def _union(self, parts: list[Any]) -> Range:
        lows, highs, nans = zip(*map(self, parts), strict=True)
        return Range(min(lows), max(highs), any(nans))

    def _clamped(self, x: Any, floor: Any, ceiling: Any) -> Range:
        low, high, has_nan = self(x)
        for bound, choose in ((floor, max), (ceiling, min)):
            if bound is not None:
                limit = self(bound)
                low, high = choose(low, limit.low), choose(high, limit.high)
                has_nan |= limit.has_nan
        return Range(low, high, has_nan)


def _spanning(*values: float) -> Range:
    if any(map(math.isnan, values)):
        return Range(has_nan=True)
    return Range(min(values), max(values))


def _stored(values: Range, dtype: torch.dtype) -> Range:
    """Returns the range as it is once its ends are rounded to the type."""
    if not dtype.is_floating_point:
        return values
    low, high = torch.tensor(values[:2], dtype=torch.float64).to(dtype).tolist()
    return Range(min(low, values.low), max(high, values.high), values.has_nan)


def _places(call: Node) -> Range:
    """Returns the range of a place along the dimensions that the call works along."""
    args = named(call)
    shape = args["self"].shape or (1,)
    sizes = [shape[dim] for dim in named_dims(args, len(shape))]
    return Range(0, math.inf if None in sizes else math.prod(sizes) - 1)
