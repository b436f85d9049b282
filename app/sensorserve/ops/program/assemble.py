"""Turns expressions into a row program: orders and folds them, and gives each its slots."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from sensorserve.ops.activations import NO_ACTIVATION
from sensorserve.ops.program.expressions import Expression, Value
from sensorserve.ops.program.steps import (
    ELEMENTWISE,
    MAX_SLOTS,
    MAX_STEPS,
    PANEL,
    Program,
    Step,
    StepKind,
    pack,
    padded,
)

_Steps = list[tuple[Step, Sequence[Tensor]]]  # Each with its constants.


def assemble(inputs: Sequence[Value], output: Value) -> Program | None:
    """Returns the program, with float64 constants, or None if it is over the kernels' limits.

    The program's input is the concatenation of `inputs`.
    """
    steps = _allocate(inputs, *_folded(output))
    return pack(steps, _total_width(inputs)) if _within_limits(inputs, steps) else None


def fits(inputs: Sequence[Value], output: Value) -> bool:
    """Returns whether `assemble` would succeed. An upper bound settles that for a small program."""
    needed = {*_dependencies(output), *(value.expression for value in inputs)}
    max_steps = 1 + sum(len(node.sources) for node in needed)
    if max_steps <= MAX_STEPS and sum(node.width + PANEL for node in needed) <= MAX_SLOTS:
        return True
    return _within_limits(inputs, _allocate(inputs, *_folded(output)))


def _total_width(values: Sequence[Value]) -> int:
    return sum(value.width for value in values)


def _within_limits(inputs: Sequence[Value], steps: _Steps) -> bool:
    slots = max(_total_width(inputs), *(step.target + step.width for step, _ in steps))
    return len(steps) <= MAX_STEPS and slots <= MAX_SLOTS


def _dependencies(output: Value) -> list[Expression]:
    """Returns the expressions that the output needs, each after its sources."""
    seen, stack = {output.expression}, [output.expression]
    while stack:
        new = {source.expression for source in stack.pop().sources} - seen
        seen |= new
        stack += new
    return sorted(seen, key=lambda expression: expression.order)


def _folded(output: Value) -> tuple[list[Expression], Value]:
    needed = _dependencies(output)
    readers = Counter(source.expression for node in needed for source in node.sources)
    folded: dict[Expression, Expression] = {}
    for old in needed:
        sources = tuple(replace(x, expression=folded[x.expression]) for x in old.sources)
        new = folded[old] = replace(old, sources=sources) if sources else old
        if len(sources) == 1 and readers[old.sources[0].expression] == 1 and _is_whole(sources[0]):
            folded[old] = _fold(sources[0].expression, new) or new
    output = replace(output, expression=folded[output.expression])
    return [node for node in _dependencies(output) if node.sources], output


def _fold(first: Expression, second: Expression) -> Expression | None:
    """Merges two expressions, or returns None. `second` reads all of `first`, and nothing else.

    A shift is never folded into the linear step after it. That would subtract two large products
    where the module subtracts a reading's large mean first, which is exact.
    """
    if first.activation != NO_ACTIVATION or first.kind == StepKind.COPY:
        return None
    if second.kind == StepKind.COPY:
        return replace(first, activation=second.activation)
    if second.kind != StepKind.ENCODE or second.width != first.width:
        return None
    shift, scale, offset, low, high = second.constants
    if first.kind == StepKind.ENCODE and not _clamps(first) and _is_identity(first):
        return replace(first, constants=second.constants)
    if not _is_moderate(second):
        return None
    if first.kind == StepKind.ENCODE and not _clamps(first) and _is_moderate(first):
        before = first.constants
        constants = before[0], before[1] * scale, (before[2] + shift) * scale + offset, low, high
        return replace(first, constants=constants)
    if first.kind in (StepKind.LINEAR, StepKind.LAYER_NORM) and not _clamps(second):
        weight, bias, *rest = first.constants
        weight = weight * (scale[:, None] if first.kind == StepKind.LINEAR else scale)
        return replace(first, constants=(weight, (bias + shift) * scale + offset, *rest))
    return None


def _is_moderate(encode: Expression) -> bool:
    """Returns False for large constants, which could overflow once folded or be meant to round."""
    return all(bool((constant.abs() <= 2**20).all()) for constant in encode.constants[:3])


def _clamps(encode: Expression) -> bool:
    low, high = encode.constants[3:]
    return not bool(low.isneginf().all() and high.isposinf().all())


def _is_identity(encode: Expression) -> bool:
    shift, scale, offset = encode.constants[:3]
    return not bool(shift.any() or offset.any() or (scale != 1).any())


def _is_whole(value: Value) -> bool:
    return value.width == value.expression.width


def _allocate(inputs: Sequence[Value], expressions: list[Expression], output: Value) -> _Steps:
    """Returns the steps, giving each result slots that are reused once it has been read."""
    last_reader = {source.expression: node for node in expressions for source in node.sources}
    live: dict[Expression, int] = {}  # The first slot of each result that is still needed.
    for value in inputs:
        live[value.expression] = sum(before.width for before in live)
    steps: _Steps = []
    for node in expressions:
        slots = [live[source.expression] + source.first for source in node.sources]
        dead = {s.expression for s in node.sources if last_reader[s.expression] is node}
        reusable = [
            source.expression
            for source in node.sources
            if source.expression in dead and source.width == source.expression.width == node.width
        ]
        in_place = reusable and node.kind in ELEMENTWISE
        target = live[node] = live[reusable[0]] if in_place else _first_fit(live, node.width)
        if node.kind == StepKind.COPY:
            for source, slot in zip(node.sources, slots, strict=True):
                steps.append((_copy(target, slot, source.width, node.activation), ()))
                target += source.width
        else:
            sizes = node.sources[0].width, node.width
            step = Step(node.kind, node.activation, target, slots[0], sum(slots[1:]), *sizes)
            steps.append((step, node.constants))
        for expression in dead:
            del live[expression]
    first = live[output.expression] + output.first
    if not steps or (steps[-1][0].target, steps[-1][0].width) != (first, output.width):
        steps.append((_copy(first, first, output.width), ()))  # The last step marks the output.
    return steps


def _copy(target: int, source: int, width: int, activation: int = NO_ACTIVATION) -> Step:
    return Step(StepKind.COPY, activation, target, source, 0, width, width)


def _first_fit(live: dict[Expression, int], width: int) -> int:
    """Returns where the first gap of `width` slots starts. Wide values start on a cache line."""
    free = 0
    for first, end in sorted((first, first + node.width) for node, first in live.items()):
        if free + width <= first:
            break
        free = padded(end) if width >= PANEL else end
    return free
