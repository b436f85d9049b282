"""Encodes a plan for the kernels: integers for the steps, and one tensor of constants."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np
from torch import Tensor

from sensorserve.common.arrays import Float64Array, Indices

# As in csrc/math/plan.h, which also lists each kind's operands.
PANEL = 16
MAX_OPERANDS = 68
MAX_SLOTS = 1 << 24
_STEP_FIELDS, _OPERAND_FIELDS = 5, 3


class StepKind(IntEnum):
    """Says what a step computes."""

    COPY = 0
    MAP = 1
    ENCODE = 2
    LINEAR = 3
    DOT = 4
    REDUCE = 5
    FOLD = 6
    LAYER_NORM = 7
    SOFTMAX = 8
    GATHER = 9
    PRODUCT = 10
    ATTENTION = 11
    SCAN = 12
    TREES = 13


class Reduction(IntEnum):
    """Says how a REDUCE or FOLD step combines values."""

    SUM = 0
    MAXIMUM = 1


class Operand(NamedTuple):
    """Lists vectors of one length. An address is a slot, or a constant's complement."""

    length: int
    addresses: Indices


ABSENT = Operand(0, np.zeros(0, np.int64))


class Step(NamedTuple):
    """Writes its first operand from the others, at each of that one's addresses."""

    kind: int
    function: int
    size: int
    operands: list[Operand]


class Header(NamedTuple):
    """Starts a plan's code."""

    inputs: int
    outputs: int
    slots: int
    step_count: int
    operand_count: int
    shared_steps: int
    time_slots: int


class Plan(NamedTuple):
    """Holds the arguments of the op `plan` that follow x."""

    constants: Tensor
    code: list[int]

    @property
    def inputs(self) -> int:
        """How many values a row gives it."""
        return self.code[0]

    @property
    def outputs(self) -> int:
        """How many values it gives for a row."""
        return self.code[1]

    @property
    def steps(self) -> list[Step]:
        """Its steps, decoded."""
        return read_steps(self.code)


def padded(count: int) -> int:
    """Rounds up to a whole number of panels."""
    return (count + PANEL - 1) // PANEL * PANEL


def write_code(
    steps: Sequence[Step], inputs: int, outputs: int, slots: int, sharing: tuple[int, int] = (0, 0)
) -> list[int]:
    """Returns a plan's integers. `sharing` is the header's last two fields."""
    operands = [operand for step in steps for operand in step.operands]
    code, first = [*Header(inputs, outputs, slots, len(steps), len(operands), *sharing)], 0
    for step in steps:
        code += [int(step.kind), int(step.function), step.size, first, len(step.operands)]
        first += len(step.operands)
    first = len(code) + _OPERAND_FIELDS * len(operands)
    for length, addresses in operands:
        code += [length, len(addresses), first]
        first += len(addresses)
    tables: list[int] = np.concatenate([operand.addresses for operand in operands]).tolist()
    return code + tables


def read_header(code: Sequence[int]) -> Header:
    """Returns the start of a plan's code."""
    return Header(*code[: len(Header._fields)])


def read_steps(code: Sequence[int]) -> list[Step]:
    """Returns the steps that `write_code` took."""
    header, numbers, start = read_header(code), np.array(code, np.int64), len(Header._fields)
    middle = start + _STEP_FIELDS * header.step_count
    fields = numbers[middle : middle + _OPERAND_FIELDS * header.operand_count]
    operands = [
        Operand(length, numbers[first : first + count])
        for length, count, first in fields.reshape(-1, _OPERAND_FIELDS).tolist()
    ]
    steps = numbers[start:middle].reshape(-1, _STEP_FIELDS).tolist()
    return [Step(kind, f, size, operands[first : first + n]) for kind, f, size, first, n in steps]


def pack_layer(weight: Float64Array, bias: Float64Array) -> Float64Array:
    """Returns an [outputs, inputs] weight in panels, and then its bias."""
    missing = padded(len(bias)) - len(bias)
    panels = np.pad(weight, ((0, missing), (0, 0))).reshape(-1, PANEL, weight.shape[1])
    return np.concatenate([panels.transpose(0, 2, 1).ravel(), bias, np.zeros(missing)])


def unpack_layer(packed: Tensor, outputs: int) -> tuple[Tensor, Tensor]:
    """Returns the weight and the bias that `pack_layer` took."""
    lines = padded(outputs)
    panels, bias = packed[:-lines], packed[-lines:]
    weight = panels.reshape(lines // PANEL, -1, PANEL).transpose(1, 2).reshape(lines, -1)
    return weight[:outputs], bias[:outputs]


def multiply_adds(steps: Sequence[Step]) -> int:
    """Returns how many of them the steps' products take for one row."""
    total = 0
    for kind, _, size, (y, *x) in steps:
        if kind in (StepKind.LINEAR, StepKind.PRODUCT, StepKind.DOT):
            depth = {StepKind.LINEAR: size, StepKind.PRODUCT: x[0].length}.get(StepKind(kind))
            total += y.length * len(y.addresses) * (depth or len(x) // 2)
        elif kind == StepKind.SCAN:
            total += size * x[1].length * len(x[1].addresses)
        elif kind == StepKind.ATTENTION:
            total += (y.length + x[0].length) * int(x[4].addresses.sum())
    return total


def is_row_program(steps: Sequence[Step]) -> bool:
    """Returns whether the steps work within a flat row, and use each weight once."""
    return all(
        kind < StepKind.GATHER and (kind != StepKind.LINEAR or len(operands[0].addresses) == 1)
        for kind, _, _, operands in steps
    )
