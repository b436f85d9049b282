"""Folds a step into the one before it, where that costs no digits."""

from dataclasses import replace

from sensorserve.ops.activations import NO_ACTIVATION
from sensorserve.ops.program.expressions import Expression
from sensorserve.ops.program.steps import Kind


def fold(first: Expression, then: Expression) -> Expression | None:
    """Returns one expression for the two, or None. `then` reads all of `first`, and nothing else.

    A shift is never folded into the linear step after it. That would subtract two large products
    where the module subtracts a reading's large mean first, which is exact.
    """
    if first.activation != NO_ACTIVATION or first.kind == Kind.COPY:
        return None
    if then.kind == Kind.COPY:
        return replace(first, activation=then.activation)
    if then.kind != Kind.ENCODE or then.width != first.width:
        return None
    shift, scale, offset, low, high = then.constants
    if first.kind == Kind.ENCODE and not _clamps(first) and _changes_nothing(first):
        return replace(first, constants=then.constants)
    if not _is_moderate(then):
        return None
    if first.kind == Kind.ENCODE and not _clamps(first) and _is_moderate(first):
        before = first.constants
        constants = before[0], before[1] * scale, (before[2] + shift) * scale + offset, low, high
        return replace(first, constants=constants)
    if first.kind in (Kind.LINEAR, Kind.LAYER_NORM) and not _clamps(then):
        weight, bias, *rest = first.constants
        weight = weight * (scale[:, None] if first.kind == Kind.LINEAR else scale)
        return replace(first, constants=(weight, (bias + shift) * scale + offset, *rest))
    return None


def _is_moderate(encode: Expression) -> bool:
    """Returns False for constants that could overflow once folded, or are there to round."""
    return all(bool((each.abs() <= 2**20).all()) for each in encode.constants[:3])


def _clamps(encode: Expression) -> bool:
    low, high = encode.constants[3:]
    return not bool(low.isneginf().all() and high.isposinf().all())


def _changes_nothing(encode: Expression) -> bool:
    shift, scale, offset = encode.constants[:3]
    return not bool(shift.any() or offset.any() or (scale != 1).any())
