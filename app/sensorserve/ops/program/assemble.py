"""Turns expressions into a row program: orders and folds them, and gives each its slots."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from sensorserve.ops.activations import NO_ACTIVATION
from sensorserve.ops.program.expressions import Expression, Value
from sensorserve.ops.program.folding import fold
from sensorserve.ops.program.steps import (
    ELEMENTWISE,
    MAX_SLOTS,
    MAX_STEPS,
    PANEL,
    Kind,
    Program,
    Step,
    pack,
    padded,
)

_Steps = list[tuple[Step, Sequence[Tensor]]]  # Each with its constants.


def assemble(inputs: Sequence[Value], output: Value) -> Program | None:
    """Returns the program, with float64 constants, or None if it is over the kernels' limits.

    Its x has the inputs side by side.
    """
    steps = _allocate(inputs, *_folded(output))
    return (
        pack(steps, sum(each.width for each in inputs)) if _within_limits(inputs, steps) else None
    )


def fits(inputs: Sequence[Value], output: Value) -> bool:
    """Returns whether `assemble` gives a program. For a small one, that is quick to tell."""
    needed = {*_needed(output), *(each.expression for each in inputs)}
    most_steps = 1 + sum(len(each.sources) for each in needed)
    if most_steps <= MAX_STEPS and sum(each.width + PANEL for each in needed) <= MAX_SLOTS:
        return True
    return _within_limits(inputs, _allocate(inputs, *_folded(output)))


def _within_limits(inputs: Sequence[Value], steps: _Steps) -> bool:
    slots = max(sum(each.width for each in inputs), *(s.target + s.width for s, _ in steps))
    return len(steps) <= MAX_STEPS and slots <= MAX_SLOTS


def _needed(output: Value) -> list[Expression]:
    """Returns the expressions that the output needs, each after its sources."""
    found, waiting = {output.expression}, [output.expression]
    while waiting:
        new = {source.expression for source in waiting.pop().sources} - found
        found |= new
        waiting += new
    return sorted(found, key=lambda expression: expression.order)


def _folded(output: Value) -> tuple[list[Expression], Value]:
    needed = _needed(output)
    readers = Counter(source.expression for each in needed for source in each.sources)
    renewed: dict[Expression, Expression] = {}
    for old in needed:
        sources = tuple(replace(each, expression=renewed[each.expression]) for each in old.sources)
        new = renewed[old] = replace(old, sources=sources) if sources else old
        if len(sources) == 1 and readers[old.sources[0].expression] == 1 and _is_whole(sources[0]):
            renewed[old] = fold(sources[0].expression, new) or new
    output = replace(output, expression=renewed[output.expression])
    return [each for each in _needed(output) if each.sources], output


def _is_whole(value: Value) -> bool:
    return value.width == value.expression.width


def _allocate(inputs: Sequence[Value], expressions: list[Expression], output: Value) -> _Steps:
    last_reader = {source.expression: each for each in expressions for source in each.sources}
    live: dict[Expression, int] = {}  # The first slot of each that is yet to be read.
    for value in inputs:
        live[value.expression] = sum(before.width for before in live)
    steps: _Steps = []
    for each in expressions:
        slots = [live[source.expression] + source.first for source in each.sources]
        spent = {s.expression for s in each.sources if last_reader[s.expression] is each}
        spare = [
            source.expression
            for source in each.sources
            if source.expression in spent and source.width == source.expression.width == each.width
        ]
        in_place = spare and each.kind in ELEMENTWISE
        target = live[each] = live[spare[0]] if in_place else _first_fit(live, each.width)
        if each.kind == Kind.COPY:
            for source, slot in zip(each.sources, slots, strict=True):
                steps.append((_copy(target, slot, source.width, each.activation), ()))
                target += source.width
        else:
            sizes = each.sources[0].width, each.width
            step = Step(each.kind, each.activation, target, slots[0], sum(slots[1:]), *sizes)
            steps.append((step, each.constants))
        for expression in spent:
            del live[expression]
    first = live[output.expression] + output.first
    if not steps or (steps[-1][0].target, steps[-1][0].width) != (first, output.width):
        steps.append((_copy(first, first, output.width), ()))  # The last step marks the output.
    return steps


def _copy(target: int, source: int, width: int, activation: int = NO_ACTIVATION) -> Step:
    return Step(Kind.COPY, activation, target, source, 0, width, width)


def _first_fit(live: dict[Expression, int], width: int) -> int:
    """Returns the first free slots. Wide values start on a cache line."""
    free = 0
    for first, end in sorted((first, first + each.width) for each, first in live.items()):
        if free + width <= first:
            break
        free = padded(end) if width >= PANEL else end
    return free
