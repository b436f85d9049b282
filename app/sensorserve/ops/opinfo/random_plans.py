"""Makes seeded plans that hold every kind of step, at awkward sizes. Their values stay near 1."""

import math
import random

import numpy as np
from torch import Tensor

from sensorserve.ops.activations import NAMES
from sensorserve.ops.opinfo.info import Sample, TensorMaker
from sensorserve.ops.plan.assemble import Network
from sensorserve.ops.plan.expressions import Builder, Ids, numbers
from sensorserve.ops.plan.functions import FUNCTION_NAMES, Cell
from sensorserve.ops.plan.steps import Reduction

_WIDTHS = (1, 2, 3, 4, 7, 16, 19, 37, 70)
_GATES = {Cell.GRU: 3, Cell.LSTM: 4}


class PlanMaker(Builder):
    """Builds a plan of one input, `x`, with random weights."""

    def __init__(self, make: TensorMaker, *shape: int) -> None:
        super().__init__()
        self.make, self.x = make, self.input(*shape)

    def sample(self, x: Tensor, output: Ids) -> Sample:
        """Returns the arguments of the plan that gives this output."""
        plan = Network.of(self, self.x, output).plan()
        return Sample(x, plan.constants.to(x), plan.code)

    def layer(self, x: Ids, width: int) -> Ids:
        """Adds a linear layer."""
        return self.linear(x, *self._weights(width, x.shape[-1]))

    def convolution(self, x: Ids, width: int, taps: int, dilation: int = 1) -> Ids:
        """Adds a causal convolution of [times, channels]."""
        x = np.pad(x, ((dilation * (taps - 1), 0), (0, 0)), constant_values=self.ids(0.0))
        times = np.arange(len(x) - dilation * (taps - 1))[:, None] + dilation * np.arange(taps)
        return self.layer(x[times].reshape(len(times), -1), width)

    def recurrent(self, x: Ids, width: int, cell: int, state: Ids | None = None) -> Ids:
        """Adds a recurrent layer over [times, channels]."""
        gates = _GATES.get(Cell(cell), 1) * width
        weight, bias = self._weights(gates, width)
        return self.scan(Cell(cell), self.layer(x, gates), weight / 2, bias, state)

    def _weights(self, outputs: int, inputs: int) -> tuple[Tensor, Tensor]:
        return self.make(outputs, inputs, scale=inputs**-0.5), self.make(outputs, scale=0.5)


def every_function(make: TensorMaker, rows: int) -> Sample:
    """Returns a plan with each function. Those that jump take x, which is not rounded."""
    plan = PlanMaker(make, 3, 11)
    (a, b, c), results = plan.x, []
    positive = plan.encode(plan.map("abs", b), shift=0.5)
    unusual = {"div": (a, positive)} | dict.fromkeys(("sqrt", "log", "log1p"), (positive,))
    unusual |= dict.fromkeys(("eq", "ne", "le"), (plan.map("round", a), plan.map("floor", b)))
    for name in FUNCTION_NAMES[:-1]:
        usual = (a,) if FUNCTION_NAMES.index(name) < FUNCTION_NAMES.index("add") else (a, b)
        results.append(plan.map(name, *unusual.get(name, usual)))
    results.append(plan.map("where", plan.map("lt", a, c), b, c))
    return plan.sample(make(rows, plan.x.size), np.concatenate(results))


def random_row_program(make: TensorMaker, rows: int, seed: int, widest: int = 70) -> Sample:
    """Returns a plan with each step that works within a flat row, in a seeded order."""
    rng = random.Random(seed)
    plan = PlanMaker(make, rng.choice([width for width in _WIDTHS if width <= widest]))
    values = [plan.x]
    for kind in rng.sample(range(11), 11):
        values.append(_row_step(plan, rng, values[-1][:widest], rng.choice(values), kind))
    return plan.sample(make(rows, plan.x.size), values[-1])


