"""A load or a replay is held by a file, and everything else must finish meanwhile."""

import shutil

import psutil
import pytest
from msgspec.structs import replace

from sensorserve.model.format.file import Model
from sensorserve.registry.folder import add_version
from sensorserve.registry.promotion import promote, publish, roll_back
from tests.support import forked
from tests.support.browser import open_page
from tests.support.models import small_model
from tests.support.server import Server, altered, eventually, run

# The file hold-NAME-VERSION holds that load in mid-part. hold-replay makes some replays endless.
GATES = """
import os, sys, time
from sensorserve.common import load_turns
from sensorserve.feedback.correction.predictions import KeptPredictions
from sensorserve.feedback.storage.location import StoreError
from sensorserve.registry import version_loader
from sensorserve.serving import reload, startup
from sensorserve.serving.lab.replay_queue import ReplayQueue

def check_model(model, stored, real=version_loader.check_model):
    with open("checked", "a") as log:
        print(f"{model.name}-{model.version}", file=log)
    while os.path.exists(f"hold-{model.name}-{model.version}"):
        time.sleep(0.01)
    return real(model, stored)

def predict_new(self, predictor, *arguments, real=KeptPredictions.predict_new):
    while predictor.card.description == "held" and os.path.exists("hold-replay"):
        yield time.sleep(0.01)
    yield from real(self, predictor, *arguments)

def find_work(*arguments, real=ReplayQueue._find_work):
    if os.path.exists("hold-database"):
        raise StoreError("It is down.")
    real(*arguments)

ReplayQueue._find_work = find_work
version_loader.check_model, KeptPredictions.predict_new = check_model, predict_new
load_turns._STUCK_SECONDS = reload._SLOW_SECONDS = startup._PLUGIN_SECONDS = 0.2
reload._POLL_SECONDS = 0.05
sys.path.append(os.getcwd())
os.environ["PYTHONPATH"] = f"{os.environ.get('PYTHONPATH', '')}:{os.getcwd()}"
"""
# It registers its op, and then hangs if there is a file for the process that imports it.
PLUGIN = """
import os, pathlib, sys, time, torch
from sensorserve.ops import register

@torch.library.custom_op("hanging::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return 2 * x

twice.register_fake(torch.empty_like)
register("twice", twice, reference=lambda x: x + x, samples=lambda m: [(m(3),)], differentiable=0)
place = "child" if "--forward-only" in sys.argv else "service"
while os.path.exists(f"hang-{place}"):
    pathlib.Path(f"hanging-{place}").touch()
    time.sleep(0.01)
"""
SAVE = """
import os, sys, torch, sensorserve
sys.path.append(os.getcwd())
import hanging
module = type("Twice", (torch.nn.Module,), {"forward": lambda _, x: hanging.twice(x)})()
sensorserve.save(module, torch.ones(2, 2), name="doubler")
"""
PLUGINS = {"SENSORSERVE_PLUGINS": "hanging"}
LAB = {"features": [10, 10], "measured": {"y": 103}}


@pytest.fixture(scope="module")
def running(tmp_path_factory, device):
    folder = tmp_path_factory.mktemp("slow-loads")
    for name in ("boiler", "boiler", "kiln", "kiln", "mill", "mill"):
        add_version(folder / "models", name, small_model())
    promote(folder / "models", "kiln", 1, force=False)
    promote(folder / "models", "kiln", 2, force=False)
    with Server(folder, "--device", "cpu", command=altered(GATES)) as server:
        yield server


@pytest.fixture
def server(running):
    yield running
    for gate in running.folder.glob("hold-*"):
        gate.unlink()
    eventually(lambda: not loading(running))


def loading(server):
    return {
        (v["name"], v["version"]): v["waits_for"] for v in server.get("/models").json()["loading"]
    }


def live(server, name):
    return server.predict([10, 10], f"/models/{name}/predict").json().get("version")


def checked(server):
    return (server.folder / "checked").read_text().split()


def add_held(server, name, version):
    """Adds a version, and returns its gate once its load has reached that."""
    (gate := server.folder / f"hold-{name}-{version}").touch()
    assert add_version(server.folder / "models", name, small_model()).stem == str(version)
    eventually(lambda: f"{name}-{version}" in checked(server))
    return gate


