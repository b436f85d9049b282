"""The CUDA plan gives the CPU's bits, and uses the GPU as docs/gpu.md says."""

import contextlib
import math

import pytest
import torch

from sensorserve import extension
from sensorserve.extension.bindings.cuda_graph import capture
from sensorserve.ops.opinfo import mlp
from sensorserve.ops.opinfo.info import TensorMaker
from sensorserve.ops.opinfo.plans import packed
from sensorserve.ops.opinfo.random_plans import PlanMaker, random_row_program, random_window_plan
from sensorserve.ops.opinfo.table import OPS
from sensorserve.ops.plan.functions import FUNCTION_NAMES, Cell
from sensorserve.ops.plan.op import PLAN
from sensorserve.ops.plan.steps import read_header
from tests.emulator import TINY, TINY_REVERSED, Gpu
from tests.support.ops import same_bits

MAKE = TensorMaker("cpu", torch.float32)
ONE_OF_H100 = Gpu(1, 227 * 1024)  # With one multiprocessor, few rows reach the tall tiles.
CRAMPED = Gpu(2, 2560)  # A small plan meets the limits here that a large one does on a real GPU.


@pytest.fixture
def agree(request, device):
    """Compares the CPU with the real GPU if there is one, and else with the emulator."""
    if extension.load("cpu").backend == "cpu-portable" and torch.cpu._is_avx2_supported():
        pytest.skip("the portable variant has no fused multiply-add")

    def compare(x, constants, code, gpu=TINY):
        expected = PLAN(x, constants, code)
        emulated = request.getfixturevalue("emulator").on(gpu) if device == "cpu" else None
        with emulated or contextlib.nullcontext():
            found = PLAN(x.to(device), constants.to(device), code).cpu()
        return same_bits(*(y.nan_to_num(7, math.inf, -math.inf) for y in (found, expected)))

    return compare


def recurrent(rows, times, width, cell=Cell.LSTM):
    plan = PlanMaker(MAKE, times, 4)
    states = plan.recurrent(plan.x, width, cell)
    return plan.sample(MAKE(rows, plan.x.size), plan.layer(states[-1], 2)).args


def test_random_flat_plans_have_the_same_bits(agree):
    for seed in range(24):
        x, *plan = random_row_program(
            TensorMaker("cpu", torch.float32, seed), 1 + seed * 3, seed
        ).args
        gpu = (TINY, TINY_REVERSED, CRAMPED)[seed % 3]
        assert agree(x * 10 ** (seed % 4 - 1), *plan, gpu=gpu), seed


@pytest.mark.parametrize("gpu", [TINY, ONE_OF_H100, CRAMPED], ids=["tiny", "H100", "cramped"])
def test_random_window_plans_have_the_same_bits(agree, gpu):
    for number, rows in enumerate((1, 2, 3, 5)):
        seed = gpu.shared_bytes + number
        sample = random_window_plan(TensorMaker("cpu", torch.float32, seed), rows, seed)
        assert agree(*sample.args, gpu=gpu), seed


@pytest.mark.parametrize("name", FUNCTION_NAMES)
def test_a_function_has_the_same_bits_over_all_of_float32(agree, name):
    generator, plan = torch.Generator().manual_seed(0), PlanMaker(MAKE, 3, 64)
    patterns = torch.randint(-(2**31), 2**31, (8192, 3), generator=generator).int()
    usual = (
        110 * torch.rand(8192, 3, generator=generator) * torch.randn(8192, 1, generator=generator)
    )
    edges = [0.0, 0.5, 1, 1.5, 2.5, 1e-45, 1e-38, 88.5, 2**23 + 1, 2**63, math.inf, math.nan]
    edges = torch.tensor([sign * edge for edge in edges for sign in (1, -1)])
    pairs = torch.cartesian_prod(edges, edges)
    x = torch.cat([patterns.view(torch.float32), usual, pairs[:, [0, 1, 0]]])
    count = 1 + sum(FUNCTION_NAMES.index(name) >= FUNCTION_NAMES.index(n) for n in ("add", "where"))
    rows = x.view(-1, 64, 3).mT.flatten(1)
    assert agree(*plan.sample(rows, plan.map(name, *plan.x[:count])).args)


@pytest.mark.parametrize(
    "widths", [(9, 64, 64, 2), (7, 100, 37, 5), (9, 250, 256, 2), (600, 3, 70)]
)
def test_every_tile_and_patch_has_the_same_bits(agree, device, widths):
    for rows in (1, 3, 9, 17, 35, 131):
        rows *= 132 if device == "cuda" else 1
        assert agree(*packed(mlp.network(MAKE, rows, widths, "elu")).args, gpu=ONE_OF_H100), rows


@pytest.mark.parametrize("channels", [6, 8])
def test_a_windows_positions_fill_the_largest_patches(agree, channels):
    """With six channels, every other position's inputs are not aligned."""
    plan = PlanMaker(MAKE, 203, channels)
    y = plan.convolution(plan.x, 70, taps=3, dilation=2)
    assert agree(*plan.sample(MAKE(1, plan.x.size), y).args, gpu=ONE_OF_H100)


