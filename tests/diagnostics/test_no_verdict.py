"""A run that cannot reach the device decides nothing, and only a wrong result stops a model."""

import asyncio
import signal
import sys
import time
from dataclasses import replace

import msgspec
import pytest
import torch

from sensorserve import extension
from sensorserve.cli.check_runs import check_ops
from sensorserve.diagnostics import isolated, verdict
from sensorserve.diagnostics.checks import check_forward, check_gradients
from sensorserve.diagnostics.isolated import FORWARD_ONLY, CheckResults, run_isolated
from sensorserve.diagnostics.run import check_op
from sensorserve.diagnostics.verdict import NoVerdictError
from sensorserve.errors import SensorserveError
from sensorserve.ops.opinfo.table import OPS
from sensorserve.serving import diagnostics
from sensorserve.serving.worker import Worker
from tests.support import stand_in
from tests.support.server import READING, Server, diagnosing_only

LOST = "CUDA error: unspecified launch failure"
CLOSED = CheckResults(error="cannot open cuda (busy)", undecided=True, device_closed=True)
RELU = OPS["relu"]


def failing_after(calls, monkeypatch, error=LOST, shift=0, *, for_good=True):
    """Returns relu plus `shift`, which raises after so many calls. So may all of torch then."""
    made = []

    def function(x):
        made.append(x)
        if len(made) <= calls:
            return RELU.function(x) * (1 + shift)
        if for_good:
            monkeypatch.setattr(verdict, "device_fault", lambda _: error)
        raise RuntimeError(error)

    return replace(RELU, function=function)


@pytest.mark.parametrize("check", [check_forward, check_gradients])
@pytest.mark.parametrize(
    ("error", "for_good", "words"),
    [
        (LOST, True, "lost the device"),
        ("CUDA error: out of memory", False, "ran out of memory"),
        ("CUDA error: CUBLAS_STATUS_NOT_INITIALIZED", False, "could not start a library"),
    ],
    ids=["context", "memory", "cuBLAS"],
)
def test_a_fault_of_the_device_is_no_verdict(monkeypatch, check, error, for_good, words):
    with pytest.raises(NoVerdictError, match=words):
        check(failing_after(2, monkeypatch, error, for_good=for_good), "cpu")


@pytest.mark.parametrize("check", [check_forward, check_gradients])
def test_a_wrong_result_stands_though_the_device_is_then_lost(monkeypatch, check):
    found = check(failing_after(1, monkeypatch, shift=1), "cpu")
    assert not found.passed
    assert "a result was wrong" in found.reason


def test_a_kernel_that_raises_on_a_working_device_has_failed(monkeypatch):
    op = failing_after(0, monkeypatch, "CUDA error: invalid configuration", for_good=False)
    assert "invalid configuration" in check_forward(op, "cpu").reason


def test_the_command_says_that_it_has_no_verdict(monkeypatch):
    monkeypatch.setitem(OPS, "relu", failing_after(0, monkeypatch))
    with pytest.raises(SensorserveError, match=r"lost the device .* no verdict"):
        check_ops(extension.load("cpu"), ["relu"])


def test_a_library_that_does_not_load_is_no_verdict(tmp_path):
    found = run_isolated(replace(extension.load("cpu"), path=str(tmp_path / "gone.so")))
    assert (found.undecided, found.device_closed, found.forward) == (True, False, {})
    assert "cannot load the kernels" in found.error


@pytest.fixture(scope="module")
def relu_results(device):
    """The results of a run that relu passes, and of one that it fails."""
    right = check_op(RELU, extension.load(device), every_rival=False)
    wrong = replace(right, forward=replace(right.forward, passed=False, reason="off by 1"))
    return {
        passed: CheckResults(ops={"relu": op}, forward={"relu": op.forward})
        for passed, op in ((True, right), (False, wrong))
    }


@pytest.mark.parametrize("waiting", [False, True], ids=["blocking", "async"])
@pytest.mark.parametrize(
    ("reached", "ending", "undecided"),
    [
        pytest.param(False, "os._exit(1)", True, id="exits before the device opens"),
        pytest.param(True, f"os.kill(os.getpid(), {signal.SIGKILL:d})", True, id="killed"),
        pytest.param(True, f"os.write(2, b'{LOST}'); os.abort()", True, id="aborted by torch"),
        pytest.param(True, "os.write(1, b'{'); os.abort()", False, id="crashes"),
    ],
)
def test_a_process_that_ends_early_keeps_what_it_found(
    monkeypatch, relu_results, waiting, reached, ending, undecided
):
    line = (msgspec.json.encode(relu_results[False]) + b"\n") * reached
    code = f"import os; os.write(1, {line!r}); {ending}"
    monkeypatch.setattr(isolated, "_command", lambda *_: [sys.executable, "-S", "-c", code])
    found = asyncio.run(isolated.run_isolated_async(None)) if waiting else run_isolated(None)
    assert (found.undecided, list(found.forward)) == (undecided, ["relu"] * reached)
    assert "gave no report" in found.error


