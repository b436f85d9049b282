"""A user's middleware and dependencies apply to every route, and `mount` works."""

import re
import sys

import pytest

from tests.support.needs import ROOT
from tests.support.server import READING, Server, run

PASSES = {"badge": "1", "X-API-Key": "key"}
GUARDED = ["/dependency", "/middleware", "/host/ml"]


@pytest.fixture(scope="module")
def server(tmp_path_factory, device):
    command = sys.executable, "-m", "uvicorn", "--app-dir", ROOT / "tests/api", "users_apps:app"
    with Server(tmp_path_factory.mktemp("embedding"), command=command) as server:
        yield server


def fast_path_count(server, prefix):
    text = server.get(f"{prefix}/metrics", headers=PASSES).text
    return float(re.search(r"^sensorserve_fast_path_total (.*)", text, re.MULTILINE)[1])


@pytest.mark.parametrize("prefix", GUARDED)
def test_no_route_goes_round_a_users_guard(server, prefix):
    paths = server.get(f"{prefix}/openapi.json", headers=PASSES).json()["paths"]
    routes = [(method, path) for path, methods in paths.items() for method in methods]
    routes += [("get", path) for path in ("/", "/docs", "/openapi.json")]
    assert len(routes) > 25
    for method, template in routes:
        path = prefix + template.format(name="turbine", version=1, op="relu", id="a", thing="a")
        response = server.client.request(method, path, json={"features": READING})
        assert response.status_code == 418, path


@pytest.mark.parametrize("prefix", GUARDED)
@pytest.mark.parametrize("rows", [1, 9000])
def test_with_the_badge_the_router_answers(server, prefix, rows):
    body = {"features": [READING] * rows}
    response = server.post(f"{prefix}/predict", json=body, headers=PASSES)
    assert response.content == server.post("/ml/predict", json=body).content
    assert ("x-audit" in response.headers) == (prefix != "/middleware")
    assert (response.json()["quality"], fast_path_count(server, prefix)) == (["good"] * rows, 0)


def test_cors_answers_a_preflight_and_marks_a_refused_key(server):
    origin = {"Origin": "http://page.example"}
    preflight = origin | {"Access-Control-Request-Method": "POST"}
    assert server.client.options("/middleware/predict", headers=preflight).status_code == 200
    for key, status in (("key", 200), ("wrong", 401)):
        headers = origin | PASSES | {"X-API-Key": key}
        response = server.post("/middleware/predict", json={"features": READING}, headers=headers)
        allowed = response.headers["access-control-allow-origin"]
        assert (response.status_code, allowed) == (status, "*")


def test_mount_keeps_the_fast_path_and_the_hosts_own_start_up(server, device):
    before = fast_path_count(server, "/ml")
    assert server.predict(READING, "/ml/predict").json()["quality"] == ["good"]
    assert fast_path_count(server, "/ml") - before == (device == "cpu")
    assert server.get("/ml/openapi.json").json()["servers"] == [{"url": "/ml"}]
    assert list(server.get("/ml/v2/absent").json()) == ["error"]
    assert server.get("/host/greeting", headers=PASSES).json() == "hello"
    assert server.get("/host/ml/own", headers=PASSES).json() == 7
    assert server.get("/dependency/own/a", headers=PASSES).json() == "a"


def test_an_app_mounted_by_hand_says_to_use_mount(server):
    response = server.predict(READING, "/unstarted/predict")
    assert (response.status_code, "sensorserve.mount(" in response.text) == (503, True)


def test_importing_the_package_loads_nothing_heavy():
    code = "import sensorserve, sys; print({'torch', 'fastapi', 'numpy'} & set(sys.modules))"
    assert run(sys.executable, "-c", code).stdout == "set()\n"