def test_held_loads_are_listed_and_hold_up_no_rollback_or_update(server):
    models = server.folder / "models"
    gates = [add_held(server, *each) for each in (("new", 1), ("boiler", 3), ("kiln", 3))]
    eventually(lambda: len(loading(server)) == 3)
    assert loading(server).keys() == {("new", "1"), ("boiler", "3"), ("kiln", "3")}
    boiler = server.get("/models/boiler").json()
    assert (boiler["versions"], boiler["loading"][0]["version"]) == (["1", "2"], "3")
    for refused in (
        server.get("/models/new"),
        server.get("/v2/models/new/ready"),
        server.predict([1, 2], "/models/new/predict"),
        server.predict([1, 2], "/models/new/versions/1/predict"),
    ):
        assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
        assert "new version 1 has been loading" in refused.text
    assert server.get("/models/absent").status_code == 404

    (models / "boiler/2.safetensors").unlink()
    roll_back(models, "kiln")
    add_version(models, "quick", small_model())
    for name in ("boiler", "kiln", "quick"):
        eventually(lambda name=name: live(server, name) == "1")
    assert server.get("/health").json()["status"] == "degraded"

    for gate in gates:
        gate.unlink()
    eventually(lambda: not loading(server))
    assert [live(server, name) for name in ("new", "boiler", "kiln")] == ["1", "3", "1"]
    assert server.get("/health").json()["status"] == "ok"


def test_a_removed_version_serves_until_the_older_has_loaded(server):
    models = server.folder / "models"
    (gate := server.folder / "hold-mill-1").touch()
    (models / "mill/2.safetensors").unlink()
    eventually(lambda: ("mill", "1") in loading(server))
    assert live(server, "mill") == "2"
    gate.unlink()
    eventually(lambda: live(server, "mill") == "1")
    newest = add_version(models, "mill", small_model())
    eventually(lambda: live(server, "mill") == "3")
    newest.unlink()
    eventually(lambda: live(server, "mill") == "1")
    assert checked(server).count("mill-1") == 1  # It stayed compiled while version 3 served.


def test_which_load_ends_first_does_not_decide_the_live_version(server, tmp_path):
    (gate := server.folder / "hold-pair-1").touch()
    add_version(tmp_path, "pair", small_model())
    add_version(tmp_path, "pair", small_model(inputs=("b", "a")))
    shutil.move(tmp_path / "pair", server.folder / "models")
    eventually(lambda: server.get("/models/pair").status_code == 200)
    assert server.predict([1, 2], "/models/pair/predict").status_code == 503
    gate.unlink()
    assert eventually(lambda: live(server, "pair")) == "1"


def test_a_long_replay_holds_up_only_its_own_version(server):
    models, plain = server.folder / "models", small_model()
    for name in ("dryer", "fan"):
        add_version(models, name, plain)
        eventually(lambda name=name: live(server, name))
        server.post(f"/models/{name}/observations", json=LAB).raise_for_status()
    (gate := server.folder / "hold-replay").touch()
    publish(
        models, "dryer", Model(plain.network, replace(plain.card, description="held")), stage=False
    )
    eventually(lambda: loading(server) == {("dryer", "2"): "its lab values"})
    add_version(models, "fan", plain)
    eventually(lambda: live(server, "fan") == "2")
    for name in ("dryer", "fan"):
        server.post(f"/models/{name}/observations", json=LAB).raise_for_status()
    dryer, fan = (server.predict([10, 10], f"/models/{n}/predict").json() for n in ("dryer", "fan"))
    assert dryer["version"] == "1"
    assert dryer["predictions"] == fan["predictions"] != fan["raw"]
    gate.unlink()
    eventually(lambda: live(server, "dryer") == "2")
    assert (
        server.predict([10, 10], "/models/dryer/predict").json()["predictions"]
        == fan["predictions"]
    )


def test_a_version_that_is_ready_beside_a_long_replay_is_not_forgotten(server):
    models, plain = server.folder / "models", small_model()
    add_version(models, "press", plain)
    eventually(lambda: live(server, "press"))
    server.post("/models/press/observations", json=LAB).raise_for_status()
    (server.folder / "hold-replay").touch()
    add_version(models, "press", Model(plain.network, replace(plain.card, description="held")))
    eventually(lambda: loading(server) == {("press", "2"): "its lab values"})
    add_version(models, "press", small_model(inputs=("b", "a")))
    by_number = server.predict([10, 10], "/models/press/versions/3/predict").json()
    assert by_number["predictions"] != by_number["raw"]
    assert live(server, "press") == "1"


def test_a_newer_versions_replay_does_not_keep_a_removed_one_serving(server):
    models, plain = server.folder / "models", small_model()
    for version in ("1", "2"):
        removed = add_version(models, "still", plain)
        eventually(lambda version=version: live(server, "still") == version)
    server.post("/models/still/observations", json=LAB).raise_for_status()
    (gate := server.folder / "hold-replay").touch()
    add_version(models, "still", Model(plain.network, replace(plain.card, description="held")))
    eventually(lambda: loading(server) == {("still", "3"): "its lab values"})
    removed.unlink()
    eventually(lambda: live(server, "still") == "1")
    gate.unlink()
    eventually(lambda: live(server, "still") == "3")


