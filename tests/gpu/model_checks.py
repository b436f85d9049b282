"""Typed inputs, windows and each plan step: on the device, and through the real service.

With `--device cpu`, the device is the emulator, and the service has the CPU in the GPU's place.
"""

import numpy as np
import pytest

from sensorserve import extension
from sensorserve.compiler.runtime.compiled import Compiled
from sensorserve.inference.loading.prepare import compile_model
from sensorserve.model.format.file import read_model
from sensorserve.ops.plan.steps import StepKind
from tests.gpu.models import NAMES, ROWS, STEPS, save_all
from tests.support import stand_in
from tests.support.server import Server, altered, diagnosing_only

# Models this small may never win on the GPU, so every batch is sent to the path that is named.
ROUTED = """
from sensorserve.inference.loading import autotune
autotune.choose_routes = lambda timings, _: {{1: {path!r} if {path!r} in timings else "cuda"}}
"""
every_model = pytest.mark.parametrize("name", NAMES)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return folder, save_all(folder)


def assert_right(found, expected):
    """The tolerance is absolute, so that a whole number of 20 million must be exact."""
    np.testing.assert_allclose(found, expected, rtol=0, atol=2e-5)


@every_model
def test_the_device_gives_the_right_answers(saved, gpu_kernels, device, name):
    stored, rows = read_model(saved[0] / name / "1.safetensors"), ROWS if device == "cuda" else 3
    readings, answers = (each[:rows] for each in saved[1][name])
    found = compile_model(name, 1, stored, gpu_kernels).predictor.predict_windows(readings)
    assert_right(found.predictions, answers)
    if name not in ("pump", "mill"):  # Those call PyTorch too.
        on_cpu = compile_model(name, 1, stored, extension.load("cpu")).predictor
        assert np.array_equal(found.predictions, on_cpu.predict_windows(readings).predictions)


@pytest.mark.parametrize("name", STEPS)
def test_the_models_hold_the_steps_that_they_are_for(saved, name):
    graph = read_model(saved[0] / name.lower() / "1.safetensors").network.graph
    assert StepKind[STEPS[name]] in {step.kind for step in Compiled(graph).plan.plan.steps}


@pytest.fixture(scope="module", params=["cuda", "cudnn"])
def server(request, saved, tmp_path_factory, device):
    first = diagnosing_only("relu") + ROUTED.format(path=request.param)
    command = altered(first) if device == "cuda" else stand_in.command(first=first)
    math = "exact" if request.param == "cuda" else "fast"
    flags = "--device", "cuda", "--math", math, "--models", saved[0]
    with Server(tmp_path_factory.mktemp("service"), *flags, command=command) as server:
        server.path = request.param
        yield server


def with_labels(array, columns):
    """Returns nested lists, with each category's label in the place of its index."""
    values = array.astype(object)
    for i, column in enumerate(columns):
        if column.labels:
            values[..., i] = np.array(column.labels, object)[array[..., i].astype(int)]
    return values.tolist()


@every_model
def test_the_service_gives_the_right_answers_from_the_gpu(saved, server, name):
    card, (readings, answers) = read_model(saved[0] / name / "1.safetensors").card, saved[1][name]
    for rows in (2, ROWS):
        sent = with_labels(readings[:rows], card.inputs)
        answer = server.predict(sent, f"/models/{name}/predict").raise_for_status().json()
        found = [
            [c.labels.index(y) if c.labels else y for y, c in zip(row, card.outputs, strict=True)]
            for row in answer["predictions"]
        ]
        assert_right(found, answers[:rows])
    report = server.get("/health/ops").json()["models"][name]
    path = server.path if name in ("gru", "cnn", "encoder") else "cuda"
    assert ([route["path"] for route in report["routes"]], set(report["rows"])) == (
        [path],
        {"cuda"},
    )
    assert not report["paths"][path]["problem"]
    assert not report["paths"]["cpu"]["problem"]
    assert "contiguous chunk of memory" not in server.log  # cuDNN's warning.


def test_an_unknown_category_spoils_its_own_row_and_not_the_gpu(server):
    route = "/models/mill/predict"
    answer = server.predict([[1, "fan"], [1, "kiln"], [7, "mill"]], route).json()
    assert [quality == "bad" for quality in answer["quality"]] == [False, True, False]
    assert server.predict([[7, "mill"]], route).json()["predictions"] == [[17, "rough"]]
