"""The CUDA kernels compile for real GPUs, and their float32 forms spill no register."""

import functools
import re

import pytest

from benchmarks import machine_code
from sensorserve.common import bundle
from sensorserve.extension.builder.recipe import NVCC_FLAGS
from sensorserve.extension.builder.toolchain import CUDA_ARCHITECTURES, find_nvcc
from tests.support.needs import need_nvcc
from tests.support.server import run

IN_CI = ("90",)  # The wheel's test also builds for 75.
USAGE = re.compile(r"properties for (\S+)\s+(\d+) bytes stack frame, (\d+) bytes spill stores")


def spilling(source, architecture, folder, *flags):
    """The kernels other than float64 ones that spill registers, or keep arrays in local memory."""
    need_nvcc()
    flags = (*NVCC_FLAGS, *flags, f"-I{bundle.CSRC}", f"-arch=sm_{architecture}", "-Xptxas=-v")
    flags += ("--Werror=all-warnings", "--cubin", "-o", folder / "out.cubin")
    usage = USAGE.findall(run(*find_nvcc().command, *flags, source).stderr)
    names = run("c++filt", *(name for name, _, _ in usage)).stdout.splitlines() if usage else []
    kernels = {name: each[1:] for name, each in zip(names, usage, strict=True)}
    assert any("double" not in name for name in kernels), "ptxas reported no float32 kernel"
    return [name for name, used in kernels.items() if "double" not in name and used != ("0", "0")]


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    """Compiles a source once, and returns its spilling kernels and its cubin."""

    @functools.cache
    def compile_once(source, architecture):
        folder = tmp_path_factory.mktemp("cubin")
        return spilling(source, architecture, folder), folder / "out.cubin"

    return compile_once


@pytest.mark.parametrize(
    "source", sorted(bundle.CSRC.glob("cuda/*.cu")), ids=lambda path: path.name
)
@pytest.mark.parametrize(
    "architecture",
    [a if a in IN_CI else pytest.param(a, marks=pytest.mark.full) for a in CUDA_ARCHITECTURES],
)
def test_compiles_without_spills(compiled, source, architecture):
    assert compiled(source, architecture)[0] == []


def test_the_plans_inner_loop_is_mostly_fmas(compiled):
    _, cubin = compiled(bundle.CSRC / "cuda/plan.cu", "90")
    kernel = machine_code.read_kernel(cubin)
    assert kernel.fmas >= 64
    assert kernel.fmas / kernel.instructions > 0.8
    assert 3 * 128 * kernel.registers <= 65536  # Three blocks share a multiprocessor's.


def test_a_spill_is_noticed(tmp_path):
    text = (bundle.CSRC / "cuda/rows.cu").read_text()
    starved = tmp_path / "starved.cu"
    starved.write_text(text.replace("kThreads, kResidentBlocks<T>)", "1024, 2)"))
    assert spilling(starved, "90", tmp_path)
