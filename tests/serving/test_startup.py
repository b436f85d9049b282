"""Which device and which kernels the service ends up on."""

import pytest
import torch

from sensorserve.common import bundle, host
from sensorserve.errors import SensorserveError
from sensorserve.inference.backends.runners import CpuRunner
from sensorserve.inference.loading import prepare
from sensorserve.model.format.file import encode_model, read_model
from sensorserve.registry.catalog import PinnedVersions
from sensorserve.registry.folder import add_version
from sensorserve.serving import startup
from sensorserve.settings import Settings
from tests.support.models import small_model
from tests.support.server import READING, SENSORSERVE, Server, copy_project, run

SHIPPED = bundle.MODELS / "turbine/1.safetensors"
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


def test_without_a_compiler_the_reference_serves(tmp_path, shipped_server):
    env = copy_project(tmp_path, ["silu", "row_program"]) | {"PATH": ""} | NO_GPU
    with Server(tmp_path, "--cache-dir", tmp_path, env=env) as server:
        (found,) = server.predict(READING).json()["predictions"]
        response = server.get("/health/ops")
    assert found == pytest.approx(shipped_server.predict(READING).json()["predictions"][0], 1e-5)
    report = response.json()
    assert (response.status_code, report["status"]) == (200, "degraded")
    assert "compiler was not found. Install one" in report["reason"]
    assert report["extension"]["source"] == "none"
    assert {op["backend"] for op in report["ops"].values()} == {"reference"}


@pytest.mark.parametrize(
    ("flags", "env", "words"),
    [
        (["--device", "cuda"], {}, "error: Cannot run on CUDA. torch"),
        ([], {"SENSORSERVE_DEVICE": "tpu"}, "error: SENSORSERVE_DEVICE is 'tpu'"),
        (["--root-path", "ml"], {}, "error: SENSORSERVE_ROOT_PATH is 'ml'"),
        (["--default-model", "kiln"], {}, "error: The default model 'kiln' is not among"),
    ],
)
def test_it_exits_with_the_reason(tmp_path, flags, env, words):
    done = run(
        *SENSORSERVE, "serve", "--port", 0, *flags, env=env | NO_GPU, cwd=tmp_path, check=False
    )
    assert done.returncode == 1
    assert words in done.stderr
    assert "Traceback" not in done.stderr


def test_a_folder_of_broken_models_is_not_replaced_by_the_shipped_one(tmp_path):
    add_version(tmp_path, "kiln", small_model()).write_bytes(b"")
    with pytest.raises(SensorserveError, match=r"no model to serve.*kiln/1"):
        startup.deploy(Settings(models=tmp_path, device="cpu"))


def test_a_model_that_fails_its_check_stops_no_other(tmp_path, monkeypatch):
    class WrongForThreeInputs(CpuRunner):
        def __call__(self, x):
            return super().__call__(x) + (x.shape[1] == 3)

    monkeypatch.setattr(prepare, "CpuRunner", WrongForThreeInputs)
    add_version(tmp_path, "odd", small_model(inputs="abc"))
    alone = startup.deploy(Settings(models=tmp_path, device="cpu"))
    assert "odd version 1 failed its start-up check" in alone.failure
    add_version(tmp_path, "kiln", small_model())
    both = startup.deploy(Settings(models=tmp_path, device="cpu"))
    assert (both.failure, list(both.catalog.versions)) == (None, ["kiln"])
    assert both.catalog.problems == [alone.failure]


def test_a_replacement_worker_keeps_to_what_the_others_serve(tmp_path):
    path, settings = add_version(tmp_path, "kiln", small_model()), Settings(models=tmp_path)
    choices = startup.deploy(settings).catalog.pinned
    path.write_bytes(encode_model(small_model(inputs=("b", "a"))))
    with pytest.raises(SensorserveError, match="than the version that it replaces"):
        startup.deploy(settings, choices)


def test_a_lost_folder_is_no_rollback_to_the_shipped_model(tmp_path):
    settings = Settings(models=tmp_path / "models")
    loader = startup.deploy(settings).watcher
    own = add_version(settings.models, "turbine", read_model(SHIPPED)).with_stem("2")
    own.with_stem("1").rename(own)
    loader.refresh(PinnedVersions())
    settings.models.rename(tmp_path / "away")
    loader.refresh(PinnedVersions())
    assert list(loader.models["turbine"].cards) == ["2"]
    with pytest.raises(SensorserveError, match="no model to serve"):
        startup.deploy(
            settings, PinnedVersions(shipped=loader.shipped, uses_folder=loader.uses_folder)
        )
    settings.models.mkdir()
    loader.refresh(PinnedVersions())
    assert list(loader.models["turbine"].cards) == ["1"]


def test_the_only_model_is_the_default(tmp_path):
    add_version(tmp_path, "kiln", small_model())
    assert startup.deploy(Settings(models=tmp_path, device="cpu")).catalog.find().name == "kiln"


@pytest.mark.parametrize("present", [False, True])
def test_an_unusable_gpu_is_degraded_and_no_gpu_is_not(tmp_path, monkeypatch, present):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(host, "has_gpu", lambda: present)
    fallback = startup.deploy(Settings(models=tmp_path)).fallback
    assert fallback.startswith("The GPU is not in use. torch") if present else fallback is None
