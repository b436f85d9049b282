"""The CUDA row program gives the CPU's bits, and uses the GPU as docs/gpu.md says."""

import contextlib
import math

import pytest
import torch
from sensorserve.ops.opinfo.programs import packed, random_program
from sensorserve.ops.program import expressions

from sensorserve import extension
from sensorserve.ops.activations import ACTIVATIONS
from sensorserve.ops.opinfo import mlp
from sensorserve.ops.opinfo.info import TensorMaker
from sensorserve.ops.opinfo.table import OPS
from sensorserve.ops.plan.assemble import assemble
from sensorserve.ops.plan.op import PLAN
from tests.emulator import TINY, Gpu
from tests.support.ops import same_bits

MAKE = TensorMaker("cpu", torch.float32)
ONE_OF_H100 = Gpu(1, 227 * 1024)  # With one multiprocessor, few rows reach the tall tiles.


@pytest.fixture
def agree(request, device):
    """Compares the CPU with the real GPU if there is one, and else with the emulator."""
    if extension.load("cpu").backend == "cpu-portable" and torch.cpu._is_avx2_supported():
        pytest.skip("the portable variant has no fused multiply-add")

    def compare(x, constants, *steps, gpu=TINY):
        expected = PLAN(x, constants, *steps)
        emulated = request.getfixturevalue("emulator").on(gpu) if device == "cpu" else None
        with emulated or contextlib.nullcontext():
            found = PLAN(x.to(device), constants.to(device), *steps).cpu()
        return same_bits(*(y.nan_to_num(7, math.inf, -math.inf) for y in (found, expected)))

    return compare


def test_random_programs_have_the_same_bits(agree):
    for seed in range(40):
        x, *program = random_program(
            TensorMaker("cpu", torch.float32, seed), 1 + seed * 7, seed
        ).args
        assert agree(x * 10 ** (seed % 4 - 1), *program), seed


@pytest.mark.parametrize("code", range(len(ACTIVATIONS)))
def test_an_activation_has_the_same_bits_over_all_of_float32(agree, code):
    generator, source = torch.Generator().manual_seed(code), expressions.new_input(16)
    patterns = torch.randint(-(2**31), 2**31, (20000,), generator=generator).int()
    special = torch.tensor([0.0, -0.0, math.inf, -math.inf, math.nan, 1e-45, -1e-45, 88.5] * 2)
    x = torch.cat([patterns.view(torch.float32), torch.linspace(-110, 110, 20000), special])
    constants, *steps = assemble([source], expressions.activate(source, code))
    assert agree(x.view(-1, 16), constants.float(), *steps)


@pytest.mark.parametrize(
    "widths", [(9, 64, 64, 2), (7, 100, 37, 5), (9, 250, 256, 2), (600, 3, 70)]
)
def test_every_tile_and_patch_has_the_same_bits(agree, device, widths):
    for rows in (3, 5, 9, 17, 35, 131):
        rows *= 132 if device == "cuda" else 1
        assert agree(*packed(mlp.network(MAKE, rows, widths, "elu")).args, gpu=ONE_OF_H100), rows


def test_constants_may_start_anywhere(backend):
    x, constants, *steps = random_program(TensorMaker(backend.device, torch.float32), 9, 0).args
    shifted = torch.cat([constants[:1], constants])[1:]
    assert same_bits(PLAN(x, shifted, *steps), PLAN(x, constants, *steps))


@pytest.mark.parametrize(("width", "blocks", "kib"), [(64, 2, 97), (256, 3, 74)])
def test_persistent_blocks_share_a_multiprocessor(emulator, width, blocks, kib):
    """At width 64 the shared memory also holds the weights."""
    with emulator.on(ONE_OF_H100):
        PLAN(*packed(mlp.network(MAKE, 5 * 8192 // width, (9, width, width, 2), "silu")).args)
    assert (emulator.last_launch[0], emulator.last_launch[1] // 1024) == (blocks, kib)


@pytest.mark.parametrize(
    "sample",
    [
        *(packed(mlp.network(MAKE, 8192 // n, (9, n, n, 2), "silu")) for n in (64, 128, 256)),
        OPS["row_program"].batch(MAKE, 128),
        random_program(MAKE, 128, 0, widest=7),
    ],
    ids=["64", "128", "256", "residual", "every step"],
)
def test_a_full_tile_has_no_bank_conflict(emulator, sample):
    with emulator.on(ONE_OF_H100):
        assert emulator.bank_conflicts(lambda: PLAN(*sample.args)) == 0
