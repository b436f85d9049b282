"""Each way of installing gives a package that serves from outside the checkout."""

import sys
import zipfile

import pytest

from tests.support.needs import ROOT, need_nvcc, need_program
from tests.support.server import READING, Server, run


@pytest.fixture(scope="module")
def wheels(tmp_path_factory, pytestconfig):
    """Only the full tests wait for the CUDA library."""
    if cuda := "--cuda" * pytestconfig.getoption("full"):
        need_nvcc()
    dist = tmp_path_factory.mktemp("dist")
    env = {"SENSORSERVE_CUDA_ARCHS": "75"}
    run(
        "make",
        "--assume-old=.venv/.dev",
        "wheel",
        f"DIST={dist}",
        f"CUDA={cuda}",
        cwd=ROOT,
        env=env,
    )
    return {"pure": next(dist.glob("*-any.whl")), "platform": next(dist.glob("*-linux_*.whl"))}


def serves(folder, program, **env):
    """Returns the server's log."""
    with Server(folder, command=(program, "serve"), env=env) as server:
        assert server.predict(READING).json()["quality"] == ["good"]
        assert server.get("/health").json()["backend"] != "reference"
    return server.log


def serves_beside_these_dependencies(folder, requirement, **env):
    site = folder / "site"
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, requirement)
    code = "from sensorserve.common import bundle; print(bundle.CSRC)"
    assert str(site) in run(sys.executable, "-c", code, env={"PYTHONPATH": site}).stdout
    return serves(folder, site / "bin/sensorserve", PYTHONPATH=site, **env)


def test_the_pure_wheel(tmp_path, wheels):
    # The cache is keyed by content, so a hit shows that the wheel has every source.
    assert "kernels (cached)" in serves_beside_these_dependencies(tmp_path, wheels["pure"])


@pytest.mark.full
def test_the_platform_wheel_has_the_cuda_library(wheels):
    with zipfile.ZipFile(wheels["platform"]) as wheel:
        assert "sensorserve/bundled/prebuilt/libsensorserve_cuda.so" in wheel.namelist()


@pytest.mark.full
def test_the_platform_wheel_needs_no_compiler(tmp_path, wheels):
    bare = {"PATH": "", "SENSORSERVE_CACHE_DIR": tmp_path}
    log = serves_beside_these_dependencies(tmp_path, wheels["platform"], **bare)
    assert "kernels (prebuilt)" in log


@pytest.mark.full
def test_a_git_url(tmp_path):
    need_program("git")
    assert "turbine version 1" in serves_beside_these_dependencies(tmp_path, f"git+file://{ROOT}")


@pytest.mark.full
def test_the_declared_dependencies_are_enough(tmp_path, wheels):
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    run(tmp_path / "venv/bin/pip", "install", "-c", ROOT / "constraints.txt", wheels["pure"])
    log = serves(tmp_path, tmp_path / "venv/bin/sensorserve", SENSORSERVE_CACHE_DIR=tmp_path)
    assert "kernels (built)" in log
