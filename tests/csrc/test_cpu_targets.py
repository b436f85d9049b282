"""The CPU kernels outside torch: under sanitizers, and on other processors."""

import platform
import re
from pathlib import Path

import pytest

from sensorserve import bundle
from sensorserve.extension.recipe import CXX_FLAGS, VARIANT_FLAGS
from tests.support.needs import need_program
from tests.support.server import run

SOURCES = (Path(__file__).with_name("driver.cpp"), bundle.CSRC / "cpu/mlp.cpp")
SANITIZE = ("-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all")


def build_driver(folder, compiler, variant, *flags):
    program = folder / "driver"
    flags = (*CXX_FLAGS, *flags, f"-I{bundle.CSRC}", f"-DSENSORSERVE_VARIANT={variant}")
    run(need_program(compiler), *flags, "-Wno-psabi", *SOURCES, "-o", program)
    return program


def test_the_avx512_tile_shapes_on_any_cpu(tmp_path):
    """Without its flags the variant keeps its 64-byte vectors, in plainer instructions."""
    assert run(build_driver(tmp_path, "g++", "avx512", "-O1")).stdout == "0 wrong\n"


@pytest.mark.full
@pytest.mark.parametrize("variant", VARIANT_FLAGS)
def test_under_sanitizers(tmp_path, variant):
    native = platform.machine() == "x86_64" and variant in Path("/proc/cpuinfo").read_text()
    flags = VARIANT_FLAGS[variant] if native else ()
    assert run(build_driver(tmp_path, "g++", variant, *flags, *SANITIZE)).stdout == "0 wrong\n"


@pytest.mark.full
def test_the_portable_variant_vectorises_and_is_right_on_arm(tmp_path):
    program = build_driver(tmp_path, "aarch64-linux-gnu-g++", "portable", "-static")
    listing = run("aarch64-linux-gnu-objdump", "-dC", program).stdout
    kernel = re.search(r"TileKernel<float, 4>::linear[^\n]*>:\n(.*?)\n\n", listing, re.DOTALL)[1]
    assert len(re.findall(r"fmla\s+v\d+\.4s", kernel)) >= 16
    assert run(need_program("qemu-aarch64"), program).stdout == "0 wrong\n"
