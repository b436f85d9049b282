"""The row program, beyond what the op table's suites check."""

import math

import pytest
import torch

from sensorserve.diagnostics.compare import widen
from sensorserve.ops.opinfo.info import TOLERANCES, TensorMaker
from sensorserve.ops.opinfo.programs import random_program
from sensorserve.ops.opinfo.table import OPS
from sensorserve.ops.program import expressions
from sensorserve.ops.program.assemble import assemble
from sensorserve.ops.program.op import ROW_PROGRAM, reference
from sensorserve.ops.program.steps import MAX_SLOTS, MAX_STEPS, Step, StepKind, read_steps
from tests.emulator import TINY
from tests.support.ops import assert_close, same_bits

RECORD = OPS["row_program"]


def test_random_programs_match_float64(backend):
    kinds = set()
    for seed in range(100, 120 if backend.name.startswith("emulator") else 180):
        dtype = list(TOLERANCES)[seed % 4]
        sample = random_program(TensorMaker(backend.device, dtype, seed), 1 + seed * 7 % 61, seed)
        expected = sample.map(widen).call(reference)
        assert_close(sample.call(RECORD.function), expected, TOLERANCES[dtype])
        kinds |= {step.kind for step in read_steps(sample.args[2])}
    assert kinds == set(StepKind)


@pytest.mark.parametrize("seed", [0, 1])
def test_a_row_has_the_same_bits_in_any_batch_and_keeps_its_nan(backend, seed):
    x, *program = random_program(TensorMaker(backend.device, torch.float32), 300, seed).args
    x[[5, 40]] = math.nan
    whole = ROW_PROGRAM(x, *program)
    assert whole.isnan().any(1).nonzero().flatten().tolist() == [5, 40]
    for rows in (1, 2, 3, 6, 7, 16, 17, 48, 49, 131):
        part = ROW_PROGRAM(x[rows : 2 * rows], *program)
        assert same_bits(part.nan_to_num(), whole[rows : 2 * rows].nan_to_num()), rows


def test_one_launch_at_the_limits(emulator):
    def program(steps, width):
        x = expressions.new_input(width)
        y = expressions.mean(x, width // 2)
        for _ in range(steps - 1):
            y = expressions.multiply(y, y)
        return assemble([x], y)

    assert program(MAX_STEPS + 1, 2) is program(2, MAX_SLOTS) is None
    largest, before = program(MAX_STEPS, MAX_SLOTS - 2), emulator.launches
    with emulator.on(TINY):
        assert ROW_PROGRAM(torch.ones(9, largest.inputs).double(), *largest).eq(1).all()
    assert emulator.launches == before + 1


ADD = Step(StepKind.ADD, -1, 4, 0, 2, 2, 2)
UNSOUND = {
    "an unknown kind": ADD._replace(kind=8),
    "an unknown activation": ADD._replace(activation=7),
    "a slot past the last": ADD._replace(target=MAX_SLOTS - 1),
    "a negative slot": ADD._replace(other=-1),
    "a partial overlap": ADD._replace(target=3),
    "widths that differ": ADD._replace(width=3),
    "a softmax in place": Step(StepKind.SOFTMAX, -1, 0, 0, 0, 4, 4),
    "a mean of unequal parts": Step(StepKind.MEAN, -1, 4, 0, 0, 4, 3),
}


@pytest.mark.parametrize("fault", UNSOUND)
def test_an_unsound_step_is_refused(device, fault):
    x, none = torch.ones(3, 4, device=device), torch.ones(0, device=device)
    assert ROW_PROGRAM(x, none, list(ADD), 4).eq(2).all()
    with pytest.raises(RuntimeError, match=r"steps\[1\] is not a valid step"):
        ROW_PROGRAM(x, none, [*ADD, *UNSOUND[fault]], 4)


def test_too_few_constants_are_refused(device):
    x, constants, *rest = random_program(TensorMaker(device, torch.float32), 3, 0).args
    with pytest.raises(RuntimeError, match="constants must have shape"):
        ROW_PROGRAM(x, constants[1:], *rest)
