"""What can be checked of the containers without building them. `make test-image` does the rest."""

import os
import re
import shlex
import sys
import tomllib
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from tests.support.compose import compose_services
from tests.support.needs import ROOT
from tests.support.server import Server, run

DOCKERFILE = (ROOT / "Dockerfile").read_text().replace("\\\n", " ")
STAGES = re.findall(r"^FROM \S+ AS (\S+)$", DOCKERFILE, re.MULTILINE)


def test_the_default_service_reserves_a_gpu():
    services = compose_services()
    assert list(services) == ["api"]
    (device,) = services["api"]["deploy"]["resources"]["reservations"]["devices"]
    assert (device["driver"], device["capabilities"]) == ("nvidia", ["gpu"])
    assert services["api"]["command"][-2:] == ["--device", "cuda"]


def test_each_service_builds_the_stage_of_its_name():
    services = compose_services("--profile", "cpu")
    assert "target" not in services["api"]["build"]
    assert STAGES[-1] == "api"
    assert services["api-cpu"]["build"]["target"] == "api-cpu"
    assert "api-cpu" in STAGES


def test_both_services_publish_on_loopback_and_mount_the_models():
    services = compose_services("--profile", "cpu")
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
    environment = compose_services()["api"]["environment"]
    assert environment.get("SENSORSERVE_ALLOW_WRITES") == allowed


@pytest.mark.parametrize(
    "name", ["API_KEY", "DATABASE", "DEFAULT_MODEL", "MATH", "TIME_ZONE", "WORKERS"]
)
def test_a_setting_passes_into_both_services(monkeypatch, name):
    monkeypatch.setenv(f"SENSORSERVE_{name}", "chosen")
    for service in compose_services("--profile", "cpu").values():
        assert service["environment"][f"SENSORSERVE_{name}"] == "chosen"


def test_the_index_of_the_cpu_torch_can_be_chosen(monkeypatch):
    monkeypatch.setenv("TORCH_CPU_INDEX", "chosen")
    build = compose_services("--profile", "cpu")["api-cpu"]["build"]
    assert build["args"] == {"TORCH_CPU_INDEX": "chosen"}


def test_the_manuals_opening_commands_name_a_service_that_needs_no_gpu():
    first = re.search(r"```sh\n(.*?)```", (ROOT / "docs/containers.md").read_text(), re.DOTALL)[1]
    commands = [shlex.split(line, comments=True) for line in first.splitlines()]
    assert [command[:3] for command in commands] == [
        ["docker", "compose", action] for action in ("up", "logs", "stop")
    ]
    (name,) = {command[-1] for command in commands}
    service = compose_services("--profile", "cpu")[name]
    assert service["command"][-2:] == ["--device", "cpu"]
    assert [(port["host_ip"], port["published"]) for port in service["ports"]] == [
        ("127.0.0.1", "8000")
    ]


def test_the_manuals_override_builds_the_example_plug_in(tmp_path):
    (text,) = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/containers.md").read_text(), re.DOTALL)
    (override := tmp_path / "override.yml").write_text(text)
    build = compose_services("--file", override)["api"]["build"]
    assert build["context"] == str(ROOT / "examples/snake")
    assert Path(build["context"], build["dockerfile"]).samefile(ROOT / "deploy/plugin.Dockerfile")


def test_the_simulated_plant_names_its_own_services_and_publishes_only_on_loopback():
    services = compose_services("--profile", "plant")
    file = tomllib.loads((ROOT / "examples/plant.toml").read_text())
    hosts = {urlsplit(each["url"]).hostname for each in (file, file["mqtt"])}
    assert hosts | {"simulator"} == set(services["plant"]["depends_on"])
    assert services["simulator"]["command"][-1] in hosts
    ports = [port for name in (*hosts, "plant") for port in services[name].get("ports", [])]
    assert [(port["host_ip"], port["target"]) for port in ports] == [("127.0.0.1", 8000)]


def test_apt_asks_no_questions():
    assert set(re.findall(r"(\S+) +apt-get install", DOCKERFILE)) == {
        "DEBIAN_FRONTEND=noninteractive"
    }


def test_the_health_check_follows_the_server(tmp_path):
    (command,) = re.findall(r"^HEALTHCHECK .* CMD (.*)$", DOCKERFILE, re.MULTILINE)
    env = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    with Server(tmp_path) as server:
        env["SENSORSERVE_PORT"] = server.port
        assert run("sh", "-c", command, env=env, check=False).returncode == 0
    assert run("sh", "-c", command, env=env, check=False).returncode == 1
