"""Describes plans for the op table. All these entries run one op, on different steps."""

from collections.abc import Iterator
from functools import partial

from torch import Tensor

from sensorserve.ops.opinfo import mlp
from sensorserve.ops.opinfo.info import OpInfo, Sample, TensorMaker
from sensorserve.ops.opinfo.random_plans import (
    PlanMaker,
    every_function,
    random_row_program,
    random_window_plan,
)
from sensorserve.ops.plan.op import PLAN, compute_dtype, reference
from sensorserve.ops.plan.steps import multiply_adds, read_steps


def run_plan(x: Tensor, constants: Tensor, code: list[int]) -> Tensor:
    """Casts the constants for the kernel, since the checks give every tensor the dtype of x."""
    wanted = compute_dtype(x.dtype) if x.is_floating_point() else constants.dtype
    return PLAN(x, constants.to(wanted), code)


def _row_programs(make: TensorMaker) -> Iterator[Sample]:
    for seed, rows in enumerate((83, 1, 2, 7, 23, 53)):
        yield random_row_program(make, rows, seed)
    yield every_function(make, 11)
    yield random_row_program(make, 1301, 6, widest=3)  # A tile of 16 rows on an H100.
    plan = PlanMaker(make, 3)  # Threads on a CPU, and the tallest tile on a GPU.
    y = plan.layer_norm(plan.layer(plan.x, 4), None, None, 0.1)
    yield plan.sample(make(8501, 3), plan.softmax(plan.map("mul", y, y)))
    yield from map(packed, mlp.samples(make))


def _window_plans(make: TensorMaker) -> Iterator[Sample]:
    for seed, rows in enumerate((13, 1, 2, 7)):
        yield random_window_plan(make, rows, seed)
    yield random_row_program(make, 23, 0)
    yield every_function(make, 11)


def _residual_network(make: TensorMaker, rows: int) -> Sample:
    plan = PlanMaker(make, 16)
    y = plan.layer(plan.x, 64)
    for _ in range(3):
        inner = plan.layer(plan.layer_norm(y, make(64), make(64), 1e-5), 64)
        y = plan.map("add", y, plan.layer(plan.map("gelu", inner), 64))
    return plan.sample(make(rows, 16), plan.layer(y, 2))


def _convolution_and_gru(make: TensorMaker, rows: int) -> Sample:
    plan = PlanMaker(make, 16, 8)
    y = plan.recurrent(plan.map("relu", plan.convolution(plan.x, 16, taps=3)), 16, cell=2)
    return plan.sample(make(rows, plan.x.size), plan.layer(y[-1], 2))


def packed(network: Sample) -> Sample:
    """Turns a sample for `fused_mlp` into one for a plan."""
    x, weights, biases, activation = network.args
    plan = PlanMaker(TensorMaker(x.device, x.dtype), x.shape[-1])
    y = plan.x
    for i, layer in enumerate(zip(weights, biases, strict=True)):
        y = plan.linear(plan.map(activation, y) if i else y, *layer)
    return plan.sample(x, y)


def flops(sample: Sample) -> int:
    """Returns the floating-point operations of a plan's products."""
    x, _, code, *_ = sample.args
    return 2 * len(x) * multiply_adds(read_steps(code))


_PlanInfo = partial(OpInfo, differentiable=1, inductor=False, flops=flops)

# A model lists either row_program or plan, and only that entry's check can stop it. So each of
# those has every step that such a model may hold among its samples.
OP_INFOS = (
    _PlanInfo(
        "row_program",
        run_plan,
        reference,
        _row_programs,
        lambda make: [random_row_program(make, 2, 7, widest=3)],
        _residual_network,
    ),
    _PlanInfo(
        "packed_mlp",
        run_plan,
        reference,
        lambda make: [packed(mlp.batch(make, 83))],
        lambda make: map(packed, mlp.gradient_samples(make)),
        lambda make, rows: packed(mlp.batch(make, rows)),
    ),
    _PlanInfo(
        "plan",
        run_plan,
        reference,
        _window_plans,
        lambda make: [random_window_plan(make, 1, 4, widest=2)],
        _convolution_and_gru,
        benchmark_rows=64,
    ),
)
