"""The probes and the diagnostics, on right kernels and on wrong ones."""

import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from sensorserve import extension
from sensorserve.common import host
from sensorserve.ops.opinfo.table import OPS
from tests.support.server import READING, SENSORSERVE, Server, copy_project, eventually, plant, run


def test_the_report(shipped_server, device):
    response = shipped_server.get("/health/ops")
    report = response.json()
    assert (response.status_code, report["status"], report["device"]) == (200, "ok", device)
    assert report["extension"]["source"] == "cached"
    assert report["extension"]["source_hash"] == extension.load(device).source_hash
    assert list(report["ops"]) == list(OPS)
    for op in report["ops"].values():
        assert op["backend"] == extension.load(device).backend != "reference"
        assert op["forward"]["passed"]
        assert op["gradcheck"]["passed"]
        assert 0 <= op["gradcheck"]["max_error"] < 1e-7
        timing = op["benchmark"]
        assert timing["speedup"] == round(timing["torch_us"] / timing["custom_us"], 2)
        assert timing["gb_per_s"] > 0
    product = report["ops"]["linear_act"]["benchmark"]
    flops = 2 * product["shape"][0] * 256 * 256
    assert product["gflop_per_s"] == round(flops / product["custom_us"] / 1e3, 2)
    assert report["host"]["cpus"] == host.available_cpus()
    turbine = report["models"]["turbine"]
    assert (turbine["ops"], turbine["calls"]) == (["row_program"], 1)
    assert 0 < turbine["max_error"] < 1e-5 < turbine["latency_us"]
    assert 0 < report["ops"]["fused_mlp"]["forward"]["max_error"] < 1e-5
    assert shipped_server.get("/health/ops").json() == report


def test_one_op(shipped_server, device):
    whole = shipped_server.get("/health/ops").json()["ops"]["silu"]
    one = shipped_server.get("/health/ops/silu").json()
    assert one == one | whole | {"op": "silu", "status": "ok", "device": device}
    assert list(one["forward"]["by_dtype"]) == ["float32", "float64", "float16", "bfloat16"]
    for name, timed in one["benchmark"]["runs"].items():
        if device == "cpu" and name in ("triton", "inductor"):
            assert timed["skipped"]
        else:
            assert min(timed["forward"]["median_us"], timed["backward"]["median_us"]) > 0
    response = shipped_server.get("/health/ops/snake")
    assert response.status_code == 404
    assert "The ops are relu, elu" in response.json()["detail"]


def test_the_probes(shipped_server):
    for route in ("/health/live", "/health/ready", "/health"):
        assert shipped_server.get(route).status_code == 200
    summary = shipped_server.get("/health").json()
    assert (summary["status"], summary["ready"], summary["models"]) == ("ok", True, ["turbine"])


@pytest.mark.full
def test_runs_share_one_process_and_predictions_go_on(shipped_server):
    first, counts = shipped_server.get("/health/ops").json(), set()
    with ThreadPoolExecutor(3) as pool:
        reruns = [pool.submit(shipped_server.post, "/health/ops") for _ in range(3)]
        while not all(rerun.done() for rerun in reruns):
            counts.add(len(psutil.Process(shipped_server.process.pid).children()))
            assert shipped_server.predict(READING).status_code == 200
            time.sleep(0.1)
    assert max(counts) == 1
    assert len({rerun.result().text for rerun in reruns}) == 1
    assert reruns[0].result().json()["checked_at"] > first["checked_at"]


