"""Builds both images and runs them. Only `make test-image` collects this file."""

import contextlib
import os
from dataclasses import dataclass

import pytest

from tests.image.deployment import Deployment, without_unset
from tests.image.engines import Buildah, Docker, docker_answers
from tests.support.compose import compose_services
from tests.support.needs import ROOT, need_program
from tests.support.server import READING, run

MAX_CPU_IMAGE_BYTES = 1.5e9
OBSERVATIONS = "/models/turbine/observations"
LOAD_BOTH = """
from sensorserve.extension import load
print(load("cpu").source, load("cuda").source)
"""
BUILD_FOR_CUDA = """
import snake_op
from sensorserve.extension.builder import cache, plugin_library
print(cache.cached_or_built("cuda", gpus=["90"], recipe=plugin_library.LOADED["myops"])[0].path)
"""


@dataclass(frozen=True)
class Image:
    tag: str
    service: dict
    device: str  # The one that it can serve on here.


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    kind = Docker if docker_answers() else Buildah
    print(f"\nEngine: {kind.description}")
    with contextlib.closing(kind(tmp_path_factory.mktemp("images"))) as engine:
        yield engine


class Checks:
    """What holds for both images. A subclass names the compose service."""

    name: str

    @pytest.fixture(scope="class")
    @classmethod
    def image(cls, engine):
        service = compose_services("--profile", "cpu")[cls.name]
        tag, cuda = f"sensorserve-test-{os.getpid()}-{cls.name}", cls.name == "api"
        build = service["build"] | {"args": without_unset(service["build"].get("args", {}))}
        engine.build(tag, cuda, **build)
        image = Image(tag, service, "cuda" if cuda and engine.has_gpu else "cpu")
        print(f"{cls.name} is checked with --device {image.device}")
        yield image
        engine.remove(tag)

    @pytest.fixture
    def deployment(self, engine, image, tmp_path):
        return Deployment(engine, image.tag, image.service, tmp_path)

    @pytest.fixture
    def with_plugin(self, engine, image, tmp_path):
        tag = f"{image.tag}-plugin"
        engine.build(
            tag,
            self.name == "api",
            context=ROOT / "examples/snake",
            dockerfile=ROOT / "deploy/plugin.Dockerfile",
            target=self.name,
            args={"IMAGE": image.tag},
        )
        yield Deployment(engine, tag, image.service, tmp_path)
        engine.remove(tag)

    def test_it_runs_as_its_own_user(self, deployment):
        assert deployment.run("id", "--user").stdout.strip() == "10001"

    def test_the_health_command_fails_without_a_server(self, deployment):
        assert deployment.health_without_a_server() == 1

    def test_it_predicts_and_passes_its_diagnostics(self, deployment, image):
        with deployment.serving("--device", image.device) as client:
            answer = client.post("/predict", json={"features": READING}).json()
            report = client.get("/health/ops").json()
        assert answer["predictions"][0] == pytest.approx([1.4687911, 70.710556], rel=1e-4)
        assert answer["quality"] == ["good"]
        assert (report["status"], report["extension"]["source"]) == ("ok", "prebuilt"), report
        assert report["device"].startswith(image.device)

    def test_an_observation_outlives_a_restart(self, deployment, image):
        body = {"features": READING, "measured": {"NOX": 68.5}, "id": "lab-1"}
        with deployment.serving("--device", image.device) as client:
            # A loopback client may always write. This one needs compose's permission.
            stored = client.post(OBSERVATIONS, json=body, headers={"Via": "1.1 proxy"})
        assert stored.is_success, stored.text
        assert "sensorserve.db" in deployment.run("ls", "/data").stdout.split()
        with deployment.serving("--device", image.device) as client:
            (found,) = client.get(OBSERVATIONS).json()["observations"]
        assert (found["id"], found["measured"]) == ("lab-1", {"NOX": 68.5})

    def test_it_builds_and_serves_a_plug_in(self, with_plugin, image):
        self.check_plug_in(with_plugin, image)

    def check_plug_in(self, deployment, image):
        assert deployment.run("id", "--user").stdout.strip() == "10001"
        deployment.run("python", "-m", "snake_op.model")
        with deployment.serving("--device", image.device, "--models", "/data/models") as client:
            body = {"features": {"angle": 1.57, "load": 0.5}}
            answer = client.post("/models/vibration/predict", json=body).json()
            snake = client.get("/health/ops").json()["ops"]["snake"]
        assert answer["predictions"][0] == pytest.approx([0.5], abs=0.1)
        assert (snake["forward"]["passed"], snake["gradcheck"]["passed"]) == (True, True)


def measure(engine, image):
    """Returns the bytes in the image's files. Engines differ in what they call its size."""
    # du fails on the few folders that only root may read, and still prints the total.
    du = "du", "--summarize", "--bytes", "--one-file-system", "/"
    size = int(run(*engine.command(image.tag, du, {}, []), check=False).stdout.split()[0])
    print(f"{size / 1e9:.2f} GB ", end="")
    return size


class TestCpuImage(Checks):
    name = "api-cpu"

    def test_its_size(self, engine, image):
        assert measure(engine, image) < MAX_CPU_IMAGE_BYTES


class TestGpuImage(Checks):
    name = "api"

    def test_it_holds_both_libraries(self, engine, image, deployment):
        measure(engine, image)
        assert deployment.run("python", "-c", LOAD_BOTH).stdout.split() == ["prebuilt"] * 2

    def test_its_own_command_serves_only_with_a_gpu(self, engine, deployment):
        if engine.has_gpu:
            with deployment.serving() as client:
                assert client.get("/health").json()["backend"] == "cuda"
        else:
            status, log = deployment.serve_until_it_exits()
            assert status == 1
            assert "Cannot run on CUDA. torch finds no usable GPU" in log
            assert "Traceback" not in log

    def test_it_finds_a_library_where_gke_mounts_the_driver(self, deployment, tmp_path):
        (driver := tmp_path / "driver").mkdir()
        empty = "-shared", "-nostdlib", "-xc++", os.devnull
        run(need_program("g++"), *empty, "-o", driver / "libmounted.so")
        code = "import ctypes; ctypes.CDLL('libmounted.so')"
        deployment.run("python", "-c", code, mounts=[f"{driver}:/usr/local/nvidia/lib64:ro"])

    def test_it_builds_and_serves_a_plug_in(self, with_plugin, image):
        """Its CUDA kernel is also compiled and loaded, which needs no GPU."""
        self.check_plug_in(with_plugin, image)
        library = with_plugin.run("python", "-c", BUILD_FOR_CUDA).stdout.strip()
        assert library.endswith("libmyops_cuda.so")
        load = f"import torch; torch.ops.load_library({library!r}); torch.ops.myops.snake"
        with_plugin.run("python", "-c", load)
