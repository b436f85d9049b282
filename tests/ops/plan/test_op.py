"""The op `plan`, beyond what the op table's suites check."""

import math

import numpy as np
import pytest
import torch

from sensorserve.diagnostics.compare import widen
from sensorserve.ops.opinfo.info import TOLERANCES, TensorMaker
from sensorserve.ops.opinfo.plans import run_plan
from sensorserve.ops.opinfo.random_plans import (
    PlanMaker,
    random_row_program,
    random_window_plan,
)
from sensorserve.ops.plan.functions import FUNCTION_NAMES, FUNCTIONS, Cell
from sensorserve.ops.plan.op import PLAN, reference
from sensorserve.ops.plan.steps import ABSENT, Operand, Step, StepKind, read_steps, write_code
from tests.support.ops import assert_close, same_bits


def test_random_plans_match_float64(backend):
    kinds, cells = set(), set()
    for seed in range(100, 116 if backend.name.startswith("emulator") else 164):
        dtype, rows = list(TOLERANCES)[seed // 2 % 4], 1 + seed * 7 % (13 if seed % 2 else 61)
        random_plan = random_window_plan if seed % 2 else random_row_program
        sample = random_plan(TensorMaker(backend.device, dtype, seed), rows, seed)
        assert_close(sample.call(run_plan), sample.map(widen).call(reference), TOLERANCES[dtype])
        steps = read_steps(sample.args[2])
        kinds |= {step.kind for step in steps}
        cells |= {step.function for step in steps if step.kind == StepKind.SCAN}
    assert (kinds, cells) == (set(StepKind) - {StepKind.TREES}, set(Cell))  # See tests/ops/trees.


@pytest.mark.parametrize(
    ("random_plan", "sizes"),
    [
        (random_row_program, (1, 2, 3, 6, 7, 8, 16, 17, 48, 49, 131)),
        (random_window_plan, (1, 3, 8)),
    ],
    ids=["flat", "window"],
)
def test_a_row_has_the_same_bits_in_any_batch_and_keeps_its_nan(backend, random_plan, sizes):
    x, *plan = random_plan(TensorMaker(backend.device, torch.float32), 2 * sizes[-1], 1).args
    x[[5, 12]] = math.nan
    whole = PLAN(x, *plan)
    assert whole.isnan().any(1).nonzero().flatten().tolist() == [5, 12]
    for rows in sizes:
        part = PLAN(x[rows : 2 * rows], *plan)
        assert same_bits(part.nan_to_num(), whole[rows : 2 * rows].nan_to_num()), rows


@pytest.mark.parametrize("name", FUNCTION_NAMES[FUNCTION_NAMES.index("abs") : -1])
def test_a_function_over_all_of_float32(backend, name):
    generator, plan = torch.Generator().manual_seed(0), PlanMaker(None, 2, 1)
    patterns = torch.randint(-(2**31), 2**31, (600,), generator=generator).int().view(torch.float32)
    edges = [0.0, 0.5, 1, 1.5, 2.5, 1e-45, 1e-9, 88.7, 2**23 + 1, 2**63, math.inf, math.nan]
    edges = torch.tensor([sign * edge for edge in edges for sign in (1, -1)])
    x = torch.cat([torch.cartesian_prod(edges, edges), patterns.view(-1, 2)]).to(backend.device)
    count = 1 + (FUNCTION_NAMES.index(name) >= FUNCTION_NAMES.index("add"))
    found = plan.sample(x, plan.map(name, *plan.x[:count])).call(PLAN)[:, 0]
    expected = FUNCTIONS[name](*x.double().T[:count]).float()
    rounding = 6e-7 if name in ("exp", "log", "log1p") else 0
    torch.testing.assert_close(
        found, expected, rtol=rounding, atol=rounding and 2e-45, equal_nan=True
    )


def operand(length, *addresses):
    return Operand(length, np.array(addresses))


def add(y=(2, 4), a=(2, 0), b=(2, 2), function="add"):
    return Step(StepKind.MAP, FUNCTION_NAMES.index(function), 0, [operand(*x) for x in (y, a, b)])


def linear(weights=(32, -1), size=1):
    operands = [operand(2, 4), operand(*weights), ABSENT, operand(1, 0)]
    return Step(StepKind.LINEAR, -1, size, operands)


def attention(visible):
    keys, rest = operand(2, 0, 2), [operand(0, visible), ABSENT]
    return Step(
        StepKind.ATTENTION, 0, 1, [operand(2, 4), operand(2, 0), operand(1, -1), keys, keys, *rest]
    )


UNSOUND = {
    "an unknown kind": add()._replace(kind=len(StepKind)),
    "an unknown function": add()._replace(function=len(FUNCTION_NAMES)),
    "too many arguments": add(function="abs"),
    "a slot past the last": add(y=(2, 7)),
    "a vector across the inputs' end": add(a=(2, 3)),
    "a constant past the last": add(b=(2, ~39)),
    "a write to an input": add(y=(2, 0)),
    "a write to a constant": add(y=(2, -1)),
    "widths that differ": add(b=(1, 2)),
    "fewer positions than its result": add(y=(2, 4, 6)),
    "too few weights": linear(size=2),
    "weights that are not aligned": linear(weights=(32, -2)),
    "weights among the slots": linear(weights=(32, 0)),
    "more keys than there are": attention(3),
}


@pytest.mark.parametrize("fault", UNSOUND)
def test_an_unsound_step_is_refused(device, fault):
    x, constants = torch.ones(3, 4, device=device), torch.ones(40, device=device)
    sound = [linear(), attention(2), add()]
    assert PLAN(x, constants, write_code(sound, 4, 2, 8)).eq(2).all()
    with pytest.raises(RuntimeError, match="step 3 of code is not valid"):
        PLAN(x, constants, write_code([*sound, UNSOUND[fault]], 4, 2, 8))


def test_code_that_is_cut_short_is_refused(device):
    x, constants, code = random_window_plan(TensorMaker(device, torch.float32), 3, 0).args
    for length in range(2, len(code), 37):
        with pytest.raises(RuntimeError, match="valid"):
            PLAN(x, constants, code[:length])