@pytest.mark.full
def test_a_wrong_forward_kernel_never_serves(tmp_path):
    env = copy_project(tmp_path, ["fused_mlp"])
    plant(tmp_path / "csrc/math/activation.h", "x / (1 + m.exp(-x))", "x / (2 + m.exp(-x))")
    # Only the variant that runs is optimised, which halves the build.
    (compiler := tmp_path / "quick-c++").write_text(
        '#!/bin/sh\ncase "$*" in *=portable*) exec c++ "$@";; *) exec c++ "$@" -O0;; esac\n'
    )
    compiler.chmod(0o755)
    env |= {"CXX": compiler, "SENSORSERVE_CPU_VARIANT": "portable"}
    with Server(tmp_path, env=env) as server:
        refused = server.predict(READING)
        assert refused.status_code == 503
        assert "failed its start-up check" in refused.json()["detail"]
        assert server.get("/health/ready").status_code == 503
        assert server.get("/health/live").status_code == 200
        response = server.get("/health/ops")
    assert (response.status_code, response.json()["status"]) == (503, "failed")
    op = response.json()["ops"]["fused_mlp"]
    assert not op["forward"]["passed"]
    assert op["benchmark"]["speedup"] is None


@pytest.mark.full
def test_a_wrong_gradient_or_unused_op_fails_the_report_but_not_the_predictions(tmp_path):
    env = copy_project(tmp_path, ["row_program", "relu", "logsumexp"])
    plant(tmp_path / "app/sensorserve/ops/plan/op.py", "return x_grad.", "return 1.001 * x_grad.")
    plant(
        tmp_path / "app/sensorserve/ops/normalization.py",
        "return LOGSUMEXP(x)",
        "return -LOGSUMEXP(x)",
    )
    done = run(*SENSORSERVE, "check", "row_program", "relu", env=env, check=False)
    assert done.returncode == 1
    assert done.stdout.count("FAILED") == 1
    with Server(tmp_path, env=env) as server:
        response = server.get("/health/ops")
        assert (response.status_code, response.json()["status"]) == (503, "failed")
        op = response.json()["ops"]["row_program"]
        assert (op["forward"]["passed"], op["gradcheck"]["passed"]) == (True, False)
        assert "Jacobian mismatch" in op["gradcheck"]["reason"]
        assert server.get("/health").status_code == 503
        assert server.get("/health/ops/row_program").status_code == 503
        assert server.get("/health/ops/relu").json()["status"] == "ok"
        assert server.get("/health/ops/logsumexp").json()["forward"]["passed"] is False
        assert server.get("/health/ready").status_code == 200
        assert server.predict(READING).status_code == 200


def test_a_forward_fault_that_only_the_diagnostics_find_ends_serving(tmp_path):
    env = copy_project(tmp_path, ["row_program"])
    reference = "(x, constants)\n"
    plant(tmp_path / "app/sensorserve/ops/plan/op.py", reference, "(x, constants) + 1\n")
    with Server(tmp_path, env=env) as server:
        assert server.get("/health/ops").status_code == 503
        assert "row_program failed its forward check" in server.predict(READING).json()["detail"]


def test_killed_diagnostics_have_no_verdict_and_a_stop_ends_them(tmp_path):
    with Server(tmp_path) as server:
        process = psutil.Process(server.process.pid)
        (child,) = process.children()
        child.kill()
        response = server.get("/health/ops")
        assert (response.status_code, response.json()["status"]) == (200, "degraded")
        assert "exit status -9" in response.json()["reason"]
        assert server.predict(READING).status_code == 200
    with Server(tmp_path) as server:
        (child,) = psutil.Process(server.process.pid).children()
    assert not child.is_running()


SHORT_OF_MEMORY_ONCE = """
    marker = __import__("pathlib").Path("was-short")
    if not marker.exists():
        marker.touch()
        x.new_empty(2**50)
    return PLAN("""


@pytest.mark.full
def test_a_lack_of_memory_is_no_verdict_and_the_diagnostics_run_again(tmp_path):
    env = copy_project(tmp_path, ["row_program"])
    op_table = tmp_path / "app/sensorserve/ops/opinfo"
    plant(op_table / "plans.py", "\n    return PLAN(", SHORT_OF_MEMORY_ONCE)
    with Server(tmp_path, env=env) as server:
        report = server.get("/health/ops").json()
        assert (report["status"], report["ops"]) == ("degraded", {})
        assert (
            "ran out of memory while it checked row_program, so it has no verdict"
            in report["reason"]
        )
        assert server.predict(READING).status_code == 200
        eventually(lambda: server.get("/health/ops").json()["status"] == "ok")
