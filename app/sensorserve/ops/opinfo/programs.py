"""Describes row programs for the op table."""

import random
from collections.abc import Iterator

from torch import Tensor

from sensorserve.ops.activations import ACTIVATIONS, activation_code
from sensorserve.ops.opinfo import mlp
from sensorserve.ops.opinfo.info import OpInfo, Sample, TensorMaker
from sensorserve.ops.program import expressions
from sensorserve.ops.program.assemble import assemble
from sensorserve.ops.program.expressions import Value
from sensorserve.ops.program.op import ROW_PROGRAM, compute_dtype, reference
from sensorserve.ops.program.steps import StepKind, read_steps

_WIDTHS = (1, 2, 3, 4, 7, 16, 19, 37, 70)


def _row_program(x: Tensor, constants: Tensor, steps: list[int], inputs: int) -> Tensor:
    """Casts the constants for the kernel, since the checks give every tensor the dtype of x."""
    wanted = compute_dtype(x.dtype) if x.is_floating_point() else constants.dtype
    return ROW_PROGRAM(x, constants.to(wanted), steps, inputs)


def _sample(x: Tensor, source: Value, output: Value) -> Sample:
    program = assemble([source], output)
    assert program is not None
    return Sample(x, program.constants.to(x), program.steps, program.inputs)


def _linear(make: TensorMaker, x: Value, width: int) -> Value:
    return expressions.linear(x, make(width, x.width, scale=x.width**-0.5), make(width, scale=0.5))


def _random_step(make: TensorMaker, rng: random.Random, x: Value, other: Value, kind: int) -> Value:
    """Returns a step of that kind, which keeps values near 1."""
    if kind == 0:
        return _linear(make, x, rng.choice(_WIDTHS))
    if kind == 1:
        return expressions.activate(x, rng.randrange(len(ACTIVATIONS)))
    if kind == 2:
        repeat = rng.choice([1, 3, 17] if x.width < 8 else [1])
        shift, scale, offset, low, high = make(5, x.width * repeat, scale=0.7)
        limits = {"low": -0.5 - low.abs(), "high": 0.5 + high.abs()}
        affine = {"shift": shift, "scale": scale, "offset": offset}
        return expressions.encode(x, repeat=repeat, **affine, **limits)
    if kind == 3:
        return expressions.add(x, _linear(make, other, x.width))
    if kind == 4:
        gate = expressions.activate(_linear(make, other, x.width), activation_code("tanh"))
        return expressions.multiply(gate, x)
    if kind == 5:
        members = [x, *(_linear(make, other, x.width) for _ in range(2))]
        return expressions.mean(expressions.concatenate(members), 3)
    if kind == 6:
        return expressions.layer_norm(x, make(x.width, scale=0.7), make(x.width), 0.1)
    if kind == 7:
        return expressions.softmax(x)
    first = rng.randrange(x.width)
    return expressions.concatenate([x.columns(first, rng.randint(first + 1, x.width)), other])


def random_program(make: TensorMaker, rows: int, seed: int, widest: int = 70) -> Sample:
    """Returns a program with every kind of step, in an order and at widths drawn from the seed."""
    rng = random.Random(seed)
    values = [expressions.new_input(rng.choice([w for w in _WIDTHS if w <= widest]))]
    for kind in rng.sample(range(9), 9):
        x = values[-1].columns(0, min(widest, values[-1].width))
        values.append(_random_step(make, rng, x, rng.choice(values), kind))
    return _sample(make(rows, values[0].width), values[0], values[-1])


def _samples(make: TensorMaker) -> Iterator[Sample]:
    for seed, rows in enumerate((83, 1, 2, 7, 23, 53)):
        yield random_program(make, rows, seed)
    yield random_program(make, 1301, 6, widest=3)  # A tile of 16 rows on an H100.
    x = expressions.new_input(3)  # Threads on a CPU, and the tallest tile on a GPU.
    y = expressions.layer_norm(_linear(make, x, 4), None, None, 0.1)
    yield _sample(make(8501, 3), x, expressions.softmax(expressions.multiply(y, y)))
    yield from map(packed, mlp.samples(make))


def _residual_network(make: TensorMaker, rows: int) -> Sample:
    x = expressions.new_input(16)
    y = _linear(make, x, 64)
    for _ in range(3):
        inner = _linear(make, expressions.layer_norm(y, make(64), make(64), 1e-5), 64)
        inner = _linear(make, expressions.activate(inner, activation_code("gelu")), 64)
        y = expressions.add(y, inner)
    return _sample(make(rows, 16), x, _linear(make, y, 2))


def packed(network: Sample) -> Sample:
    """Turns a sample for `fused_mlp` into one for `row_program`."""
    x, weights, biases, activation = network.args
    y = source = expressions.new_input(x.shape[-1])
    for i, layer in enumerate(zip(weights, biases, strict=True)):
        y = expressions.activate(y, activation_code(activation)) if i else y
        y = expressions.linear(y, *layer)
    return _sample(x, source, y)


def _flops(sample: Sample) -> int:
    x, _, steps, _ = sample.args
    linear = (step for step in read_steps(steps) if step.kind == StepKind.LINEAR)
    return 2 * len(x) * sum(step.inputs * step.width for step in linear)


OP_INFOS = (
    OpInfo(
        "row_program",
        _row_program,
        reference,
        _samples,
        lambda make: [random_program(make, 2, 7, widest=3)],
        _residual_network,
        differentiable=1,
        flops=_flops,
    ),
    # Times the simplest program, a plain MLP. A model lists only row_program, so that has the
    # awkward MLPs among its samples, and this checks only the network that it times.
    OpInfo(
        "packed_mlp",
        _row_program,
        reference,
        lambda make: [packed(mlp.batch(make, 83))],
        lambda make: map(packed, mlp.gradient_samples(make)),
        lambda make, rows: packed(mlp.batch(make, rows)),
        differentiable=1,
        flops=_flops,
    ),
)
