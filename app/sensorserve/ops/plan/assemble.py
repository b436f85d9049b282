"""Turns expressions into a plan's steps, with copies where a vector is in pieces."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch

from sensorserve.common.arrays import Float64Array, Indices
from sensorserve.ops.plan.expressions import SHORT_RUN, Builder, Expression, Ids, breaks
from sensorserve.ops.plan.optimise import optimised
from sensorserve.ops.plan.sharing import share
from sensorserve.ops.plan.slots import BUFFER, INPUTS, OUTPUTS, allocate
from sensorserve.ops.plan.steps import (
    ABSENT,
    MAX_OPERANDS,
    MAX_SLOTS,
    PANEL,
    Operand,
    Plan,
    Step,
    StepKind,
    pack_layer,
    padded,
    write_code,
)

_ELEMENTWISE = StepKind.MAP, StepKind.ENCODE, StepKind.DOT, StepKind.REDUCE
_MAX_CONSTANTS = 2**31 - 1
_MAX_REPEATED = 1024  # Values for which a constant is written out at each position.


class PlanTooLargeError(ValueError):
    """A row needs more slots, or the plan more constants, than its addresses can reach."""


@dataclass(frozen=True)
class Network:
    """Holds what a plan computes: `output` from `inputs`, which are both flat."""

    builder: Builder
    expressions: list[Expression]
    inputs: Ids
    output: Ids

    @staticmethod
    def of(
        builder: Builder, inputs: Ids, output: Ids, expressions: Sequence[Expression] | None = None
    ) -> "Network":
        """Takes what the output needs of these expressions, or of all the builder's."""
        given = builder.expressions if expressions is None else expressions
        return Network(builder, optimised(builder, given, output), inputs.ravel(), output.ravel())

    def plan(self) -> Plan:
        """Returns the plan, with float64 constants."""
        return _Assembler(self).plan()

    def shared_plan(self, window: int) -> Plan | None:
        """Returns its form for consecutive windows of this many times, if they share any work."""
        readings = self.inputs.reshape(window, -1)
        shared = share(self.expressions, readings, self.output, self.builder.id_count)
        if shared is None:
            return None
        network = Network(self.builder, shared.expressions, shared.window.ravel(), shared.output)
        return _Assembler(network).plan(shared.shared_count, shared.window.shape[1])