def test_attention_takes_a_long_window_a_few_queries_at_a_time(agree):
    plan = PlanMaker(MAKE, 131, 2, 3)
    visible = torch.arange(1, 132).numpy()
    y = plan.attention(plan.x, plan.x, plan.x[::-1], 0.5, visible, None)
    assert agree(*plan.sample(MAKE(1, plan.x.size), y).args)


def test_an_index_outside_its_table_gives_nan(emulator):
    plan = PlanMaker(MAKE, 1)
    x = torch.tensor([[0], [2], [3], [-1], [1e30], [math.nan]])
    with emulator.on(TINY):
        y = plan.sample(x, plan.gather(plan.ids(MAKE(3, 2)), plan.x)).call(PLAN)
    assert y.isnan().sum(1).tolist() == [0, 0, 2, 2, 2, 2]


def test_constants_may_start_anywhere(backend):
    x, constants, code = random_row_program(TensorMaker(backend.device, torch.float32), 9, 0).args
    shifted = torch.cat([constants[:1], constants])[1:]
    assert same_bits(PLAN(x, shifted, code), PLAN(x, constants, code))


def test_a_window_of_1024_runs_on_the_smallest_gpu(agree):
    x, constants, code = recurrent(1, 1024, 6, Cell.GRU)
    assert 4 * read_header(code).slots > TINY.shared_bytes
    assert agree(x, constants, code)


def test_a_state_that_shared_memory_cannot_hold_has_the_same_bits(agree):
    assert CRAMPED.shared_bytes < 4 * 6 * 110  # h, c and four gates.
    assert agree(*recurrent(3, 3, 110), gpu=CRAMPED)


def test_a_scans_weights_come_before_the_slots_in_shared_memory(emulator):
    x, constants, code = recurrent(1, 32, 56)
    weights, slots = 4 * 4 * 56 * 57, 4 * read_header(code).slots
    assert weights > slots > TINY.shared_bytes - weights
    with emulator.on(TINY):
        PLAN(x, constants, code)
    assert emulator.last_launch[1] > weights


def test_one_windows_scan_has_no_bank_conflict(emulator):
    plan = PlanMaker(MAKE, 3, 4 * 64)
    states = plan.scan(Cell.LSTM, plan.x, MAKE(4 * 64, 64), MAKE(4 * 64), None)
    sample = plan.sample(MAKE(1, plan.x.size), states)
    with emulator.on(ONE_OF_H100):
        assert emulator.bank_conflicts(lambda: sample.call(PLAN)) == 0


def test_the_workspace_limits_the_blocks(emulator):
    """Each row's slots take 0.7 MiB, and a multiprocessor gets 1 MiB."""
    x, constants, code = recurrent(4, 2, 2)
    with emulator.on(TINY):
        found = PLAN(x, constants, [*code[:2], 700 * 256, *code[3:]])
        assert emulator.last_launch[0] == 2
        assert same_bits(found, PLAN(x, constants, code))


def test_a_plan_is_one_launch_and_long_code_goes_ahead_of_it(emulator):
    for times, launches in ((32, 1), (300, 2)):
        arguments, before = recurrent(1, times, 2), emulator.launches
        with emulator.on(TINY):
            PLAN(*arguments)
        assert emulator.launches - before == launches


@pytest.mark.gpu
def test_a_cuda_graph_keeps_long_code():
    x, constants, code = recurrent(3, 1024, 32)
    on_gpu = x.cuda(), constants.cuda()
    torch.cuda.synchronize()
    replay, y = capture(lambda: PLAN(*on_gpu, list(code)), torch.cuda.Stream())
    on_gpu[0].neg_()
    replay()
    assert same_bits(y, PLAN(*on_gpu, code))


@pytest.mark.parametrize(("width", "blocks", "kib"), [(64, 2, 97), (256, 3, 66)])
def test_persistent_blocks_share_a_multiprocessor(emulator, width, blocks, kib):
    """At width 64 the shared memory also holds the weights."""
    with emulator.on(ONE_OF_H100):
        PLAN(*packed(mlp.network(MAKE, 4 * 8192 // width, (9, width, width, 2), "silu")).args)
    assert (emulator.last_launch[0], emulator.last_launch[1] // 1024) == (blocks, kib)


@pytest.mark.parametrize(
    "sample",
    [
        *(packed(mlp.network(MAKE, 8192 // n, (9, n, n, 2), "silu")) for n in (64, 128, 256)),
        OPS["row_program"].batch(MAKE, 64),
        random_row_program(MAKE, 128, 0, widest=7),
    ],
    ids=["64", "128", "256", "residual", "every step"],
)
def test_a_full_tile_has_no_bank_conflict(emulator, sample):
    with emulator.on(ONE_OF_H100):
        assert emulator.bank_conflicts(lambda: PLAN(*sample.args)) == 0
