"""Autotuning of a model's paths, with the CPU in the GPU's place.

The stand-in's delays are many times any real cost, so that they alone decide each route.
"""

import sys
import time

import numpy as np
import pytest
import torch

from sensorserve import save
from sensorserve.common import host
from sensorserve.compiler.lowering.fuse import lower
from sensorserve.compiler.runtime import compiled
from sensorserve.errors import SensorserveError, is_out_of_memory
from sensorserve.inference.backends import runners
from sensorserve.inference.backends.runners import CpuRunner, CudaRunner
from sensorserve.inference.loading import autotune
from sensorserve.model import SensorRegressor
from sensorserve.model.format.file import Model, read_model
from sensorserve.model.format.network import Network
from sensorserve.ops.opinfo.info import TensorMaker
from sensorserve.ops.opinfo.random_plans import random_row_program
from sensorserve.ops.plan import reference
from sensorserve.ops.plan.op import PLAN
from sensorserve.ops.plan.steps import Plan
from sensorserve.registry.catalog import PinnedVersions
from sensorserve.registry.folder import add_version
from sensorserve.serving import startup
from sensorserve.serving.worker import Worker
from sensorserve.settings import Settings
from tests.support import modules, stand_in, typed
from tests.support.models import small_model
from tests.support.server import READING, Server, copy_project, diagnosing_only, eventually, plant

GPU_WINS_LARGE = {"gpu_seconds": 0.004, "cpu_row_seconds": 2e-5}


@pytest.fixture
def deploy(tmp_path, monkeypatch):
    def run(model=None, *, device="cuda", math="exact", worker=None, **faults):
        stand_in.install(monkeypatch.setattr, **faults)
        if model is not False:
            add_version(tmp_path, "kiln", model or small_model())
        return startup.deploy(Settings(models=tmp_path, device=device, math=math), None, worker)

    return run


def routes(deployment):
    return [route.path for route in deployment.catalog.find().report.routes]


def wide_model():
    return Model(Network.from_regressor(SensorRegressor(2, 160, 1, 2, "elu")), small_model().card)


def last_bit(y):
    return np.nextafter(y, np.float32("inf"))


def test_a_slow_gpu_gets_no_batch(deploy):
    deployment = deploy(gpu_seconds=0.1)
    assert routes(deployment) == ["cpu"]
    assert deployment.catalog.find().report.crossover_rows is None


def test_a_gpu_with_other_bits_is_not_mixed_with_the_cpu(deploy):
    deployment = deploy(spoil=last_bit, **GPU_WINS_LARGE)
    report = deployment.catalog.find().report
    assert (routes(deployment), report.same_bits) == (["cpu"], False)
    assert "keeps to cpu. --math fast" in report.note


def test_fast_math_mixes_them_all_the_same(deploy, monkeypatch):
    monkeypatch.setattr(autotune, "fast_runners", lambda *_: {})
    assert routes(deploy(spoil=last_bit, math="fast", **GPU_WINS_LARGE)) == ["cpu", "cuda"]


def test_workers_keep_to_the_same_device(deploy, tmp_path_factory):
    folder = tmp_path_factory.mktemp("workers")
    assert Worker(0, 2, folder, 0).agree("path-kiln-1", "cuda") == "cuda"
    deployment = deploy(spoil=last_bit, gpu_seconds=0.03, worker=Worker(1, 2, folder, 0))
    assert routes(deployment) == ["cuda"]
    assert deployment.catalog.find().max_inline_rows == 0


def test_pytorchs_ops_keep_to_one_device_though_they_agree(deploy, tmp_path):
    module = modules.Function(lambda x: x.cumsum(1))
    save(module, torch.randn(9, 2), name="sums", models=tmp_path)
    deployment = deploy(False)
    assert (len(routes(deployment)), deployment.catalog.find().report.same_bits) == (1, False)


@pytest.fixture
def products(monkeypatch):
    """A module whose `bmm` stays outside any plan, as one that is too large for a plan does."""
    monkeypatch.setattr(compiled, "lower", lambda graph, _: lower(graph, sequence_layers=False))
    return modules.Function(lambda x: torch.bmm(x.view(-1, 2, 3), x.view(-1, 3, 2)).flatten(1))