class _Assembler:
    """Gives each value a place, which is a buffer and an offset. A constant's place is its id."""

    def __init__(self, network: Network) -> None:
        self._network, self._steps = network, list[Step]()
        self._sizes = [len(network.inputs), len(network.output)]  # Of each buffer.
        self._place = np.full(max(network.builder.id_count, network.inputs.max() + 1), -1)
        self._place[network.inputs] = INPUTS * BUFFER + np.arange(len(network.inputs))
        self._constants: dict[bytes, int] = {}  # Where each vector of them starts.
        self._constant_count = 0

    def plan(self, shared_count: int = 0, time_slots: int = 0) -> Plan:
        network, shared_steps = self._network, 0
        for number, expression in enumerate(network.expressions):
            self._add(expression)
            shared_steps = len(self._steps) if number < shared_count else shared_steps
        places, targets = self._places(network.output), OUTPUTS * BUFFER + np.arange(self._sizes[1])
        self._copy(targets[places != targets], places[places != targets])
        steps, slots = allocate(self._steps, self._sizes)
        if slots > MAX_SLOTS or self._constant_count > _MAX_CONSTANTS:
            raise PlanTooLargeError
        constants = np.zeros(self._constant_count)
        for content, first in self._constants.items():
            constants[first : first + len(content) // 8] = np.frombuffer(content)
        sizes = len(network.inputs), len(network.output), slots
        return Plan(
            torch.from_numpy(constants), write_code(steps, *sizes, (shared_steps, time_slots))
        )

    def _add(self, expression: Expression) -> None:
        kind, y, table = expression.kind, self._target(expression.ids), expression.table
        x, whole = ([*map(self._places, ids)] for ids in (expression.operands, expression.whole))
        if kind == StepKind.COPY:
            return self._copy(y.ravel(), x[0].ravel())
        if kind in _ELEMENTWISE and _is_better_flat(y, x, table is not None):
            if table is not None:
                table = np.broadcast_to(table, (len(y), *table.shape[1:])).transpose(1, 0, 2)[None]
            y, *x = (places.reshape(1, -1) for places in (y, *x))
        if kind == StepKind.LINEAR:
            addend = self._vectors(x[1]) if x[1:] else ABSENT
            operands = [self._layer(expression), addend, *self._parts(x[0])]
        elif kind == StepKind.SCAN:
            state = self._vectors(whole[1]) if whole[1:] else ABSENT
            operands = [self._layer(expression), self._vectors(whole[0]), state]
        elif kind == StepKind.TREES:
            tables = [self._stored(table.reshape(1, -1)) for table in expression.constants]
            operands = [self._vectors(x[0]), *tables, ABSENT, ABSENT][:6]
        elif kind == StepKind.ATTENTION:
            assert table is not None
            q, k, v, *mask = map(self._vectors, (x[0], *whole, *x[1:]))
            scale, visible = self._stored(expression.constants[0][None]), Operand(0, table[:, 0])
            operands = [q, scale, k, v, visible, *(mask or [ABSENT])]
        else:
            operands = [*map(self._vectors, (*x, *whole))]
            if table is not None:
                length, addresses = self._stored(table.reshape(len(table), -1))
                operands.append(Operand(length, np.broadcast_to(addresses, len(y))))
            if expression.constants:
                operands.append(self._stored(np.concatenate(expression.constants)[None]))
        target = Operand(y.shape[1], y[:, 0])
        self._steps.append(Step(kind, expression.function, expression.size, [target, *operands]))
        return None

    def _places(self, ids: Ids) -> Indices:
        return np.where(ids < 0, ids, self._place[np.maximum(ids, 0)])

    def _target(self, ids: Ids) -> Indices:
        """Places a result. It goes straight to the outputs if they hold all of it, in order."""
        if self._place[ids[0, 0]] < 0:
            output = self._network.output
            first = int((output == ids[0, 0]).argmax())
            if np.array_equal(output[first : first + ids.size], ids.ravel()):
                self._place[ids.ravel()] = OUTPUTS * BUFFER + first + np.arange(ids.size)
            else:
                self._place[ids] = self._buffer(ids.shape)
        return self._place[ids]

    def _buffer(self, shape: tuple[int, ...]) -> Indices:
        self._sizes.append(int(np.prod(shape)))
        return ((len(self._sizes) - 1) * BUFFER + np.arange(self._sizes[-1])).reshape(shape)

    def _stored(self, vectors: Float64Array) -> Operand:
        """Returns constant vectors as an operand. Equal ones are stored once."""
        length, addresses = vectors.shape[1], []
        for vector in vectors:
            if (content := vector.tobytes()) not in self._constants:
                first = padded(self._constant_count) if length >= PANEL else self._constant_count
                self._constants[content], self._constant_count = first, first + length
            addresses.append(~self._constants[content])
        return Operand(length, np.array(addresses, np.int64))

    def _layer(self, expression: Expression) -> Operand:
        return self._stored(pack_layer(*expression.constants)[None])

    def _vectors(self, places: Indices) -> Operand:
        """Returns [count, length] values as an operand, after copying those that are in pieces."""
        addresses, in_pieces = places[:, 0].copy(), breaks(places).any(1)
        if (constant := (addresses < 0) & ~in_pieces).any():
            values = self._network.builder.values(places[constant])
            addresses[constant] = self._stored(values).addresses
        if in_pieces.any():
            distinct, which = np.unique(places[in_pieces], axis=0, return_inverse=True)
            copies = self._buffer(distinct.shape)
            self._copy(copies.ravel(), distinct.ravel())
            addresses[in_pieces] = copies[which.ravel(), 0]
        return Operand(places.shape[1], addresses)

    def _parts(self, places: Indices) -> list[Operand]:
        """Returns a linear step's input, as the parts that it can read where they lie."""
        edges = [0, *np.flatnonzero(breaks(places).any(0)) + 1, places.shape[1]]
        if len(edges) - 1 > min(MAX_OPERANDS - 3, max(3, places.shape[1] // SHORT_RUN)):
            return [self._vectors(places)]
        return [self._vectors(places[:, first:end]) for first, end in pairwise(edges)]

    def _copy(self, targets: Indices, sources: Indices) -> None:
        """Adds a step for each length of the runs in which values are adjacent, or repeat."""
        if not len(targets):
            return
        adjacent = ~breaks(targets)
        repeats = adjacent & (sources[1:] == sources[:-1]) & (sources[1:] >= 0)
        is_repeated = np.append(repeats, False) | np.append(False, repeats)
        follows = adjacent & ~breaks(sources) & ~is_repeated[1:] & ~is_repeated[:-1]
        starts = np.flatnonzero(np.append(True, ~(repeats | follows)))
        lengths = np.diff(starts, append=len(targets)) * np.where(is_repeated[starts], -1, 1)
        for length in np.unique(lengths).tolist():
            firsts = starts[lengths == length]
            x = self._vectors(sources[firsts[:, None] + np.arange(max(1, length))])
            self._steps.append(
                Step(StepKind.COPY, 0, 0, [Operand(abs(length), targets[firsts]), x])
            )


def _is_better_flat(y: Indices, operands: list[Indices], has_table: bool) -> bool:
    """Returns whether an elementwise step should take all its positions as one vector."""
    if len(y) == 1 or breaks(y.ravel()).any():
        return False
    has_constants = has_table or any((x < 0).any() for x in operands)
    if has_constants and y.size > _MAX_REPEATED and y.shape[1] >= SHORT_RUN:
        return False
    if has_constants and y.shape[1] % PANEL == 0:
        return False
    return all(not breaks(x.ravel()).any() or _is_copied_whole(x) for x in operands)


def _is_copied_whole(x: Indices) -> bool:
    return bool(breaks(x).any(1).all()) and len(np.unique(x[:, 0])) == len(x)
