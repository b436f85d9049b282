"""Lays a plan's buffers out in a row's slots, which are reused once a buffer has been read."""

from collections.abc import Sequence

import numpy as np

from sensorserve.ops.plan.steps import PANEL, Operand, Step, StepKind, padded

# Before this stage, an address is a buffer's number times BUFFER, plus an offset.
BUFFER = 1 << 32
INPUTS, OUTPUTS = 0, 1  # The first two buffers.


def allocate(steps: Sequence[Step], sizes: Sequence[int]) -> tuple[list[Step], int]:
    """Returns the steps with slots for addresses, and how many slots a row needs."""
    used = [[_buffers(operand) for operand in step.operands] for step in steps]
    last_step = {b: i for i, operands in enumerate(used) for each in operands for b in each}
    scratch = end = sizes[INPUTS] + sizes[OUTPUTS]
    starts, live = np.zeros(len(sizes), np.int64), dict[int, int]()
    starts[OUTPUTS] = sizes[INPUTS]
    for i, step in enumerate(steps):
        dying = [buffer for buffer in live if last_step[buffer] == i]
        for buffer in used[i][0] - {INPUTS, OUTPUTS, *live}:
            spent = (b for b in dying if sizes[b] == sizes[buffer] and _may_overwrite(step, b))
            reused = next(spent, None)
            live[buffer] = (
                _first_fit(live, sizes, sizes[buffer]) if reused is None else live[reused]
            )
            starts[buffer] = scratch + live[buffer]
            end = max(end, scratch + live[buffer] + sizes[buffer])
        for buffer in [buffer for buffer in live if last_step[buffer] == i]:
            del live[buffer]

    def placed(operand: Operand) -> Operand:
        buffers, offsets = np.divmod(np.maximum(operand.addresses, 0), BUFFER)
        slots = np.where(operand.addresses < 0, operand.addresses, starts[buffers] + offsets)
        return Operand(operand.length, slots)

    return [step._replace(operands=[*map(placed, step.operands)]) for step in steps], end


def _buffers(operand: Operand) -> set[int]:
    return set(np.unique(operand.addresses[operand.addresses >= 0] // BUFFER).tolist())


def _may_overwrite(step: Step, buffer: int) -> bool:
    """Returns whether the step reads each of the buffer's values only where it writes its own."""
    y, *operands = step.operands
    same = buffer * BUFFER + y.addresses % BUFFER
    return step.kind in (StepKind.MAP, StepKind.ENCODE) and all(
        np.array_equal(x.addresses, same) for x in operands if buffer in _buffers(x)
    )


def _first_fit(live: dict[int, int], sizes: Sequence[int], size: int) -> int:
    """Returns where the first gap of this size starts. Wide values start on a cache line."""
    free = 0
    for first, end in sorted((first, first + sizes[buffer]) for buffer, first in live.items()):
        if free + size <= first:
            break
        free = padded(end) if size >= PANEL else end
    return free
