"""The CPU kernels under sanitizers, at other vector widths, and on other processors."""

import platform
import re
import sys
from pathlib import Path

import pytest

from sensorserve import extension
from sensorserve.common import bundle
from sensorserve.extension.builder.compile import run_steps
from sensorserve.extension.builder.recipe import (
    ABI_FLAGS,
    CXX_FLAGS,
    TORCH,
    VARIANT_FLAGS,
    Step,
    folder_step,
)
from sensorserve.extension.variants import CpuVariants
from sensorserve.ops.opinfo.table import OPS
from tests.support.needs import need_program
from tests.support.server import run

HERE = Path(__file__).parent
SANITIZE = ("-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all")
ON_X86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="these variants are for x86")


def check_variant(folder, variant, flags, env):
    """Builds a library in which every variant's name leads to this one, and checks every op."""
    cxx = (need_program("g++"), *CXX_FLAGS, "-Wno-psabi", f"-I{bundle.CSRC}")
    aliases = folder / "aliases.h"  # Makes the op layer call this variant, whichever is selected.
    others = [name for name in VARIANT_FLAGS if name != variant]
    aliases.write_text(
        '#include "cpu/variant.h"\n' + "".join(f"#define {o} {variant}\n" for o in others)
    )
    ops = (*cxx, "-O0", *ABI_FLAGS, "-isystem", str(TORCH / "include"), "-include", str(aliases))
    steps = [
        folder_step("cpu", (*cxx, *flags, f"-DSENSORSERVE_VARIANT={variant}")),
        folder_step("ops", ops),
    ]
    run_steps(steps, folder)
    link = (*cxx, *flags, "-shared", "ops.o", "cpu.o", f"-L{TORCH / 'lib'}", "-ltorch_cpu")
    run_steps([Step("link", link, "library.so")], folder)
    env = env | {"PYTHONPATH": HERE.parents[1]}
    done = run(sys.executable, HERE / "instrumented.py", folder / "library.so", env=env)
    assert done.stdout == f"{len(OPS)} ops passed\n"


@ON_X86
@pytest.mark.full
@pytest.mark.parametrize("variant", VARIANT_FLAGS)
def test_every_op_under_address_and_undefined_behaviour_sanitizers(tmp_path, variant):
    native = variant in CpuVariants(extension.load("cpu").path).supported()
    runtimes = [
        run("g++", f"-print-file-name=lib{n}.so").stdout.strip() for n in ("asan", "stdc++")
    ]
    env = {"LD_PRELOAD": ":".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0"}
    check_variant(tmp_path, variant, (*(VARIANT_FLAGS[variant] if native else ()), *SANITIZE), env)


@pytest.mark.full
def test_every_op_at_the_avx512_vector_width(tmp_path):
    """Without its flags the variant keeps its 64-byte vectors, in plainer instructions."""
    check_variant(tmp_path, "avx512", ["-O0"], {})


@pytest.mark.full
def test_the_portable_variant_vectorises_and_is_right_on_arm(tmp_path):
    cxx = (need_program("aarch64-linux-gnu-g++"), *CXX_FLAGS, f"-I{bundle.CSRC}")
    cxx += ("-DSENSORSERVE_VARIANT=portable",)
    run_steps([folder_step("cpu", cxx)], tmp_path)
    run(*cxx, "-static", HERE / "driver.cpp", "cpu.o", "-o", "driver", cwd=tmp_path)
    listing = run("aarch64-linux-gnu-objdump", "-dC", tmp_path / "driver").stdout
    kernel = re.search(r"Linear<float>::rows_from<4, 4>[^\n]*>:\n(.*?)\n\n", listing, re.DOTALL)[1]
    assert len(re.findall(r"fmla\s+v\d+\.4s", kernel)) >= 16
    assert run(need_program("qemu-aarch64"), tmp_path / "driver").stdout == "0 wrong\n"
