"""The real libraries, each loaded in a fresh process."""

import platform
import sys
from pathlib import Path

import pytest

from sensorserve import extension
from sensorserve.common.host import available_cpus
from sensorserve.extension.builder.recipe import VARIANT_FLAGS
from sensorserve.extension.builder.toolchain import CUDA_ARCHITECTURES, find_toolchain
from sensorserve.extension.variants import CpuVariants
from tests.support.forked import script
from tests.support.needs import need_nvcc, need_program
from tests.support.server import SENSORSERVE, run

USE = """
import torch
from sensorserve import extension
from sensorserve.ops import fused_mlp
y = fused_mlp(torch.ones(30, 3), [torch.ones(2, 3)], [torch.ones(2)], "relu")
assert y.tolist() == [[4, 4]] * 30
loaded = extension.load("cpu")
print(loaded.source, loaded.backend)
"""


def use(*prefix, **env):
    return run(*prefix, sys.executable, "-c", USE, env=env)


def test_importing_builds_nothing_and_needs_no_web_stack(tmp_path):
    code = (
        "import sys, torch, sensorserve.model, sensorserve.diagnostics.checks\n"
        "assert not {'fastapi', 'pydantic', 'msgspec', 'torch._dynamo'} & set(sys.modules)\n"
        "assert not torch.cuda.is_initialized()"
    )
    run(sys.executable, "-c", code, env={"SENSORSERVE_CACHE_DIR": tmp_path})
    assert not list(tmp_path.iterdir())


def test_a_prebuilt_library_needs_no_toolchain_and_a_damaged_one_is_passed_over(tmp_path):
    library = Path(run(*SENSORSERVE, "build", "--out", tmp_path / "out").stdout.strip())
    bare = {
        "PATH": "",
        "SENSORSERVE_CACHE_DIR": tmp_path,
        "SENSORSERVE_PREBUILT_DIR": library.parent,
    }
    assert use(**bare).stdout.startswith("prebuilt cpu-")
    library.write_bytes(library.read_bytes()[:9000])
    done = use(**bare)
    assert done.stdout == "none reference\n"
    assert "damaged" in done.stderr


def test_a_setting_forces_the_variant():
    done = run(*script(USE), env={"SENSORSERVE_CPU_VARIANT": "portable"})
    assert done.stdout.endswith(" cpu-portable\n")
    done = run(*script(USE), env={"SENSORSERVE_CPU_VARIANT": "mmx"}, check=False)
    assert "'mmx' does not run here" in done.stderr


def test_the_best_variant_is_the_one_the_system_lists():
    flags = Path("/proc/cpuinfo").read_text().split()
    runs = [n for n, needs in VARIANT_FLAGS.items() if all(f[2:] in flags for f in needs)]
    assert CpuVariants(extension.load("cpu").path).supported() == runs


@pytest.mark.full
@pytest.mark.skipif(platform.machine() != "x86_64", reason="it emulates an older x86 processor")
def test_a_cache_from_a_newer_cpu_runs_on_an_older_one():
    extension.load("cpu")
    done = use(need_program("qemu-x86_64"), "-cpu", "Nehalem")
    assert done.stdout == "cached cpu-portable\n"


@pytest.mark.full
def test_clang_builds_the_kernels():
    assert " cpu-" in use(CXX=need_program("clang++")).stdout


@pytest.mark.full
def test_the_cuda_library_builds_without_a_gpu():
    need_nvcc()
    done = run(*SENSORSERVE, "build", "--cuda")
    dynamic = run("readelf", "--dynamic", done.stdout.splitlines()[1]).stdout
    assert "libtorch_cuda.so" in dynamic
    assert "libcudart" not in dynamic


def test_cuda_architectures(monkeypatch):
    need_nvcc()
    assert find_toolchain("cuda").architectures == CUDA_ARCHITECTURES
    assert find_toolchain("cuda").only_for(["121", "87", "86"]).architectures == ("86", "120")
    assert find_toolchain("cuda").only_for(["70"]).architectures == CUDA_ARCHITECTURES
    monkeypatch.setenv("SENSORSERVE_CUDA_ARCHS", "9.0")
    with pytest.raises(extension.BuildError, match=r"names '9.0', but nvcc .* builds for 75"):
        find_toolchain("cuda")


@pytest.mark.parametrize(
    ("files", "cpus"),
    [
        ({"cpu.max": "150000 100000\n"}, 2),
        ({"cpu.max": "max 100000\n"}, 96),
        ({"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 96),
    ],
)
def test_a_containers_quota_limits_the_cpus(tmp_path, monkeypatch, files, cpus):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(96))
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert available_cpus(tmp_path) == cpus