@pytest.fixture
def workers(tmp_path, monkeypatch):
    """Two workers' diagnostics, and the list from which each run takes its process's results."""
    queue = []

    async def next_results(*_):
        return msgspec.structs.replace(queue.pop(0))

    monkeypatch.setattr(diagnostics, "run_isolated_async", next_results)
    monkeypatch.setattr(diagnostics, "_POLL_SECONDS", 0.001)
    kernels = extension.load("cpu")
    return *(diagnostics.Diagnostics(kernels, Worker(i, 2, tmp_path, 0)) for i in (0, 1)), queue


@pytest.mark.parametrize(("passed", "status"), [(True, "degraded"), (False, "failed")])
def test_earlier_verdicts_stand_in_every_worker(workers, relu_results, passed, status):
    first, second, queue = workers
    queue += relu_results[passed], CLOSED
    asyncio.run(first.report())
    asyncio.run(second.report(fresh=True))
    report = asyncio.run(first.report())
    assert (report.status, report.ops["relu"].forward.passed) == (status, passed)
    assert "cannot open cuda (busy), so it has no verdict" in report.reason
    assert first.wrong_forward == second.wrong_forward == (set() if passed else {("cpu", "relu")})


def test_any_worker_tries_again_after_a_longer_pause_each_time(workers, relu_results, monkeypatch):
    first, second, queue = workers
    queue += CLOSED, CLOSED, CLOSED, relu_results[True]
    pauses, backoff = [], diagnostics.backoff_seconds
    monkeypatch.setattr(diagnostics, "backoff_seconds", lambda *a: pauses.append(backoff(*a)) or 0)
    assert "The kernels are unproven on cpu." in asyncio.run(first.report()).reason

    async def until_ok():
        polling, deadline = asyncio.create_task(second.run()), time.monotonic() + 60
        while (await second.report()).status != "ok" and time.monotonic() < deadline:
            await asyncio.sleep(0.001)
        await asyncio.sleep(0.05)  # One more run would find the queue empty.
        polling.cancel()
        return await second._task

    assert asyncio.run(until_ok()).status == "ok"
    assert pauses == [5, 10, 20]


def test_the_service_finds_a_wrong_op_itself_if_no_other_process_can(workers, monkeypatch):
    first, _, queue = workers
    queue += CLOSED, CLOSED
    monkeypatch.setattr(diagnostics.device_code, "DEVICE", "cpu")
    for name in ("relu", "tanh"):
        monkeypatch.setitem(OPS, name, replace(OPS[name], function=torch.neg))
    first.is_used = {"relu", "silu"}.__contains__
    report = asyncio.run(first.report())
    assert (report.status, first.wrong_forward) == ("failed", {("cpu", "relu")})
    assert {name: check.passed for name, check in report.forward_only.items()} == {
        "relu": False,
        "silu": True,
    }


PLUGIN = """
import torch
from sensorserve.ops import register

@torch.library.custom_op("closed::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return 2 * x

twice.register_fake(torch.empty_like)
register("twice", twice, reference=lambda x: 2 * x, samples=lambda m: [(m(3),)], differentiable=0)
"""


def test_a_plug_in_is_left_for_the_service_to_check_if_the_gpu_is_closed(tmp_path, monkeypatch):
    (tmp_path / "closed.py").write_text(PLUGIN)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    found = run_isolated(replace(extension.load("cpu"), kind="cuda"), "closed", FORWARD_ONLY)
    assert (found.undecided, found.forward, found.unchecked) == (True, {}, ["twice"])


def test_a_service_that_has_the_gpu_to_itself_goes_on_serving(tmp_path):
    command = stand_in.command("exclusive=True", diagnosing_only("relu"))
    env = {"CUDA_VISIBLE_DEVICES": ""}
    with Server(tmp_path, "--device", "cuda", command=command, env=env) as server:
        report = server.get("/health/ops").json()
        assert (report["status"], report["ops"]) == ("degraded", {})
        assert report["forward_only"]["row_program"]["passed"]
        summary = server.get("/health").json()
        assert (summary["status"], summary["ready"]) == ("degraded", True)
        assert "cannot open cuda (" in summary["reason"]
        assert "unproven on cuda, but for the forward checks of row_program" in summary["reason"]
        assert server.predict(READING).status_code == 200
        assert server.metric("op_passed", op="row_program") == 1