def timed_as(monkeypatch, **costs):
    """Gives each path a fixed cost and one for each row, in microseconds."""

    def timings(passed, _):
        return {p: {n: costs[p][0] + n * costs[p][1] for n in (1, 1024, 16384)} for p in passed}

    monkeypatch.setattr(autotune, "_time", timings)


@pytest.mark.parametrize(("slow", "path"), [("aten.bmm", "cuda-own"), ("bmm", "cuda")])
def test_our_bmm_serves_only_if_it_measures_faster(
    deploy, tmp_path, monkeypatch, products, slow, path
):
    def slowed(runner, x, run=CudaRunner.__call__):
        time.sleep(0.02 * (slow in runner.compiled.ops))
        return run(runner, x)

    save(products, torch.randn(9, 6), name="products", models=tmp_path)
    monkeypatch.setattr(CudaRunner, "__call__", slowed)
    monkeypatch.setattr(autotune, "_allowed_paths", lambda _: ["cuda", "cuda-own"])
    deployment = deploy(False)
    assert routes(deployment) == [path]
    assert slow not in deployment.catalog.find().report.ops


def test_devices_are_not_mixed_when_only_our_bmm_passes(deploy, tmp_path, monkeypatch, products):
    def faulty(runner, x, run=CudaRunner.__call__):
        return run(runner, x) + ("aten.bmm" in runner.compiled.ops)

    loader = deploy().watcher
    save(products, torch.randn(9, 6), name="products", models=tmp_path)
    monkeypatch.setattr(CudaRunner, "__call__", faulty)
    loader.refresh(PinnedVersions())
    model = loader.models["products"].described
    assert [name for name, path in model.report.paths.items() if path.problem] == ["cuda"]
    assert (len(model.report.routes), model.report.same_bits) == (1, False)


@pytest.fixture(scope="module")
def convolutions(tmp_path_factory):
    """A model over time that is one plan, and one that also calls an op with no step."""
    folder, layer = tmp_path_factory.mktemp("convolutions"), torch.nn.Conv1d(2, 3, 2)
    functions = {
        "whole": lambda x, layer: layer(x.mT).mean(2),
        "mixed": lambda x, layer: layer(x.mT).mean(2).erfc(),
    }
    return {
        name: read_model(
            save(modules.Function(function, layer), torch.randn(9, 4, 2), name=name, models=folder)
        )
        for name, function in functions.items()
    }


@pytest.mark.parametrize(
    ("name", "math", "cpu_cost", "chosen", "note"),
    [
        pytest.param("whole", "exact", 0, ["cpu", "cuda"], "cudnn is faster", id="plans alone"),
        pytest.param("whole", "exact", 9000, ["cuda"], "cudnn is faster", id="the GPU's plan"),
        pytest.param("whole", "fast", 0, ["cpu", "cuda", "cudnn"], None, id="all under fast math"),
        pytest.param("mixed", "exact", 0, ["cpu"], "keeps to cpu", id="the CPU alone"),
        pytest.param("mixed", "exact", 9000, ["cudnn"], "keeps to cudnn", id="cudnn alone"),
    ],
)
def test_cudnn_is_mixed_with_other_paths_only_under_fast_math(
    deploy, monkeypatch, convolutions, name, math, cpu_cost, chosen, note
):
    timed_as(monkeypatch, cpu=(cpu_cost, 10), cuda=(200, 2), cudnn=(3000, 0.1))
    deployment = deploy(convolutions[name], math=math)
    report = deployment.catalog.find().report
    assert (routes(deployment), report.same_bits) == (chosen, name == "whole")
    assert report.paths["cudnn"].problem is None
    assert note in report.note if note else report.note is None
    assert any("conv" in op for op in report.ops) == ("cudnn" in chosen)


def test_a_file_that_is_wrong_on_both_devices_stops_no_other(deploy, tmp_path):
    stored = read_model(
        save(modules.Function(torch.tanh), torch.randn(9, 2), name="odd", models=tmp_path)
    )
    stored.network.outputs.add_(1)
    add_version(tmp_path, "odd", stored)
    deployment = deploy()
    assert (deployment.extension.kind, deployment.failure) == ("cuda", None)
    assert deployment.catalog.find("odd").version == "1"
    assert "odd version 2 is not a usable model: it fails its check on both" in str(
        deployment.catalog.problems
    )


