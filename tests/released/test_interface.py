"""What the user docs of a release show still holds. Names are reached only as they show them."""

import inspect
import json
import select
import shutil
import socket
import sys
import tomllib

import numpy as np
import pytest
import torch

import sensorserve
from sensorserve import client as errors
from sensorserve.model import SensorRegressor, compile_for_inference
from tests.released import describe
from tests.released.describe import broken, released
from tests.support.needs import ROOT
from tests.support.plant import Streaming, make_certificate, write_plant
from tests.support.server import (
    INPUTS,
    READING,
    SENSORSERVE,
    Server,
    altered,
    diagnosing_only,
    eventually,
    run,
)


@pytest.fixture(scope="module")
def server(tmp_path_factory, device):
    """It has the shipped model, and two copies as `twin`, of which one shadows the other."""
    folder = tmp_path_factory.mktemp("released")
    for name in ("turbine/1", "twin/1", "twin/2"):
        (path := folder / f"models/{name}.safetensors").parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / "models/turbine/1.safetensors", path)
    run(*SENSORSERVE, "shadow", "twin", "1", cwd=folder)
    with Server(folder, "--device", device, command=altered(diagnosing_only("relu"))) as server:
        yield server


def test_python_signatures():
    faults = [
        f"{name}: {fault}"
        for name, shown in released("python")
        for fault in describe.signature_faults(describe.resolve(name), shown)
    ]
    assert faults == []


def test_the_async_clients_methods_are_coroutines():
    for name in ("predict", "describe", "observe", "observations", "withdraw", "close"):
        assert inspect.iscoroutinefunction(getattr(sensorserve.AsyncClient, name)), name


def test_the_clients_errors(server):
    for name in ("InvalidRequest", "Access", "NotFound", "Conflict", "Unavailable"):
        assert issubclass(getattr(errors, f"{name}Error"), errors.ServiceError)
    assert issubclass(errors.InvalidRequestError, ValueError)
    with sensorserve.Client(server.url) as client, pytest.raises(errors.NotFoundError) as caught:
        client.withdraw("none", "twin")
    assert caught.value.status == 404
    assert caught.value.request_id


def test_a_loaded_model(device):
    model = sensorserve.load("turbine", ROOT / "models")
    assert (model.name, model.version, model.window) == ("turbine", "1", 1)
    assert (model.inputs, model.outputs) == (INPUTS, ["CO", "NOX"])
    shown = "(rows, intervals=False, *, history=None, check_sensors=False)"
    assert list(describe.signature_faults(model.predict, shown)) == []
    predictions, lower, upper = model.predict(READING, intervals=True)
    assert (predictions.shape, predictions.dtype) == ((1, 2), np.float32)
    assert ((lower < predictions) & (predictions < upper)).all()


def test_the_model_class_and_the_compiler(device):
    model = SensorRegressor(
        in_features=4, hidden_features=8, out_features=2, hidden_layers=2, activation="relu"
    )
    assert {"input", "activation", "hidden.0", "output"} <= dict(model.named_modules()).keys()
    layers = torch.nn.Sequential(torch.nn.Linear(4, 2), torch.nn.GELU())
    assert compile_for_inference(layers, torch.zeros(1, 4)).ops == ["row_program"]
    assert "sensorserve" in torch.compiler.list_backends()


def test_the_applications(tmp_path, device):
    script = """if True:
        import asyncio
        from fastapi import FastAPI
        import sensorserve
        from sensorserve.main import app

        async def start():
            async with app.router.lifespan_context(app):
                app.state.service.require_live()  # As deploy/ray_serve.py does.

        assert isinstance(app, FastAPI)
        assert isinstance(sensorserve.mount(FastAPI(), "/ml"), FastAPI)
        asyncio.run(start())
    """
    run(sys.executable, "-c", script, cwd=tmp_path, env={"SENSORSERVE_DEVICE": device})


def test_extras():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert broken("package", lambda _: project["optional-dependencies"]) == []


def test_commands():
    assert broken("command", describe.command_facts) == []


def test_no_command_needs_a_new_flag():
    needed = {}
    for name, facts in released("command"):
        needed.setdefault(name, set()).update(w[:-1] for w in facts.split() if w.endswith("!"))
    for name, flags in needed.items():
        assert [each for each in describe.required_flags(name) if flags.isdisjoint(each)] == []


def test_settings():
    assert broken("setting", describe.setting_facts) == []


def test_routes(server):
    assert broken("route", describe.route_facts(server.get("/openapi.json").json()).get) == []


def test_answers(server):
    assert broken("answer", lambda call: describe.answer_facts(server.client, call)) == []


def test_metrics(server):
    server.get("/health/ops")
    for hour in range(3):
        sample = {"features": READING, "time": f"2026-01-05T0{hour}:00:00Z"}
        sample["measured"] = {"CO": 1.5, "NOX": 70 + hour}
        server.post("/models/twin/observations", json=sample).raise_for_status()

    def lost():
        server.predict(READING, "/models/twin/predict")
        return broken("metric", describe.metric_facts(server.get("/metrics").text).get)

    try:
        eventually(lambda: not lost(), 20)  # The shadow is scored after the answers have gone.
    except AssertionError:
        assert lost() == []


@pytest.mark.parametrize("protocol", ["mqtt", "opcua"])
def test_a_plant_file_with_every_key(server, tmp_path, protocol):
    """A stream names any mistake in the file before it connects to the plant."""
    make_certificate(tmp_path, "own")
    link = {"certificate": "own.pem", "key": "own-key.pem"}
    if protocol == "mqtt":
        scheme, outputs = "mqtts", ["NOX"]
        link["ca"] = "own.pem"
    else:
        scheme, outputs = "opc.tcp", ["NOX", "NOX_lower", "NOX_upper", "NOX_quality"]
        link |= {"security": "Basic256Sha256", "server_certificate": "own.pem"}
        link["write_status"] = False
    names = {"inputs": INPUTS, "outputs": outputs, "measured": ["NOX"], "tags": ["Mode"]}
    asset = {key: {name: f"ns=2;s={key}.{name}" for name in names[key]} for key in names}
    asset |= {"running_when": "TEY > 20 and Mode == 1", "steady": ["Mode"]}
    settings = {"url": server.url, "model": "twin", "check_sensors": False, "record": True}
    settings |= {"every": "10s", "period": "1h", "stale_after": "60s"}
    with socket.create_server(("127.0.0.1", 0)) as plant:
        link["url"] = f"{scheme}://127.0.0.1:{plant.getsockname()[1]}"
        path = write_plant(tmp_path / "plant.toml", {protocol: link}, {"unit": asset}, **settings)
        with Streaming(path) as stream:
            stream.until(lambda: select.select([plant], [], [], 0)[0])


def test_the_shipped_model_gives_its_released_answers(server):
    frozen = json.loads((ROOT / "tests/fixtures/turbine-1-answers.json").read_text())
    found, expected = server.post("/predict", json=frozen["request"]).json(), frozen["answer"]
    for key in ("predictions", "lower", "upper"):
        arrays = (np.array(answer.pop(key), float) for answer in (found, expected))
        np.testing.assert_allclose(*arrays, rtol=1e-5, atol=1e-5)
    assert found.items() >= expected.items()
