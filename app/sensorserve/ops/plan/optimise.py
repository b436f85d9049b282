"""Leaves out what a plan's output does not need, and merges neighbouring steps."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from sensorserve.common.arrays import Float64Array, Mask
from sensorserve.ops.activations import ACTIVATIONS, NO_ACTIVATION
from sensorserve.ops.plan.expressions import Builder, Expression, Ids
from sensorserve.ops.plan.functions import FUNCTION_NAMES
from sensorserve.ops.plan.steps import PANEL, StepKind

_ADD, _RELU = FUNCTION_NAMES.index("add"), FUNCTION_NAMES.index("relu")


def optimised(builder: Builder, expressions: Sequence[Expression], output: Ids) -> list[Expression]:
    """Returns expressions that give the same output with less work."""
    return _folded(builder, _pruned(builder, expressions, output), output)


def _pruned(builder: Builder, expressions: Sequence[Expression], output: Ids) -> list[Expression]:
    needed, kept = np.zeros(builder.id_count, bool), []
    needed[output[output >= 0]] = True
    for expression in reversed(expressions):
        for part in _needed_parts(expression, needed[expression.ids]):
            kept.append(part)
            for source in part.sources():
                needed[source] = True
    return kept[::-1]


def _needed_parts(expression: Expression, needed: Mask) -> list[Expression]:
    positions = np.flatnonzero(needed.any(1))
    if not len(positions):
        return []
    if expression.kind == StepKind.SCAN:  # It stops at the last time that is needed.
        (x, *state), end = expression.whole, positions[-1] + 1
        width = None if needed[:, expression.size :].any() else expression.size
        ids = expression.ids[positions[0] : end, :width]
        return [replace(expression, ids=ids, whole=(x[:end], *state))]
    if expression.kind == StepKind.LINEAR:  # One layer gives attention's queries, keys and values.
        changes = np.flatnonzero((needed[:, 1:] != needed[:, :-1]).any(0)) + 1
        spans = [slice(*span) for span in pairwise([0, *changes, needed.shape[1]])]
        spans = [span for span in spans if needed[:, span.start].any()]
        if len(spans) == 1 or all(span.stop - span.start >= PANEL for span in spans):
            return [_outputs(expression, span).at(needed[:, span.start]) for span in spans]
    return [expression.at(positions)]


def _outputs(linear: Expression, span: slice) -> Expression:
    return replace(
        linear, ids=linear.ids[:, span], constants=tuple(c[span] for c in linear.constants)
    )


def _folded(builder: Builder, expressions: list[Expression], output: Ids) -> list[Expression]:
    """Merges each expression into its only reader, where one step can do both."""
    owners = np.full(builder.id_count, -1)
    for number, expression in enumerate(expressions):
        owners[expression.ids] = number
    sources = [output[output >= 0], *(ids for each in expressions for ids in each.sources())]
    readers = Counter(owner for ids in sources for owner in np.unique(owners[ids]).tolist())
    kept: dict[int, Expression] = {}
    for number, second in enumerate(expressions):
        kept[number] = second
        for place, operand in enumerate(second.operands[:2]):
            owner = int(owners[operand[0, 0]]) if operand[0, 0] >= 0 else -1
            first = kept.get(owner)
            if first is None or readers[owner] > 1 or not np.array_equal(first.ids, operand):
                continue
            if merged := _fold(builder, first, second, place):
                kept[number] = replace(merged, ids=second.ids)
                del kept[owner]
                break
    return list(kept.values())


def _fold(builder: Builder, first: Expression, second: Expression, place: int) -> Expression | None:
    """Returns one expression for both, or None. `second` reads all of `first`, at that place.

    A shift is never folded into the linear step after it. That would subtract two large products
    where the module subtracts a reading's large mean first, which is exact.
    """
    is_linear = first.kind == StepKind.LINEAR and len(first.operands) == 1
    is_plain = is_linear and first.function == NO_ACTIVATION
    takes_addend = is_linear and first.function in (NO_ACTIVATION, _RELU)
    if second.kind == StepKind.MAP:
        if is_plain and second.function < len(ACTIVATIONS):
            return replace(first, function=second.function)
        if takes_addend and second.function == _ADD:
            return replace(first, operands=(*first.operands, second.operands[1 - place]))
    if second.kind != StepKind.ENCODE:
        return None
    later = _parts(second)
    shift, scale, offset, low, high = later
    if first.kind == StepKind.ENCODE and not _clamps(earlier := _parts(first)):
        if _only_shifts(earlier) and not earlier[0].any():
            return replace(first, table=second.table)
        if _is_moderate(earlier) and _is_moderate(later) and _keeps_digits(earlier, later):
            parts = earlier[0], earlier[1] * scale, (earlier[2] + shift) * scale + offset, low, high
            return replace(first, table=np.stack(np.broadcast_arrays(*parts), 1))
    if _clamps(later):
        return None
    if (is_plain or first.kind == StepKind.LAYER_NORM) and len(shift) == 1 and _is_moderate(later):
        weight, bias, *rest = first.constants
        weight = weight * (scale.T if is_linear else scale[0])
        return replace(first, constants=(weight, ((bias + shift) * scale + offset)[0], *rest))
    if takes_addend and _only_shifts(later):
        addend = np.broadcast_to(builder.ids(shift), first.ids.shape)
        return replace(first, operands=(*first.operands, addend))
    return None


def _parts(encode: Expression) -> Float64Array:
    """Returns its shift, scale, offset, low and high, each [positions or 1, width]."""
    assert encode.table is not None
    return encode.table.transpose(1, 0, 2)


def _is_moderate(parts: Float64Array) -> bool:
    """Returns False for large constants, which could overflow once folded or be meant to round."""
    return bool((np.abs(parts[:3]) <= 2**20).all())


def _keeps_digits(earlier: Float64Array, later: Float64Array) -> bool:
    """Returns False if folding would scale two large terms that cancel, as in (9999 - x) / 7."""
    offset, scale = earlier[2] + later[0], later[1]
    return bool(((scale == 1) | (np.abs(offset * scale) <= 8)).all())


def _clamps(parts: Float64Array) -> bool:
    return not (np.isneginf(parts[3]).all() and np.isposinf(parts[4]).all())


def _only_shifts(parts: Float64Array) -> bool:
    return not (parts[2].any() or (parts[1] != 1).any())