def test_a_model_over_time_is_timed_on_its_own_windows(deploy, tmp_path):
    def first_is_an_index(x):
        return torch.arange(3.0)[x[:, 0, 0].long()].unsqueeze(1) + x[:, -1]

    windows = torch.tensor([0.0, 1000]).repeat(9, 1).unsqueeze(2)
    save(modules.Function(first_is_an_index), windows, name="codes", models=tmp_path)
    assert deploy(False).catalog.find().report.paths["cuda"].batch_us[4] > 0


def test_cudnn_keeps_to_float32(deploy, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    deploy()
    assert not torch.backends.cudnn.allow_tf32


@pytest.mark.parametrize("status", ["CUBLAS_STATUS_ALLOC_FAILED", "CUDNN_STATUS_ALLOCATION_FAILED"])
def test_a_library_without_memory_is_no_fault_of_the_readings(tmp_path, status):
    def full(_):
        raise RuntimeError(f"CUDA error: {status}")

    full.plan = None
    stored = read_model(
        save(modules.Function(torch.tanh), torch.randn(9, 2), name="any", models=tmp_path)
    )
    runner = CudaRunner(stored.network.graph, "cpu")
    runner.compiled = full
    with pytest.raises(RuntimeError) as caught:
        runner(np.ones((1, 2), np.float32))
    assert is_out_of_memory(caught.value)


def no_image(_):
    raise RuntimeError("no kernel image is available")


@pytest.mark.parametrize(
    ("spoil", "words"), [(lambda y: y + 1, "start-up check"), (no_image, "no kernel image")]
)
def test_a_gpu_that_is_faulty_at_the_start_falls_back_or_exits(deploy, monkeypatch, spoil, words):
    monkeypatch.setattr(host, "has_gpu", lambda: True)
    deployment = deploy(spoil=spoil, device="auto")
    assert (deployment.extension.kind, deployment.failure) == ("cpu", None)
    assert words in deployment.fallback
    with pytest.raises(SensorserveError, match=f"Cannot run on CUDA.*{words}"):
        deploy(spoil=spoil)


def test_a_wrong_cpu_leaves_everything_to_the_gpu(deploy, monkeypatch):
    right = CpuRunner.__call__
    monkeypatch.setattr(CpuRunner, "__call__", lambda runner, x: right(runner, x) + 1)
    deployment = deploy(gpu_seconds=0.003)
    assert routes(deployment) == ["cuda"]
    assert "differs from float64" in deployment.catalog.find().report.paths["cpu"].problem


def test_only_fast_math_enters_more_paths(deploy):
    assert set(deploy(wide_model()).catalog.find().report.paths) == {"cpu", "cuda"}


@pytest.mark.parametrize("error", [0, 1e-3])
def test_a_fast_path_wins_only_if_it_is_right(deploy, monkeypatch, error):
    right = runners.GraphRunner.__call__
    monkeypatch.setattr(runners.GraphRunner, "__call__", lambda *a: right(*a) + error)
    deployment = deploy(wide_model(), math="fast", gpu_seconds=0.1, cpu_row_seconds=1e-3)
    problem = deployment.catalog.find().report.paths["cuda-graph"].problem
    assert ("cuda-graph" in routes(deployment)) == (error == 0)
    assert "differs from float64" in problem if error else problem is None


def test_a_recorded_graph_holds_no_unpacking_of_weights(monkeypatch):
    stand_in.install(monkeypatch.setattr)
    make = TensorMaker("cpu", torch.float32)
    x, *plan = (sample := random_row_program(make, 70, 0)).args
    runner, expected = runners.GraphRunner(Plan(*plan)), sample.call(PLAN)
    monkeypatch.delattr(reference, "unpack_layer")  # The stand-in's replay makes the call again.
    np.testing.assert_allclose(runner(x.numpy()), expected, atol=1e-5)


def test_triton_is_not_tried_before_sm_80(deploy):
    model = Model(Network.from_regressor(SensorRegressor(2, 128, 1, 2)), small_model().card)
    report = deploy(model, math="fast", capability=(7, 5)).catalog.find().report
    assert set(report.paths) == {"cpu", "cuda", "cuda-graph"}


def test_a_fast_path_that_cannot_run_loses(deploy, monkeypatch):
    monkeypatch.setitem(sys.modules, "sensorserve.ops.triton.mlp", None)
    deployment = deploy(math="fast")
    assert "triton" not in routes(deployment)
    assert "triton" in deployment.catalog.find().report.paths["triton"].problem


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Its GPU goes wrong while the file `wrong` exists, and has no memory while `full` does."""
    folder = tmp_path_factory.mktemp("autotune")
    spoil = (
        "import os\n"
        "def spoil(y):\n"
        "    if os.path.exists('full'):\n"
        "        raise RuntimeError('CUDA error while launching a kernel: out of memory')\n"
        "    return y + os.path.exists('wrong')"
    )
    command = stand_in.command(f"spoil=spoil, **{GPU_WINS_LARGE}", diagnosing_only("relu") + spoil)
    with Server(folder, "--device", "cuda", command=command) as server:
        yield server


def test_each_batch_goes_to_the_faster_device_and_has_the_same_bits(server):
    before = server.get("/health/ops").json()
    model = before["models"]["turbine"]
    assert (before["status"], before["device"], model["same_bits"]) == ("ok", "cuda", True)
    assert before["cpu_ops"]["relu"]["passed"]
    assert [route["path"] for route in model["routes"]] == ["cpu", "cuda"]
    assert model["paths"]["cuda"]["batch_us"]["1"] > 4000
    crossover, quick = model["crossover_rows"], server.metric("fast_path_total")
    batches = [1, crossover - 1, crossover, 5000]
    answers = [server.predict([READING] * rows).json()["predictions"] for rows in batches]
    assert len({tuple(row) for answer in answers for row in answer}) == 1
    assert server.metric("fast_path_total") - quick == 2
    rows = server.get("/health/ops").json()["models"]["turbine"]["rows"]
    served = {device: count - model["rows"].get(device, 0) for device, count in rows.items()}
    assert served == {"cpu": crossover, "cuda": crossover + 5000}


def test_a_full_gpu_gives_503_and_small_requests_go_on(server):
    (server.folder / "full").touch()
    large, small = server.predict([READING] * 5000), server.predict(READING)
    (server.folder / "full").unlink()
    assert (large.status_code, small.status_code) == (503, 200)
    assert "no memory" in large.text
    assert server.predict([READING] * 5000).status_code == 200


def test_a_new_model_that_the_gpu_gets_wrong_is_served_by_the_cpu(server):
    (server.folder / "wrong").touch()
    path = add_version(server.folder / "models", "kiln", small_model())
    eventually(lambda: server.get("/models/kiln").status_code == 200)
    large, small = (server.predict([[9, 11]] * n, "/models/kiln/predict") for n in (5000, 1))
    report = server.get("/health/ops").json()
    (server.folder / "wrong").unlink()
    path.unlink()
    assert large.json()["predictions"][-1:] == small.json()["predictions"]
    assert (report["status"], report["models"]["kiln"]["rows"]) == ("degraded", {"cpu": 5001})
    assert "kiln is served without its path cuda" in report["reason"]
    eventually(lambda: server.get("/models/kiln").status_code == 404)


@pytest.mark.full
def test_a_wrong_cpu_op_beside_a_gpu_stops_the_models_that_call_it(tmp_path):
    env = copy_project(tmp_path, ["row_program"])
    line = "check_forward(op, extension.kind)"
    wrong = "__import__('dataclasses').replace(op, reference=lambda *a: op.reference(*a) + 1)"
    on_cpu = line.replace("(op,", f"({wrong} if FORWARD_ONLY in arguments else op,")
    plant(tmp_path / "app/sensorserve/diagnostics/__main__.py", line, on_cpu)
    with Server(tmp_path, "--device", "cuda", command=stand_in.command(), env=env) as server:
        assert "row_program failed its forward check on the CPU" in server.get("/health/ops").text
        assert server.get("/health/ops/row_program").json()["status"] == "failed"
        assert server.predict(READING).status_code == 503


def test_whole_numbers_cross_to_the_gpus_runner_exactly(deploy, tmp_path):
    stored = read_model(typed.save_pump(tmp_path))
    assert deploy(False).catalog.find().report.paths["cuda"].problem is None
    windows = typed.pump_windows(40_000)  # Several parts, on both lanes.
    windows[1, -1, 2] = 3  # Past the embedding's end, with no check before the graph.
    answers = CudaRunner(stored.network.graph, "cpu")(windows)
    assert np.isnan(answers[1]).all()
    np.testing.assert_allclose(answers[2:], typed.pump_answers(windows[2:]), rtol=0, atol=1e-5)
