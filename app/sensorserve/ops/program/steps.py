"""Encodes a row program for the kernels: integers for the steps, and one tensor of constants."""

from collections.abc import Iterator, Sequence
from enum import IntEnum
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

# As in csrc/math/program.h.
MAX_STEPS = 120
MAX_SLOTS = 3000
PANEL = 16


class StepKind(IntEnum):
    """Says what a step computes."""

    COPY = 0
    LINEAR = 1
    ENCODE = 2
    ADD = 3
    MULTIPLY = 4
    MEAN = 5
    LAYER_NORM = 6
    SOFTMAX = 7


# These may work in place.
ELEMENTWISE = StepKind.COPY, StepKind.ENCODE, StepKind.ADD, StepKind.MULTIPLY


class Step(NamedTuple):
    """Reads `inputs` slots at `source`, and perhaps at `other`, and writes `width` at `target`."""

    kind: int
    activation: int
    target: int
    source: int
    other: int
    inputs: int
    width: int

    def constant_shapes(self) -> list[tuple[int, ...]]:
        """Returns the shapes of the step's constants, as they are packed."""
        if self.kind == StepKind.LINEAR:
            return [(padded(self.width) // PANEL, self.inputs, PANEL), (self.width,)]
        if self.kind == StepKind.LAYER_NORM:
            return [(self.width,), (self.width,), ()]
        return [(self.width,)] * 5 if self.kind == StepKind.ENCODE else []

    def constant_count(self) -> int:
        """Returns how many packed constants the step takes, padding included."""
        return padded(sum(map(prod, self.constant_shapes())))


class Program(NamedTuple):
    """Holds the arguments of `row_program` that follow x."""

    constants: Tensor
    steps: list[int]
    inputs: int

    @property
    def outputs(self) -> int:
        """The width of the result, which is the last field of the last step."""
        return self.steps[-1]


def padded(count: int) -> int:
    """Rounds up to a whole number of panels."""
    return (count + PANEL - 1) // PANEL * PANEL


def read_steps(fields: Sequence[int]) -> list[Step]:
    """Groups a program's integers into steps."""
    size = len(Step._fields)
    return [Step(*fields[first : first + size]) for first in range(0, len(fields), size)]


def pack(steps: Sequence[tuple[Step, Sequence[Tensor]]], inputs: int) -> Program:
    """Packs steps with their float64 constants. A linear step's weight is [outputs, inputs]."""
    parts = [torch.zeros(0, dtype=torch.float64)]
    for step, constants in steps:
        if step.kind == StepKind.LINEAR:
            weight = functional.pad(constants[0], (0, 0, 0, padded(step.width) - step.width))
            constants = [weight.reshape(-1, PANEL, step.inputs).mT, constants[1]]
        parts += [tensor.flatten() for tensor in constants]
        parts.append(parts[0].new_zeros(step.constant_count() - sum(map(Tensor.numel, constants))))
    return Program(torch.cat(parts), [int(field) for step, _ in steps for field in step], inputs)


def unpack(constants: Tensor, fields: Sequence[int]) -> Iterator[tuple[Step, list[Tensor]]]:
    """Yields each step with its constants, as `pack` took them."""
    first = 0
    for step in read_steps(fields):
        tensors, offset = [], first
        for shape in step.constant_shapes():
            tensors.append(constants[offset : offset + prod(shape)].reshape(shape))
            offset += prod(shape)
        if step.kind == StepKind.LINEAR:
            tensors[0] = tensors[0].transpose(1, 2).reshape(-1, step.inputs)[: step.width]
        first += step.constant_count()
        yield step, tensors