def test_a_newer_version_stays_compiled_when_an_older_is_promoted_over_it(server):
    models = server.folder / "models"
    for _ in range(3):
        publish(models, "pump", small_model(), stage=True)
    for version in (2, 1):
        promote(models, "pump", version, force=False)
        eventually(lambda version=version: live(server, "pump") == str(version))
    add_version(models, "pump", small_model())  # By the time it has loaded, 2 could have gone.
    eventually(lambda: "4" in server.get("/models/pump").json()["versions"])
    loads = checked(server).count("pump-2")
    roll_back(models, "pump")
    eventually(lambda: live(server, "pump") == "2")
    assert checked(server).count("pump-2") == loads


def test_no_rollback_in_an_outage_brings_back_a_withdrawn_lab_value(server):
    models = server.folder / "models"
    add_version(models, "oven", small_model())
    eventually(lambda: live(server, "oven"))
    server.post("/models/oven/observations", json=LAB | {"id": "a"}).raise_for_status()
    newest = add_version(models, "oven", small_model())
    eventually(lambda: live(server, "oven") == "2")
    add_version(models, "clock", small_model())  # Once it serves, nothing follows version 1.
    eventually(lambda: live(server, "clock"))
    server.client.delete("/models/oven/observations/a").raise_for_status()
    (gate := server.folder / "hold-database").touch()
    eventually(lambda: not server.metric("database_up"))
    newest.unlink()
    eventually(lambda: live(server, "oven") == "1" or loading(server))
    add_version(models, "clock", small_model())
    eventually(lambda: live(server, "clock") == "2")
    assert "raw" not in server.predict([10, 10], "/models/oven/predict").json()
    gate.unlink()
    eventually(lambda: live(server, "oven") == "1" and server.metric("database_up"))


@pytest.mark.full
def test_the_status_page_lists_a_load(server):
    add_held(server, "shown", 1)
    with open_page(f"{server.url}/#models") as page:
        page.locator("#model-list").get_by_text("shown version 1 has been loading").wait_for()


@pytest.fixture(scope="module")
def with_plugin(tmp_path_factory, device):
    folder = tmp_path_factory.mktemp("hanging")
    (folder / "hanging.py").write_text(PLUGIN)
    run(*forked.script(SAVE), cwd=folder)
    return folder


def assert_sigterm_ends_everything(server):
    children = psutil.Process(server.process.pid).children(recursive=True)
    server.process.terminate()
    server.process.wait(120)  # Nothing opens the gate.

    def is_running(child):
        try:
            return child.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    eventually(lambda: not any(map(is_running, children)))
    return children


def test_a_plug_in_that_hangs_on_import_is_listed_and_nothing_waits(with_plugin, tmp_path):
    folder = shutil.copytree(with_plugin, tmp_path / "service")
    add_version(folder / "models", "boiler", small_model())
    (folder / "hang-child").touch()
    (folder / "hang-service").touch()
    with Server(folder, "--device", "cpu", command=altered(GATES), env=PLUGINS) as server:
        for child in psutil.Process(server.process.pid).children():
            if "hanging" in child.cmdline():  # Server has paused it with the diagnostics.
                child.resume()
        for place, version in (("child", "2"), ("service", "3")):
            if place == "service":
                (folder / "hang-child").unlink()
            eventually((folder / f"hanging-{place}").exists)
            add_version(folder / "models", "boiler", small_model())
            eventually(lambda version=version: live(server, "boiler") == version)
            assert loading(server) == {("doubler", "1"): "the plug-in hanging"}
            assert server.predict([1, 2], "/models/doubler/predict").status_code == 503
            health = server.get("/health").json()
            assert health["status"] == "degraded"
            assert "waits for the plug-in hanging" in health["reason"]
        add_held(server, "boiler", 4)
        assert_sigterm_ends_everything(server)


@pytest.mark.parametrize(
    "command",
    [
        pytest.param((*forked.SENSORSERVE, "serve"), id="serve", marks=pytest.mark.full),
        pytest.param((*forked.UVICORN, "sensorserve.main:app"), id="uvicorn"),
    ],
)
def test_sigterm_ends_a_start_that_waits_for_a_plug_in(with_plugin, tmp_path, monkeypatch, command):
    folder = shutil.copytree(with_plugin, tmp_path / "service")
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=":")
    (folder / "hang-child").touch()
    server = Server(folder, command=command, env=PLUGINS | {"SENSORSERVE_DEVICE": "cpu"})
    try:
        eventually((folder / "hanging-child").exists)
        assert assert_sigterm_ends_everything(server)
    finally:
        (folder / "hang-child").unlink()
        server.stop()