def _row_step(plan: PlanMaker, rng: random.Random, x: Ids, other: Ids, kind: int) -> Ids:
    make, width = plan.make, len(x)
    if kind == 0:
        return plan.layer(x, rng.choice(_WIDTHS))
    if kind == 1:
        return plan.map(rng.choice(NAMES), x)
    if kind == 2:
        repeat = rng.choice([1, 3, 17] if width < 8 else [1])
        shift, scale, offset, low, high = make(5, width, repeat, scale=0.7)
        limits = {"low": -0.5 - low.abs(), "high": 0.5 + high.abs()}
        return plan.encode(x[:, None], shift=shift, scale=scale, offset=offset, **limits).ravel()
    if kind == 3:
        return plan.map("add", x, plan.layer(other, width))
    if kind == 4:
        return plan.map("mul", plan.map("tanh", plan.layer(other, width)), x)
    if kind == 5:
        members = np.stack([x, *(plan.layer(other, width) for _ in range(2))])
        return plan.reduce(members, 0, Reduction.SUM, 3)
    if kind == 6:
        return plan.layer_norm(x, make(width, scale=0.7), make(width), 0.1)
    if kind == 7:
        return plan.softmax(x)
    if kind == 8:
        return plan.dot(x, [(plan.layer(other, width), make(width, scale=0.5)), (x, 0.25)])
    if kind == 9:
        wide = plan.layer(other, count := rng.choice([8, 21, 37]))
        mean = plan.reduce(wide[None], -1, Reduction.SUM, count)
        return plan.map(
            "add", x, plan.map("sub", plan.reduce(wide[None], -1, Reduction.MAXIMUM), mean)
        )
    first = rng.randrange(width)
    return np.concatenate([x[first : rng.randint(first + 1, width)], other])


def random_window_plan(make: TensorMaker, rows: int, seed: int, widest: int = 37) -> Sample:
    """Returns a plan with each step that combines a window's times, and with every cell."""
    rng = random.Random(seed)
    widths = [width for width in _WIDTHS if width <= widest]
    plan = PlanMaker(make, rng.choice([3, 9, 19] if widest > 2 else [3]), rng.choice(widths[:5]))
    index = plan.encode(plan.map("floor", plan.x[:, 0]), shift=2, low=0, high=4)
    index = plan.map("where", plan.map("eq", index, index), index, 0.0)
    y = np.concatenate([plan.x, plan.gather(plan.ids(make(5, rng.choice(widths))), index)], 1)
    for kind in rng.sample(range(9), 9):
        y = _window_step(plan, rng, y, rng.choice(widths), kind)
    return plan.sample(make(rows, plan.x.size), y[rng.choice([0, len(y) - 2]) :])


def _window_step(plan: PlanMaker, rng: random.Random, x: Ids, width: int, kind: int) -> Ids:
    times = len(x)
    if kind < len(Cell):
        size, order = width * (2 if kind == Cell.LSTM else 1), rng.choice([1, -1])
        state = plan.map("tanh", plan.layer(x[0], size)) if rng.random() < 0.5 else None
        return plan.recurrent(x[::order], width, kind, state)[::order, : rng.choice([width, size])]
    if kind == 4:
        return plan.map("add", plan.convolution(x, x.shape[1], 3, rng.randint(1, 2)), x)
    if kind == 5:
        neighbours = np.minimum(np.arange(times)[:, None] + np.arange(3), times - 1)
        largest = plan.reduce(plan.layer(x, width)[neighbours], 1, Reduction.MAXIMUM)
        return plan.map("sub", largest, plan.reduce(largest, 0, Reduction.SUM, 2 * times))
    if kind == 6:
        scores = plan.product(plan.layer(x, width), plan.layer(x, width).T)
        return plan.product(
            plan.softmax(plan.encode(scores, scale=1 / width)), plan.layer(x, width)
        )
    heads = rng.randint(1, 3)
    q, k, v = (
        plan.layer(x, heads * depth).reshape(times, heads, -1) for depth in (width, width, 5)
    )
    visible = np.arange(times) + 1 if kind == 7 else np.full(times, times)
    mask = numbers(plan.make(times, rng.choice([1, heads]), times)).copy()
    mask[..., 1] = mask[-1, -1] = -math.inf  # One query sees no key at all.
    masked = plan.ids(mask) if kind == 8 else None
    attended = plan.attention(q, k, v, width**-0.5, visible, masked).reshape(times, -1)
    return np.concatenate([attended, x[:, :2]], 1)
