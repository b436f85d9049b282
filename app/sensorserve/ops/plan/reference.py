"""Runs a plan's steps in plain PyTorch."""

import math
from collections.abc import Sequence
from functools import reduce
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from sensorserve.ops.activations import NO_ACTIVATION
from sensorserve.ops.plan.functions import FUNCTION_NAMES, FUNCTIONS, next_state
from sensorserve.ops.plan.steps import (
    Operand,
    Reduction,
    Step,
    StepKind,
    read_header,
    read_steps,
    unpack_layer,
)
from sensorserve.torch_internals import jit_trace_paused

Kept = dict[object, Any]  # By a step's number, or by a source.

_FEW_PIECES = 32  # Up to here an operand is made of slices, and beyond it by an index.


class Reference:
    """Runs one plan. Creating it works out which steps' results make up each operand."""

    def __init__(self, code: Sequence[int]) -> None:
        header = read_header(code)
        self._inputs, self._steps = header.inputs, []
        # Which result last wrote each slot, and where in it. Result 0 is the constants, and 1 is x.
        self._owner, self._offset = np.full(header.slots, -1), np.arange(header.slots)
        self._owner[: header.inputs] = 1
        for number, step in enumerate(read_steps(code), 2):
            y, *operands = step.operands
            self._steps.append((step, [self._source(operand) for operand in operands]))
            slots = (y.addresses[:, None] + np.arange(y.length)).ravel()
            self._owner[slots], self._offset[slots] = number, np.arange(len(slots))
        self._output = self._source(Operand(header.outputs, np.array([header.inputs])))

    def __call__(self, x: Tensor, constants: Tensor, kept: Kept | None = None) -> Tensor:
        """Returns [..., outputs] for x, which is [..., inputs].

        Calls with the same constants may share `kept`. Only the first of them then unpacks the
        linear steps' weights, and sends indices to the device.
        """
        kept = {} if kept is None else kept
        results = [constants[None], x.reshape(-1, self._inputs)]
        rows = results[1].shape[0]
        for step, sources in self._steps:
            y = _compute(
                step, [source.read(results, kept) for source in sources], kept, len(results)
            )
            results.append(y.flatten(1).expand(rows, -1))
        y = self._output.read(results, kept).expand(rows, -1, -1)
        return y.reshape(*x.shape[:-1], y.shape[-1])

    def _source(self, operand: Operand) -> "_Source":
        firsts = operand.addresses[:, None]
        is_constant = np.broadcast_to(firsts < 0, (len(firsts), operand.length)).ravel()
        if len(firsts) == 1 and is_constant[:1].any():  # It may be large, and needs no search.
            first = int(~firsts[0, 0])
            return _Source(operand, [(0, first, first + operand.length)])
        places = (np.where(firsts < 0, ~firsts, firsts) + np.arange(operand.length)).ravel()
        slots = np.where(is_constant, 0, places)
        owners = np.where(is_constant, 0, self._owner[slots])
        offsets = np.where(is_constant, places, self._offset[slots])
        if (owners < 0).any():
            raise RuntimeError(f"slot {slots[owners < 0][0]} is read before it is written")
        ends = np.flatnonzero((np.diff(owners) != 0) | (np.diff(offsets) != 1)) + 1
        if len(ends) < _FEW_PIECES:
            spans = pairwise([0, *ends, len(owners)] if len(owners) else [])
            return _Source(operand, [(owners[a], offsets[a], offsets[b - 1] + 1) for a, b in spans])
        pieces, index = list[tuple[int, int, int]](), np.empty_like(offsets)
        for owner in np.unique(owners):
            own = offsets[owners == owner]
            index[owners == owner] = own - own.min() + sum(end - first for _, first, end in pieces)
            pieces.append((owner, own.min(), own.max() + 1))
        return _Source(operand, pieces, index.tolist())


class _Source:
    """Reads an operand from pieces of results, each a result's number and a range in it."""

    def __init__(
        self,
        operand: Operand,
        pieces: Sequence[tuple[int, int, int]],
        index: list[int] | None = None,
    ) -> None:
        self._pieces = [(int(owner), int(first), int(end)) for owner, first, end in pieces]
        self._index, self._shape = index, (len(operand.addresses), operand.length)
        self._numbers: list[int] = [] if operand.length else operand.addresses.tolist()

    def read(self, results: list[Tensor], kept: Kept) -> Tensor:
        """Returns [rows, count, length], with one row if it is constant."""
        if self._numbers:
            return _integers(self._numbers, results[0])
        parts = [results[owner][:, first:end] for owner, first, end in self._pieces]
        if len(parts) > 1:
            rows = results[1].shape[0] if any(owner for owner, *_ in self._pieces) else 1
            parts = [torch.cat([part.expand(rows, -1) for part in parts], 1)]
        values = parts[0] if parts else results[0][:, :0]
        if self._index:
            if self not in kept:
                kept[self] = _integers(self._index, values)
            values = values.index_select(1, kept[self])
        return values.reshape(values.shape[0], *self._shape)


def _integers(numbers: list[int], beside: Tensor) -> Tensor:
    with jit_trace_paused():  # They are constants, of which a trace would warn.
        return torch.tensor(numbers, device=beside.device)


