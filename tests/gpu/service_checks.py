"""The real service on the GPU, under load while its model is replaced.

With `--device cpu` the CPU stands in, and is slowed so that the stand-in wins large batches.
"""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from sensorserve.extension.tf32 import has_tf32
from sensorserve.model import SensorRegressor
from sensorserve.model.format.file import Model
from sensorserve.model.format.network import Network
from sensorserve.ops.opinfo import plan_steps
from sensorserve.ops.opinfo.table import OPS
from sensorserve.registry.folder import add_version
from tests.support import stand_in
from tests.support.models import small_model
from tests.support.server import READING, SENSORSERVE, Server, eventually

READINGS = np.random.default_rng(0).uniform(4, 16, (6000, 9)).round(3)
ROWS = 1, 1, 3, 64, 700, 6000
VERSIONS = 4


def service(folder, device, *flags):
    slowed = "gpu_seconds=0.002, cpu_row_seconds=2e-5"
    command = (*SENSORSERVE, "serve") if device == "cuda" else stand_in.command(slowed)
    return Server(folder, "--device", "cuda", *flags, command=command)


def add_model(folder, seed):
    """Adds a version that is wide enough for a GPU to win, and returns its float64 answers."""
    card = small_model("abcdefghi", "yz", seed).card
    network = SensorRegressor(9, 128, 2, 4, "elu")
    y = torch.from_numpy((READINGS - 10) / 2)
    layers = [each for each in network.modules() if isinstance(each, torch.nn.Linear)]
    for layer in layers:
        y = y @ layer.weight.double().t() + layer.bias.double()
        y = y if layer is layers[-1] else torch.nn.functional.elu(y)
    add_version(folder / "models", "kiln", Model(Network.from_regressor(network), card))
    return 100 + 5 * y.detach().numpy()


def test_the_diagnostics(tmp_path, device):
    with service(tmp_path, device) as server:
        assert server.predict(READING).json()["quality"] == ["good"]
        first, asked = server.get("/health/ops").json(), server.post("/health/ops").json()
    assert (first["status"], asked["status"], first["device"]) == ("ok", "ok", "cuda"), asked
    assert list(first["ops"]) == list(first["cpu_ops"]) == list(OPS)
    assert first["models"]["turbine"]["same_bits"] is True
    if device == "cuda":
        early, late = (report["ops"]["silu"]["benchmark"]["runs"] for report in (first, asked))
        ops = first["ops"].items()
        # A plan's gradient is its reference's, which may send indices to the GPU in each call.
        plans = {"row_program", "packed_mlp", "plan", *(info.name for info in plan_steps.OP_INFOS)}
        assert {name for name, op in ops if not op["benchmark"]["replayed"]} <= plans
        assert [name for name, op in ops if op["benchmark"]["runs"]["custom"]["skipped"]] == []
        assert "on request" in early["inductor"]["skipped"]
        assert (late["inductor"]["skipped"], late["triton"]["skipped"]) == (None, None)


@pytest.mark.parametrize("math", ["exact", "fast"])
def test_every_answer_is_right_under_load_and_reload(tmp_path, device, math):
    expected, seen, stop = {"1": add_model(tmp_path, 1)}, [], threading.Event()

    def ask(rows):
        while not stop.is_set():
            answer = server.predict(READINGS[:rows].tolist()).raise_for_status().json()
            seen.append((answer["version"], np.array(answer["predictions"])))

    def served(version):
        assert not any(client.done() and client.result() for client in clients)
        return {len(y) for name, y in seen[:] if name == str(version)} == set(ROWS)

    with service(tmp_path, device, "--math", math) as server, ThreadPoolExecutor(8) as pool:
        clients = [pool.submit(ask, rows) for rows in ROWS]
        try:
            for version in range(1, VERSIONS):
                eventually(lambda version=version: served(version))
                expected[str(version + 1)] = add_model(tmp_path, version + 1)
            eventually(lambda: served(VERSIONS))
        finally:
            stop.set()
        assert not any(client.result() for client in clients)
        report = server.get("/health/ops").json()
    model = report["models"]["kiln"]
    assert model["rows"]["cuda"] >= 6000 * VERSIONS, model
    assert model["rows"]["cpu"] > 0, model
    has_triton = device == "cpu" or has_tf32(torch.device(device))
    assert len(model["paths"]) == {"exact": 2, "fast": 3 + has_triton}[math]
    # Triton cannot run on the stand-in, and so must be left out.
    broken = [name for name, path in model["paths"].items() if path["problem"]]
    assert broken == ["triton"] * (math == "fast" and device == "cpu"), model
    assert broken or report["status"] == "ok", report["reason"]
    whole = {version: y for version, y in seen if len(y) == len(READINGS)}
    for version, y in seen:
        np.testing.assert_allclose(y, expected[version][: len(y)], rtol=0, atol=5e-5)
        assert math == "fast" or np.array_equal(y, whole[version][: len(y)])
