"""What can be checked of the container without a Docker engine."""

import json
import os
import re
import shlex
import shutil

import pytest

from tests.support.needs import ROOT, missing, need_nvcc, need_program
from tests.support.server import READING, Server, run


def compose_config(*flags):
    if shutil.which("docker-compose"):
        compose = ["docker-compose"]
    elif (
        shutil.which("docker") and run("docker", "compose", "version", check=False).returncode == 0
    ):
        compose = ["docker", "compose"]
    else:
        missing("docker-compose is not installed")
    return json.loads(run(*compose, *flags, "config", "--format", "json", cwd=ROOT).stdout)


def stages():
    """Each stage's instructions, as (keyword, rest)."""
    text = (ROOT / "Dockerfile").read_text().replace("\\\n", " ")
    parts = re.split(r"^FROM .*$", text, flags=re.MULTILINE)[1:]
    return [re.findall(r"^([A-Z]+) (.*)$", part, flags=re.MULTILINE) for part in parts]


def test_the_default_service_reserves_a_gpu():
    services = compose_config()["services"]
    assert list(services) == ["api"]
    (device,) = services["api"]["deploy"]["resources"]["reservations"]["devices"]
    assert (device["driver"], device["capabilities"]) == ("nvidia", ["gpu"])
    assert services["api"]["command"][-2:] == ["--device", "cuda"]


def test_both_services_publish_on_loopback_and_mount_the_models():
    services = compose_config("--profile", "cpu")["services"]
    assert "deploy" not in services["api-cpu"]
    for service in services.values():
        assert "--host 0.0.0.0" in " ".join(service["command"])
        assert [(port["host_ip"], port["target"]) for port in service["ports"]] == [
            ("127.0.0.1", 8000)
        ]
        mounts = {volume["target"]: volume["source"] for volume in service["volumes"]}
        assert mounts == {"/models": str(ROOT / "models"), "/cache": "cache", "/data": "data"}


@pytest.mark.parametrize(("host", "allowed"), [("", "1"), ("0.0.0.0", None)])
def test_writes_are_allowed_only_while_it_publishes_on_loopback(monkeypatch, host, allowed):
    monkeypatch.setenv("SENSORSERVE_PUBLISH_HOST", host)
    environment = compose_config()["services"]["api"]["environment"]
    assert environment.get("SENSORSERVE_ALLOW_WRITES") == allowed


def test_the_health_check_follows_the_server(tmp_path):
    command = dict(stages()[-1])["HEALTHCHECK"].partition(" CMD ")[2]
    env = {"PATH": f"{ROOT / '.venv/bin'}:{os.environ['PATH']}"}
    with Server(tmp_path) as server:
        env["SENSORSERVE_PORT"] = server.port
        assert run("sh", "-c", command, env=env, check=False).returncode == 0
    assert run("sh", "-c", command, env=env, check=False).returncode == 1


@pytest.mark.full
def test_a_rehearsal_of_the_build_stage(tmp_path):
    """Runs all but apt-get, with /opt moved. It downloads a CUDA build of torch."""
    need_nvcc()
    python = need_program("python3.12")  # The image's version.
    env, folder = {"PATH": os.environ["PATH"]}, tmp_path
    for keyword, rest in stages()[0]:
        rest = rest.replace("/opt/", f"{tmp_path}/")
        if keyword == "ENV":
            env |= (pair.split("=") for pair in shlex.split(rest.replace("$PATH", env["PATH"])))
        elif keyword == "WORKDIR":
            folder = tmp_path / rest
            folder.mkdir()
        elif keyword == "COPY":
            *sources, target = rest.split()
            if target.endswith("/"):
                (folder / target).mkdir(parents=True, exist_ok=True)
            run("cp", "-r", *(ROOT / source for source in sources), folder / target)
        elif not rest.startswith("apt-get"):
            assert keyword == "RUN"
            run("sh", "-c", re.sub("^python3 ", f"{python} ", rest), env=env, cwd=folder)
    shutil.rmtree(folder)
    env = {"SENSORSERVE_PREBUILT_DIR": tmp_path / "kernels"}
    with Server(tmp_path, command=(tmp_path / "venv/bin/sensorserve", "serve"), env=env) as server:
        assert server.predict(READING).json()["quality"] == ["good"]
        report = server.get("/health/ops").json()
    assert (report["status"], report["extension"]["source"]) == ("ok", "prebuilt")
    shutil.rmtree(tmp_path / "venv")
