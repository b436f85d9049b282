"""Says when a plan, which has one floating-point type, can stand in for a call's own types."""

from collections.abc import Collection

import torch
from torch import Tensor

from sensorserve.compiler.graph import Node, leaves
from sensorserve.compiler.lowering.rules import EXACT, require
from sensorserve.compiler.lowering.views import RESHAPES
from sensorserve.compiler.passes.op_families import MOVES, named, short_name
from sensorserve.compiler.passes.value_range import Ranges
from sensorserve.ops.arguments import FLOATING

_LARGEST_WHOLE = 2**24  # float32 holds every whole number up to it.
_LOOKUPS = {"embedding": "indices", "index_select": "index", "index": "indices", "gather": "index"}
_WRAP_EARLY = torch.uint8, torch.int8, torch.uint16, torch.int16  # Unlike a float that holds them.
_KEEP_VALUES = MOVES | {"select", "slice", "expand"}
# Their results are right even if a very large whole number is rounded on the way in.
_TAKE_ANY = {*_LOOKUPS, "clamp", "clip", "_to_copy"}


def is_float(value: Node | Tensor) -> bool:
    """Returns whether a tensor has a floating-point type."""
    return value.dtype in FLOATING


def is_exact(call: Node) -> bool:
    """Returns whether the call's rule can round as PyTorch does. A count needs no rounding."""
    is_count = call.name == "aten.sum" and call.dtype in (torch.int32, torch.int64)
    return is_count or call.name in EXACT | RESHAPES


def plan_dtype(
    call: Node, result: Node, inside: Collection[Node], dtypes: set[torch.dtype], ranges: Ranges
) -> torch.dtype:
    """Returns the type in which a plan computes the call, or rejects it.

    `result` is the call, or its item. The arguments `inside` are in a plan already, of these types.
    """
    given = [*leaves((call.args, call.kwargs))]
    tensors = [x for x in given if isinstance(x, Node | Tensor) and x.shape is not None]
    sized = [x for x in (result, *tensors) if isinstance(x, Node) or x.dim()]
    require(all(x.dtype and not x.dtype.is_complex for x in (result, *tensors)))
    require(all(x.device == result.device for x in sized))
    dtypes = dtypes | {x.dtype for x in sized if x.dtype and x.dtype.is_floating_point}
    require(len(dtypes) == 1 and dtypes <= set(FLOATING))
    whole = [x for x in (result, *tensors) if not is_float(x)]
    if not any(isinstance(x, Node) for x in whole):
        return dtypes.pop()
    name = short_name(call)
    require(all(dtype.itemsize >= 4 for dtype in dtypes))
    require(all(x.dtype not in _WRAP_EARLY for x in ([result] if name == "_to_copy" else whole)))
    for x in (*whole, *(x for x in given if type(x) is int and name not in _KEEP_VALUES)):
        if x is result:
            stays_exact = name in _KEEP_VALUES or call.name in RESHAPES
            is_cast = name == "_to_copy" and is_float(call.args[0]) and x.dtype == torch.int64
            is_small = ranges(x).is_within(-_LARGEST_WHOLE, _LARGEST_WHOLE)
            require(is_small or is_cast or (stays_exact and call.args[0] in inside))
            require(is_exact(call))
        elif not (isinstance(x, Node) and (x in inside or name in _TAKE_ANY)):
            require(ranges(x).is_within(-_LARGEST_WHOLE, _LARGEST_WHOLE))
    return dtypes.pop()


def may_index_outside(call: Node, ranges: Ranges) -> bool:
    """Returns whether the call may look up a row that its table lacks."""
    if (key := _LOOKUPS.get(short_name(call))) is None:
        return False
    indices = [x for x in leaves(named(call)[key]) if isinstance(x, Node)]
    require(all(index.dtype in (torch.int32, torch.int64) for index in indices))  # Not masks.
    size = (call.args[0].shape or [0])[named(call).get("dim", 0)] or 0
    return not all(ranges(index).is_within(0, size - 1) for index in indices)
