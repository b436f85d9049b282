"""The model folder changes under a running server, which is never short of an answer."""

import contextlib
import shutil
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest

from sensorserve.model.format.file import encode_model
from sensorserve.registry.folder import add_version
from tests.support.browser import open_page
from tests.support.models import small_model
from tests.support.server import Server, altered, eventually

# A container with 1.5 CPUs on a host with 96.
CONFINED = """
import os, pathlib, torch
from sensorserve.common import host
os.sched_getaffinity = lambda _: range(96)
torch.set_num_threads(96)
pathlib.Path("cpu.max").write_text("150000 100000")
host.available_cpus.__defaults__ = (pathlib.Path.cwd(),)
"""
HOSTILE = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def running(tmp_path_factory, device):
    folder = tmp_path_factory.mktemp("reload")
    add_version(folder / "models", "boiler", small_model(seed=1))
    env = {"TORCH_LOGS": "dynamo", "SENSORSERVE_ALLOW_WRITES": 1}
    with Server(folder, command=altered(CONFINED), env=env) as server:
        yield server


@pytest.fixture
def server(running):
    """Afterwards, the models that a test added are removed."""
    yield running
    for folder in (running.folder / "models").glob("a*"):
        shutil.rmtree(folder)
    eventually(lambda: running.get("/health").json()["models"] == ["boiler"])


@contextlib.contextmanager
def traffic(server):
    """Yields the versions that have answered, in order. Every request must succeed."""
    versions, stop = [], Event()

    def ask():
        while not stop.wait(0.005):
            version = server.predict([1, 2]).raise_for_status().json()["version"]
            versions.extend([version] * (versions[-1:] != [version]))

    with ThreadPoolExecutor(1) as pool:
        asking = pool.submit(ask)
        try:
            eventually(lambda: versions or asking.done())
            yield versions
        finally:
            stop.set()
            asking.result()


def reported(server, words):
    return any(words in problem for problem in server.get("/models").json()["problems"])


def test_threads_follow_the_containers_limit(server):
    assert server.get("/health").json()["threads"] == 2


def test_no_batch_size_compiles_again(server):
    compilations = server.log.count("torchdynamo start tracing")
    for rows in (2, 1, 3, 17, 65536):
        assert len(server.predict([[1, 2]] * rows).json()["predictions"]) == rows
    assert server.log.count("torchdynamo start tracing") == compilations > 0


def test_allowing_writes_admits_proxied_clients_but_no_other_site(server):
    assert server.post("/health/ops", headers={"Origin": "http://other.example"}).status_code == 403
    body = {"features": [1, 2], "measured": {"y": 100}, "asset": "other"}
    proxied = {"X-Forwarded-For": "192.0.2.1"}
    assert server.post("/models/boiler/observations", json=body, headers=proxied).status_code == 200


def test_swapping_in_and_rolling_back(server):
    models, first = server.folder / "models", server.predict([1, 2]).json()
    with traffic(server) as versions:
        second, content = models / "boiler/2.safetensors", encode_model(small_model(seed=2))
        second.write_bytes(content[:100])  # A copy that is still under way.
        eventually(lambda: reported(server, "2.safetensors is not a whole"))
        assert server.metric("model_problems") == 1
        second.write_bytes(content)
        eventually(lambda: versions == ["1", "2"])
        assert server.predict([1, 2]).json()["predictions"] != first["predictions"]
        assert server.get("/models").json()["problems"] == []
        second.unlink()
        eventually(lambda: versions == ["1", "2", "1"])
    assert server.predict([1, 2]).json() == first


def test_a_version_with_other_columns_is_served_only_by_number(server):
    with traffic(server) as versions:
        path = add_version(server.folder / "models", "boiler", small_model(inputs=("b", "a")))
        eventually(lambda: reported(server, "version 2 has other inputs"))
        assert server.predict([1, 2], "/models/boiler/versions/2/predict").json()["version"] == "2"
        assert server.get("/models/boiler").json()["version"] == "1"
        path.unlink()
        eventually(lambda: not reported(server, ""))
    assert versions == ["1"]


def test_an_overwritten_version_with_other_columns_is_not_swapped_in(server):
    path, before = server.folder / "models/boiler/1.safetensors", server.predict([1, 2]).json()
    content = path.read_bytes()
    path.write_bytes(encode_model(small_model(inputs=("b", "a"))))
    eventually(lambda: reported(server, "than the version that it replaces"))
    assert server.predict([1, 2]).json() == before
    path.write_bytes(content)
    eventually(lambda: not reported(server, ""))


def test_a_lost_folder_keeps_the_last_models(server):
    with traffic(server):
        shutil.move(server.folder / "models", server.folder / "away")
        eventually(lambda: reported(server, "holds no usable model"))
        shutil.move(server.folder / "away", server.folder / "models")
        eventually(lambda: not reported(server, ""))


@pytest.mark.full
def test_twenty_more_models_serve_and_the_default_stays(server):
    for i in range(1, 21):
        inputs = [f"{HOSTILE}{n}" for n in range(i)]
        add_version(server.folder / "models", f"a{i}", small_model(inputs, outputs=[HOSTILE]))
    eventually(lambda: len(server.get("/health").json()["models"]) == 21)
    for i in range(1, 21):
        assert server.predict([10] * i, f"/models/a{i}/predict").json()["quality"] == ["good"]
    assert server.predict([1, 2]).json()["model"] == "boiler"
    with open_page(f"{server.url}/#models") as page:
        page.locator("#model").select_option("a2")
        page.get_by_role("button", name="Predict").click()
        page.locator("#answer").get_by_text(HOSTILE).wait_for()
        assert page.locator("img").count() == 0