def _compute(step: Step, operands: list[Tensor], kept: Kept, number: int) -> Tensor:
    """Returns [rows, positions, width]."""
    kind, width, (x, *rest) = step.kind, step.operands[0].length, operands
    if kind == StepKind.COPY:
        return x.expand(-1, -1, width).clone()
    if kind == StepKind.MAP:
        return FUNCTIONS[FUNCTION_NAMES[step.function]](*operands)
    if kind == StepKind.ENCODE:
        shift, scale, offset, low, high = rest[0].chunk(5, -1)
        return ((x + shift) * scale + offset).clamp(low, high)
    if kind == StepKind.LINEAR:
        addend, *parts = rest
        joined = torch.cat(_with_same_rows(parts), -1) if parts[1:] else parts[0]
        if number not in kept:
            kept[number] = unpack_layer(x[0, 0], width)
        # On three dimensions, it would fix the number of rows in a traced gradient.
        y = functional.linear(joined.flatten(0, 1), *kept[number]).view(*joined.shape[:2], width)
        y = y if step.function == NO_ACTIVATION else FUNCTIONS[FUNCTION_NAMES[step.function]](y)
        return y + addend if addend.shape[1] else y
    if kind == StepKind.DOT:
        return sum((a * b for a, b in zip(rest[::2], rest[1::2], strict=True)), x)
    if kind in (StepKind.REDUCE, StepKind.FOLD):
        return _reduce(step, operands)
    if kind == StepKind.LAYER_NORM:
        weight, bias, eps = torch.split(rest[0], [width, width, 1], -1)
        centred = x - x.mean(-1, keepdim=True)
        return centred * (centred.square().mean(-1, keepdim=True) + eps).rsqrt() * weight + bias
    if kind == StepKind.SOFTMAX:
        return x.softmax(-1)
    if kind == StepKind.GATHER:
        x, table = _with_same_rows([x, rest[0].flatten(1).unflatten(1, (-1, width))])
        inside = (x >= 0) & (x < table.shape[1])
        index = x.where(inside, 0).long().expand(-1, -1, width)
        return table.gather(1, index).where(inside, math.nan)
    if kind == StepKind.TREES:
        return _walk(step, *operands[:4])
    if kind == StepKind.PRODUCT:
        return x @ (rest[0].transpose(1, 2) if step.function else rest[0])
    return _attention(step, *operands) if kind == StepKind.ATTENTION else _scan(step, *operands)


def _with_same_rows(tensors: list[Tensor]) -> list[Tensor]:
    (rows,) = torch.broadcast_shapes(*(tensor.shape[:1] for tensor in tensors))
    return [tensor.expand(rows, -1, -1) for tensor in tensors]


def _reduce(step: Step, members: list[Tensor]) -> Tensor:
    is_fold = step.kind == StepKind.FOLD
    if step.function == Reduction.MAXIMUM:
        return members[0].amax(-1, keepdim=True) if is_fold else reduce(torch.maximum, members)
    return (members[0].sum(-1, keepdim=True) if is_fold else reduce(torch.add, members)) / step.size


def _attention(
    step: Step, q: Tensor, scale: Tensor, k: Tensor, v: Tensor, visible: Tensor, mask: Tensor
) -> Tensor:
    keys = k.shape[1]
    q, k, v = (x.unflatten(-1, (step.size, -1)).transpose(1, 2) for x in (q, k, v))
    scores = q @ k.transpose(2, 3) * scale
    if mask.shape[1]:
        scores = scores + mask.unflatten(-1, (-1, keys)).transpose(1, 2)
    scores = scores.where(torch.arange(keys, device=q.device) < visible[:, None], -math.inf)
    sees = (scores != -math.inf).any(-1, keepdim=True)
    return (scores.where(sees, 0).softmax(-1).where(sees, 0) @ v).transpose(1, 2).flatten(2)


def _walk(step: Step, x: Tensor, trees: Tensor, nodes: Tensor, leaves: Tensor) -> Tensor:
    column, threshold, first, second = nodes.reshape(-1, 4).unbind(1)
    count = step.operands[3].length // 4
    node = trees.reshape(-1, 3)[:, 0].long().expand(*x.shape[:2], -1)
    for _ in range(step.size):
        at = node.clamp(max=count - 1)
        goes_second = x.gather(2, column[at].long()) > threshold[at]
        node = torch.where(node > at, node, second[at].where(goes_second, first[at]).long())
    y = leaves.reshape(-1, step.operands[0].length)[node - count].sum(2)
    return y + 0 * x[..., :1].nan_to_num()  # So that x has a gradient, which is 0.


def _scan(step: Step, packed: Tensor, x: Tensor, state: Tensor) -> Tensor:
    (y, *_), size, states = step.operands, step.size, []
    layer = unpack_layer(packed[0, 0], x.shape[-1])
    start = state[:, 0] if state.shape[1] else x.new_zeros(1, size)
    h, kept = start[:, :size], start[:, -size:]
    for from_x in x.unbind(1):
        h, kept = next_state(step.function, from_x, functional.linear(h, *layer), kept)
        states.append(torch.cat([h, kept], -1) if y.length > size else h)
    return torch.stack(states[-len(y.addresses) :], 1)
