"""The example plug-in, installed outside the checkout and served beside plug-ins that misbehave."""

import json
import shutil
import sys

import numpy as np
import pytest

from sensorserve.common import bundle
from tests.support.needs import ROOT, need_nvcc
from tests.support.server import READING, SENSORSERVE, Server, copy_project, eventually, plant, run

EXAMPLE = ROOT / "examples/snake"
SAVE = """
import json, torch, sensorserve
from snake_op import model
model.main()
module, x = model.Vibration(5), torch.randn(9, 2)
sensorserve.save(module, x, name="narrow")
print(json.dumps([x.tolist(), module(x).tolist()]))
"""
# Its op is right in the process that saves a model, and then goes wrong in the way that FAULT says.
FICKLE = """
import ctypes, os, torch
from sensorserve.ops import register

@torch.library.custom_op("NAME::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    if "SAVING" not in os.environ:
        FAULT
    return 2 * x

twice.register_fake(torch.empty_like)
register("NAME", twice, reference=lambda x: 2 * x, samples=lambda m: [(m(3, 5),)], differentiable=0)
"""
FAULTS = {"wrong": "x = x + (len(x) == 3)", "crashing": "ctypes.string_at(0)"}
SAVE_FICKLE = """
import torch, sensorserve, wrong, crashing
for plugin in (wrong, crashing):
    module = type("Twice", (torch.nn.Module,), {"forward": lambda _, x: plugin.twice(x)})()
    sensorserve.save(module, torch.ones(2, 2), name=plugin.__name__, models="fickle")
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory, device):
    """A folder with the example installed and models saved, its variables, and known outputs."""
    folder = tmp_path_factory.mktemp("plugin")
    source = shutil.copytree(EXAMPLE, folder / "source")
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", folder / "site", source)
    shutil.rmtree(source)
    app = copy_project(folder, ["relu"])["PYTHONPATH"]
    for name, fault in FAULTS.items():
        (folder / f"site/{name}.py").write_text(
            FICKLE.replace("NAME", name).replace("FAULT", fault)
        )
    env = {"PYTHONPATH": f"{folder / 'site'}:{app}"}
    saved = run(sys.executable, "-c", SAVE + SAVE_FICKLE, env=env | {"SAVING": 1}, cwd=folder)
    return folder, env, json.loads(saved.stdout.splitlines()[-1])


@pytest.mark.full
def test_its_models_are_served_and_broken_plug_ins_harm_no_other(project, device):
    folder, env, (x, expected) = project
    shutil.copytree(folder / "fickle/crashing", folder / "models/crashing")
    with Server(
        folder, "--device", device, env=env | {"SENSORSERVE_PLUGINS": "absent,crashing"}
    ) as server:
        found = server.predict(x, "/models/narrow/predict").json()["predictions"]
        (sway,) = server.predict({"angle": 1.57, "load": 0.5}, "/models/vibration/predict").json()[
            "predictions"
        ]
        report = server.get("/health/ops").json()
        assert server.get("/health/ops/snake").json()["status"] == "ok"
        assert server.get("/health/ready").status_code == server.predict(READING).status_code == 200
        (problem,) = server.get("/models").json()["problems"]
        assert server.metric("op_passed", op="snake") == 2
    np.testing.assert_allclose(found, expected, atol=1e-5)
    assert sway == pytest.approx([0.5], abs=0.1)
    snake = report["ops"]["snake"]
    assert (snake["plugin"], snake["forward"]["passed"], snake["gradcheck"]["passed"]) == (
        "snake_op",
        True,
        True,
    )
    assert snake["benchmark"]["gb_per_s"] > 0
    vibration = report["models"]["vibration"]
    assert (vibration["ops"], vibration["calls"]) == (["row_program", "snake"], 5)
    assert report["status"] == "failed"
    assert "No module named 'absent'" in report["plugins"]["absent"]["error"]
    assert "Segmentation fault" in report["plugins"]["crashing"]["error"]
    assert "needs the op 'crashing'" in problem
    assert "Segmentation fault" in problem


def test_a_wrong_op_holds_back_readiness_and_its_own_model_alone(project):
    folder, env, _ = project
    models = shutil.copytree(bundle.MODELS, folder / "second")
    for source in (folder / "fickle/wrong", folder / "models/narrow"):
        shutil.copytree(source, models / source.name)
    (bare := folder / "bare").mkdir()  # It has that plug-in, and not the example.
    shutil.copy(folder / "site/wrong.py", bare)
    env = {"PYTHONPATH": bare, "SENSORSERVE_PLUGINS": "wrong"}
    with Server(folder, "--device", "cpu", "--models", models, env=env) as server:
        for refused in (
            server.get("/health/ready"),
            server.predict([1, 2], "/models/wrong/predict"),
        ):
            assert refused.status_code == 503
            assert refused.json()["detail"] == "wrong failed its forward check."
        assert server.predict(READING).status_code == 200
        assert server.get("/v2/models/turbine/ready").status_code == 200
        missing = server.get("/models").json()["problems"][0]
        assert "needs the op 'snake' of 'snake_op', which no plug-in registers" in missing
        shutil.rmtree(models / "wrong")
        eventually(lambda: server.get("/health/ready").status_code == 200)


@pytest.mark.full
def test_check_rebuilds_for_a_changed_header_and_finds_its_fault(project, tmp_path):
    site = shutil.copytree(project[0] / "site", tmp_path / "site")
    plant(site / "snake_op/snake.h", "std::sin(2 * x)", "std::sin(x)")
    done = run(*SENSORSERVE, "check", "snake", "--json", env={"PYTHONPATH": site}, check=False)
    (snake,) = json.loads(done.stdout)["ops"].values()
    assert (done.returncode, snake["forward"]["passed"], snake["gradcheck"]["passed"]) == (
        1,
        True,
        False,
    )


BUILD_FOR_CUDA = """
import snake_op
from sensorserve.extension.builder import cache, plugin_library
print(cache.cached_or_built("cuda", recipe=plugin_library.LOADED["myops"])[0].path)
"""


def test_its_cuda_kernel_compiles_and_links(project):
    need_nvcc()
    env = project[1] | {"SENSORSERVE_CUDA_ARCHS": "90"}
    library = run(sys.executable, "-c", BUILD_FOR_CUDA, env=env).stdout.strip()
    symbols = run("nm", "--demangle", library).stdout.splitlines()
    assert {line.split()[1] for line in symbols if "snake_on_gpu<" in line} <= set("TtWw")
    assert any("snake_kernel<float>" in line for line in symbols)
