"""compute-sanitizer finds nothing in our kernels, and does find a planted fault."""

import sys

import pytest

from sensorserve.extension.builder.toolchain import find_nvcc
from sensorserve.ops.opinfo.table import OPS
from tests.gpu.models import NAMES, save_all
from tests.support.needs import ROOT, need_nvcc, need_program
from tests.support.server import run

FOUND = 86  # Its exit status if it finds a fault.
WORKLOAD = sys.executable, "-m", "tests.gpu.workload"
every_tool = pytest.mark.parametrize("tool", ["memcheck", "initcheck", "racecheck", "synccheck"])


def sanitized(tool, *command):
    flags = "--tool", tool, "--error-exitcode", FOUND, "--report-api-errors", "no"
    # With its cache off, each tensor is an allocation of its own, and has bounds to check.
    env = {"PYTORCH_NO_CUDA_MEMORY_CACHING": 1}
    return run(need_program("compute-sanitizer"), *flags, *command, env=env, cwd=ROOT, check=False)


@pytest.fixture
def planted(tmp_path):
    need_nvcc()
    run(*find_nvcc().command, ROOT / "tests/gpu/planted.cu", "-o", tmp_path / "planted")
    return tmp_path / "planted"


def test_the_workload_reaches_every_op(device, planted):
    assert run(*WORKLOAD, device, cwd=ROOT).stdout.split() == [*OPS, "batch"]


def test_the_workload_reaches_every_model(device, tmp_path):
    save_all(tmp_path)
    assert run(*WORKLOAD, device, tmp_path, cwd=ROOT).stdout.split() == [*sorted(NAMES), "batch"]


@every_tool
@pytest.mark.gpu
@pytest.mark.parametrize("subject", ["ops", "models"])
def test_our_kernels_are_clean(tool, subject, device, tmp_path):
    folder = [tmp_path] if subject == "models" and save_all(tmp_path) else []
    # initcheck must also see PyTorch's kernels, which write what ours read.
    only_ours = () if tool == "initcheck" else ("--kernel-name", "kns=sensorserve")
    done = sanitized(tool, *only_ours, *WORKLOAD, device, *folder)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]
    assert "batch" in done.stdout.split()


@every_tool
@pytest.mark.gpu
def test_a_planted_fault_is_found(tool, planted):
    done = sanitized(tool, "--kernel-name", f"kns={tool}", planted, tool)
    assert done.returncode == FOUND, done.stdout
    assert f"{tool}(int *)" in done.stdout.replace("int*", "int *")
