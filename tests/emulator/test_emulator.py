"""The emulator catches planted faults, in a toy kernel and in the shipped one."""

import re

import pytest
import torch

from sensorserve.common import bundle
from sensorserve.diagnostics.compare import gradients
from sensorserve.ops.opinfo.info import TensorMaker
from sensorserve.ops.opinfo.table import OPS
from tests.emulator import TINY, TINY_REVERSED, Emulator, compile_sources

FAULTS = {
    "none": None,
    "skipped shuffle": "skip a shuffle",
    "skipped barrier": "skip a barrier",
    "shared overrun": "out-of-bounds write at byte 8 of 8 of shared memory",
    "read overrun": "thread 63: out-of-bounds read",
    "input write": "out-of-bounds write",
    "misaligned": "misaligned access",
    "huge block": "invalid block size",
    "huge shared": "less shared memory|too much shared memory",
    "wrong stream": "current stream",
    "unwritten shared": None,
    "unwritten output": None,
    "order dependent": None,
    "bank conflict": None,
}
KERNEL = bundle.CSRC / "cuda/plan.cu"
# Each barrier in the shipped kernels. CI removes one, and --full the rest.
BARRIERS = [
    pytest.param(
        path,
        match.span(),
        id=f"{path.name}-{i}",
        marks=[] if (path, i) == (KERNEL, 0) else pytest.mark.full,
    )
    for path in sorted(bundle.CSRC.glob("cuda/*"))
    for i, match in enumerate(re.finditer(r"__syncthreads\(\);", path.read_text()))
]


def toy_sum(emulator, fault, gpu=TINY):
    return emulator.on(gpu).call("faulty_sum", torch.arange(64.0), list(FAULTS).index(fault))


@pytest.mark.parametrize("gpu", [TINY, TINY_REVERSED])
def test_shuffles_and_barriers_work(emulator, gpu):
    assert toy_sum(emulator, "none", gpu).item() == 2016


@pytest.mark.parametrize("fault", [name for name, message in FAULTS.items() if message])
def test_a_fault_is_named(emulator, fault):
    with pytest.raises(RuntimeError, match=FAULTS[fault]):
        toy_sum(emulator, fault)


@pytest.mark.parametrize("fault", ["unwritten shared", "unwritten output"])
def test_unwritten_memory_is_nan(emulator, fault):
    assert toy_sum(emulator, fault).isnan().all()


def test_lanes_run_in_both_orders(emulator):
    assert toy_sum(emulator, "order dependent", TINY).item() == 63
    assert toy_sum(emulator, "order dependent", TINY_REVERSED).item() == 0


def run_mutant(path, text, emulator_objects, folder):
    """Runs every op's samples with one file changed. A changed header goes in through its user."""
    user = "plan.cu" if path.name.startswith("plan") else "gemm.cu"
    source = path if path.suffix == ".cu" else path.with_name(user)
    (folder / "cuda").mkdir()
    mutant = folder / source.name
    mutant.write_text(source.read_text())
    (mutant if path == source else folder / "cuda" / path.name).write_text(text)
    objects = emulator_objects | {source: compile_sources([mutant], folder)[mutant]}
    make = TensorMaker("cpu", torch.float32)
    with Emulator(objects.values(), folder).on(TINY):
        for info in reversed(OPS.values()):
            for sample in info.samples(make):
                gradients(info, info.function, sample)


@pytest.mark.parametrize(("path", "span"), BARRIERS)
def test_removing_any_barrier_from_a_shipped_kernel_is_caught(
    emulator_objects, tmp_path, path, span
):
    text = path.read_text()
    with pytest.raises(RuntimeError, match="missing barrier"):
        run_mutant(path, text[: span[0]] + text[span[1] :], emulator_objects, tmp_path)


def test_an_out_of_bounds_write_in_a_shipped_kernel_is_caught(emulator_objects, tmp_path):
    tile = KERNEL.with_name("plan_tile.cuh")
    text = tile.read_text().replace("if (row < count && j", "if (row <= count && j")
    with pytest.raises(RuntimeError, match=r"out-of-bounds write .* global memory"):
        run_mutant(tile, text, emulator_objects, tmp_path)


def test_a_bank_conflict_is_counted(emulator):
    def conflicts(fault):
        return emulator.bank_conflicts(lambda: toy_sum(emulator, fault))

    assert (conflicts("none"), conflicts("bank conflict")) == (0, 1)
